"""Rewards for verl's datasets, whose rows have their answer in `reward_model["ground_truth"]`."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

from trl.trainer.utils import get_callable_name, is_async_callable

from recipes.tasks.common import reply
from recipes.tasks.maths import math_reward


def ground_truth_reward(completions: list[Any], reward_model: list[Any], **_: Any) -> list[float | None]:
    """Gives 1 if the result equals the ground truth. It is on the line of the last `####`, or else boxed."""
    results = []
    for text in map(reply, completions):
        _before, mark, after = text.rpartition("####")
        line = after.strip().partition("\n")[0].rstrip(". ")
        results.append(f"\\boxed{{{line}}}" if mark and "\\boxed" not in after else text)
    return math_reward(results, [one["ground_truth"] for one in reward_model])


def is_score_function(function: Callable[..., Any]) -> bool:
    return "solution_str" in inspect.signature(function).parameters


def as_reward(function: Callable[..., Any]) -> Callable[..., list[Any]]:
    """Makes a reward of a `compute_score`, which scores one completion, and may return a dict with its "score"."""
    if is_async_callable(function):
        raise ValueError("with verl's arguments it cannot be `async`. Take `completions`, and score them all.")
    takes = inspect.signature(function).parameters
    takes_all = any(one.kind is one.VAR_KEYWORD for one in takes.values())

    def reward(completions: list[Any], reward_model: list[Any], **columns: Any) -> list[Any]:
        scores = []
        for at, completion in enumerate(completions):
            given = {name: columns[name][at] if name in columns else None for name in ("data_source", "extra_info")}
            given |= {"solution_str": reply(completion), "ground_truth": reward_model[at]["ground_truth"]}
            score = function(**{name: value for name, value in given.items() if takes_all or name in takes})
            scores.append(score["score"] if isinstance(score, Mapping) else score)
        return scores

    reward.__name__ = get_callable_name(function)
    return reward
