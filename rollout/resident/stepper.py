"""A burst of token steps. All its state is on the device, so the host only replays one graph for each step."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch

from rollout.config import Sampling, is_filtered
from rollout.resident.batch import Batch, DrawInputs
from rollout.resident.graphs import Graphs
from rollout.resident.model import Model
from rollout.resident.prefill import page_tables, upload
from rollout.resident.scheduler import PagedRow
from rollout.resident.segments import COLUMNS, Tiling, plan_step
from rollout.support import Support, pack

MAX_STEPS = 64
_SUPPORT_DRAWS = 4096  # how many bitmasks are held between two looks by the host


class Burst(NamedTuple):
    """What each row drew. Entries after a row's last draw mean nothing."""

    tokens: np.ndarray  # [rows, steps]
    logprobs: np.ndarray
    support: Support | None  # of `rows * steps` draws, row by row


def padded(rows: int) -> int:
    """The batch size whose graph serves `rows` rows. Matrix products cost nearly the same within each band."""
    band = 16 if rows <= 32 else 32 if rows <= 256 else 64
    return -(-rows // band) * band


def settings_of(sampling: Sampling) -> torch.Tensor:
    """The numbers that the sampling kernels read, in their order."""
    scale, log_min_p = 1 / (sampling.temperature or 1), math.log(sampling.min_p) if sampling.min_p else -math.inf
    return torch.tensor(
        [scale, sampling.repetition_penalty, log_min_p, sampling.top_k, sampling.top_p], dtype=torch.float32
    )


class Stepper:
    def __init__(self, model: Model, tiling: Tiling, max_rows: int) -> None:
        self._model, self._tiling, self._graphs = model, tiling, Graphs(model.device)
        size, words = padded(max_rows), -(-model.vocab_size // 32)
        # A graph holds addresses, so each tensor that it touches is made once and then only written to.
        with torch.device(model.device):
            self._plan = torch.zeros(
                sum(self._layout(size)) + size * -(-model.max_length // model.page_size), dtype=torch.int32
            )
            self._step = torch.zeros(1, dtype=torch.long)
            self._tokens = torch.zeros(MAX_STEPS, size, dtype=torch.long)
            self._logprobs = torch.zeros(MAX_STEPS, size)
            self._logits = torch.empty(size, model.vocab_size, dtype=model.logits_dtype)
            self._settings = torch.zeros(5)
            self._goes_on = torch.ones(model.vocab_size, dtype=torch.bool)
            self._bias = torch.zeros(model.vocab_size)
            self._seen = torch.zeros(size, words, dtype=torch.int32)
            self._support = torch.zeros(max(size, _SUPPORT_DRAWS), words, dtype=torch.int32)

    def configure(self, sampling: Sampling) -> None:
        self._sampling = sampling
        self._settings.copy_(settings_of(sampling))
        self._goes_on.fill_(True)[list(sampling.stop_token_ids)] = False
        if sampling.logit_bias:
            self._bias.zero_()[list(sampling.logit_bias)] = self._bias.new_tensor(list(sampling.logit_bias.values()))

    def seat(self, rows: Sequence[PagedRow]) -> None:
        """Set up the state that newly admitted rows keep on the device."""
        if self._sampling.repetition_penalty != 1:
            for at, row in enumerate(rows):
                if at == 0 or row.tokens != rows[at - 1].tokens:
                    seen = torch.zeros_like(self._goes_on)
                    seen[upload(np.asarray(row.tokens), seen.device)] = True
                    bitmask = pack(seen)
                self._seen[row.seat] = bitmask

    def run(self, rows: Sequence[PagedRow], common: np.ndarray, steps: int) -> Burst:
        """Up to `steps` steps. `common` is each row's prefix in common with the row before it."""
        sampling, size = self._sampling, padded(len(rows))
        filtered = is_filtered(sampling)
        steps = min(steps, max(row.max_length - len(row.tokens) for row in rows))
        if filtered:
            steps = min(steps, len(self._support) // size)
        self._load(rows, common, steps, size)
        kind = sampling.temperature == 0, filtered, bool(sampling.logit_bias), sampling.repetition_penalty != 1
        self._graphs.run((size, kind), lambda: self._advance(size), steps)
        tokens, logprobs = (drawn[:steps, : len(rows)].cpu().numpy().T for drawn in (self._tokens, self._logprobs))
        support = None
        if filtered:
            support = Support.from_bitmasks(self._bitmasks(size)[:steps, : len(rows)].transpose(0, 1).flatten(0, 1))
        return Burst(tokens, logprobs, support)

    def _advance(self, size: int) -> None:
        """One token step. This is what a graph holds."""
        model, sampling = self._model, self._sampling
        parts = self._plan.tensor_split(np.cumsum(self._layout(size)).tolist())
        seeds, tokens, positions, last, tables, seats, partials, segments, pages = parts
        _, partial_count = self._tiling.capacity(size)
        batch = Batch(tokens, positions, tables, pages, segments.view(-1, COLUMNS), partials.view(-1, 2), partial_count)
        model.forward(batch, self._logits[:size])
        bias = self._bias if sampling.logit_bias else None
        seen = self._seen if sampling.repetition_penalty != 1 else None
        inputs = DrawInputs(sampling, self._settings, seeds.view(torch.long), positions, seats, bias, seen)
        drawn, logprobs, support = model.ops.draw(self._logits[:size], inputs)

        self._tokens[:, :size].index_copy_(0, self._step, drawn[None])
        self._logprobs[:, :size].index_copy_(0, self._step, logprobs[None])
        if support is not None:
            self._bitmasks(size).index_copy_(0, self._step, support[None])
        self._step += 1
        tokens.copy_(drawn)
        live = (positions >= 0) & (positions < last) & self._goes_on[drawn]
        positions.add_(2).mul_(live).sub_(1)  # the next position, or -1

    def _layout(self, size: int) -> list[int]:
        """The sizes of the parts of the plan, as `_advance` names them. The page numbers take the rest."""
        segments = -(-self._tiling.capacity(size)[0] // 2) * 2  # even, so that every part starts on 16 bytes
        return [2 * size, size, size, size, size, size, 2 * size, COLUMNS * segments]

    def _load(self, rows: Sequence[PagedRow], common: np.ndarray, steps: int, size: int) -> None:
        """Send the whole plan in one copy."""
        seeds, tokens, positions, last, seats = np.array(
            [(row.seed, row.tokens[-1], row.stored, row.max_length - 2, row.seat) for row in rows]
        ).T.copy()
        pages, tables = page_tables(rows)
        plan = plan_step(common, np.minimum(positions + steps, last + 1), tables, self._tiling, self._model.page_size)
        parts = [seeds.view(np.int32), tokens, positions, last, tables, seats, plan.partials, plan.segments]
        fixed = [
            np.full(entries, -(part is positions)) for part, entries in zip(parts, self._layout(size), strict=True)
        ]
        for room, part in zip(fixed, parts, strict=True):
            room[: part.size] = part.ravel()
        whole = np.concatenate([*fixed, pages], dtype=np.int32)
        self._plan[: len(whole)].copy_(torch.from_numpy(whole))
        self._step.zero_()

    def _bitmasks(self, size: int) -> torch.Tensor:
        return self._support[: len(self._support) // size * size].unflatten(0, (-1, size))
