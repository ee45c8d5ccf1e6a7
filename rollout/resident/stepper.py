"""A burst of token steps. All its state is on the device, so the host only replays one graph for each step."""

import math
import weakref
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np
import torch

from rollout.config import Sampling, is_filtered
from rollout.groups import Job
from rollout.resident.batch import DrawInputs, ForwardBatch
from rollout.resident.graphs import Graphs
from rollout.resident.guide import Guide
from rollout.resident.model import Model
from rollout.resident.prefill import page_tables, upload
from rollout.resident.scheduler import PagedRow
from rollout.resident.segments import COLUMNS, Tiling, plan_step
from rollout.support import Support, SupportTable, pack

MAX_STEPS = 64
_SUPPORT_DRAWS, _SUPPORT_WORDS = 16384, 80 << 20  # the most bitmasks that are held between two looks by the host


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
                sum(self._layout(size)) + size * -(-model.max_length // model.cache.page_size), dtype=torch.int32
            )
            self._step = torch.zeros(1, dtype=torch.long)
            self._tokens = torch.zeros(MAX_STEPS, size, dtype=torch.long)
            self._logprobs = torch.zeros(MAX_STEPS, size)
            self._logits = torch.empty(size, model.vocab_size, dtype=model.logits_dtype)
            self._settings = torch.zeros(5)
            self._goes_on = torch.ones(model.vocab_size, dtype=torch.bool)
            self._bias = torch.zeros(model.vocab_size)
            self._seen = torch.zeros(size, words, dtype=torch.int32)
        self._shape = size, words
        self._job: Callable[[], Job | None] = lambda: None  # whose settings are on the device

    @cached_property
    def _support(self) -> torch.Tensor:
        size, words = self._shape
        with torch.inference_mode(False):
            return torch.zeros(
                min(size * MAX_STEPS, _SUPPORT_DRAWS, _SUPPORT_WORDS // words),
                words,
                dtype=torch.int32,
                device=self._model.device,
            )

    @cached_property
    def _guide(self) -> Guide:
        with torch.inference_mode(False):
            return Guide(*self._shape, self._model.device)

    def configure(self, job: Job) -> None:
        if self._job() is job:
            return
        self._job, sampling = lambda: None, job.sampling
        self._sampling, self._table = sampling, SupportTable()
        self._settings.copy_(settings_of(sampling))
        self._goes_on.fill_(True)[list(sampling.stop_token_ids)] = False
        if sampling.logit_bias:
            self._bias.zero_()[list(sampling.logit_bias)] = self._bias.new_tensor(list(sampling.logit_bias.values()))
        self._job = weakref.ref(job)

    def fill_slots(self, rows: Sequence[PagedRow]) -> None:
        """Set up the state that newly admitted rows keep on the device."""
        rows = [row for row in rows if row.job.sampling.repetition_penalty != 1]
        for at, row in enumerate(rows):
            if at == 0 or row.tokens != rows[at - 1].tokens:
                seen = torch.zeros_like(self._goes_on)
                seen[upload(np.asarray(row.tokens), seen.device)] = True
                bitmask = pack(seen)
            self._seen[row.slot] = bitmask

    def run(self, rows: Sequence[PagedRow], common: np.ndarray, steps: int) -> Burst:
        """Up to `steps` steps. `common` is each row's prefix in common with the row before it."""
        sampling, size = self._sampling, padded(len(rows))
        filtered, guided = is_filtered(sampling), any(row.matcher for row in rows)
        steps = min(steps, max(row.max_length - len(row.tokens) for row in rows))
        if filtered or guided:
            steps = min(steps, len(self._support) // size)
        self._load(rows, common, steps, size)
        kind = size, sampling.temperature == 0, filtered, bool(sampling.logit_bias), sampling.repetition_penalty != 1
        forward, draw = (
            partial(self._forward, size),
            partial(self._draw, size, self._guide.masks[:size] if guided else None),
        )

        def step() -> None:
            forward()
            draw()

        def guided_draw(number: int) -> torch.Tensor:
            self._graphs.run(("draw", kind), draw, 1)
            return self._tokens[number]

        if guided:  # the masks arrive between the two halves, so each is a graph of its own
            guided_forward = partial(self._graphs.run, ("forward", size), forward, 1)
            self._guide.run(rows, steps, set(sampling.stop_token_ids), guided_forward, guided_draw)
        else:
            self._graphs.run(("step", kind), step, steps)
        tokens, logprobs = (drawn[:steps, : len(rows)].cpu().numpy().T for drawn in (self._tokens, self._logprobs))
        support = None
        if filtered or guided:
            by_step = self._table.from_bitmasks(self._bitmasks(size)[:steps].flatten(0, 1))
            support = Support.join(by_step[at::size] for at in range(len(rows)))
        return Burst(tokens, logprobs, support)

    def _parts(self, size: int) -> Sequence[torch.Tensor]:
        return self._plan.tensor_split(np.cumsum(self._layout(size)).tolist())

    def _forward(self, size: int) -> None:
        _, tokens, positions, _, tables, slots, shifts, partials, segments, pages = self._parts(size)
        _, partial_count = self._tiling.capacity(size)
        batch = ForwardBatch(
            tokens, positions, tables, pages, segments.view(-1, COLUMNS), partials.view(-1, 2), partial_count
        )
        self._model.forward(batch._replace(slots=slots, shifts=shifts), self._logits[:size])

    def _draw(self, size: int, masks: torch.Tensor | None) -> None:
        """Draw from the logits, record the draws, and move each row on or mark it finished."""
        seeds, tokens, positions, last, _, slots, *_ = self._parts(size)
        bias = self._bias if self._sampling.logit_bias else None
        seen = self._seen if self._sampling.repetition_penalty != 1 else None
        inputs = DrawInputs(self._sampling, self._settings, seeds.view(torch.long), positions, slots, bias, seen, masks)
        drawn, logprobs, support = self._model.ops.draw(self._logits[:size], inputs)

        self._tokens[:, :size].index_copy_(0, self._step, drawn[None])
        self._logprobs[:, :size].index_copy_(0, self._step, logprobs[None])
        if support is not None:
            self._bitmasks(size).index_copy_(0, self._step, support[None])
        self._step += 1
        tokens.copy_(drawn)
        live = (positions >= 0) & (positions < last) & self._goes_on[drawn]
        positions.add_(2).mul_(live).sub_(1)  # the next position, or -1

    def _layout(self, size: int) -> list[int]:
        """The sizes of the parts of the plan, in the order that `_load` writes them. The page numbers take the rest."""
        segments = -(-self._tiling.capacity(size)[0] // 2) * 2  # even, so that every part starts on 16 bytes
        return [2 * size, *[size] * 6, 2 * size, COLUMNS * segments]

    def _load(self, rows: Sequence[PagedRow], common: np.ndarray, steps: int, size: int) -> None:
        """Send the whole plan in one copy."""
        seeds, tokens, positions, last, slots, shifts = np.array(
            [(row.seed, row.tokens[-1], row.stored, row.max_length - 2, row.slot, row.shift) for row in rows]
        ).T.copy()
        pages, tables = page_tables(rows)
        plan = plan_step(
            common, np.minimum(positions + steps, last + 1), tables, self._tiling, self._model.cache.page_size
        )
        parts = [seeds.view(np.int32), tokens, positions, last, tables, slots, shifts, plan.partials, plan.segments]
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
