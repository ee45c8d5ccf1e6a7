"""Guessing a row's next tokens from the text of its group. Its draws are kept as far as the guesses were right.

A draw's noise depends on seed and position alone. So the draw after a right guess is the very one that the next
step would have made, and no rejection sampler is needed.
"""

from array import array
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from rollout.backends.resident.buffers import upload
from rollout.backends.resident.queries import Queries, Text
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
            tokens = torch.full((_CAPACITY,), -1, dtype=torch.int32)
            self.text = Text(tokens, torch.zeros(MAX_QUERIES, dtype=torch.long))
            self._bounds = torch.zeros(MAX_QUERIES, 3, dtype=torch.int32)  # as `best_match` takes them

    def load(self, rows: Sequence[PagedRow], reach: int) -> None:
        """Uploads the groups' text for a burst in which no row draws more than `reach` tokens."""
        groups: dict[int, list[int]] = {}
        for at, row in enumerate(rows):
            groups.setdefault(id(row.siblings), []).append(at)
        stretches = len(rows) + _SIBLINGS * len(groups)
        most = min(_LONGEST_STRETCH, _CAPACITY // (stretches + 1) - reach - MAX_WIDTH)
        text, bounds, places = _GAP * CONTEXT, np.zeros((MAX_QUERIES, 3)), np.zeros(MAX_QUERIES)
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
                places[at] = len(text) - 1
                text += _GAP * (reach + 1)
            bounds[members, ::2] = start, len(text)
        device = self._bounds.device
        self.text.tokens[: len(text)].copy_(upload(np.frombuffer(text, np.int32), device))
        self.text.places.copy_(upload(places, device))
        self._bounds.copy_(upload(bounds, device))

    def propose(self, queries: Queries) -> None:
        """Drafts what came next where the text best matches each row's last tokens. It is part of a step's graph."""
        rows, (text, places) = len(queries.tokens), self.text
        self._ops.write_drafts(text, self._ops.best_match(text, self._bounds[:rows], places[:rows]), queries)
