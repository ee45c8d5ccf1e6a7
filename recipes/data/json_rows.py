"""JSON Lines, and JSON files that hold a list of rows. Every value keeps its type."""

import json
from collections.abc import Iterator
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

from recipes.data.text import read_lines
from recipes.problems import Findings
from rollout.constraints.schema import is_nested_deeper

MAX_DEPTH = 100
MAX_DOCUMENT = 1 << 31  # characters, in a file that has to be parsed whole


def read_json(path: Path, prompt_column: str, encoding: str | None) -> Iterator[tuple[int, dict[str, Any]]]:
    """Yields each row with its line number or, for an item of a JSON list, with minus its position in the list."""
    lines = partial(read_lines, path, encoding, MAX_DOCUMENT)
    is_document = _is_one_document(*islice(filter(None, map(str.strip, lines())), 2))
    rows = _document_rows(path, lines(), prompt_column) if is_document else lines()
    problems = Findings()
    for at, row in enumerate(rows, 1):
        try:
            if is_document:
                yield -at, _checked(row)
            elif row.strip():
                yield at, _checked(json.loads(row.rstrip()))
        except (ValueError, RecursionError) as error:
            problems.add_row(f"{path}, {'item' if is_document else 'line'} {at}: {_explain(error)}")
    problems.raise_any()


def _is_one_document(first: str = "", second: str = "") -> bool:
    """Tells one JSON document from JSON Lines by the first two non-blank lines.

    Either is saved under either extension.
    """
    if not second or first[0] == "[":
        return bool(first) and not (second and first[-1] == "]")
    return first[0] == "{" and (first[-1] in "{[" or second[0] == '"')


def _document_rows(path: Path, text: Iterator[str], prompt_column: str) -> list[Any]:
    lines, size = [], 0
    for line in text:
        lines.append(line)
        if (size := size + len(line)) > MAX_DOCUMENT:
            raise ValueError(f"{path} is over {MAX_DOCUMENT} characters, the limit for one JSON value. Use JSON Lines.")
    try:
        rows = json.loads("".join(lines))
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path}, line {getattr(error, 'lineno', 1)}: {_explain(error)}") from error
    if isinstance(rows, dict) and prompt_column.lower() not in map(str.lower, rows):
        lists = [key for key, value in rows.items() if isinstance(value, list) and value and isinstance(value[0], dict)]
        if len(lists) > 1:
            raise ValueError(f"{path} holds several lists of rows ({', '.join(lists)}). Save each as a file.")
        rows = rows[lists[0]] if lists else rows
    return rows if isinstance(rows, list) else [rows]


def _checked(row: Any) -> dict[str, Any]:
    if not isinstance(row, dict):
        raise ValueError(f'a row is an object such as {{"prompt": "..."}}, not {row!r:.40}.')
    if is_nested_deeper(row, MAX_DEPTH):
        raise RecursionError
    json.dumps(row, ensure_ascii=False).encode()
    return row


def _explain(error: Exception) -> str:
    if isinstance(error, json.JSONDecodeError):
        near = error.doc[max(0, error.pos - 20) : error.pos + 20]
        return f"not valid JSON at column {error.colno}, near {near!r}: {error.msg}."
    if isinstance(error, UnicodeError):
        return "holds half of a surrogate pair, as a cut emoji leaves. Remove it."
    return f"nested deeper than the limit of {MAX_DEPTH} levels." if isinstance(error, RecursionError) else str(error)
