"""Decodes sampled groups again with the decoder's own drafters. The record takes the place of the policy.

Each row goes as fast as its drafts allow, and a drafter is given only what has been drawn so far.
"""

from array import array
from collections.abc import Iterator, Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from benchmarks.experiments.draft_head.sampling import Group
from rollout import Sampling
from rollout.backends.resident.queries import Queries, Record, advance
from rollout.backends.resident.speculation.drafter import Drafter
from rollout.backends.resident.speculation.head.drafter import HeadDrafter
from rollout.backends.resident.speculation.text import MAX_WIDTH

_BURST = 32  # steps


class _Replay:
    def __init__(self, groups: Sequence[Group]) -> None:
        def by_row(name: str) -> Tensor:
            return pad_sequence([row for group in groups for row in getattr(group, name)], batch_first=True)

        self.tokens, self.states = by_row("tokens"), by_row("states")
        self.lengths, self.seeds = (torch.cat([getattr(one, name) for one in groups]) for name in ("lengths", "seeds"))
        self.rows: list[Any] = []
        for group in groups:
            start, job = group.prompt_length, SimpleNamespace(sampling=Sampling())
            texts = [array("i", row[:start].tolist()) for row in group.tokens]
            for text in texts:
                row = SimpleNamespace(tokens=text, siblings=texts, prompt_length=start, slot=len(self.rows), job=job)
                self.rows.append(row)

    def bursts(self) -> Iterator[list[Any]]:
        """Yields the rows that are still running, until there are none."""
        while rows := [row for row in self.rows if len(row.tokens) < self.lengths[row.slot]]:
            yield rows

    def extend(self, row: Any, count: int) -> int:
        new = self.tokens[row.slot, : self.lengths[row.slot]][len(row.tokens) :][:count]
        row.tokens.extend(new.tolist())
        return len(new)


def teach(drafter: HeadDrafter, groups: Sequence[Group]) -> None:
    """Gives the head the groups' tokens as the decoder would, if they were one batch."""
    replay = _Replay(groups)
    for rows in replay.bursts():
        counts = [replay.extend(row, _BURST) for row in rows]
        spans = zip(rows, counts, strict=True)
        states = torch.cat([replay.states[row.slot, : len(row.tokens) - 1][-count:] for row, count in spans])
        drafter.teach(rows, np.array(counts), states)


def count_steps(hits: list[str]) -> int:
    return sum(row.count("0") for row in hits)


@torch.no_grad()
def hits_of(drafter: Drafter, group: Group, drafts: int) -> list[str]:
    """Returns a digit for each token of each row: how many more tokens its step gained after it."""
    assert drafts < MAX_WIDTH
    replay, width, hits = _Replay([group]), drafts + 1, [""] * len(group.lengths)
    never_stops = torch.ones(int(replay.tokens.max()) + 1, dtype=torch.bool)
    if isinstance(drafter, HeadDrafter):
        drafter.admit(replay.rows)
    for rows in replay.bursts():
        drafter.load(rows, _BURST * width)
        slots = torch.tensor([row.slot for row in rows])[:, None]
        last, seeds = replay.lengths[slots] - 2, replay.seeds[slots]
        positions = torch.tensor([[len(row.tokens) - 1] * width for row in rows], dtype=torch.int32)
        queries = Queries(seeds, torch.zeros_like(positions), positions, last)
        record = Record.new(_BURST, positions.numel())
        while record.step < _BURST and (positions >= 0).any():
            drafter.propose(queries)
            drawn, hidden = replay.tokens[slots, positions + 1].flatten().long(), replay.states[slots, positions]
            lasts = advance(drawn, torch.zeros(len(drawn)), never_stops, queries, record, drafter.text)
            drafter.remember(hidden.flatten(0, 1), lasts)
        gains = (record.positions[: record.step] >= 0).unflatten(1, (-1, width)).sum(2).T
        for row, counts in zip(rows, gains.tolist(), strict=True):
            hits[row.slot] += "".join(str(later) for count in counts for later in reversed(range(count)))
            replay.extend(row, sum(counts))
    return hits
