"""The batches that the benchmarks sample."""

import math
import random
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from PIL import Image

GROUP_SIZE = 16
TOOL_TOKENS = 64
# Each is one token in the usual tokenizers.
WORDS = ["the", "of", "and", "to", "in", "is", "that", "for", "it", "as", "with", "was", "on", "be", "by", "at"]


class Requests(NamedTuple):
    prompts: list[list[int]]  # one for each row, repeated as a trainer repeats them
    lengths: list[int]  # of each row's completion, in each turn
    tool_outputs: list[list[list[int]]]  # [turn after the first][row]
    images: list[Image.Image | None]  # one for each row


@dataclass(frozen=True)
class Workload:
    prompt_tokens: int
    completion_tokens: int  # the median, if `sigma` is set
    sigma: float = 0.0  # of log-normal lengths
    longest: int = 0
    groups: int = 16
    turns: int = 1
    image_tokens: int = field(default=0, repr=False)  # of one square image in each prompt, before the text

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
        return self.image_tokens + self.prompt_tokens * 5 // 4 + self.turns * turn

    def batch(self, seed: int, vocab_size: int, marks: Sequence[int] = ()) -> Requests:
        """`seed` changes the content, so that no cache helps a repeat, but not the lengths.

        `marks` are the tokens before, in and after an image. Without them, the prompts are only their text.
        """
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
        tool_outputs = [[tokens(TOOL_TOKENS) for _ in prompts] for _ in range(self.turns - 1)]
        if self.image_tokens and marks:
            prompts = [[marks[0], *[marks[1]] * self.image_tokens, marks[2], *prompt] for prompt in prompts]
        images = [self.image(content) for _ in sizes]
        return Requests(prompts, lengths, tool_outputs, [image for image in images for _ in range(GROUP_SIZE)])

    def image(self, rng: random.Random) -> Image.Image | None:
        """A blur of one random colour for each token, which is 32 pixels wide in Qwen3.5."""
        if not (side := math.isqrt(self.image_tokens)):
            return None
        image = Image.frombytes("RGB", (side, side), rng.randbytes(3 * side * side)).resize((32 * side, 32 * side))
        image.format = "JPEG"  # in which a dataset will store it, as it does a photograph
        return image


WORKLOADS = {
    "short": Workload(192, 512),
    "long": Workload(2048, 512),
    "document": Workload(6144, 256),
    "tail": Workload(192, 500, sigma=0.8, longest=4096),
    "reasoning": Workload(256, 2000, sigma=0.7, longest=8192, groups=8),
    "turns": Workload(1024, 128, turns=4),
    "wide": Workload(192, 512, groups=160),  # ten times the rows of "short"
    "image": Workload(64, 256, image_tokens=1024),
    "smoke": Workload(24, 8, groups=2, turns=2),  # only checks that the benchmark runs
    "smoke-tail": Workload(24, 6, sigma=0.8, longest=48, groups=2),
    "smoke-image": Workload(24, 8, groups=2, image_tokens=64),
}


def warm_up_lengths(lengths: list[int]) -> list[int]:
    """A long tail meets all the same batch sizes if each row is an eighth as long."""
    return [-(-length // 8) for length in lengths]
