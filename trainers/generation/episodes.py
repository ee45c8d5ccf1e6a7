"""Tool turns at each episode's own pace. Every row runs TRL's loop alone, on a thread, and they meet in the sampler."""

import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from functools import partial, wraps
from itertools import chain
from queue import Empty, SimpleQueue
from typing import Any

from rollout import Completion, Prompt
from rollout.backends.resident.launching import between_launches
from rollout.completion import Stats
from rollout.managed import ManagedSampler
from rollout.model.check import Draw
from trainers.compat import tools
from trainers.generation.record import Rollout
from trainers.metrics import summed_counts

_PATIENCE = 5.0  # seconds for the other episodes to stop, once one has failed


def tool_encoder(trainer: Any, processor: Any) -> Callable[..., Any]:
    """Episodes encode their tools' results one at a time, and not while a prefill is launched."""
    return between_launches()(tools.tool_result_encoder(trainer, processor))


def run_episodes(
    trainer: Any, ours: type, rollout: Rollout, encode: Callable[..., Any], columns: tuple[Any, ...]
) -> Any:
    """Takes the place of TRL's tool loop, whose arguments are `columns`. `ours` is the class that overrides it."""
    episodes, earlier = Episodes(trainer.sampler, getattr(trainer.args, "tool_workers", 0)), len(rollout.calls)
    loops = []
    for row, ids in enumerate(tools.loop_prompt_ids(columns)):
        generate = episodes.turns(row, len(ids) + (trainer.max_completion_length or 0))
        alone = tools.for_one_row(trainer, row, episodes.sync_tool, generate, encode)
        loops.append(tools.loop_of_row(alone, ours, columns, row))

    def on_end(row: int, result: Any, is_sampling: Callable[[], bool]) -> None:
        if rollout.rewards and rollout.rewards.has_begun:
            rollout.rewards.end_row(row, *tools.loop_completion(result), is_sampling)

    results = episodes.run(loops, on_end)
    rollout.calls[earlier:] = [episodes.as_one_call(rollout.calls[earlier:])]
    for row, turns in enumerate(rollout.turns):
        turns += episodes.completions(row)
    return tools.join_tool_loops(results)


class _Stopped(BaseException):
    """Ends an episode. TRL would hand an `Exception` to the model, as a tool's result."""


class Episodes:
    """Of one rollout, after their first turn."""

    def __init__(self, sampler: ManagedSampler, tool_workers: int) -> None:
        self._sampler, self._stream = sampler, sampler.take_stream()
        self._workers = threading.Semaphore(tool_workers) if tool_workers else None
        self._inbox: SimpleQueue[tuple[Future[Any], Callable[[], Any] | None]] = SimpleQueue()
        """Tool calls for the trainer's thread, and the results of episodes that have ended."""
        self._turns: dict[int, list[Future[list[Completion]]]] = {}  # by row
        self._decoding: list[tuple[float, float]] = []
        self._running, self._has_stopped, self._began = 0, False, time.perf_counter()

    def run(self, episodes: Sequence[Callable[[], Any]], on_end: Callable[..., None]) -> list[Any]:
        """Their results. Meanwhile this thread runs the tools that are left to it, and `on_end` for each.

        That takes the row, its result, and a function that says whether any episode is still going.
        """
        results: list[Future[Any]] = [Future() for _ in episodes]
        rows = {result: row for row, result in enumerate(results)}
        try:
            for episode, result in zip(episodes, results, strict=True):
                result.add_done_callback(lambda ended: self._inbox.put((ended, None)))
                threading.Thread(target=_settle, args=(result, episode), name="volley-episode", daemon=True).start()
                self._running += 1
            while self._running:
                future, call = self._inbox.get()
                if call:
                    _settle(future, call)
                self._running -= not call
                if (error := future.exception()) and not (call and isinstance(error, Exception)):
                    raise error
                if not call:
                    on_end(rows[future], future.result(), lambda: not all(map(Future.done, results)))
        finally:
            self._stop()
        return [result.result() for result in results]

    def sync_tool(self, tool: Callable[..., Any]) -> Callable[..., Any]:
        """For an episode's thread to call. It may not be thread-safe, so by default it runs on the trainer's."""

        @wraps(tool)
        def call(**arguments: Any) -> Any:
            if self._has_stopped:
                raise _Stopped
            if self._workers:
                with self._workers:
                    return tool(**arguments)
            self._inbox.put((future := Future[Any](), partial(tool, **arguments)))
            return future.result()

        return call

    def turns(self, row: int, most_tokens: int) -> Callable[..., tuple[Any, ...]]:
        """What stands in for TRL's `_generate_single_turn` in one row's loop. `most_tokens` counts its prompt too."""
        taken = self._turns[row] = []

        def generate(prompts: list[list[int]], images: Any, *_: Any, **__: Any) -> tuple[Any, ...]:
            if self._has_stopped:
                raise _Stopped
            (ids,), began = prompts, time.perf_counter()
            left = min(self._sampler.default_sampling.max_tokens, most_tokens - len(ids))
            prompt = Prompt(ids, images=images and images[0], max_tokens=max(1, left))
            with between_launches():
                taken.append(self._sampler.submit_in_stream(prompt, self._stream, row, len(taken) + 1))
            (completion,) = taken[-1].result()
            self._decoding.append((began, time.perf_counter()))
            return [completion.token_ids[:]], [completion.logprobs[:]], None

        return generate

    def completions(self, row: int) -> list[Completion]:
        """Of the row's turns, once it has ended."""
        return [turn.result()[0] for turn in self._turns[row]]

    def as_one_call(self, calls: list[tuple[list[Draw], Stats]]) -> tuple[list[Draw], Stats]:
        """The turns' own calls, which overlapped, and ended in any order."""
        order = {id(one): (row, turn) for row in self._turns for turn, one in enumerate(self.completions(row))}
        draws = sorted((draw for some, _ in calls for draw in some), key=lambda draw: order.get(id(draw[0]), (-1, 0)))
        counts = summed_counts(stats for _, stats in calls)
        busy = until = 0.0
        for start, end in sorted(self._decoding):
            busy, until = busy + max(0, end - max(start, until)), max(until, end)
        seconds = {"decode": busy, "tool_wait": time.perf_counter() - self._began - busy}
        return draws, Stats(**counts, seconds=seconds)  # type: ignore[arg-type]

    def _stop(self) -> None:
        self._has_stopped = True
        for turn in chain.from_iterable(self._turns.values()):
            turn.cancel()
        with suppress(Empty):  # one may be inside a tool that never returns
            while self._running:
                future, call = self._inbox.get(timeout=_PATIENCE)
                if call:
                    future.set_exception(_Stopped())
                self._running -= not call


def _settle(future: Future[Any], call: Callable[[], Any]) -> None:
    try:
        future.set_result(call())
    except BaseException as error:
        future.set_exception(error)
