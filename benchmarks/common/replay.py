"""Recorded hits and misses, forced on a model with random weights, whose own drafts are never right.

The drafter and the model do all their work. Only the outcome is replaced, so a time measured here is a projection.
"""

import json
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from rollout.backends.resident.batch import DrawInputs
from rollout.backends.resident.decoder import ResidentDecoder
from rollout.backends.resident.queries import Queries
from rollout.backends.resident.speculation.drafter import MAX_WIDTH, Drafter

HITS = Path(__file__).parents[1] / "results/drafts/hits.json"


def replaying(decoder: ResidentDecoder, hits: list[str] | None = None) -> ResidentDecoder:
    """`decoder` is new, and has a model object of its own. It must sample at temperature 1, with no filter."""
    model, digits = decoder._model, "".join(hits or json.loads(HITS.read_text()))
    decoder._stepper._drafter = drafter = _Replay(model.ops, model.device, digits)
    model.ops = SimpleNamespace(**vars(model.ops) | {"draw": drafter.draw})
    return decoder


class _Replay(Drafter):
    def __init__(self, ops: Any, device: torch.device, digits: str) -> None:
        super().__init__(ops, device)
        self._hits = torch.tensor(list(map(int, digits)), device=device)
        self._ahead = torch.arange(MAX_WIDTH, device=device)
        self._drafts: Tensor | None = None

    def propose(self, queries: Queries) -> None:
        super().propose(queries)
        tokens, positions, last = queries
        now = positions[:, :1]
        later = now + self._ahead[: tokens.size(1)]
        positions.copy_(later.masked_fill_((now < 0) | (later > last), -1))  # also where nothing matched
        self._drafts = tokens[:, 1:]

    def draw(self, logits: Tensor, inputs: DrawInputs) -> tuple[Tensor, Tensor, Any]:
        """A hit becomes the drafted token, with that token's logprob. Each row reads the record from its own place."""
        drawn, logprobs, support = self._ops.draw(logits, inputs)
        if self._drafts is None:
            return drawn, logprobs, support
        drafts, self._drafts = self._drafts, None
        rows, width = len(drafts), drafts.size(1) + 1
        firsts, forced = slice(0, rows * width, width), drawn.clone()
        hits = self._hits[(inputs.seeds[firsts] + inputs.positions[firsts]) % len(self._hits)]
        checked = forced[: rows * width].view(rows, width)[:, :-1]
        checked.copy_(torch.where(self._ahead[: width - 1] < hits[:, None], drafts, checked))
        scores = logits.gather(1, torch.stack([forced, drawn], 1)).float()
        return forced, logprobs + scores[:, 0] - scores[:, 1], support
