"""One call's rows while they are decoded, and the completions and stats that it makes of them."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from rollout.completion import Completion, Stats
from rollout.config import Sampling
from rollout.groups import Job
from rollout.prompts import Request


@dataclass(eq=False)
class Call:
    requests: list[Request]
    """Its own rows. Under tensor parallelism the job also has the other ranks'."""
    sampling: Sampling
    job: Job
    sources: list[int]
    """For each of its rows, the job's row whose sample it takes."""
    decode: Callable[[list[int]], Any]
    seconds: dict[str, float]
    _made: dict[int, Completion] = field(default_factory=dict)

    def completions(self, rows: range | None = None) -> list[Completion]:
        return [self._completion(row) for row in (range(len(self.sources)) if rows is None else rows)]

    def as_they_end(self, n: int, wait: Callable[[int], None]) -> Iterator[tuple[int, list[Completion]]]:
        """Each input row with its `n` completions. `wait` returns once the job has more than so many samples."""
        takers: dict[int, list[int]] = {}
        for row, source in enumerate(self.sources):
            takers.setdefault(source, []).append(row // n)
        lacking = [n] * (len(self.sources) // n)
        for seen in range(len(takers)):
            wait(seen)
            for index in takers[self.job.finished[seen]]:
                lacking[index] -= 1
                if not lacking[index]:
                    yield index, self.completions(range(index * n, index * n + n))

    def stats(self, decoder: str, memory: dict[str, int]) -> Stats:
        completions = self.completions()
        return Stats(
            rows=len(completions),
            unique_prompts=len(self.job.groups),
            decoder=decoder,
            prompt_tokens=sum(len(request.tokens) for request in self.requests),
            prefill_tokens=self.job.prefill_tokens,
            completion_tokens=sum(len(completion.token_ids) for completion in completions),
            cut_short=sum(completion.finish_reason == "length" for completion in completions),
            seconds=self.seconds,
            memory=memory,
        )

    @cached_property
    def _prompts(self) -> dict[int, list[int]]:
        return {one.row: ids for group in self.job.groups for ids in [group.prompt.tolist()] for one in group.members}

    def _completion(self, row: int) -> Completion:
        if row not in self._made:
            prompt, sample = self._prompts[self.sources[row]], self.job.samples[self.sources[row]]
            parts = sample.token_ids[:], sample.logprobs[:], sample.finish_reason, sample.support
            self._made.setdefault(row, Completion(prompt[:], *parts, self.decode))
        return self._made[row]
