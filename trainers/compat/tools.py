"""TRL's environments and its tool loop, for one row at a time."""

import copy
from collections import Counter
from collections.abc import Callable
from functools import partial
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


def _changed(trainer: Any, **attributes: Any) -> Any:
    """A shallow copy."""
    changed = object.__new__(type(trainer))
    vars(changed).update(vars(trainer), **attributes)
    return changed


def tool_result_encoder(trainer: Any, processor: Any) -> Callable[[list[Any]], list[int]]:
    """TRL renders a dummy chat with and without each result. This keeps the one without, which is half the work."""
    render, kept = processor.apply_chat_template, dict[str, Any]()

    def render_once(chat: list[Any], **options: Any) -> Any:
        if options.get("add_generation_prompt", True):
            return render(chat, **options)
        if (key := repr(chat)) not in kept:
            kept[key] = render(chat, **options)
        return kept[key]

    def encode(messages: list[Any]) -> list[int]:
        try:
            return quick._get_tool_suffix_ids(messages)
        except ValueError:  # some templates hold the date, which may have changed
            kept.clear()
            return quick._get_tool_suffix_ids(messages)

    quick = _changed(trainer, processing_class=copy.copy(processor))
    quick.processing_class.apply_chat_template = render_once
    return encode


def for_one_row(
    trainer: Any, row: int, wrap_tool: Callable[..., Any], generate: Callable[..., Any], encode: Callable[..., Any]
) -> Any:
    """The trainer as TRL's tool loop should see it, if the batch were this row alone."""
    alone = _changed(trainer, _generate_single_turn=generate, _get_tool_suffix_ids=encode)
    alone._sync_tool_dicts = [{name: wrap_tool(tool) for name, tool in trainer._sync_tool_dicts[row].items()}]
    alone._async_tool_dicts = [trainer._async_tool_dicts[row]]
    if trainer.environment_factories is not None:
        alone._batch_environments = [trainer._batch_environments[row]]
    return alone


def join_tool_loops(results: list[tuple[Any, ...]]) -> tuple[Any, ...]:
    """What the loop returns for a batch, from what it did for each row: lists by row, counts, or nothing."""
    return tuple(
        None if parts[0] is None else sum(parts) if isinstance(parts[0], int) else [one for (one,) in parts]
        for parts in zip(*results, strict=True)
    )


def loop_of_row(alone: Any, ours: type, columns: tuple[Any, ...], row: int) -> Callable[[], Any]:
    """Returns TRL's own loop over one row of `columns`, which are its arguments. `ours` is the class that hides it."""
    own = [column and column[row : row + 1] for column in columns]
    return partial(super(ours, alone)._tool_call_loop, *own)  # type: ignore[arg-type]


def loop_prompt_ids(columns: tuple[Any, ...]) -> list[list[int]]:
    return columns[1]


def loop_completion(result: tuple[Any, ...]) -> tuple[Any, list[int]]:
    """Returns the messages and the token ids from what the loop returned for one row."""
    return result[1][0], result[2][0]
