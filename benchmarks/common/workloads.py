"""The batches that the benchmarks sample."""

import math
import random
from dataclasses import dataclass
from typing import NamedTuple

GROUP_SIZE = 16
TOOL_TOKENS = 64
# Each is one token in the usual tokenizers.
WORDS = ["the", "of", "and", "to", "in", "is", "that", "for", "it", "as", "with", "was", "on", "be", "by", "at"]


class Requests(NamedTuple):
    prompts: list[list[int]]  # one for each row, repeated as a trainer repeats them
    lengths: list[int]  # of each row's completion, in each turn


@dataclass(frozen=True)
class Workload:
    prompt_tokens: int
    completion_tokens: int  # the median, if `sigma` is set
    sigma: float = 0.0  # of log-normal lengths
    longest: int = 0
    groups: int = 16
    turns: int = 1

    @property
    def max_completion(self) -> int:
        return self.longest or self.completion_tokens

    @property
    def lengths(self) -> list[int]:
        """Of each row's completion, in every batch."""
        return self.batch(0, 100).lengths

    @property
    def max_length(self) -> int:
        turn = self.max_completion + TOOL_TOKENS
        return self.prompt_tokens * 5 // 4 + self.turns * turn

    def batch(self, seed: int, vocab_size: int) -> Requests:
        """`seed` changes the content, so that no cache helps a repeat, but not the lengths."""
        shape, content = random.Random(0), random.Random(f"{self},{seed}")

        def tokens(count: int) -> list[int]:
            return content.choices(range(10, min(vocab_size, 40000)), k=count)

        # Spread evenly over a quarter on either side of the mean.
        sizes = [round(self.prompt_tokens * (0.75 + (at + 0.5) / self.groups / 2)) for at in range(self.groups)]
        prompts = [prompt for prompt in map(tokens, shape.sample(sizes, len(sizes))) for _ in range(GROUP_SIZE)]
        lengths = [self.completion_tokens] * len(prompts)
        if self.sigma:
            drawn = (shape.lognormvariate(math.log(self.completion_tokens), self.sigma) for _ in prompts)
            lengths = [min(math.ceil(length), self.longest) for length in drawn]
        return Requests(prompts, lengths)


WORKLOADS = {
    "short": Workload(192, 512),
    "long": Workload(2048, 512),
    "tail": Workload(192, 500, sigma=0.8, longest=4096),
    "reasoning": Workload(256, 2000, sigma=0.7, longest=8192, groups=8),
    "turns": Workload(1024, 128, turns=4),
    "smoke": Workload(24, 8, groups=2, turns=2),  # only checks that the benchmark runs
}
