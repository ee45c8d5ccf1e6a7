"""Recorded hits and misses, forced on a model with random weights, whose own drafts are never right.

The drafter and the model do all their work. Only the outcome is replaced, so a time measured here is a projection.
"""

import json
from collections.abc import Callable
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from rollout.backends.resident.batch import DrawInputs
from rollout.backends.resident.decoder import ResidentDecoder
from rollout.backends.resident.queries import Queries
from rollout.backends.resident.speculation.text import MAX_WIDTH

HITS = Path(__file__).parents[1] / "results/drafts/hits.json"
_RECORDS = {"ngrams": HITS, "head": HITS.with_name("head-hits.json")}


def replaying(decoder: ResidentDecoder, hits: list[str] | None = None) -> ResidentDecoder:
    """`decoder` is new, and has a model object of its own. It must sample at temperature 1, with no filter.

    Each drafter gets its own record, unless `hits` are given for all.
    """
    model = decoder._model
    replay = _Replay(model.ops, model.device)
    for name, drafter in decoder._stepper._drafters.items():
        digits = "".join(hits or json.loads(_RECORDS[name].read_text()))
        record = torch.tensor(list(map(int, digits)), device=model.device)
        vars(drafter)["propose"] = partial(replay.propose, drafter.propose, record)
    model.ops = SimpleNamespace(**vars(model.ops) | {"draw": replay.draw})
    return decoder


class _Replay:
    def __init__(self, ops: Any, device: torch.device) -> None:
        self._ops, self._ahead = ops, torch.arange(MAX_WIDTH, device=device)
        self._proposed: tuple[Tensor, Tensor] | None = None

    def propose(self, real: Callable[[Queries], None], record: Tensor, queries: Queries) -> None:
        real(queries)
        _, tokens, positions, last = queries
        now = positions[:, :1]
        later = now + self._ahead[: tokens.size(1)]
        positions.copy_(later.masked_fill_((now < 0) | (later > last), -1))  # also where nothing matched
        self._proposed = tokens[:, 1:], record

    def draw(self, logits: Tensor, inputs: DrawInputs) -> tuple[Tensor, Tensor, Any]:
        """A hit becomes the drafted token, with that token's logprob. Each row reads the record from its own place."""
        drawn, logprobs, support = self._ops.draw(logits, inputs)
        if self._proposed is None:
            return drawn, logprobs, support
        (drafts, record), self._proposed = self._proposed, None
        rows, width = len(drafts), drafts.size(1) + 1
        firsts, forced = slice(0, rows * width, width), drawn.clone()
        hits = record[(inputs.seeds[firsts] + inputs.positions[firsts]) % len(record)]
        checked = forced[: rows * width].view(rows, width)[:, :-1]
        checked.copy_(torch.where(self._ahead[: width - 1] < hits[:, None], drafts, checked))
        scores = logits.gather(1, torch.stack([forced, drawn], 1)).float()
        return forced, logprobs + scores[:, 0] - scores[:, 1], support
