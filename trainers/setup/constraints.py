"""The constraints of a training run: one for all rows, or each row's own from a column."""

import json
from functools import lru_cache
from typing import Any

from datasets import Dataset

from rollout import Constraint, Sampling
from rollout.constraints.constraint import KINDS
from trainers.compat.configs import is_distillation, is_grpo

_FIELDS = {*KINDS, "after"}


def as_constraint(value: Any) -> Constraint | None:
    """A `Constraint`, a dict of its arguments, or a JSON schema. Either dict may be JSON text."""
    if value is None or isinstance(value, Constraint):
        return value
    if isinstance(value, str):
        return _from_text(value)
    is_arguments = isinstance(value, dict) and value and value.keys() <= _FIELDS
    return Constraint(**value) if is_arguments else Constraint(json=value)


@lru_cache(1024)
def _from_text(text: str) -> Constraint | None:
    try:
        value = json.loads(text) if text.strip() else None
    except (ValueError, RecursionError):
        return Constraint(json=text)  # which says what is wrong with it
    return Constraint(json=text) if isinstance(value, str) else as_constraint(value)


def as_arguments(constraint: Constraint) -> dict[str, Any]:
    """Plain data, which a config can be saved and logged with."""
    return {name: getattr(constraint, name) for name in sorted(_FIELDS) if getattr(constraint, name) is not None}


def run_constraint(args: Any) -> Constraint | None:
    """The one for every row, from whichever setting gives it."""
    options = (args.generation_kwargs or {}).get("structured_outputs")
    if options is not None:
        options = (
            options if isinstance(options, dict) else {k: v for k, v in vars(options).items() if v and k[0] != "_"}
        )
        if unknown := options.keys() - set(KINDS):
            raise ValueError(f"`generation_kwargs['structured_outputs']` cannot hold {min(unknown)!r}.")
    regex = args.vllm_structured_outputs_regex
    given = [
        value for value in (getattr(args, "constraint", None), regex and {"regex": regex}, options) if value is not None
    ]
    if len(given) > 1:
        raise ValueError("Set only one of `constraint`, `vllm_structured_outputs_regex` and `structured_outputs`.")
    return as_constraint(given[0]) if given else None


def why_constraints_cannot_train(args: Any, sampling: Sampling) -> str | None:
    if not (is_grpo(args) or is_distillation(args)):
        return "this trainer cannot score tokens over the allowed set. Use `GRPOTrainer`"
    if sampling.stop or sampling.stop_token_ids or sampling.ignore_eos:
        return "`generation_kwargs` also says where a completion ends"
    if getattr(args, "constraint_column", None) and args.remove_unused_columns:
        return "`remove_unused_columns` would drop `constraint_column`"
    return None


def check_constrained_run(column: str | None, tools: Any, rollout_func: Any, *datasets: Any) -> None:
    if tools:
        raise ValueError("A constraint cannot be honoured with tools, since it would bar the model from calling them.")
    if column and rollout_func:
        raise ValueError(
            "`constraint_column` does not reach a `rollout_func` or an agent. "
            "Give each `Prompt` its constraint, or each request its `response_format`."
        )
    for data in datasets if column else ():
        _check_column(data, str(column))


def cell_constraint(cell: Any, column: str, row: int) -> Constraint | None:
    try:
        if isinstance(cell, dict) and _holds_null(cell):
            raise ValueError("the dict holds nulls, which is how Arrow pads dicts that differ. Store it as JSON text.")
        return as_constraint(cell)
    except ValueError as error:
        raise ValueError(f"Row {row} of column {column!r}: {error}") from error


def _holds_null(value: Any) -> bool:
    """As the value of a key. Arrow does not pad lists, so a null in an `enum` is the user's own."""
    if isinstance(value, dict):
        return any(inner is None or _holds_null(inner) for inner in value.values())
    return isinstance(value, list) and any(map(_holds_null, value))


def _check_column(data: Any, column: str) -> None:
    """Every row of a dataset, before training starts. A stream's rows are checked as they come."""
    for split in data.values() if isinstance(data, dict) else [data] * (data is not None):
        if split.column_names and column not in split.column_names:
            raise ValueError(f"`constraint_column` is {column!r}, but the columns are {', '.join(split.column_names)}.")
        if isinstance(split, Dataset):
            checked = set()
            for row, cell in enumerate(split[column]):
                if (key := hash(repr(cell))) not in checked:
                    cell_constraint(cell, column, row)
                    checked.add(key)
