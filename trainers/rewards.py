"""Scoring each group as soon as it has ended, while the others are still being sampled."""

import asyncio
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from itertools import groupby
from typing import Any, NamedTuple

import torch
from trl.trainer.utils import is_async_callable

_COMPARED = "prompts", "completions", "completion_ids"


class _Scoring(NamedTuple):
    """One function on one group."""

    rewards: Future[Any]
    extra_logs: list[tuple[str, list[Any]]]


class StreamedRewards:
    """Of one batch. Reward models are left to TRL, which runs them on all rows at the end."""

    def __init__(self, functions: list[Any], names: list[str], loop: Any, rows: range, group_size: int) -> None:
        """`rows` are this rank's places in the whole batch. It scores its own part of a group that ranks share."""
        self._functions, self._names, self._loop = functions, names, loop
        runs = groupby(range(len(rows)), key=lambda row: rows[row] // group_size)
        self._groups = [range(same[0], same[-1] + 1) for _, run in runs for same in [list(run)]]
        self._group_of = [group for group in self._groups for _ in group]
        self._ended: dict[int, tuple[Any, list[int]]] = {}
        self._scored: dict[range, tuple[list[Any], dict[int, _Scoring]]] = {}

    def end_row(self, arguments_of: Callable[..., dict[str, Any]], row: int, completion: Any, ids: list[int]) -> None:
        """`arguments_of` takes some rows, their completions and their ids."""
        self._ended[row] = completion, ids
        if all(other in self._ended for other in self._group_of[row]):
            group = self._group_of[row]
            self._score(group, arguments_of(group, *map(list, zip(*map(self._ended.get, group), strict=True))))

    def finish(self, arguments_of: Callable[[range], dict[str, Any]]) -> list[Any]:
        """Stand-ins for the functions, which answer for the whole batch. A group that has changed is scored again."""
        for group in self._groups:
            arguments = arguments_of(group)
            if group not in self._scored or self._scored[group][0] != [arguments[name] for name in _COMPARED]:
                self._score(group, arguments)
        return [one if _is_model(one) else partial(self._collect, at) for at, one in enumerate(self._functions)]

    def cancel(self) -> None:
        for _, scorings in self._scored.values():
            for scoring in scorings.values():
                scoring.rewards.cancel()

    def _score(self, group: range, arguments: dict[str, Any]) -> None:
        scorings: dict[int, _Scoring] = {}
        self._scored[group] = [arguments[name] for name in _COMPARED], scorings
        functions = [(at, one) for at, one in enumerate(self._functions) if not _is_model(one)]
        for at, function in sorted(functions, key=lambda pair: not is_async_callable(pair[1])):  # those run meanwhile
            logs: list[Any] = []
            output = function(**arguments | {"log_extra": partial(_note, logs)})
            if is_async_callable(function):
                scorings[at] = _Scoring(asyncio.run_coroutine_threadsafe(output, self._loop), logs)
            else:
                scorings[at] = _Scoring(Future(), logs)
                scorings[at].rewards.set_result(output)

    def _collect(self, function: int, log_extra: Callable[..., None], **_: Any) -> list[Any]:
        rewards = []
        for group in self._groups:
            scoring = self._scored[group][1][function]
            if len(own := list(scoring.rewards.result())) != len(group):
                name = self._names[function]
                raise ValueError(
                    f"The reward function {name!r} returned {len(own)} rewards for a group of {len(group)}."
                )
            rewards += own
            for column, values in scoring.extra_logs:  # in the rows' order, whichever ended first
                log_extra(column, values)
        return rewards


def _note(logs: list[Any], column: str, values: list[Any]) -> None:
    logs.append((column, values))


def _is_model(function: Any) -> bool:
    return isinstance(function, torch.nn.Module)
