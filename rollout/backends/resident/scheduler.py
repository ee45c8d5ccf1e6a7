"""Which rows run, and on which pages. It acts between bursts of steps, and touches no tensor."""

from array import array
from collections import OrderedDict, deque
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from operator import attrgetter
from typing import NamedTuple

import numpy as np

from rollout.backends.resident.pages import PagePool, Pages
from rollout.batching.groups import Group, Job, Member
from rollout.batching.rows import Row
from rollout.batching.stops import StopStrings


class PagedRow(Row):
    """A row in the paged cache.

    While it runs, its pages hold the KV of every token but the last, which the next step feeds in.
    """

    def __init__(self, job: Job, group: Group, member: Member, stops: StopStrings, key: tuple[bytes, bytes]) -> None:
        super().__init__(job, group, member, stops)
        key = self.cache_salt + key[0], key[1]  # like images, the salt keeps equal tokens from sharing KV
        self.images, self.image_digest, self.key = group.images, key[0], key
        self.shift = 0  # rotary position minus cache index, which is 0 without images
        self.pages: Pages = array("i")
        self.passed = 0  # how many of them have left its sliding window
        self.siblings: list[array] = []  # the tokens of each row of its group, ended or not
        self.slot = -1  # its place in per-row device state, which it keeps while it runs
        self.shortcut = group.grammar.shortcut if group.grammar and not member.progress else None
        if self.shortcut:
            self._exact, self.matcher, self.room = self.matcher, self.shortcut.start.deep_copy(), self.shortcut.room

    def leave_shortcut(self, uncollected: list[int]) -> None:
        """Switches from the simpler grammar to the constraint's own, and feeds that all of the row's draws so far."""
        assert self._exact
        self._exact.consume_tokens([*self.tokens[self.prompt_length :], *uncollected])
        self.matcher, self.shortcut = self._exact, None

    @property
    def stored(self) -> int:
        return len(self.tokens) - 1

    @property
    def has_overrun(self) -> bool:
        """Whether its burst went on after its stop string, and so fed in tokens that it no longer has."""
        return self.prompt_length + len(self.logprobs) > len(self.tokens)


class Prefill(NamedTuple):
    row: PagedRow
    start: int


class KeptState(NamedTuple):
    """What a finished row of a recurrent model leaves, for a prompt that extends all that its state has seen."""

    slot: int
    pages: Pages
    length: int
    tokens: bytes
    image_digest: bytes


@dataclass
class Admission:
    """The work that newly admitted rows need before they can step: the prefills in order, then the copies."""

    rows: list[PagedRow] = field(default_factory=list)
    prefills: list[Prefill] = field(default_factory=list)
    copies: list[tuple[int, int]] = field(default_factory=list)  # (from page, to page)
    # (a prefilled row, an equal row that copies it).
    forks: list[tuple[PagedRow, PagedRow]] = field(default_factory=list)


class Scheduler:
    def __init__(self, pool: PagePool, max_rows: int, keeps_states: bool = False) -> None:
        self._pool, self._max_rows, self._keeps_states = pool, max_rows, keeps_states
        self._free_slots = list(range(max_rows))
        self._kept: OrderedDict[int, KeptState] = OrderedDict()  # by slot, and the first to be dropped comes first
        self.running: list[PagedRow] = []  # in order of arrival, and ahead of every waiting row
        self._waiting: deque[PagedRow] = deque()
        self._arrived: list[PagedRow] = []

    @property
    def done(self) -> bool:
        return not self.running and not self._waiting and not self._arrived

    def add(self, job: Job, stops: StopStrings) -> None:
        for group in job.unfinished():
            key = group.images.digest if group.images else b"", group.prompt.tobytes()
            rows = [PagedRow(job, group, member, stops, key) for member in group.members]
            siblings = [row.tokens for row in rows] + [group.prompt + array("i", tokens) for tokens in group.ended]
            for row in rows:
                row.siblings = siblings
            self._arrived += rows

    def abort(self, job: Job) -> None:
        self._remove_running(lambda row: row.job is job)
        self._waiting = deque(row for row in self._waiting if row.job is not job)
        self._arrived = [row for row in self._arrived if row.job is not job]

    def schedule(self, steps: int) -> Admission:
        """Give the running rows pages for `steps` more tokens, then let in the waiting rows that fit."""
        self._waiting += by_prompt(self._arrived)
        for row in {row.key: row for row in self._arrived}.values():
            for state in self._states_for(row):  # or a row ahead of it could take the slot that it is about to need
                self._kept.move_to_end(state.slot)
        self._arrived = []
        for row in self.running:
            self._slide(row, self._pool.passed(row.stored))
        missing = [self._missing_pages(row, steps) for row in self.running]
        needed = sum(missing)
        while not self._make_room(needed, array("i")):  # the last row is preempted, and later recomputed
            needed -= missing.pop()
            self._waiting.appendleft(self.running.pop())
            self._release(self._waiting[0])
        for row, amount in zip(self.running, missing, strict=True):
            if amount:
                row.pages += self._pool.allocate(amount)
        admission = Admission()
        while self._waiting and len(self.running) < self._max_rows and self._admit(self._waiting[0], steps, admission):
            self.running.append(self._waiting.popleft())
        return admission

    def retire(self) -> None:
        self._remove_running(lambda row: row.finish_reason is not None)

    def _remove_running(self, leaves: Callable[[PagedRow], bool]) -> None:
        for row in filter(leaves, self.running):
            self._release(row)
        self.running = [row for row in self.running if not leaves(row)]

    def _missing_pages(self, row: PagedRow, steps: int) -> int:
        length = min(len(row.tokens) + steps, row.max_length) - 1
        return max(0, -(-length // self._pool.page_size) - len(row.pages))

    def _admit(self, row: PagedRow, steps: int, admission: Admission) -> bool:
        pool, full_pages = self._pool, row.stored // self._pool.page_size
        last = admission.prefills[-1].row if admission.prefills else None
        source = last if last and (last.tokens, last.image_digest) == (row.tokens, row.image_digest) else None
        state = None if source else max(self._states_for(row), key=attrgetter("length"), default=None)
        if state:
            shared, start = state.pages, state.length
        else:
            shared = source.pages[:full_pages] if source else pool.find(row.tokens, row.stored, row.image_digest)
            start = len(shared) * pool.page_size
        fresh = self._missing_pages(row, steps) - len(shared)
        # A spare page for each running row keeps a row from being let in only to be preempted at the next burst.
        if not self._make_room(fresh + len(self.running), array("i") if source else shared, spared=state):
            assert self.running, "the cache holds one row of the greatest length"
            return False
        pool.hold(shared)
        if state or not self._free_slots:  # the row gets the slot that is freed last
            self._drop(state or next(iter(self._kept.values())))
        row.pages, row.slot = shared + pool.allocate(fresh), self._free_slots.pop()
        row.passed = pool.passed(start)
        if source:
            admission.forks.append((source, row))
            if row.stored % pool.page_size:  # the row will write into the prompt's last page, so it needs its own
                admission.copies.append((source.pages[full_pages], row.pages[full_pages]))
        else:  # prefills run in order, so later ones can build on it
            admission.prefills.append(Prefill(row, start))
            pool.publish(row.pages, row.tokens, row.stored, row.image_digest)
        admission.rows.append(row)
        return True

    def _states_for(self, row: PagedRow) -> list[KeptState]:
        stored = row.tokens[:-1].tobytes() if self._kept else b""
        return [
            state
            for state in self._kept.values()
            if stored.startswith(state.tokens) and state.image_digest == row.image_digest
        ]

    def _make_room(self, amount: int, shared: Pages, spared: KeptState | None = None) -> bool:
        """Drops kept states until the pool `has_room`, and returns whether it has."""
        while not self._pool.has_room(amount, shared):
            if not (oldest := next((state for state in self._kept.values() if state is not spared), None)):
                return False
            self._drop(oldest)
        return True

    def _keep(self, row: PagedRow) -> None:
        pages = row.pages[: -(-row.stored // self._pool.page_size)]
        self._pool.release(row.pages[len(pages) :])
        self._kept[row.slot] = KeptState(row.slot, pages, row.stored, row.tokens[:-1].tobytes(), row.image_digest)

    def _drop(self, state: KeptState) -> None:
        del self._kept[state.slot]
        self._pool.release(state.pages)
        self._free_slots.append(state.slot)

    def _slide(self, row: PagedRow, passed: int) -> None:
        if passed > row.passed:
            self._pool.release_windows(row.pages[row.passed : passed])
            row.passed = passed

    def _release(self, row: PagedRow) -> None:
        if self._keeps_states and row.finish_reason and not row.has_overrun:
            self._keep(row)
        else:
            self._pool.publish(row.pages, row.tokens, row.stored, row.image_digest)
            self._slide(row, len(row.pages))
            self._pool.release(row.pages)
            self._free_slots.append(row.slot)
        row.pages = array("i")


def by_prompt(rows: Iterable[PagedRow]) -> list[PagedRow]:
    """Sorts rows so that those with a common prefix are neighbours, such as a group's rows and their later turns."""
    return sorted(rows, key=attrgetter("key"))


def common_prefixes(rows: Sequence[PagedRow]) -> np.ndarray:
    """Returns, for each row, how many stored tokens it has in common with the row before it."""
    pairs = pairwise(row.key for row in rows)
    return np.array([0, *(_common_prefix(first[1], second[1]) * (first[0] == second[0]) for first, second in pairs)])


def _common_prefix(first: bytes, second: bytes) -> int:
    """Counts the leading tokens that two prompts share.

    A prompt's last token does not count, as it is not stored when its row starts.
    """
    length = min(len(first), len(second)) // 4 - 1
    if first == second:
        return length
    differ = np.flatnonzero(np.frombuffer(first, np.int32, length) != np.frombuffer(second, np.int32, length))
    return int(differ[0]) if differ.size else length
