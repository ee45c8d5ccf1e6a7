"""Rows -> groups with limits and seeds, and back."""

import hashlib
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from rollout.completion import FinishReason
from rollout.config import Sampling
from rollout.constraints.masks import Grammar, GrammarCompiler
from rollout.images import Pictures
from rollout.prompts import Request, Tokens
from rollout.support import Support


class Member(NamedTuple):
    """One completion that a group needs."""

    row: int
    max_tokens: int
    seed: int


@dataclass
class Group:
    prompt: Tokens
    members: list[Member] = field(default_factory=list)
    pictures: Pictures | None = None
    grammar: Grammar | None = None


@dataclass
class Sample:
    """What a decoder drew for one member."""

    token_ids: list[int]
    logprobs: list[float]
    finish_reason: FinishReason
    support: Support | None = None


class Job:
    """The groups of one call. A decoder fills in their samples."""

    def __init__(self, groups: Sequence[Group], sampling: Sampling) -> None:
        """`sampling.stop_token_ids` is the whole set: a decoder adds no EOS."""
        self.groups, self.sampling = groups, sampling
        self.samples: dict[int, Sample] = {}  # by row
        self.finished: list[int] = []  # the rows, in the order in which they ended
        self.prefill_tokens = 0
        self._rows = sum(len(group.members) for group in groups)
        shared = vars(sampling).keys() - {"max_tokens", "stop", "constraint"}
        self.draws = repr([getattr(sampling, name) for name in sorted(shared)])
        """Equal for jobs whose tokens can be drawn together."""

    @property
    def is_done(self) -> bool:
        return len(self.finished) == self._rows

    def finish(self, row: int, sample: Sample) -> None:
        if row not in self.samples:
            self.samples[row] = sample
            self.finished.append(row)

    def unfinished(self) -> list[Group]:
        left = ((group, [one for one in group.members if one.row not in self.samples]) for group in self.groups)
        return [replace(group, members=members) for group, members in left if members]


class Decoder(ABC):
    """Jobs come and go between steps. One thread at a time calls it."""

    name: str

    @abstractmethod
    def add(self, job: Job) -> None:
        """Its unfinished rows."""

    @abstractmethod
    def step(self) -> bool:
        """Draw a few tokens. Returns whether a row ended."""

    @abstractmethod
    def abort(self, job: Job) -> None: ...

    @abstractmethod
    def reset(self) -> None:
        """Drop every job, in whatever state a failed step has left them."""

    def decode(self, groups: Sequence[Group], sampling: Sampling) -> Job:
        """One job from start to end, on an idle decoder."""
        job = Job(groups, sampling)
        try:
            self.add(job)
            while not job.is_done:
                self.step()
        except BaseException:
            self.reset()
            raise
        return job


def derive_seed(*position: int) -> int:
    """A hash, because vLLM gives the i-th sample of a request `seed + i`, so nearby seeds would share streams."""
    digest = hashlib.blake2b(",".join(map(str, position)).encode(), digest_size=8).digest()
    return int.from_bytes(digest) >> 2


def group_rows(
    rows: Sequence[Request], seed: int, greedy: bool, grammars: GrammarCompiler | None = None
) -> tuple[list[Group], list[int]]:
    """The groups in first-seen order, and for each row the row whose sample it takes: itself, unless greedy."""
    # GRPO repeats every prompt G times. Sent as one group, a prompt is prefilled, stored and read once, not G times.
    # Rows are matched by content, never by stride: ranks split groups, and tool turns make copies diverge.
    groups: dict[Hashable, Group] = {}
    first_like: dict[Hashable, int] = {}
    rows_under: Counter[Hashable] = Counter()
    sources = []
    previous, token_bytes = None, b""
    for row, (prompt, max_tokens, pictures, constraint) in enumerate(rows):
        if prompt is not previous:
            previous, token_bytes = prompt, prompt.tobytes()
        key = token_bytes, pictures and pictures.digest, constraint
        # Greedy copies would all come out the same, and vLLM refuses n > 1 at temperature 0.
        sources.append(first_like.setdefault((key, max_tokens), row) if greedy else row)
        if sources[-1] == row:
            if key not in groups:
                grammar = grammars.compile(constraint, rows_under[constraint]) if grammars and constraint else None
                groups[key] = Group(prompt, [], pictures, grammar)
            rows_under[constraint] += 1
            groups[key].members.append(Member(row, max_tokens, derive_seed(seed, row)))
    return list(groups.values()), sources
