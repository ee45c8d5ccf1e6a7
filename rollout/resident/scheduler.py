"""Which rows run, and on which pages. It acts between bursts of steps, and touches no tensor."""

from array import array
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from rollout.groups import Group, Member
from rollout.prompts import Tokens
from rollout.resident.pages import PagePool, Pages
from rollout.rows import Row


class PagedRow(Row):
    """While it runs, its pages hold the KV of every token but the last, which the next step feeds in."""

    def __init__(self, group: Group, member: Member, order: int) -> None:
        super().__init__(group, member)
        self.order, self.pictures, self.images = order, group.pictures, _images(group)
        self.shift = 0  # what its images leave of a token's rotary position, less the token's place
        self.pages: Pages = array("i")
        self.slot = -1  # its place in per-row device state, which it keeps while it runs
        self.shortcut = group.grammar.shortcut if group.grammar else None
        if self.shortcut:
            self._exact, self.matcher, self.room = self.matcher, self.shortcut.start.deep_copy(), self.shortcut.room

    def leave_shortcut(self, uncollected: list[int]) -> None:
        """Go on under the constraint's own grammar, which has yet to see any of the row's draws."""
        assert self._exact
        self._exact.consume_tokens([*self.tokens[self.prompt_length :], *uncollected])
        self.matcher, self.shortcut = self._exact, None

    @property
    def stored(self) -> int:
        return len(self.tokens) - 1


class Prefill(NamedTuple):
    row: PagedRow
    start: int


@dataclass
class Admission:
    """The work that readies newly admitted rows: prefills in order, then the copies."""

    rows: list[PagedRow] = field(default_factory=list)
    prefills: list[Prefill] = field(default_factory=list)
    copies: list[tuple[int, int]] = field(default_factory=list)  # (from page, to page)
    twins: list[tuple[PagedRow, PagedRow]] = field(default_factory=list)  # (a row that is prefilled, its like)


class Scheduler:
    def __init__(self, pool: PagePool, groups: Sequence[Group], max_rows: int) -> None:
        self._pool = pool
        self._free_slots = list(range(max_rows))
        # Sorted by prompt, rows with a common prefix are neighbours: a group's, and those of its later turns.
        self.rows: list[PagedRow] = []
        common = []
        previous = Group(array("i"))
        for group in sorted(groups, key=lambda group: (_images(group), group.prompt.tobytes())):
            common.append(_common_prefix(previous.prompt, group.prompt) * (_images(previous) == _images(group)))
            common += [len(group.prompt) - 1] * (len(group.members) - 1)
            self.rows += [PagedRow(group, member, len(self.rows) + at) for at, member in enumerate(group.members)]
            previous = group
        self._common = np.array([*common, 0])
        self.running: list[PagedRow] = []  # always in order, and ahead of every waiting row
        self._waiting = deque(self.rows)

    @property
    def done(self) -> bool:
        return not self.running and not self._waiting

    def schedule(self, steps: int) -> Admission:
        """Give the running rows pages for `steps` more steps, then let in the waiting rows that fit."""
        lacking = [self._lacking(row, steps) for row in self.running]
        needed = sum(lacking)
        while needed > self._pool.free:  # the last row is preempted, and later recomputed from its tokens
            needed -= lacking.pop()
            self._waiting.appendleft(self.running.pop())
            self._release(self._waiting[0])
        for row, amount in zip(self.running, lacking, strict=True):
            if amount:
                row.pages += self._pool.allocate(amount)
        admission = Admission()
        while self._waiting and self._free_slots and self._admit(self._waiting[0], steps, admission):
            self.running.append(self._waiting.popleft())
        return admission

    def retire(self) -> None:
        for row in self.running:
            if row.finish_reason:
                self._release(row)
        self.running = [row for row in self.running if not row.finish_reason]

    def common_prefixes(self) -> np.ndarray:
        """For each running row, how many stored tokens it has in common with the running row before it."""
        after = np.array([row.order for row in self.running]) + 1
        return np.concatenate([[0], np.minimum.reduceat(self._common, after)[:-1]])

    def _lacking(self, row: PagedRow, steps: int) -> int:
        length = min(len(row.tokens) + steps, row.max_length) - 1
        return max(0, -(-length // self._pool.page_size) - len(row.pages))

    def _admit(self, row: PagedRow, steps: int, admission: Admission) -> bool:
        pool, full_pages = self._pool, row.stored // self._pool.page_size
        last = admission.prefills[-1].row if admission.prefills else None
        twin = last if last and (last.tokens, last.images) == (row.tokens, row.images) else None
        shared = twin.pages[:full_pages] if twin else pool.find(row.tokens, row.stored, row.images)
        fresh = self._lacking(row, steps) - len(shared)
        # A spare page for each running row keeps a row from being let in only to be preempted at the next burst.
        if fresh + (0 if twin else pool.unheld(shared)) + len(self.running) > pool.free:
            assert self.running, "the cache holds one row of the greatest length"
            return False
        pool.hold(shared)
        row.pages, row.slot = shared + pool.allocate(fresh), self._free_slots.pop()
        if twin:
            admission.twins.append((twin, row))
            if row.stored % pool.page_size:  # the row will write into the prompt's last page, so it needs its own
                admission.copies.append((twin.pages[full_pages], row.pages[full_pages]))
        else:  # prefills run in order, so later ones can build on it
            admission.prefills.append(Prefill(row, len(shared) * pool.page_size))
            pool.publish(row.pages, row.tokens, row.stored, row.images)
        admission.rows.append(row)
        return True

    def _release(self, row: PagedRow) -> None:
        self._pool.publish(row.pages, row.tokens, row.stored, row.images)
        self._pool.release(row.pages)
        self._free_slots.append(row.slot)
        row.pages = array("i")


def _images(group: Group) -> bytes:
    return group.pictures.digest if group.pictures else b""


def _common_prefix(first: Tokens, second: Tokens) -> int:
    """Not counting the last token of either prompt, which is not stored when its row starts."""
    length = max(min(len(first), len(second)) - 1, 0)
    differ = np.flatnonzero(np.asarray(first)[:length] != np.asarray(second)[:length])
    return int(differ[0]) if differ.size else length
