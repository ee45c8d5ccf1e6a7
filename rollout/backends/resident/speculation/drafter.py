"""Guessing a row's next tokens. Its draws are kept as far as the guesses were right.

A draw's noise depends on seed and position alone. So the draw after a right guess is the very one that the next
step would have made, and no rejection sampler is needed.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rollout.backends.resident.queries import Queries, Text
from rollout.backends.resident.scheduler import PagedRow
from rollout.backends.resident.speculation.text import MAX_QUERIES, GroupText


class Drafter(ABC):
    """Only `load` runs on the host. The other methods are part of a step's graph."""

    def __init__(self, ops: Any, text: GroupText) -> None:
        self._ops, self._text = ops, text
        self.text = Text(text.tokens, text.places)

    @abstractmethod
    def load(self, rows: Sequence[PagedRow], reach: int) -> None:
        """Prepares a burst in which no row draws more than `reach` tokens."""

    @abstractmethod
    def propose(self, queries: Queries) -> None:
        """Writes the drafts, going on from each row's first column."""

    def rehearse(self, queries: Queries) -> None:  # noqa: B027
        """Launches the kernels that `compile_ahead` should have."""

    def remember(self, hidden: Tensor, lasts: Tensor) -> None:  # noqa: B027
        """Is given the step's hidden states, and the index of the one that gave each row's last kept draw."""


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

    def rehearse(self, queries: Queries) -> None:
        self.propose(queries)

    def propose(self, queries: Queries) -> None:
        rows, (text, places) = len(queries.tokens), self.text
        self._ops.write_drafts(text, self._ops.best_match(text, self._bounds[:rows], places[:rows]), queries)
