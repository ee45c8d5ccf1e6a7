"""Each group's text on the device, from which drafts are guessed."""

from array import array
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch

from rollout.backends.resident.scheduler import PagedRow
from rollout.backends.resident.speculation.match import CONTEXT

MAX_QUERIES, MAX_WIDTH = 256, 8  # the most queries in a step with drafts: of all rows together, and of one row
SIBLINGS = 16  # finished rows are added to a group's text until it has this many rows
_CAPACITY, _LONGEST_STRETCH = 1 << 22, 8192  # tokens of text: in all, and of one prompt or completion
_GAP = array("i", [-1])  # matches nothing


def most_queries(rows: int) -> int:
    """Returns the most queries that a step with up to `rows` rows can have, drafts included."""
    return max(rows, min(rows * MAX_WIDTH, MAX_QUERIES))


class Stretches(NamedTuple):
    """Where a group's prompt and completions are in the text."""

    rows: list[int]  # the indices of its running rows, whose completions are the last stretches
    edges: list[int]  # where each stretch starts, and where the last one ends


class GroupText:
    """A group's text is its prompt and then each row's completion, with a gap after each.

    A running row writes its draws into its gap. A completion's stretch starts with the prompt's last token.
    """

    def __init__(self, device: torch.device) -> None:
        self.tokens = torch.full((_CAPACITY,), -1, dtype=torch.int32, device=device)
        self.places = torch.zeros(MAX_QUERIES, dtype=torch.long, device=device)  # as `Text` has them
        self.groups: list[Stretches] = []
        self.length = 0

    def load(self, rows: Sequence[PagedRow], reach: int) -> None:
        """Uploads the groups' text for a burst in which no row draws more than `reach` tokens."""
        groups: dict[int, list[int]] = {}
        for at, row in enumerate(rows):
            groups.setdefault(id(row.siblings), []).append(at)
        stretches = len(rows) + SIBLINGS * len(groups)
        most = min(_LONGEST_STRETCH, _CAPACITY // (stretches + 1) - reach - MAX_WIDTH)
        text, places, self.groups = _GAP * CONTEXT, np.zeros(MAX_QUERIES, np.int64), []
        for members in groups.values():
            first, edges, running = rows[members[0]], [len(text)], {id(rows[at].tokens) for at in members}
            prompt = first.prompt_length
            text += first.tokens[max(0, prompt - most) : prompt] + _GAP
            others = [tokens for tokens in first.siblings if id(tokens) not in running and len(tokens) > prompt]
            for tokens in others[: max(0, SIBLINGS - len(members))]:
                edges.append(len(text))
                text += tokens[max(prompt - 1, len(tokens) - most) :] + _GAP
            for at in members:
                edges.append(len(text))
                tokens = rows[at].tokens
                text += tokens[max(prompt - 1, len(tokens) - most) :]
                places[at] = len(text) - 1
                text += _GAP * (reach + 1)
            self.groups.append(Stretches(members, [*edges, len(text)]))
        self.length = len(text)
        self.tokens[: len(text)].copy_(torch.frombuffer(text, dtype=torch.int32))
        self.places.copy_(torch.from_numpy(places))
