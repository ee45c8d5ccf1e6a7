"""TRL's environments, and the tools that its prompts are rendered with."""

from collections import Counter
from typing import Any


def coming_resets(trainer: Any, inputs: list[dict[str, Any]]) -> list[tuple[Any, dict[str, Any]]]:
    """The environment that TRL will take from its pool for each row, and what it will reset it with."""
    factories, resets, taken = trainer.environment_factories or {}, [], Counter[Any]()
    for row in inputs:
        name = row.get("environment") if factories and trainer._multi_environment else None
        if name not in factories:  # there is none, or TRL will refuse the row
            return []
        if taken[name] == len(pool := trainer._environment_pool[name]):
            pool.append(factories[name]())
        arguments = {key: value for key, value in row.items() if key != "environment" or not trainer._multi_environment}
        resets.append((pool[taken[name]], arguments))
        taken[name] += 1
    return resets


def tools_by_environment(trainer: Any) -> Any:
    """The tools that prompts are rendered with. With several environments, a dict by the `environment` column."""
    return trainer._env_tools if getattr(trainer, "_multi_environment", False) else getattr(trainer, "tools", None)
