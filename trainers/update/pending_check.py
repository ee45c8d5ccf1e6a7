"""Checking a rollout by the logprobs that the update computes for it anyway, which saves a forward pass.

The check is settled before the optimizer steps. If those logprobs are missing or differ, the policy scores rows again,
as it does for any other rollout.
"""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
from torch import Tensor

from rollout.model.check import MOST_ROWS, Draw, ScoredDraw
from trainers.compat.batches import MicroBatch, padded
from trainers.packed.packing import Rows

Check = Callable[[list[Draw], list[ScoredDraw]], None]


class PendingCheck:
    def __init__(self) -> None:
        self.clear()

    def clear(self) -> None:
        self._check: Check | None = None
        self._draws: list[Draw] = []
        self._rows: list[tuple[MicroBatch, Tensor, int]] = []

    def add(self, draws: list[Draw], check: Check) -> None:
        """Several rollouts may come before a pass, all from the same weights."""
        self._check = check
        for draw in draws:  # a `rollout_func` may pass a completion's own list on to the rewards, which may change it
            completion = replace(draw.completion, token_ids=draw.completion.token_ids[:])
            self._draws.append(draw._replace(completion=completion))

    def note_pass(self, rows: MicroBatch, logprobs: Tensor) -> None:
        if self._check:
            self._rows += [(rows, logprobs.detach(), row) for row in range(len(logprobs))]

    def settle(self, is_due: bool) -> None:
        """Runs the check if a pass has been noted, or if it `is_due`."""
        if (check := self._check) and (self._rows or is_due):
            draws, scored = self._draws, self._scored()
            self.clear()
            check(draws, scored)

    def _scored(self) -> list[ScoredDraw]:
        """Of rows from all over the passes, those that are just one draw."""
        scored = []
        for at in np.linspace(0, len(self._rows) - 1, min(MOST_ROWS, len(self._rows)), dtype=int):
            batch, logprobs, row = self._rows[at]
            ids, mask, width = padded(batch)
            own = Rows.of(ids[row, None], mask[row, None], width)
            prompt, tokens = own.prompts[0].tolist(), own.ids[0, -width:][own.mask[0, -width:]].tolist()
            same = [draw for draw in self._draws if draw.completion.token_ids == tokens]
            same = [draw for draw in same if draw.completion.prompt_token_ids == prompt]
            # Equal tokens have other logprobs after another image, or under another constraint.
            kinds = {(one.images and one.images.digest, one.constraint) for _, one, *_ in same}
            if tokens and len(kinds) == 1:
                scored.append((same[0], logprobs[row, : len(tokens)].cpu()))
        return scored
