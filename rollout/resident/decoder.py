"""The resident loop: schedule, prefill, run a burst of steps, collect."""

from array import array
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from rollout.config import Sampling
from rollout.errors import NonFiniteLogprob
from rollout.groups import Decoded, Group
from rollout.ranks.activity import activity
from rollout.resident.model import Model
from rollout.resident.pages import PagePool
from rollout.resident.prefill import prefill
from rollout.resident.scheduler import PagedRow, Scheduler
from rollout.resident.stepper import MAX_STEPS, Burst, Stepper
from rollout.resident.vision import Vision
from rollout.stops import StopStrings

MAX_RUNNING_ROWS = 1024  # a larger step is no cheaper for each row, so further rows wait
PAGE_SIZE, PREFILL_TOKENS = 64, 8192
_FIRST_STEPS = 16


class ResidentDecoder:
    name = "resident"

    def __init__(
        self, model: Model, tokenizer: Any, vision: Vision | None = None, prefill_tokens: int = PREFILL_TOKENS
    ) -> None:
        self._model, self._tokenizer, self.vision = model, tokenizer, vision
        self._max_rows, self._prefill_tokens = model.cache.slots, prefill_tokens
        self.longest_row = model.cache.pages * model.cache.page_size
        self._tiling = model.ops.tiling(model.heads, model.kv_heads, model.device)
        # A prefix's pages are of no use without the recurrent state at its end, which is not kept.
        self._pool = PagePool(model.cache.pages, model.cache.page_size, remembers=not model.cache.has_states)
        with torch.inference_mode(False):  # the first call may come in inference mode, and later ones outside it
            self._stepper = Stepper(model, self._tiling, self._max_rows)

    def clear_cache(self) -> None:
        self._pool.clear()

    @torch.no_grad()
    def decode(self, groups: Sequence[Group], sampling: Sampling) -> Decoded:
        device = self._model.device
        try:
            with torch.autocast(device.type, enabled=False), torch.accelerator.device_index(device.index):
                return self._decode(groups, sampling)
        except BaseException:
            self.clear_cache()  # pages are still held, and some may be findable but not yet computed
            raise
        finally:
            if self.vision:
                self.vision.forget()

    def _decode(self, groups: Sequence[Group], sampling: Sampling) -> Decoded:
        scheduler = Scheduler(self._pool, groups, self._max_rows)
        stops = StopStrings(self._tokenizer, sampling.stop)
        self._stepper.configure(sampling)
        prefilled, steps = 0, _FIRST_STEPS  # short at first, as an answer may be only a few tokens long
        while not scheduler.done:
            admission = scheduler.schedule(steps)
            prefilled += prefill(self._model, self.vision, admission, self._tiling, self._prefill_tokens)
            self._stepper.fill_slots(admission.rows)
            burst = self._stepper.run(scheduler.running, scheduler.common_prefixes(), steps)
            _collect(scheduler.running, burst, sampling, stops)
            scheduler.retire()
            activity.tick()
            # The host's look costs time for each row, and a long burst keeps finished rows in the batch.
            steps = min(2 * steps, MAX_STEPS, max(_FIRST_STEPS, len(scheduler.running)))
        # Each row's last prompt token went through the model with its first step.
        return Decoded({row.index: row.sample() for row in scheduler.rows}, prefilled + len(scheduler.rows))


def _collect(rows: Sequence[PagedRow], burst: Burst, sampling: Sampling, stops: StopStrings) -> None:
    """Give each row its draws, up to its first stop token or its limit."""
    steps = burst.tokens.shape[1]
    is_stop = np.isin(burst.tokens, sampling.stop_token_ids)
    stop_at = np.where(is_stop.any(1), is_stop.argmax(1) + 1, steps + 1)
    counts = np.minimum(stop_at, [min(steps, row.max_length - len(row.tokens)) for row in rows])
    for at, step in np.argwhere(~np.isfinite(burst.logprobs) & (np.arange(steps) < counts[:, None])).tolist():
        raise NonFiniteLogprob(rows[at].index, len(rows[at].logprobs) + step)
    tokens, logprobs = array("i", burst.tokens.astype(np.int32).tobytes()), array("f", burst.logprobs.tobytes())
    for at, (row, count, stopped) in enumerate(zip(rows, counts.tolist(), (counts == stop_at).tolist(), strict=True)):
        own = slice(at * steps, at * steps + count)
        row.extend(tokens[own], logprobs[own], row.share_of(burst.support, own.start, count, sampling), stopped, stops)
