"""Finding a recipe's environments by name, and trying one instance of each before a model loads."""

import inspect
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from transformers.utils import get_json_schema

from recipes.run.functions import check_call, find_callable, naming_errors


@dataclass(frozen=True)
class Environment:
    name: str
    factory: Callable[[], Any]
    tools: list[Callable[..., Any]]
    reset: inspect.Signature
    reward_name: str | None
    """The name that TRL gives the reward of `get_reward`, which is the class's name. None without that method."""

    @property
    def columns(self) -> dict[str, bool]:
        """The columns that `reset` names, each with whether it is required."""
        named = (one for one in self.reset.parameters.values() if one.kind not in (one.VAR_KEYWORD, one.VAR_POSITIONAL))
        return {one.name: one.default is one.empty for one in named}

    def check_columns(self, columns: Iterable[str]) -> None:
        try:
            self.reset.bind(**dict.fromkeys(columns))
        except TypeError as error:
            raise ValueError(f"`reset` is given every column by name, so it needs `**kwargs`: {error}.") from error


def find_environment(name: Any) -> Environment:
    if not isinstance(name, str):
        raise ValueError("a name is text: a dotted path, or `file.py:Class`.")
    factory = find_callable(name, {})
    check_call(factory, 0, "it is called with no arguments, so give each of its own a default.")
    with naming_errors("making one"):
        instance = factory()
    # Look methods up on the class, as TRL does, so that no property is evaluated.
    methods = {key: getattr(instance, key) for key, _ in inspect.getmembers(type(instance), inspect.isfunction)}
    if not (reset := methods.pop("reset", None)):
        raise ValueError(f"it makes a `{type(instance).__name__}`, which has no `reset` method.")
    if reward := methods.pop("get_reward", None):
        check_call(reward, 0, "`get_reward` takes no argument but `self`.")
    tools = {key: method for key, method in methods.items() if not key.startswith("_")}
    for key, tool in tools.items():
        try:
            get_json_schema(tool)
        except Exception as error:
            raise ValueError(f"`{key}` is a tool, as is each method without a leading underscore. {error}") from error
    reward_name = type(instance).__name__ if reward else None
    return Environment(name, factory, list(tools.values()), inspect.signature(reset), reward_name)
