"""Scoring each group as soon as it has ended, while the others are still being sampled.

Async functions start first, on several groups at once, and synchronous ones run on the trainer's thread. A function's
`log_metric` is averaged over the groups, and `log_extra` gives None to a group that logged nothing.
"""

import asyncio
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from itertools import groupby
from operator import is_
from typing import Any, NamedTuple

import torch
from trl.trainer.utils import is_async_callable

from trainers.compat.batches import Examples
from trainers.compat.rewards import group_size, log_extra, reward_arguments

_COMPARED = "prompts", "completions", "completion_ids"


class _Scoring(NamedTuple):
    """Of one group. What a function gives is copied at once, as it may fill the same list for the next group."""

    arguments: dict[str, Any]
    rewards: dict[int, Future[list[Any]]]  # by function
    extra_logs: dict[str, list[Any]]

    def log_extra(self, column: str, values: list[Any]) -> None:
        self.extra_logs.setdefault(column, []).extend(values)


class StreamedRewards:
    """Of one batch. Reward models are left to TRL, which runs them on all rows at the end."""

    def __init__(self, trainer: Any, inputs: Examples, functions: list[Any]) -> None:
        """A rank scores its own part of a group that it shares with others."""
        self._trainer, self.inputs = trainer, inputs
        self._functions, self._names = functions, trainer.reward_func_names
        self._loop = getattr(trainer, "async_loop", None)
        self._prompts: list[Any] = []
        start, size = trainer.args.process_index * len(inputs), group_size(trainer)
        runs = groupby(range(len(inputs)), key=lambda row: (start + row) // size)
        self._groups = [range(same[0], same[-1] + 1) for _, run in runs for same in [list(run)]]
        self._group_of = [group for group in self._groups for _ in group]
        self._ended: dict[int, tuple[Any, list[int]]] = {}
        self._scored: dict[range, _Scoring] = {}
        self._queued: deque[tuple[Future[list[Any]], Callable[[], Any]]] = deque()  # calls of synchronous functions

    @property
    def has_begun(self) -> bool:
        return bool(self._prompts)

    def begin(self, prompts: list[Any], on_last_row: Callable[[], None]) -> None:
        """Call it before the first `end_row`, with the prompts as the reward functions are to get them."""
        self._prompts, self._on_last_row = prompts, on_last_row

    def end_row(self, row: int, completion: Any, ids: list[int], is_sampling: Callable[[], bool]) -> None:
        """Starts to score the row's group if that is now whole, and works for as long as `is_sampling`."""
        self._ended[row] = completion, ids
        if all(other in self._ended for other in self._group_of[row]):
            group = self._group_of[row]
            completions, token_ids = map(list, zip(*(self._ended[other] for other in group), strict=True))
            self._start(
                group, reward_arguments(self._trainer, self.inputs, self._prompts, group, completions, token_ids)
            )
        # After the last row, the rest come before TRL's next collective, as a function may have its own.
        if is_last := len(self._ended) == len(self._group_of):
            self._on_last_row()
        self.work_while(lambda: is_last or is_sampling())

    def work_while(self, is_sampling: Callable[[], bool]) -> None:
        """Runs the synchronous functions. Once sampling is over, every group's async ones should start first."""
        while self._queued and is_sampling():
            rewards, call = self._queued.popleft()
            rewards.set_result(list(call()))

    def wait(self) -> None:
        """Until every group that has ended is scored."""
        self.work_while(lambda: True)
        for scoring in self._scored.values():
            for rewards in scoring.rewards.values():
                rewards.result()

    def finish(self, prompts: list[Any], completions: list[Any], ids: list[list[int]]) -> list[Any]:
        """Returns stand-ins that answer for the whole batch. A group that changed after its end is scored again."""
        for group in self._groups:
            own_rows = completions[group.start : group.stop], ids[group.start : group.stop]
            arguments = reward_arguments(self._trainer, self.inputs, prompts, group, *own_rows)
            if group not in self._scored or not _are_same(self._scored[group].arguments, arguments):
                self._start(group, arguments)
        self.wait()
        logs = [(len(group), self._scored[group].extra_logs) for group in self._groups]
        for column in dict.fromkeys(column for _, own in logs for column in own):
            for size, own in logs:  # one value for each row, even if its group logged none
                log_extra(self._trainer)(column, ([None] * size + own.get(column, []))[-size:])
        return [one if _is_model(one) else partial(self._collect, at) for at, one in enumerate(self._functions)]

    def cancel(self) -> None:
        for scoring in self._scored.values():
            for rewards in scoring.rewards.values():
                rewards.cancel()

    def _start(self, group: range, arguments: dict[str, Any]) -> None:
        scoring = self._scored[group] = _Scoring(arguments, {}, {})
        for at, function in enumerate(self._functions):
            call = partial(function, **arguments | {"log_extra": scoring.log_extra})
            if is_async_callable(function):
                assert self._loop
                scoring.rewards[at] = asyncio.run_coroutine_threadsafe(_awaited(call), self._loop)
            elif not _is_model(function):
                scoring.rewards[at] = Future()
                self._queued.append((scoring.rewards[at], call))

    def _collect(self, function: int, **_: Any) -> list[Any]:
        rewards = []
        for group in self._groups:
            if len(own := self._scored[group].rewards[function].result()) != len(group):
                name = self._names[function]
                raise ValueError(
                    f"The reward function {name!r} returned {len(own)} rewards for a group of {len(group)}."
                )
            rewards += own
        return rewards


def _are_same(old: dict[str, Any], new: dict[str, Any]) -> bool:
    """A column's cells go by identity, as they may be arrays."""
    return old.keys() == new.keys() and all(
        old[name] == values if name in _COMPARED else all(map(is_, old[name], values))
        for name, values in new.items()
        if isinstance(values, list)
    )


async def _awaited(call: Callable[[], Any]) -> list[Any]:
    return list(await call())


def _is_model(function: Any) -> bool:
    return isinstance(function, torch.nn.Module)
