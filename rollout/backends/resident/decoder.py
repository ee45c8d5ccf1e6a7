"""The resident loop: schedule, prefill, run a burst of steps, collect."""

from array import array
from collections.abc import Iterable, Sequence
from contextlib import nullcontext
from typing import Any

import numpy as np
import torch

from rollout.backends.resident.graphs import Graphs
from rollout.backends.resident.launching import on_device, short_turns, wait_for
from rollout.backends.resident.model import Model
from rollout.backends.resident.pages import PagePool
from rollout.backends.resident.prefill import prefill, rehearse_prefill
from rollout.backends.resident.prefill_graphs import PrefillGraphs
from rollout.backends.resident.scheduler import PagedRow, Scheduler, by_prompt, common_prefixes
from rollout.backends.resident.speculation.depth import Speculation
from rollout.backends.resident.stepper import MAX_STEPS, Burst, Stepper
from rollout.backends.resident.vision import Vision
from rollout.backends.resident.watch import WeightWatch
from rollout.backends.resident.windows import WindowedPool
from rollout.batching.groups import Decoder, Job
from rollout.batching.stops import StopStrings
from rollout.config import Sampling
from rollout.errors import NonFiniteLogprob
from rollout.ranks.activity import activity

PAGE_SIZE = 64
_FIRST_STEPS, _QUIET_BURSTS = 16, 8


class ResidentDecoder(Decoder):
    name = "resident"

    def __init__(
        self,
        model: Model,
        tokenizer: Any,
        vision: Vision | None,
        prefill_tokens: int,
        speculation: bool | str,
        graph_tokens: int = 0,
    ) -> None:
        """A chunk of a prefill has at most `prefill_tokens`, or `graph_tokens` if it runs as a CUDA graph."""
        self._model, self._tokenizer, self.vision = model, tokenizer, vision
        self._prefill_tokens, size = prefill_tokens, model.cache.size
        self._tiling = model.ops.tiling(model.heads, model.device)
        self.watch: WeightWatch | None = None
        # A prefix's pages are of no use without the recurrent state at its end, so the scheduler keeps both.
        remembers = not model.cache.has_states
        if size.window_pages:
            self._pool: PagePool = WindowedPool(size.pages, size.window_pages, model.window, size.page_size, remembers)
        else:
            self._pool = PagePool(size.pages, size.page_size, remembers)
        speculation = not model.cache.has_states and speculation  # a recurrent state cannot undo a wrong draft
        self._speculation = Speculation(speculation, model.step_cost, self._tiling.shared_rows)
        with torch.inference_mode(False):  # the first call may come in inference mode, and later ones outside it
            graphs = Graphs(model.device)
            self._stepper = Stepper(model, self._pool, self._tiling, graphs, bool(speculation))
            self._prefill_graphs = PrefillGraphs(model, graphs, self._tiling, graph_tokens) if graph_tokens else None
        self.reset()

    @property
    def steps_per_burst(self) -> int:
        return self._steps

    @torch.no_grad()
    def compile_ahead(self, sampling: Sampling, prefill_tokens: int, rows: Iterable[int]) -> None:
        """Compiles, side by side, the kernels of such a prefill and of steps of so many rows, before any job."""

        def rehearse() -> None:
            graphs = self._prefill_graphs
            rehearse_prefill(self._model, graphs.padded(prefill_tokens) if graphs else prefill_tokens)
            self._stepper.rehearse(sampling, rows)

        with on_device(self._model.device):
            self._model.ops.compile_ahead(rehearse, self._model.device)

    def reset(self) -> None:
        """Drops every job, and clears the prefix cache."""
        self._pool.clear()
        cache = self._model.cache
        keeps_states = cache.has_states and not cache.size.window_pages  # a kept state holds no window pages
        self._scheduler = Scheduler(self._pool, cache.size.slots, keeps_states)
        self._steps = _FIRST_STEPS
        self._bursts = self._last_arrival = 0
        self.forget_images()

    def forget_images(self) -> None:
        if self.vision:
            self.vision.forget()

    def add(self, job: Job) -> None:
        if self._scheduler.done:  # so that a call's rounding does not depend on the calls before it
            self._speculation.reset()
        self._scheduler.add(job, StopStrings(self._tokenizer, job.sampling.stop))
        self._steps = _FIRST_STEPS  # short at first: an answer may be a few tokens long, and more jobs may follow
        self._last_arrival = self._bursts

    def abort(self, job: Job) -> None:
        self._scheduler.abort(job)

    @torch.no_grad()
    def step(self) -> bool:
        scheduler, speculation = self._scheduler, self._speculation
        with self.watch.steady() if self.watch else nullcontext(), on_device(self._model.device), short_turns():
            admission = scheduler.schedule(reach := self._steps * speculation.width)
            graphs = self._prefill_graphs
            prefill(self._model, self.vision, admission, self._pool, self._tiling, self._prefill_tokens, graphs)
            self._stepper.fill_slots(admission.rows)
            # A graph draws with one set of settings, so rows with different ones take turns.
            kinds = list(dict.fromkeys(row.job.draws for row in scheduler.running))
            kind, self._bursts = kinds[self._bursts % len(kinds)], self._bursts + 1
            rows = by_prompt(row for row in scheduler.running if row.job.draws == kind)
            self._stepper.configure(rows[0].job)
            steps = speculation.choose(rows, common := common_prefixes(rows), self._steps)
            left = max(row.max_length - len(row.tokens) for row in rows)
            steps = min(steps, reach // speculation.width, speculation.steps_for(left))
            read_burst = self._stepper.start(rows, common, steps, speculation.width, max(_FIRST_STEPS, len(rows)))
        wait_for(self._model.device)  # the watch has looked at the weights while the device was busy
        with short_turns():
            burst = read_burst()
        speculation.observe(burst.kept)
        if self._stepper.routes:
            self._stepper.routes.collect(rows[0], burst.kept[0])
        _collect(rows, burst, rows[0].job.sampling)
        scheduler.retire()
        activity.tick()
        if scheduler.done:
            self.forget_images()
        # Each return to the host costs time, more so with many rows. But a long burst keeps a new job waiting.
        is_quiet = self._bursts - self._last_arrival >= _QUIET_BURSTS
        most = MAX_STEPS if is_quiet else max(_FIRST_STEPS, len(scheduler.running))
        self._steps = min(2 * self._steps, most, MAX_STEPS)
        return any(row.finish_reason for row in rows)


def _collect(rows: Sequence[PagedRow], burst: Burst, sampling: Sampling) -> None:
    """Give each row its draws."""
    counts, drafted = burst.kept.sum((1, 2)), (np.flatnonzero(burst.kept) % burst.kept.shape[2] > 0).tobytes()
    ends = counts.cumsum()
    for draw in np.flatnonzero(~np.isfinite(burst.logprobs)).tolist():
        at = int(np.searchsorted(ends, draw, "right"))
        raise NonFiniteLogprob(rows[at].index, len(rows[at].logprobs) + int(draw - ends[at] + counts[at]))
    has_stopped = np.isin(burst.tokens[ends - 1], sampling.stop_token_ids).tolist()
    tokens, logprobs = array("i", burst.tokens.astype(np.int32).tobytes()), array("f", burst.logprobs.tobytes())
    for row, end, count, stopped in zip(rows, ends.tolist(), counts.tolist(), has_stopped, strict=True):
        own, support = slice(end - count, end), row.share_of(burst.support, end - count, count, sampling)
        row.top_logprobs += burst.top_logprobs[own]
        row.extend(tokens[own], logprobs[own], support, stopped, drafted[own])
