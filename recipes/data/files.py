"""Reads text files into a `Dataset` whose values are exactly those in the files.

The loaders of `datasets` infer types: `007` becomes 7, `NA` becomes null, a date becomes a timestamp, and nested rows
are padded to one shape. Here Arrow holds only columns of one plain type, and any other column as JSON text.
"""

import json
from array import array
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any
from uuid import uuid4

import pyarrow as pa
from datasets import Dataset
from tqdm.auto import tqdm

from recipes.data.delimited import read_delimited
from recipes.data.json_rows import read_json
from recipes.data.text import EncodingError

MAX_COLUMNS = 1000
READERS: dict[str, Any] = {".csv": read_delimited, ".tsv": read_delimited} | dict.fromkeys(
    (".json", ".jsonl", ".ndjson"), read_json
)
_CHUNK = 10_000
_PLAIN = {str: pa.large_string(), int: pa.int64(), float: pa.float64(), bool: pa.bool_()}


@dataclass(frozen=True)
class Source:
    """The rows of one split as they were stored, before they are decoded and checked."""

    rows: Any  # a `Dataset` or an `IterableDataset`
    name: str
    locate: Callable[[int], str] = "row {}".format
    encoded: frozenset[str] = frozenset()
    """The columns that hold their values as JSON text."""
    folder: Path = Path()
    """The folder that image paths are relative to."""
    keeps_order: bool = False
    """True for a generator, which may choose each row by how training has gone."""


def extension(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def read_files(paths: Sequence[Path], prompt_column: str, encoding: str | None, kind: str | None = None) -> Source:
    """Reads the files as one split. `kind` is the key of `READERS` to use for a file with an unknown extension."""
    columns: dict[str, _Column] = defaultdict(_Column)
    places, starts = array("q"), []
    for path in paths:
        starts.append(len(places))
        rows = _read_file(path, prompt_column, encoding, kind)
        for place, row in tqdm(rows, f"Reading {path.name}", leave=False, unit=" rows", unit_scale=True, delay=1):
            for name, value in row.items():
                columns[name].put(len(places), value)
            places.append(place)
            if len(columns) > MAX_COLUMNS:
                raise ValueError(f"{path}, {_place(place)}: more than the limit of {MAX_COLUMNS} columns.")
        if len(places) == starts[-1] or not columns:
            raise ValueError(f"{path} has no rows of data.")

    def locate(row: int) -> str:
        file = f" of {paths[bisect_right(starts, row) - 1].name}" if len(paths) > 1 else ""
        return _place(places[row]) + file

    name = str(paths[0] if len(paths) == 1 else paths[0].parent)
    return replace(_source(columns, len(places), name), locate=locate, folder=paths[0].parent)


def of_rows(rows: list[dict[str, Any]], name: str) -> Source:
    columns: dict[str, _Column] = defaultdict(_Column)
    try:
        for at, row in enumerate(rows):
            for key, value in row.items():
                columns[key].put(at, value)
        return _source(columns, len(rows), name)
    except TypeError as error:
        raise ValueError(f"{name}: {error}. For images and other objects, return a `Dataset`.") from error


def _source(columns: dict[str, "_Column"], length: int, name: str) -> Source:
    table = pa.table({key: column.finish(length) for key, column in columns.items()})
    encoded = frozenset(key for key, column in columns.items() if column.encoded)
    # Without a fingerprint, `datasets` would copy the whole table to hash it.
    return Source(Dataset(table, fingerprint=uuid4().hex), name, encoded=encoded)


def _read_file(
    path: Path, prompt_column: str, encoding: str | None, kind: str | None
) -> Iterator[tuple[int, dict[str, Any]]]:
    reader = READERS.get(extension(path)) or READERS[str(kind)]
    try:
        yield from reader(path, prompt_column, encoding)
    except EncodingError as error:
        raise ValueError(
            f"{error} Or set `dataset_encoding` to the encoding that it has, such as cp1252 for Excel's plain CSV in "
            "Western languages."
        ) from error


def _place(place: int) -> str:
    return f"line {place}" if place > 0 else f"item {-place}"


class _Column:
    """Collects one column, and moves its values in chunks into Arrow, where they take a fraction of the memory."""

    def __init__(self) -> None:
        self.encoded = False
        self._kind: type | None = None
        self._chunks: list[Any] = []
        self._values: list[Any] = []
        self._length = 0

    def put(self, row: int, value: Any) -> None:
        if row > self._length:
            self._values += [None] * (row - self._length)
        self._values.append(value)
        self._length = row + 1
        if len(self._values) >= _CHUNK:
            self._flush()

    def finish(self, length: int) -> Any:
        self._values += [None] * (length - self._length)
        self._flush()
        kind = _PLAIN[str if self.encoded else self._kind or str]
        return pa.chunked_array([chunk.cast(kind) for chunk in self._chunks])

    def _flush(self) -> None:
        values, self._values = self._values, []
        kinds = {*map(type, values), self._kind} - {type(None), None}
        too_large = kinds == {int} and any(value and abs(value) >> 63 for value in values)
        if not self.encoded and (len(kinds) > 1 or not kinds <= _PLAIN.keys() or too_large):
            self.encoded = True
            self._chunks = [_as_json(chunk.to_pylist()) for chunk in self._chunks]
        self._kind = next(iter(kinds), None)
        self._chunks.append(_as_json(values) if self.encoded else pa.array(values, self._kind and _PLAIN[self._kind]))


def _as_json(values: list[Any]) -> Any:
    return pa.array([None if value is None else json.dumps(value) for value in values], _PLAIN[str])
