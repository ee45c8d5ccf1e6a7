"""An evaluation's results for each value of one of the data's columns."""

import json
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from recipes.problems import suggest
from recipes.run import scores
from recipes.run.report import as_text

MAX_VALUES = 200
_SHOWN = ("reward", "pass@1")


def labels_of(rows: Iterable[Mapping[str, Any]], column: str) -> list[str]:
    """Returns each row's value as text. A name such as `extra_info.level` looks inside a column."""
    labels = [_label(row, column) for row in rows]
    if (count := len(set(labels))) > MAX_VALUES:
        raise ValueError(f"`--by {column}` has {count} different values, over the limit of {MAX_VALUES}.")
    return labels


def _label(row: Mapping[str, Any], column: str) -> str:
    outer, _, inner = (column, "", "") if column in row else column.partition(".")
    outer = outer if outer in row else outer.lower()  # as a file's header has become
    if outer not in row:
        raise ValueError(f"`--by` must be one of the columns {', '.join(row)}, not {column!r}.{suggest(column, row)}")
    value = (row[outer].get(inner) if isinstance(row[outer], Mapping) else None) if inner else row[outer]
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=as_text)


def break_down(figures: dict[str, dict[str, np.ndarray]], labels: list[str]) -> dict[str, scores.Columns]:
    """`figures` has each model's, prompt by prompt. The commonest value comes first."""
    each, columns = np.array(labels, object), {}
    for label, _ in Counter(labels).most_common():
        chosen = {role: {name: own[name][each == label] for name in _SHOWN} for role, own in figures.items()}
        columns[label] = scores.columns_of(chosen)
    return columns
