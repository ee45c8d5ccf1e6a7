"""Balances a step's rows over the ranks. It is plain arithmetic, so every rank gets the same result.

Ranks wait for one another in each pass, so a pass lasts as long as its largest *part*: what one rank runs of it.
A cost is a fraction of the memory that a rank has for one pass.
"""

import math
from bisect import bisect_right
from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple

_PRECISION = 0.005  # the relative precision of the search for the parts' size


class RowCost(NamedTuple):
    cost: float  # without its prompt
    rank: int  # the rank that sampled it
    place: int  # its index among that rank's rows


class GroupCost(NamedTuple):
    prompt: float  # the prompt's cost, paid in each part that has some of the rows
    rows: list[RowCost]


@dataclass
class Part:
    load: float = 0.0
    rows: list[RowCost] = field(default_factory=list)


def share_out(groups: list[GroupCost], ranks: int, least: int, most: int | None, overhead: float) -> list[list[Part]]:
    """Returns the parts by `[rank][pass]`, in `least` to `most` passes that cost `overhead` each. A part may be empty.

    Splitting groups evens the parts out, but runs prompts again. Both ways are tried, and the quicker one is taken.
    """
    groups = [GroupCost(prompt, sorted(rows)) for prompt, rows in groups]

    def plan(splits: bool) -> list[list[Part]]:
        passes = max(least, math.ceil(len(_fill(groups, 1, splits)) / ranks))
        passes = min(passes, most or passes)
        return _place(_smallest_parts(groups, passes * ranks, splits), ranks, passes)

    def overflow_and_time(parts: list[list[Part]]) -> tuple[float, float]:
        largest = [max(part.load for part in one_pass) for one_pass in zip(*parts, strict=True)]
        return max(1, *largest), sum(largest) + overhead * len(largest)

    return min(plan(splits=False), plan(splits=True), key=overflow_and_time)


def _smallest_parts(groups: list[GroupCost], count: int, splits: bool) -> list[Part]:
    """Returns at most `count` parts, of which the largest is as small as a bisection finds."""
    low, high = sum(group.prompt + sum(row.cost for row in group.rows) for group in groups) / count, 1.0
    while len(parts := _fill(groups, high, splits)) > count:
        low, high = high, 2 * high
    while groups and high - low > _PRECISION * high:
        if len(tried := _fill(groups, room := (low + high) / 2, splits)) <= count:
            parts, high = tried, room
        else:
            low = room
    return parts


def _fill(groups: list[GroupCost], room: float, splits: bool) -> list[Part]:
    """Fills one part after another, up to `room`. Without `splits`, only a group that is larger than that is split."""
    parts = [part := Part()]
    for prompt, rows in groups:
        if not splits and part.rows and part.load + prompt + sum(row.cost for row in rows) > room:
            parts.append(part := Part())
        left, unpaid = rows[:], prompt
        while left:
            fitting = bisect_right(left, (room - part.load - unpaid, math.inf))
            if part.rows and not fitting:
                parts.append(part := Part())
                unpaid = prompt
                continue
            part.rows.append(row := left.pop(fitting - 1))  # the longest that fits. One that never will goes alone.
            part.load, unpaid = part.load + unpaid + row.cost, 0
    return parts


def _place(parts: list[Part], ranks: int, passes: int) -> list[list[Part]]:
    """Gives each part to the rank that has most of its rows, if that rank has a pass free. Large parts share a pass."""
    placed: list[list[Part]] = [[] for _ in range(ranks)]
    moving: list[Part] = []
    for part in filter(lambda part: part.rows, parts):
        [(home, _)] = Counter(row.rank for row in part.rows).most_common(1)
        (placed[home] if len(placed[home]) < passes else moving).append(part)
    for part in moving:
        min(placed, key=len).append(part)
    return [sorted(own, key=lambda part: -part.load) + [Part() for _ in range(passes - len(own))] for own in placed]
