"""`reward_timeout` and `reward_retries`: a reward or an agent that fails costs its own rows, and not the run."""

import asyncio
import logging
import math
import signal
import threading
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import groupby
from typing import Any

import torch
from accelerate.utils import gather
from trl.trainer.utils import is_async_callable

from rollout.errors import RolloutError
from trainers.compat.batches import MicroBatch, loss_mask
from trainers.metrics import Metrics

logger = logging.getLogger(__name__)

FAILED = -math.inf
"""The score of a row that has failed, on its way through TRL's gathering of all ranks' scores."""
CURE = "In GRPO, `reward_retries` or `reward_timeout` lets a run go on without the rows that fail."
# A run ends when so many batches in a row have failed whole: from its start, which is a mistake, or later, an outage.
_LOST_AT_START, _LOST_LATER = 2, 10
_SHOWN_FRAMES = 4


class RowsFailed(Exception):
    """A reward function raises it to fail only some rows. `scores` has an exception for each of those."""

    def __init__(self, scores: list[Any]) -> None:
        errors = [score for score in scores if isinstance(score, Exception)]
        super().__init__(f"{len(errors)} of {len(scores)} rows could not be scored. The first: {errors[0]!r}. {CURE}")
        self.scores = scores


class Failures:
    """A run's settings for them, and which kinds it has already logged."""

    def __init__(self, args: Any) -> None:
        self.timeout: float | None = getattr(args, "reward_timeout", None)
        retries = getattr(args, "reward_retries", None)
        self.are_tolerated = self.timeout is not None or retries is not None
        self.attempts = 1 + (retries or 0)
        self._rank, self._logged = args.process_index, set[tuple[str, type]]()
        self._last_error = ""
        self._lost_batches, self._most_lost = 0, _LOST_AT_START

    def note(self, name: str, error: Exception) -> None:
        """Logs the first error of each type that a function raises. The sampler's own failure is raised again."""
        if own := next((cause for cause in _causes(error) if isinstance(cause, RolloutError)), None):
            raise own
        cause = _causes(error)[-1]
        self._last_error = f"{type(error).__name__}: {error}"
        if (kind := (name, type(cause))) not in self._logged:
            self._logged.add(kind)
            frames = "".join(traceback.format_tb(cause.__traceback__, -_SHOWN_FRAMES))
            text = "`%s` has failed, and the run goes on. `rewards/%s/failed_share` counts rows that fail every retry."
            logger.warning(f"{text}\n%s%s", name, name, frames, self._last_error)

    def check_progress(self, scores: torch.Tensor, names: list[str]) -> None:
        """Takes all ranks' `[rows, functions]`, and raises on all of them if batch after batch has no row left."""
        failed = scores == FAILED
        if not failed.any(1).all():
            self._lost_batches, self._most_lost = 0, _LOST_LATER
            return
        self._lost_batches += 1
        if self._lost_batches >= self._most_lost:
            name = names[int(failed.sum(0).argmax())]
            raise ValueError(
                f"`{name}` keeps failing, so the last {self._lost_batches} batches had no row with a reward. "
                f"The last error: {self._last_error or 'it was on another rank.'}"
            )

    async def in_time(self, awaitable: Any) -> Any:
        """Returns its result, or raises `TimeoutError`."""
        try:
            async with asyncio.timeout(self.timeout) as deadline:
                return await awaitable
        except TimeoutError as error:
            if deadline.expired():
                raise self._timed_out() from error
            raise
        except asyncio.CancelledError as error:
            if (task := asyncio.current_task()) and task.cancelling():
                raise
            raise RuntimeError("Something that it was waiting for was cancelled.") from error

    def guard(self, function: Any, name: str, group_size: int) -> Any:
        """Returns a reward function that gives `FAILED` for the rows on which `function` keeps failing."""
        if isinstance(function, torch.nn.Module):
            return function
        start = partial(_Scoring, self.attempts, partial(self.note, name), group_size, self._rank)

        def guarded(**arguments: Any) -> list[Any]:
            scoring = start(arguments)
            while scoring.pending:
                with scoring.attempt(*scoring.pending.pop(0)) as (own, keep), self._interrupting():
                    keep(function(**own))
            return scoring.finish()

        async def guarded_async(**arguments: Any) -> list[Any]:
            async def attempt(rows: range, left: int) -> None:
                with scoring.attempt(rows, left) as (own, keep):
                    keep(await self.in_time(function(**own)))

            scoring = start(arguments)
            while pending := scoring.pending:
                scoring.pending = []
                await asyncio.gather(*(attempt(*one) for one in pending))
            return scoring.finish()

        if is_async_callable(function):
            return guarded_async
        if self.timeout and threading.current_thread() is not threading.main_thread():
            raise ValueError(
                f"`reward_timeout` can stop `{name}` only on the main thread. Train there, or make the function async."
            )
        return guarded

    @contextmanager
    def _interrupting(self) -> Iterator[None]:
        """Stops the block as Ctrl-C would. A thread could only be left running, and math-verify needs SIGALRM."""
        if not self.timeout:
            yield
            return
        has_ended, thread = threading.Event(), threading.get_ident()

        def interrupt(*_: Any) -> None:
            if not has_ended.is_set():
                raise _Overdue

        def watch() -> None:
            seconds = self.timeout
            while not has_ended.wait(seconds):
                signal.pthread_kill(thread, signal.SIGRTMAX)
                seconds = 1.0  # its clean-up may hang too

        before, watcher = signal.signal(signal.SIGRTMAX, interrupt), threading.Thread(target=watch, daemon=True)
        try:
            try:
                watcher.start()
                yield
            finally:
                has_ended.set()
        except _Overdue as overdue:
            has_ended.set()
            raise self._timed_out().with_traceback(overdue.__traceback__) from None
        finally:
            watcher.join()
            signal.signal(signal.SIGRTMAX, before or signal.SIG_DFL)

    def _timed_out(self) -> TimeoutError:
        return TimeoutError(f"It took longer than `reward_timeout`, which is {self.timeout} s.")


class _Overdue(BaseException):
    """A function's own `except Exception` does not catch it."""


class _Scoring:
    """One function's scores for some rows. A call that keeps failing is split into groups, and a group into rows."""

    def __init__(
        self, attempts: int, note: Callable[[Exception], None], group_size: int, rank: int, arguments: dict[str, Any]
    ) -> None:
        self._attempts, self._note, self._arguments = attempts, note, arguments
        count = len(arguments["completions"])
        self._group_of = lambda row: (rank * count + row) // group_size if count > group_size else 0
        self._scores: list[Any] = [FAILED] * count
        self._logs: dict[str, list[Any]] = {}
        self.pending = [(range(count), attempts)]
        """The calls to make: their rows, and how many attempts they have left."""

    @contextmanager
    def attempt(self, rows: range, left: int) -> Iterator[tuple[dict[str, Any], Callable[[Any], None]]]:
        """Gives a call's arguments, and a function for its result. What the block raises is that call's failure."""
        count, logs, results = len(self._scores), dict[str, list[Any]](), list[Any]()
        own = {
            name: value[rows.start : rows.stop] if isinstance(value, list) and len(value) == count else value
            for name, value in self._arguments.items()
        }
        own["log_extra"] = lambda column, values: logs.setdefault(column, []).extend(values)
        try:
            yield own, results.extend
            if len(results) != len(rows):
                raise ValueError(f"It returned {len(results)} rewards for {len(rows)} completions.")
        except Exception as error:
            partly = next((cause for cause in _causes(error) if isinstance(cause, RowsFailed)), None)
            if not partly or len(partly.scores) != len(rows):
                self._note(error)
                self.pending += [(rows, left - 1)] if left > 1 else self._parts(rows)
                return
            results = partly.scores
        for row, result in zip(rows, results, strict=True):
            self._keep(row, result, left)
        for column, values in logs.items():
            whole = self._logs.setdefault(column, [None] * count)
            whole[rows.start : rows.stop] = ([None] * len(rows) + values)[-len(rows) :]

    def finish(self) -> list[Any]:
        for column, values in self._logs.items():
            self._arguments["log_extra"](column, values)
        return self._scores

    def _keep(self, row: int, result: Any, left: int) -> None:
        try:
            if isinstance(result, Exception):
                raise result
            if result is not None and not math.isfinite(result):
                raise ValueError(f"It returned {result}, not a finite number or None.")
            self._scores[row] = result
        except Exception as error:
            self._note(error)
            if left > 1:
                self.pending.append((range(row, row + 1), left - 1))

    def _parts(self, rows: range) -> list[tuple[range, int]]:
        parts = [list(same) for _, same in groupby(rows, self._group_of)]
        if len(parts) == 1:
            parts = [[row] for row in rows] if len(rows) > 1 else []
        return [(range(part[0], part[-1] + 1), self._attempts) for part in parts]


def settle_scores(scores: torch.Tensor, names: list[str], are_tolerated: bool, log: Metrics) -> torch.Tensor:
    """Logs the shares of None and of failures in `[rows, functions]`. Returns it with no score for a failed row.

    TRL leaves such a row out of its group's mean, and gives it no advantage.
    """
    failed = scores == FAILED
    for name, none, failures in zip(names, scores.isnan().float().mean(0), failed.float().mean(0), strict=False):
        log[f"rewards/{name}/none_share"].append(none.item())
        if are_tolerated:
            log[f"rewards/{name}/failed_share"].append(failures.item())
    return scores.masked_fill(failed.any(1, keepdim=True), torch.nan) if are_tolerated else scores


def mask_unscored(batch: MicroBatch, scores: torch.Tensor, rank: int) -> None:
    """Collective. Takes the rows without any score out of the loss, where they would still have a KL term."""
    unscored, count = scores.isnan().all(1), len(batch["advantages"])
    if unscored.any():
        batch["completion_mask"] = batch["completion_mask"] * ~unscored[rank * count : (rank + 1) * count, None]
        batch["num_items_in_batch"] = gather(loss_mask(batch).sum()).sum()


def _causes(error: BaseException) -> list[BaseException]:
    """The error, and those that it was raised from. The launcher wraps a function's errors to name it."""
    causes = [error]
    while (cause := causes[-1].__cause__) and cause not in causes:
        causes.append(cause)
    return causes
