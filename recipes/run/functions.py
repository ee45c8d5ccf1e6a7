"""Finds a user's functions by name, and wraps rewards, agents and rollout functions so that their errors name them."""

import importlib.util
import inspect
import math
import os
import pkgutil
import sys
import traceback
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import wraps
from pathlib import Path
from typing import Any

from transformers import TrainerCallback
from trl.trainer.utils import get_callable_name, is_async_callable

from recipes.problems import describe, suggest
from recipes.tasks import REWARDS, open_r1, verl
from trainers.generation.agents import check_agent
from trainers.judge import Judge

_FROM_TRAINER = {"prompts", "completions", "completion_ids", "trainer_state", "log_extra", "log_metric"}
_OURS = ("<", __file__, *(f"{Path(__file__).parents[2] / name}{os.sep}" for name in ("trainers", "rollout")))
_LARGEST = 3e38  # rewards are summed in float32
_ROLLOUT_KEYS = ("prompt_ids", "completion_ids", "logprobs")


class FunctionError(ValueError):
    """A user's function raised, or returned what cannot be trained on."""


def find_function(name: str, shipped: Mapping[str, str]) -> Callable[..., Any]:
    if inspect.isclass(function := find_callable(name, shipped)):
        raise ValueError(f"`{function.__name__}` is a class. Name an instance of it, or a function.")
    return function


def find_callable(name: str, shipped: Mapping[str, str]) -> Callable[..., Any]:
    """Imports a callable that is given by a shipped name, a dotted path or `file.py:function`."""
    file, _, attribute = (target := shipped.get(name, name)).rpartition(":")
    if target.endswith(".py"):
        raise ValueError(f"name the function too, as `{name}:function`.")
    if not file and "." not in target:
        forms = f", `file.py:function`, or one of: {', '.join(shipped)}" if shipped else " or `file.py:name`"
        raise ValueError(f"this name is not known.{suggest(name, shipped)} Give a dotted path{forms}.")
    if not file:
        file, _, attribute = target.rpartition(".")
    path = Path(file).expanduser().resolve() if file.endswith(".py") else None
    if path and not path.is_file():
        raise ValueError(f"there is no such file as {path}.")
    if name not in shipped and (folder := str(path.parent if path else Path.cwd())) not in sys.path:
        sys.path.append(folder)
    try:
        module = _import_file(path) if path else pkgutil.resolve_name(file)
    except (Exception, SystemExit) as error:
        raise ValueError(f"importing {file} raised {describe(error)}{_where(error)}") from error
    if not callable(function := getattr(module, attribute, None)):
        raise ValueError(f"{file} has no function `{attribute}`.{suggest(attribute, dir(module))}")
    return function


def numbered(names: list[str]) -> list[str]:
    """Tells rewards apart, as two files may each have a function of one name."""
    return [f"{name}#{at}" if names.count(name) > 1 else name for at, name in enumerate(names, 1)]


def check_call(function: Callable[..., Any], arguments: int, problem: str) -> None:
    """Raises `ValueError(problem)` unless the function can be called with so many positional arguments."""
    try:
        inspect.signature(function).bind(*[None] * arguments)
    except TypeError as error:
        raise ValueError(problem) from error


def _import_file(path: Path) -> Any:
    """Imports a file once, under a private name, so that a file called `math.py` or `rewards.py` replaces no module."""
    name = f"_recipe_{path.stem}_{abs(hash(path))}"
    if name not in sys.modules:
        spec = importlib.util.spec_from_file_location(name, path)
        assert spec
        assert spec.loader
        sys.modules[name] = importlib.util.module_from_spec(spec)
        try:
            spec.loader.exec_module(sys.modules[name])
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]


def _where(error: BaseException) -> str:
    """Formats the innermost traceback line of the user's own code. Returns "" if there is none."""
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if not frame.filename.startswith(_OURS)]
    own = [frame for frame in frames if not frame.filename.startswith((sys.prefix, sys.base_prefix))]
    return "".join(f"\n    {frame.filename}, line {frame.lineno}: {frame.line}" for frame in own[-1:])


@contextmanager
def naming_errors(subject: str) -> Iterator[None]:
    try:
        yield
    except FunctionError:
        raise
    except Exception as error:
        raise FunctionError(f"{subject} raised {describe(error)}{_where(error)}") from error


def guard_rollout(function: Callable[..., Any]) -> Callable[[list[Any], Any], Any]:
    check_call(function, 2, "it is called with two arguments, `prompts` and `trainer`.")
    if is_async_callable(function):
        raise ValueError("it cannot be `async`. Call `asyncio.run` inside a plain function.")
    subject = f"the rollout function `{get_callable_name(function)}`"

    def rollout(prompts: list[Any], trainer: Any) -> Any:
        with naming_errors(subject):
            output = function(prompts, trainer)
        if not isinstance(output, Mapping) or not output.keys() >= set(_ROLLOUT_KEYS):
            got = f"the keys {list(output)}" if isinstance(output, Mapping) else f"{output!r:.60}"
            raise FunctionError(f"{subject} returned {got}, not a dict with {', '.join(_ROLLOUT_KEYS)}.")
        for key in (*_ROLLOUT_KEYS, "env_mask"):
            if (rows := output.get(key)) is not None and len(rows) != len(prompts):
                raise FunctionError(
                    f"{subject} returned {len(rows)} `{key}` for {len(prompts)} prompts, which are already repeated."
                )
        return output

    return rollout


def guard_agent(function: Callable[..., Any]) -> Callable[..., Any]:
    check_agent(function)
    name = get_callable_name(function)

    @wraps(function, updated=())  # its signature says which columns it takes
    async def agent(episode: Any, /, **row: Any) -> Any:
        with naming_errors(f"the agent `{name}`"):
            return await function(episode, **row)

    agent.__name__ = name
    return agent


def agent_columns(function: Callable[..., Any]) -> dict[str, bool]:
    """Returns the dataset columns that an agent names, each with whether it is required."""
    named = _named(list(inspect.signature(function).parameters.values())[1:])
    return {name: is_required for name, is_required in named.items() if name != "prompt"}


def _named(parameters: Iterable[inspect.Parameter]) -> dict[str, bool]:
    """Returns those that can be passed by name, each with whether it is required."""
    named = (one for one in parameters if one.kind in (one.POSITIONAL_OR_KEYWORD, one.KEYWORD_ONLY))
    return {one.name: one.default is one.empty for one in named}


def find_reward(name: str, recipe: open_r1.OpenR1Rewards) -> "Reward":
    if name in open_r1.RUN_CODE:
        raise ValueError("it would run the model's code, and no sandbox is shipped. Name a function that calls yours.")
    function = getattr(recipe, name) if name in open_r1.NAMES else find_function(name, REWARDS)
    return guard(verl.as_reward(function) if verl.is_score_function(function) else function)


def find_callback(name: str) -> TrainerCallback:
    """`name` is that of a class, or of a function that makes a callback."""
    check_call(factory := find_callable(name, {}), 0, "it is called with no arguments.")
    with naming_errors("it"):
        callback = factory()
    if not isinstance(callback, TrainerCallback):
        raise ValueError(f"it gives {callback!r:.60}, not a `TrainerCallback`.")
    return callback


def guard(function: Callable[..., Any]) -> "Reward":
    return (_AsyncReward if is_async_callable(function) else Reward)(function)


class Reward:
    """Wraps a reward function: passes only the arguments that it takes, calls it once, and checks what it returns."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        self.__name__ = get_callable_name(function)
        self._subject = f"the reward `{self.__name__}`"
        parameters = inspect.signature(function).parameters.values()
        named = _named(parameters)
        self._takes = None if any(one.kind is one.VAR_KEYWORD for one in parameters) else set(named)
        self.columns = {name: is_required for name, is_required in named.items() if name not in _FROM_TRAINER}
        """The dataset columns that the function names, each with whether it is required."""
        if isinstance(function, Judge):
            self.columns |= dict.fromkeys(function.columns, True)
        if self.columns.get("prompt") or self.columns.get("completion"):
            raise ValueError("a reward scores a whole batch: name its arguments `prompts` and `completions`.")

    def __call__(self, **given: Any) -> Any:
        with naming_errors(self._subject):
            return self._checked(self._call(given), len(given["completions"]))

    def _call(self, given: dict[str, Any]) -> Any:
        return self._function(**{key: given[key] for key in given if self._takes is None or key in self._takes})

    def _checked(self, scores: Any, count: int) -> list[float | None]:
        scores = scores.tolist() if hasattr(scores, "tolist") else scores
        scores = list(scores) if isinstance(scores, Iterator) else scores
        if not isinstance(scores, list | tuple) or len(scores) != count:
            got = f"{len(scores)} scores" if isinstance(scores, list | tuple) else f"{scores!r:.60}"
            raise FunctionError(f"{self._subject} returned {got}, not a list of {count}, one a completion.")
        for score in scores:
            if score is not None and not (hasattr(score, "__float__") and (math.isnan(score) or abs(score) < _LARGEST)):
                raise FunctionError(f"{self._subject} returned {score!r:.60}, not a finite number or None.")
        return [None if score is None else float(score) for score in scores]


class _AsyncReward(Reward):
    async def __call__(self, **given: Any) -> Any:
        with naming_errors(self._subject):
            return self._checked(await self._call(given), len(given["completions"]))
