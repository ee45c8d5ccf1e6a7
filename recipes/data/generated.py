"""Data that a user's function makes. Only training consumes a generator, so it may hand each row out once."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import chain, islice
from typing import Any
from uuid import uuid4

from datasets import Dataset, IterableDataset

from recipes.data.files import Source, of_rows


@dataclass
class _Stream:
    function: Callable[[], Iterator[Any]]
    started: Iterator[Any] | None = None
    """The generator from which the checks have taken `first`."""
    first: tuple[Any, ...] = ()


# `datasets` pickles and copies what a stream is made of, so it is given only a key.
_streams: dict[str, _Stream] = {}
_checks: list[None] = []


@contextmanager
def only_first_rows() -> Iterator[None]:
    """Inside, each generator seems to have one row. That row is kept for whoever reads the stream afterwards."""
    _checks.append(None)
    try:
        yield
    finally:
        _checks.pop()


def splits_of(function: Callable[[], Any], name: str, train_split: str) -> dict[str, Callable[[], Source]]:
    """`function` is a generator of rows, or returns one split, or a mapping of several by name."""
    made = function if inspect.isgeneratorfunction(function) else function()
    splits = made if isinstance(made, Mapping) else {train_split: made}
    return {str(key): partial(_source, rows, f"{name} ({key})") for key, rows in splits.items()}


def _source(rows: Any, name: str) -> Source:
    if inspect.isgeneratorfunction(rows):
        _streams[key := uuid4().hex] = _Stream(rows)
        return Source(IterableDataset.from_generator(_read, gen_kwargs={"key": key}), name, keeps_order=True)
    if isinstance(rows, Dataset | IterableDataset):
        return Source(rows, name)
    if isinstance(rows, list) and all(isinstance(row, dict) for row in rows):
        return of_rows(rows, name)
    raise ValueError(f"{name} is {rows!r:.60}, not a list of dicts, a `Dataset` or a generator function.")


def _read(key: str) -> Iterator[Any]:
    stream = _streams[key]
    if stream.started is None:
        stream.started = stream.function()
        stream.first = tuple(islice(stream.started, 1))
    first, rest = stream.first, stream.started
    if not _checks:
        stream.started = None
    for row in first if _checks else chain(first, rest):
        if not isinstance(row, dict):
            raise ValueError(f"A generator's rows are dicts, such as {{'prompt': ...}}, not {row!r:.60}.")
        yield dict(row)
