"""Groups the rows of a call by prompt, with their limits and seeds, and defines what a decoder does with them."""

import hashlib
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from rollout.completion import Completion, FinishReason, TopLogprobs
from rollout.config import Sampling
from rollout.constraints.masks import Grammar, GrammarCompiler
from rollout.images import Images
from rollout.prompts import EncodedRow, Tokens
from rollout.support import Support


class Progress(NamedTuple):
    """What a row had drawn when its job was paused."""

    token_ids: list[int]
    logprobs: list[float]
    support: Support | None
    cache_salt: bytes
    """The salt under which the row's KV was cached. See `Job.cache_salt`."""
    accepted_drafts: int = 0
    top_logprobs: TopLogprobs | None = None


class Member(NamedTuple):
    """One completion that a group needs."""

    row: int
    max_tokens: int
    seed: int
    progress: Progress | None = None


@dataclass
class Group:
    prompt: Tokens
    members: list[Member] = field(default_factory=list)
    images: Images | None = None
    grammar: Grammar | None = None
    ended: list[list[int]] = field(default_factory=list)
    """The completions of members that have finished, from which the others can still draft."""


@dataclass
class Sample:
    """What a decoder drew for one member."""

    token_ids: list[int]
    logprobs: list[float]
    finish_reason: FinishReason
    support: Support | None = None
    accepted_drafts: int = 0
    top_logprobs: TopLogprobs | None = None

    def completion(self, prompt: list[int], decode: Callable[[list[int]], Any] = str) -> Completion:
        """Returns a `Completion` with copies of the lists, since equal greedy rows share one sample."""
        drawn = self.token_ids[:], self.logprobs[:], self.finish_reason, self.support
        return Completion(prompt[:], *drawn, decode, self.top_logprobs and [*map(dict.copy, self.top_logprobs)])


class Job:
    """The groups of one call. A decoder fills in their samples."""

    def __init__(self, groups: Sequence[Group], sampling: Sampling) -> None:
        """`sampling.stop_token_ids` must hold every stop token, because a decoder adds no EOS of its own."""
        self.groups, self.sampling = groups, sampling
        self.samples: dict[int, Sample] = {}  # by row
        self.finished: list[int] = []  # the rows, in the order in which they ended
        self.paused: dict[int, Progress] = {}  # by row, for the unfinished rows that have drawn something
        self.live: dict[int, Callable[[], Progress]] = {}  # by row, for those that our own decoders are extending
        self.cache_salt = b""
        """Rows share cache only under one salt. Where the cache outlives a sync, each sync brings a new salt."""
        self.routes: dict[int, list[Any]] = {}  # for one row at most: the experts that its first draws went through
        self.prefill_tokens = 0
        self._rows = sum(len(group.members) for group in groups)
        shared = vars(sampling).keys() - {"max_tokens", "stop", "constraint"}
        self.draws = repr([getattr(sampling, name) for name in sorted(shared)])
        """A key that is equal for jobs whose tokens can be drawn in the same step."""

    @property
    def is_done(self) -> bool:
        return len(self.finished) == self._rows

    def finish(self, row: int, sample: Sample) -> None:
        if row not in self.samples:
            self.samples[row] = sample
            self.finished.append(row)
            self.paused.pop(row, None)
            self.live.pop(row, None)

    def unfinished(self) -> list[Group]:
        def left(group: Group) -> list[Member]:
            members = [one for one in group.members if one.row not in self.samples]
            return [one._replace(progress=self.paused.get(one.row)) for one in members] if self.paused else members

        def ended(group: Group) -> list[list[int]]:
            return [self.samples[one.row].token_ids for one in group.members if one.row in self.samples]

        return [replace(one, members=members, ended=ended(one)) for one in self.groups if (members := left(one))]

    def cache_salt_of(self, member: Member) -> bytes:
        """Returns a row's cache salt.

        A paused row keeps its own, and so finds its KV again unless that has been evicted.
        """
        return member.progress.cache_salt if member.progress else self.cache_salt


class Decoder(ABC):
    """Decodes jobs, which are added and removed between steps. Only one thread at a time may call it."""

    name: str

    @property
    def steps_per_burst(self) -> int:
        """The most forward passes that the next `step` makes."""
        return 1

    @abstractmethod
    def add(self, job: Job) -> None:
        """Adds the job's unfinished rows. Paused rows resume where they stopped."""

    @abstractmethod
    def step(self) -> bool:
        """Draw a few tokens. Returns whether a row ended."""

    @abstractmethod
    def abort(self, job: Job) -> None: ...

    def pause(self, job: Job) -> None:
        """Aborts the job, and saves what its rows have drawn in `job.paused`. Any decoder can then resume it."""
        job.paused = {row: progress for row, so_far in job.live.items() if (progress := so_far()).token_ids}
        job.live.clear()
        self.abort(job)

    @abstractmethod
    def reset(self) -> None:
        """Drop every job, in whatever state a failed step has left them."""

    def decode(self, groups: Sequence[Group], sampling: Sampling) -> Job:
        """Runs one job from start to end. The decoder must be idle."""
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
    """Hashes integers into a seed.

    vLLM gives a request's i-th sample `seed + i`, so nearby seeds would share streams.
    """
    digest = hashlib.blake2b(",".join(map(str, position)).encode(), digest_size=8).digest()
    return int.from_bytes(digest) >> 2


def group_rows(
    rows: Sequence[EncodedRow], seed: int, greedy: bool, grammars: GrammarCompiler | None = None
) -> tuple[list[Group], list[int]]:
    """Returns the groups in first-seen order, and for each row the row whose sample it takes: itself, unless greedy."""
    # GRPO repeats every prompt G times. Sent as one group, a prompt is prefilled, stored and read once, not G times.
    # Rows are matched by content, never by stride: ranks split groups, and tool turns make copies diverge.
    groups: dict[Hashable, Group] = {}
    first_like: dict[Hashable, int] = {}
    rows_under: Counter[Hashable] = Counter()
    sources = []
    previous, token_bytes = None, b""
    for row, (prompt, max_tokens, images, constraint) in enumerate(rows):
        if prompt is not previous:
            previous, token_bytes = prompt, prompt.tobytes()
        key = token_bytes, images and images.digest, constraint
        # Greedy copies would all come out the same, and vLLM refuses n > 1 at temperature 0.
        sources.append(first_like.setdefault((key, max_tokens), row) if greedy else row)
        if sources[-1] == row:
            if key not in groups:
                grammar = grammars.compile(constraint, rows_under[constraint]) if grammars and constraint else None
                groups[key] = Group(prompt, [], images, grammar)
            rows_under[constraint] += 1
            groups[key].members.append(Member(row, max_tokens, derive_seed(seed, row)))
    return list(groups.values()), sources
