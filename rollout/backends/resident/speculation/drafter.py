"""Guessing a row's next tokens from the text of its group, and keeping the draws as far as the guesses were right.

A draw's noise depends on seed and position alone. So the draw after a right guess is the very one that the next
step would have made, and no rejection sampler is needed.
"""

from array import array
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from rollout.backends.resident.scheduler import PagedRow
from rollout.backends.resident.speculation.match import CONTEXT

MAX_QUERIES, MAX_WIDTH = 256, 8  # the most queries in a step with drafts: of all rows together, and of one row
_SIBLINGS = 16  # finished rows are added to a group's text until it has this many rows
_CAPACITY, _LONGEST_STRETCH = 1 << 22, 8192  # tokens of text: in all, and of one prompt or completion
_GAP = array("i", [-1])  # matches nothing


def most_queries(rows: int) -> int:
    """Returns the most queries that a step with up to `rows` rows can have, drafts included."""
    return max(rows, min(rows * MAX_WIDTH, MAX_QUERIES))


class Drafter:
    """Drafts from each group's text, which it keeps on the device.

    That text is the prompt and then each row's completion, with a gap after each. A running row writes its draws into
    its gap.
    """

    def __init__(self, ops: Any, device: torch.device) -> None:
        self._ops = ops
        with torch.device(device):
            self._text = torch.full((_CAPACITY,), -1, dtype=torch.int32)
            self._bounds = torch.zeros(MAX_QUERIES, 3, dtype=torch.int32)  # as `best_match` takes them
            # A row's position plus this is its index in `_text`.
            self._offsets = torch.zeros(MAX_QUERIES, 1, dtype=torch.long)
            self._ahead = torch.arange(MAX_WIDTH)

    def load(self, rows: Sequence[PagedRow], reach: int) -> None:
        """Uploads the groups' text for a burst in which no row draws more than `reach` tokens."""
        groups: dict[int, list[int]] = {}
        for at, row in enumerate(rows):
            groups.setdefault(id(row.siblings), []).append(at)
        stretches = len(rows) + _SIBLINGS * len(groups)
        most = min(_LONGEST_STRETCH, _CAPACITY // (stretches + 1) - reach - MAX_WIDTH)
        text, bounds, offsets = _GAP * CONTEXT, np.zeros((MAX_QUERIES, 3)), np.zeros((MAX_QUERIES, 1))
        for members in groups.values():
            first, start, running = rows[members[0]], len(text), {id(rows[at].tokens) for at in members}
            prompt = first.prompt_length
            text += first.tokens[max(0, prompt - most) : prompt] + _GAP
            others = [tokens for tokens in first.siblings if id(tokens) not in running and len(tokens) > prompt]
            for tokens in others[: max(0, _SIBLINGS - len(members))]:
                text += tokens[max(prompt - 1, len(tokens) - most) :] + _GAP
            for at in members:
                tokens, bounds[at, 1] = rows[at].tokens, len(text)
                text += tokens[max(prompt - 1, len(tokens) - most) :]
                offsets[at] = len(text) - len(tokens)
                text += _GAP * (reach + 1)
            bounds[members, ::2] = start, len(text)
        self._text[: len(text)].copy_(torch.frombuffer(text, dtype=torch.int32))
        self._bounds.copy_(torch.from_numpy(bounds))
        self._offsets.copy_(torch.from_numpy(offsets))

    def rehearse(self) -> None:
        """For `compile_ahead`."""
        self._ops.best_match(self._text, self._bounds, self._offsets[:, 0])

    def propose(self, tokens: torch.Tensor, positions: torch.Tensor, last: torch.Tensor) -> None:
        """Writes drafts into `tokens` and `positions`, going on from each row's first column.

        All are `[rows, width]`.
        """
        (rows, width), now = tokens.shape, positions[:, :1]
        places = torch.where(now >= 0, now + self._offsets[:rows], 0)
        sources = self._ops.best_match(self._text, self._bounds[:rows], places[:, 0])
        found = self._text[torch.cat([places, sources[:, None] + self._ahead[1:width]], 1)]
        later = now + self._ahead[:width]
        positions.copy_(later.masked_fill_((found.cummin(1).values < 0) | (later > last), -1))  # none from a gap on
        torch.clamp(found, min=0, out=tokens)

    def accept(
        self, drawn: torch.Tensor, goes_on: torch.Tensor, tokens: torch.Tensor, positions: torch.Tensor
    ) -> torch.Tensor:
        """Sets `positions` to -1 for the draws that followed a wrong guess. Returns each row's next position."""
        rows, width = tokens.shape
        is_right = goes_on[:, :-1] & (drawn[:, :-1] == tokens[:, 1:]) & (positions[:, 1:] >= 0)
        right = is_right.cumprod(1).sum(1, keepdim=True)
        following = torch.where(goes_on, positions + 1, -1).gather(1, right)
        is_void = positions.masked_fill_(self._ahead[:width] > right, -1) < 0
        places = (positions + self._offsets[:rows] + 1).masked_fill_(is_void, 0)
        self._text.scatter_(0, places.flatten(), drawn.int().masked_fill_(is_void, -1).flatten())
        return following
