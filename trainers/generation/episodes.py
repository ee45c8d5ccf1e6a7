"""Tool turns at each episode's own pace. Every row is a task on one event loop, and they meet in the sampler.

Each turn goes through TRL's own loop, so transcripts, masks, limits and tool errors are TRL's. A turn's tokens follow
from the seed, its row and its number. Episodes reach a tool in any order, so one that keeps state across them may give
other results from run to run. Under tensor parallelism, and where TRL generates, each turn waits for the whole batch.
"""

import asyncio
import contextvars
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from queue import SimpleQueue
from typing import Any

from rollout import Completion, Prompt
from rollout.managed import ManagedSampler
from trainers.compat.tool_loop import RowLoop, join_loops, tool_result_encoder
from trainers.generation.record import Rollout
from trainers.generation.tasks import as_tasks


def run_episodes(trainer: Any, ours: type, rollout: Rollout, processor: Any, columns: tuple[Any, ...]) -> Any:
    """Takes the place of TRL's tool loop, whose arguments are `columns`. `ours` is the class that overrides it."""
    encode, earlier, began = tool_result_encoder(trainer, processor), len(rollout.calls), time.perf_counter()
    loops = [RowLoop(trainer, ours, columns, row, encode) for row in range(len(columns[0]))]
    episodes = Episodes(trainer.sampler, loops, getattr(trainer.args, "tool_workers", 0))

    def on_end(row: int, is_sampling: Callable[[], bool]) -> None:
        if rollout.rewards and rollout.rewards.has_begun:
            rollout.rewards.end_row(row, loops[row].messages, loops[row].completion_ids, is_sampling)

    episodes.run(getattr(trainer, "async_loop", None), on_end)
    rollout.merge_calls(earlier, began, [turn for turns in episodes.turns for turn in turns])
    for turns, later in zip(rollout.turns, episodes.turns, strict=False):
        turns += later
    return join_loops(loops)


class Episodes:
    """Of one rollout, after their first turn."""

    def __init__(self, sampler: ManagedSampler, loops: list[RowLoop], tool_workers: int) -> None:
        self._sampler, self._stream, self._loops = sampler, sampler.take_stream(), loops
        self._workers = ThreadPoolExecutor(tool_workers, "volley-tool") if tool_workers else None
        self._inbox: SimpleQueue[tuple[Future[Any], Callable[[], Any] | None]] = SimpleQueue()
        """Tool calls for the trainer's thread, and the results of episodes that have ended."""
        self.turns: list[list[Completion]] = [[] for _ in loops]

    def run(self, event_loop: Any, on_end: Callable[[int, Callable[[], bool]], None]) -> None:
        """Until all have ended, this thread runs the tools that are left to it, and `on_end` for each.

        That takes the row, and a function that says whether any episode is still going.
        """
        try:
            with as_tasks([partial(self._play, row) for row in range(len(self._loops))], event_loop) as results:
                for result in results:
                    result.add_done_callback(lambda ended: self._inbox.put((ended, None)))
                running = {result: row for row, result in enumerate(results)}
                while running:
                    future, call = self._inbox.get()
                    if call:
                        future.set_result(call())
                    else:
                        future.result()
                        on_end(running.pop(future), lambda: not all(map(Future.done, running)))
        finally:
            if self._workers:
                self._workers.shutdown(wait=False, cancel_futures=True)

    async def _play(self, row: int) -> None:
        loop, turns = self._loops[row], self.turns[row]
        while loop.wants_tools:
            answers = await loop.call_tools(self._run_sync)
            if not loop.add_results(answers):
                return
            limit = min(self._sampler.default_sampling.max_tokens, loop.room)
            prompt = Prompt(loop.prompt_ids + loop.completion_ids, images=loop.images, max_tokens=limit)
            turn = self._sampler.submit_in_stream(prompt, self._stream, row, len(turns) + 1)
            turns += await asyncio.wrap_future(turn)
            loop.add_turn(turns[-1].token_ids, turns[-1].logprobs)

    async def _run_sync(self, call: Callable[[], Any]) -> Any:
        """A tool may not be thread-safe, so by default it runs on the trainer's thread."""
        if self._workers:
            future = self._workers.submit(contextvars.copy_context().run, call)
        else:
            self._inbox.put((future := Future[Any](), call))
        return await asyncio.wrap_future(future)
