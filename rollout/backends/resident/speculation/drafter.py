"""Guessing a row's next tokens, and keeping the draws as far as the guesses were right.

A draw's noise depends on seed and position alone. So the draw after a right guess is the very one that the next
step would have made, and no rejection sampler is needed.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rollout.backends.resident.scheduler import PagedRow
from rollout.backends.resident.speculation.text import MAX_QUERIES, MAX_WIDTH, GroupText


class Drafter(ABC):
    """Only `load` runs on the host. The other methods are part of a step's graph, and take `[rows, width]`."""

    def __init__(self, ops: Any, text: GroupText) -> None:
        self._ops, self._text = ops, text
        self._ahead = torch.arange(MAX_WIDTH, device=text.tokens.device)

    @abstractmethod
    def load(self, rows: Sequence[PagedRow], reach: int) -> None:
        """Prepares a burst in which no row draws more than `reach` tokens."""

    @abstractmethod
    def propose(self, tokens: Tensor, positions: Tensor, last: Tensor, seeds: Tensor) -> None:
        """Writes drafts into `tokens` and `positions`, going on from each row's first column."""

    def rehearse(self) -> None:  # noqa: B027
        """Launches the kernels that `compile_ahead` should have."""

    def accept(self, drawn: Tensor, goes_on: Tensor, tokens: Tensor, positions: Tensor, hidden: Tensor) -> Tensor:
        """Sets `positions` to -1 for the draws that followed a wrong guess. Returns each row's next position."""
        is_right = goes_on[:, :-1] & (drawn[:, :-1] == tokens[:, 1:]) & (positions[:, 1:] >= 0)
        right = is_right.cumprod(1).sum(1, keepdim=True)
        following = torch.where(goes_on, positions + 1, -1).gather(1, right)
        self._text.append(drawn, positions.masked_fill_(self._ahead[: tokens.size(1)] > right, -1))
        self._remember(hidden, right)
        return following

    def _remember(self, hidden: Tensor, columns: Tensor) -> None:  # noqa: B027
        """Is given the step's hidden states, and the column of each row's last kept draw."""

    def _write(self, found: Tensor, tokens: Tensor, positions: Tensor, last: Tensor) -> None:
        """`found` has each row's last token and its drafts. Nothing counts from a -1 on."""
        later = positions[:, :1] + self._ahead[: tokens.size(1)]
        positions.copy_(later.masked_fill_((found.cummin(1).values < 0) | (later > last), -1))
        torch.clamp(found, min=0, out=tokens)


class NgramDrafter(Drafter):
    """Drafts what came next at the place in its group's text that best matches a row's last tokens."""

    def __init__(self, ops: Any, text: GroupText) -> None:
        super().__init__(ops, text)
        self._bounds = text.tokens.new_zeros(MAX_QUERIES, 3)  # as `best_match` takes them

    def load(self, rows: Sequence[PagedRow], reach: int) -> None:
        self._text.load(rows, reach)
        bounds = np.zeros(self._bounds.shape)
        for members, edges in self._text.groups:
            bounds[members, ::2], bounds[members, 1] = (edges[0], edges[-1]), edges[-1 - len(members) : -1]
        self._bounds.copy_(torch.from_numpy(bounds))

    def rehearse(self) -> None:
        self._ops.best_match(self._text.tokens, self._bounds, self._text.offsets[:, 0])

    def propose(self, tokens: Tensor, positions: Tensor, last: Tensor, seeds: Tensor) -> None:
        (rows, width), text = tokens.shape, self._text.tokens
        places = self._text.places(positions[:, :1])
        sources = self._ops.best_match(text, self._bounds[:rows], places[:, 0])
        self._write(text[torch.cat([places, sources[:, None] + self._ahead[1:width]], 1)], tokens, positions, last)
