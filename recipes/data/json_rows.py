"""JSON Lines, and JSON files that hold a list of rows. Every value keeps its type."""

import json
from collections.abc import Iterator
from itertools import chain, islice
from pathlib import Path
from typing import Any

from recipes.problems import Findings
from recipes.text import read_lines
from rollout.constraints.schema import is_nested_deeper

MAX_DEPTH = 100
MAX_DOCUMENT = 1 << 31  # characters, in a file that has to be parsed whole
_TOO_DEEP = f"nested deeper than the limit of {MAX_DEPTH} levels."


def read_json(path: Path, prompt_column: str) -> Iterator[tuple[int, dict[str, Any]]]:
    """Each row, with its line. In a list, where lines say nothing, with the negative of its place."""
    lines = enumerate(read_lines(path, MAX_DOCUMENT), 1)
    head = list(islice(((number, line) for number, line in lines if line.strip()), 2))
    if head and _is_one_document([line.strip() for _, line in head]):
        yield from _read_document(path, prompt_column, head, lines)
        return
    problems = Findings()
    for number, line in chain(head, lines):
        if line.strip():
            try:
                yield number, _checked(_parse(line.rstrip()), line)
            except ValueError as error:
                problems.add_row(f"{path}, line {number}: {_explain(error)}")
    problems.raise_any()


def _is_one_document(head: list[str]) -> bool:
    if len(head) == 1:
        return True
    first, second = head
    return not first.endswith("]") if first[0] == "[" else first[0] == "{" and (first[-1] in "{[" or second[0] == '"')


def _read_document(path: Path, prompt_column: str, head: list[Any], rest: Any) -> Iterator[tuple[int, Any]]:
    pieces: list[str] = []
    size = 0
    for number, line in chain(head, rest):
        pieces += ["\n"] * (number - len(pieces) - 1) + [line]  # blank lines too, so that numbers stay true
        if (size := size + len(line)) > MAX_DOCUMENT:
            raise ValueError(f"{path} is over {MAX_DOCUMENT} characters, the limit for one JSON value. Use JSON Lines.")
    try:
        rows = _parse("".join(pieces))
    except ValueError as error:
        raise ValueError(f"{path}, line {getattr(error, 'lineno', head[0][0])}: {_explain(error)}") from error
    if isinstance(rows, dict) and prompt_column.lower() not in map(str.lower, rows):
        lists = [key for key, value in rows.items() if isinstance(value, list) and value and isinstance(value[0], dict)]
        if len(lists) > 1:
            raise ValueError(f"{path} holds several lists of rows ({', '.join(lists)}). Save each as a file.")
        rows = rows[lists[0]] if lists else rows
    problems = Findings()
    for at, row in enumerate(rows if isinstance(rows, list) else [rows], 1):
        try:
            yield -at, _checked(row)
        except ValueError as error:
            problems.add_row(f"{path}, item {at}: {_explain(error)}")
    problems.raise_any()


def _parse(text: str) -> Any:
    try:
        return json.loads(text)
    except RecursionError:
        raise ValueError(_TOO_DEEP) from None


def _checked(row: Any, line: str | None = None) -> dict[str, Any]:
    """`line` is the row's text, a look at which usually spares the walk."""
    if not isinstance(row, dict):
        raise ValueError(f'a row is an object such as {{"prompt": "..."}}, not {row!r:.40}.')
    if line is None or line.count("[") + line.count("{") > MAX_DEPTH or "\\ud" in line or "\\uD" in line:
        if is_nested_deeper(row, MAX_DEPTH):
            raise ValueError(_TOO_DEEP)
        json.dumps(row, ensure_ascii=False).encode()
    return row


def _explain(error: ValueError) -> str:
    if isinstance(error, json.JSONDecodeError):
        near = error.doc[max(0, error.pos - 20) : error.pos + 20]
        return f"not valid JSON at column {error.colno}, near {near!r}: {error.msg}."
    if isinstance(error, UnicodeError):
        return "holds half of a surrogate pair, as a cut emoji leaves. Remove it."
    return str(error)
