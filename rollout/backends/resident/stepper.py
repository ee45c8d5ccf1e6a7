"""A burst of token steps. All its state is on the device, so the host only replays one graph for each step."""

import math
import weakref
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np
import torch

from rollout.backends.resident.batch import DrawInputs, ForwardBatch
from rollout.backends.resident.buffers import StepBuffer, StepInputs, padded, upload
from rollout.backends.resident.graphs import Graphs
from rollout.backends.resident.guide import Guide
from rollout.backends.resident.model import Model
from rollout.backends.resident.pages import PagePool
from rollout.backends.resident.prefill import page_tables
from rollout.backends.resident.queries import Queries, Record
from rollout.backends.resident.ranking import rank
from rollout.backends.resident.routes import RouteRecord
from rollout.backends.resident.scheduler import PagedRow
from rollout.backends.resident.segments import Tiling, plan_step
from rollout.backends.resident.speculation.drafter import MAX_QUERIES, Drafter, most_queries
from rollout.batching.groups import Job
from rollout.completion import TopLogprobs, as_top_logprobs
from rollout.config import MAX_TOP_LOGPROBS, Sampling, is_filtered
from rollout.support import Support, SupportTable, pack

MAX_STEPS = 64
_SUPPORT_DRAWS, _SUPPORT_WORDS = 16384, 80 << 20  # the most draws, and words, of bitmasks held in one burst


class Burst(NamedTuple):
    """What the rows drew in a burst. All but `kept` hold only the kept draws, row by row."""

    kept: np.ndarray  # [rows, steps, width]: false once a row has ended, and after a wrong draft
    tokens: np.ndarray
    logprobs: np.ndarray
    support: Support | None
    top_logprobs: TopLogprobs


def settings_of(sampling: Sampling) -> torch.Tensor:
    """Returns the settings as the sampling kernels read them: one tensor, in a fixed order."""
    scale, log_min_p = 1 / (sampling.temperature or 1), math.log(sampling.min_p) if sampling.min_p else -math.inf
    first, last = (-math.inf, log_min_p) if sampling.min_p_last else (log_min_p, -math.inf)
    return torch.tensor(
        [scale, sampling.repetition_penalty, first, sampling.top_k, sampling.top_p, last], dtype=torch.float32
    )


class Stepper:
    def __init__(self, model: Model, pool: PagePool, tiling: Tiling, graphs: Graphs, drafts: bool) -> None:
        self._model, self._pool, self._tiling, self._graphs = model, pool, tiling, graphs
        max_rows = model.cache.size.slots
        rows, words = padded(max_rows), -(-model.vocab_size // 32)
        size = padded(most_queries(max_rows) if drafts else max_rows)
        # A graph holds addresses, so each tensor that it touches is made once and then only written to.
        max_pages = rows * -(-model.max_length // pool.page_size)
        self._inputs = StepBuffer(tiling, size, max_pages, model.device)
        with torch.device(model.device):
            self._window_pages = None if pool.window_pages is None else torch.zeros(max_pages, dtype=torch.int32)
            self._record = Record.new(MAX_STEPS, size)
            self._logits = torch.empty(size, model.vocab_size, dtype=model.logits_dtype)
            self._settings = torch.zeros(6)
            self._is_no_stop = torch.ones(model.vocab_size, dtype=torch.bool)
            self._bias = torch.zeros(model.vocab_size)
            self._seen = torch.zeros(rows, words, dtype=torch.int32)
        self._shape = rows, words
        self.routes = RouteRecord(model.mixtures, MAX_STEPS, model.device) if model.mixtures else None
        self._drafter = Drafter(model.ops, model.device) if drafts else None
        self._job: Callable[[], Job | None] = lambda: None
        self._draws: str | None = None  # the settings that are on the device, as a job names them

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
    def _rankings(self) -> tuple[torch.Tensor, torch.Tensor]:
        """The logprobs and ids of each draw's likeliest tokens."""
        with torch.inference_mode(False):
            logprobs = self._record.logprobs.new_zeros(*self._record.logprobs.shape, MAX_TOP_LOGPROBS)
            return logprobs, torch.zeros_like(logprobs, dtype=torch.int32)

    @cached_property
    def _guide(self) -> Guide:
        with torch.inference_mode(False):
            return Guide(*self._shape, self._model.device)

    def configure(self, job: Job) -> None:
        sampling = job.sampling
        if self._draws != job.draws:  # these copies wait for the device
            self._draws = None
            self._settings.copy_(settings_of(sampling))
            self._is_no_stop.fill_(True)[list(sampling.stop_token_ids)] = False
            if bias := sampling.logit_bias:
                self._bias.zero_()[list(bias)] = self._bias.new_tensor(list(bias.values()))
            self._draws = job.draws
        if self._job() is not job:
            self._job, self._sampling, self._table = weakref.ref(job), sampling, SupportTable()

    def fill_slots(self, rows: Sequence[PagedRow]) -> None:
        """Set up the state that newly admitted rows keep on the device."""
        rows = [row for row in rows if row.job.sampling.repetition_penalty != 1]
        for at, row in enumerate(rows):
            if at == 0 or row.tokens != rows[at - 1].tokens:
                seen = torch.zeros_like(self._is_no_stop)
                seen[upload(np.asarray(row.tokens), seen.device)] = True
                bitmask = pack(seen)
            self._seen[row.slot] = bitmask

    def rehearse(self, sampling: Sampling, rows: Iterable[int]) -> None:
        """For `compile_ahead`: steps of so many rows, also with the one draft each that speculation tries first."""
        queries = {min(count, self._model.cache.size.slots) for count in rows}
        if self._drafter:
            queries |= {2 * count for count in queries if 2 * count <= MAX_QUERIES}
        ops, least = self._model.ops, padded(1)
        for size in set(map(padded, queries)):
            self._forward(size, 1)
            drawn, logprobs, _ = ops.draw(self._logits[:size], self._draw_inputs(sampling, size, None))
        ops.advance(drawn, logprobs, self._is_no_stop, self._queries(least, 1), self._record, None)
        if drafter := self._drafter:
            drafter.propose(self._queries(least, 2))
            ops.advance(drawn, logprobs, self._is_no_stop, self._queries(least, 2), self._record, drafter.text)

    def start(
        self, rows: Sequence[PagedRow], common: np.ndarray, steps: int, width: int, stride: int
    ) -> Callable[[], Burst]:
        """Starts up to `steps` steps, in each of which a row feeds in `width` tokens: its last one, and drafts.

        `common` is the length of the prefix that each row shares with the row before it. The host is free while the
        device works. After each `stride` steps, it stops if a row has ended. It returns a function that reads the
        draws.
        """
        sampling, size = self._sampling, padded(len(rows) * width)
        filtered, guided = is_filtered(sampling), any(row.matcher for row in rows)
        if guided or sampling.stop:  # only the host sees a stop string
            steps = min(steps, stride)
        if filtered or guided:
            steps = min(steps, len(self._support) // size)
        self._load(rows, common, steps, size, width)
        if self._drafter and width > 1:
            self._drafter.load(rows, steps * width)
        changes = bool(sampling.logit_bias), sampling.repetition_penalty != 1
        kind = size, sampling.temperature == 0, filtered, changes, sampling.top_logprobs
        forward = partial(self._forward, size, width)
        draw = partial(self._draw, size, width, self._guide.masks[:size] if guided else None)

        def step() -> None:
            forward()
            draw()

        def guided_draw(number: int) -> torch.Tensor:
            self._graphs.run(("draw", kind), draw, 1)
            return self._record.tokens[number]

        if guided:  # the masks arrive between the two halves, so each is a graph of its own
            guided_forward = partial(self._graphs.run, ("forward", size), forward, 1)
            self._guide.run(rows, steps, set(sampling.stop_token_ids), guided_forward, guided_draw)
        else:
            for done in range(0, steps, stride):
                if done and self._queries(size, width).positions[: len(rows), 0].min().item() < 0:
                    steps = done
                    break
                self._graphs.run(("step", kind, width), step, min(stride, steps - done))
        return partial(self._collect, len(rows), steps, width, filtered or guided)

    def _collect(self, rows: int, steps: int, width: int, has_support: bool) -> Burst:
        sampling, size = self._sampling, padded(rows * width)
        tokens, logprobs, positions = (part[:steps, :size].cpu().numpy().ravel() for part in self._record[1:])
        by_row = np.arange(steps * size).reshape(steps, size)[:, : rows * width].reshape(steps, -1, width)
        kept = positions[by_row := by_row.swapaxes(0, 1)] >= 0
        draws, support = by_row[kept], None
        if has_support:
            support = self._table.from_bitmasks(self._support[upload(draws, self._model.device)])
        top_logprobs = []
        if sampling.top_logprobs:
            rankings = (record[:steps, :size, : sampling.top_logprobs].flatten(0, 1).cpu() for record in self._rankings)
            top_logprobs = as_top_logprobs(*(record.numpy()[draws] for record in rankings))
        return Burst(kept, tokens[draws], logprobs[draws], support, top_logprobs)

    def _load(self, rows: Sequence[PagedRow], common: np.ndarray, steps: int, size: int, width: int) -> None:
        seeds, tokens, positions, last, slots, shifts = np.array(
            [(row.seed, row.tokens[-1], row.stored, row.max_length - 2, row.slot, row.shift) for row in rows]
        ).T
        pages, tables = page_tables(rows)
        lengths = np.minimum(positions + steps * width, last + 1)
        passed = None
        if self._window_pages is not None and self._pool.window_pages is not None:
            passed = np.array([row.passed for row in rows])
            self._window_pages[: len(pages)].copy_(upload(self._pool.window_pages[pages], self._model.device))
        plan = plan_step(common, lengths, tables, self._tiling, self._pool.page_size, width, passed)
        by_query = [np.repeat(part, width) for part in (seeds, tokens, positions, last, tables, slots, shifts)]
        self._inputs.load(size, StepInputs._make([*by_query, plan.partials, plan.segments, pages]))
        self._record.step.zero_()

    def _forward(self, size: int, width: int) -> None:
        inputs = self._inputs.views(size)
        if self._drafter and width > 1:
            self._drafter.propose(self._queries(size, width))
        batch = ForwardBatch(
            inputs.tokens, inputs.positions, inputs.tables, inputs.pages, inputs.segments, inputs.partials,
            self._tiling.capacity(size, width)[1], inputs.slots, shifts=inputs.shifts, window_pages=self._window_pages,
            router_scores=[],
        )  # fmt: skip
        self._model.forward(batch, self._logits[:size])
        if self.routes and batch.router_scores:
            self.routes.write(batch.router_scores, self._record.step)

    def _draw(self, size: int, width: int, masks: torch.Tensor | None) -> None:
        """Draw from the logits, record the draws, and move each row on or mark it finished."""
        ops, step, inputs = self._model.ops, self._record.step, self._draw_inputs(self._sampling, size, masks)
        count = self._sampling.top_logprobs
        seen_before = inputs.seen.index_select(0, inputs.slots) if count and inputs.seen is not None else None
        drawn, logprobs, support = ops.draw(self._logits[:size], inputs)
        if count:
            for record, values in zip(
                self._rankings, rank(self._logits[:size], inputs, seen_before, support), strict=True
            ):
                record[:, :size, :count].index_copy_(0, step, values[None].to(record.dtype))
        if support is not None:
            self._bitmasks(size).index_copy_(0, step, support[None])
        text = self._drafter.text if self._drafter and width > 1 else None
        ops.advance(drawn, logprobs, self._is_no_stop, self._queries(size, width), self._record, text)

    def _queries(self, size: int, width: int) -> Queries:
        inputs = self._inputs.views(size)
        parts = inputs.tokens, inputs.positions, inputs.last
        return Queries(*(part[: size // width * width].view(-1, width) for part in parts))

    def _draw_inputs(self, sampling: Sampling, size: int, masks: torch.Tensor | None) -> DrawInputs:
        inputs = self._inputs.views(size)
        bias = self._bias if sampling.logit_bias else None
        seen = self._seen if sampling.repetition_penalty != 1 else None
        return DrawInputs(sampling, self._settings, inputs.seeds, inputs.positions, inputs.slots, bias, seen, masks)

    def _bitmasks(self, size: int) -> torch.Tensor:
        return self._support[: len(self._support) // size * size].unflatten(0, (-1, size))
