"""Reads TRL's `datasets` key into one source. Its local text files are read as they are under `dataset_name`."""

import json
from bisect import bisect_right
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import accumulate
from pathlib import Path
from typing import Any
from uuid import uuid4

import datasets
from datasets import Dataset, Features, ReadInstruction, Value
from datasets.data_files import DataFilesDict, get_data_patterns, sanitize_patterns
from datasets.utils.file_utils import is_local_path
from trl import get_dataset

from recipes.data.files import READERS, Source, extension, read_files
from recipes.data.rows import IMAGES
from recipes.problems import suggest

TEXT_LOADERS = ("csv", "json")


def read_mixture(recipe: Any, mixture: Any) -> Source:
    name = "the mixture of `datasets`"
    files = [_text_files(entry) for entry in mixture.datasets]
    if not any(files):
        return Source(_load(mixture, mixture.datasets), name)
    parts = _with_same_columns([
        _read_text(entry, own, recipe) if own else Source(_load(mixture, [replace(entry, fraction=None)]), entry.path)
        for entry, own in zip(mixture.datasets, files, strict=True)
    ])  # fmt: skip
    tables = _by_fraction([part.rows for part in parts], mixture)
    if not all(isinstance(table, Dataset) for table in tables):
        streams = [table.to_iterable_dataset() if isinstance(table, Dataset) else table for table in tables]
        return Source(datasets.concatenate_datasets(streams), name, encoded=_encoded(parts))
    starts = [0, *accumulate(map(len, tables))]

    def locate(row: int) -> str:
        at = bisect_right(starts, row) - 1
        return f"{parts[at].locate(row - starts[at])} of {parts[at].name}"

    return Source(datasets.concatenate_datasets(tables), name, locate, _encoded(parts))


def _encoded(parts: list[Source]) -> frozenset[str]:
    return frozenset(name for part in parts for name in part.encoded)


def _load(mixture: Any, entries: list[Any]) -> Any:
    # TRL would split without a seed, and so differently on each rank and after each resume.
    return get_dataset(replace(mixture, datasets=entries, test_split_size=None))["train"]


def _read_text(entry: Any, files: dict[str, list[Path]], recipe: Any) -> Source:
    read = partial(
        read_files, prompt_column=recipe.dataset_prompt_column, encoding=recipe.dataset_encoding, kind=f".{entry.path}"
    )
    part = _with_whole_image_paths(_slice(files, entry.split, read))
    if entry.columns is None:
        return part
    known = {name.lower(): name for name in part.rows.column_names}
    names = [name if name in part.rows.column_names else known.get(name.lower(), name) for name in entry.columns]
    return replace(part, rows=part.rows.select_columns(names), encoded=part.encoded.intersection(names))


def _text_files(entry: Any) -> dict[str, list[Path]] | None:
    """Returns the files of each split if they are all local text files, and otherwise None."""
    path = Path(entry.path).expanduser()
    if entry.path in TEXT_LOADERS:
        folder = str(Path(entry.data_dir or "").expanduser().resolve())
        patterns = sanitize_patterns(entry.data_files) if entry.data_files else get_data_patterns(folder)
        if not all(is_local_path(pattern) for own in patterns.values() for pattern in own):
            return None
        found = DataFilesDict.from_patterns(patterns, folder)
    elif path.is_dir():
        options = {"data_dir": entry.data_dir, "data_files": entry.data_files}
        found = datasets.load_dataset_builder(str(path), entry.name, **options).config.data_files
    elif path.is_file():
        found = {"train": [path]}
    else:
        return None
    files = {str(split): list(map(Path, names)) for split, names in (found or {}).items()}
    are_text = files and all(extension(file) in READERS for own in files.values() for file in own)
    return files if are_text or entry.path in TEXT_LOADERS else None


def _slice(files: dict[str, list[Path]], spec: str, read: Callable[[list[Path]], Source]) -> Source:
    """Reads the rows that `spec` selects: a split or, as in `load_dataset`, slices such as `train[:10%]+test`."""
    names = list(dict.fromkeys(piece.partition("[")[0].strip() for piece in spec.split("+")))
    for name in names:
        if name not in files:
            raise ValueError(f"there is no split {name!r}, only: {', '.join(files)}.{suggest(name, files)}")
    whole = read([file for name in names for file in files[name]])
    if spec in files:
        return whole
    lengths = {name: len(read(files[name]).rows) for name in names}
    starts = dict(zip(names, accumulate([0, *lengths.values()]), strict=False))
    rows = [
        starts[piece.splitname] + row
        for piece in ReadInstruction.from_spec(spec).to_absolute(lengths)
        for row in range(piece.from_, piece.to)
    ]
    return replace(whole, rows=whole.rows.select(rows, keep_in_memory=True), locate=lambda at: whole.locate(rows[at]))


def _with_whole_image_paths(part: Source) -> Source:
    """Makes image paths absolute, since each is relative to its own data file and a mixture has several files."""

    def whole(value: Any) -> Any:
        if isinstance(value, list):
            return list(map(whole, value))
        return str(part.folder.absolute() / value) if value and isinstance(value, str) else value

    def whole_in_json(text: str) -> str:
        return json.dumps(whole(json.loads(text)))

    rows = part.rows
    for name in rows.column_names:
        if name.strip().lower() in IMAGES:
            rows = _map_column(rows, name, whole_in_json if name in part.encoded else whole, rows.features[name])
    return replace(part, rows=rows)


def _with_same_columns(parts: list[Source]) -> list[Source]:
    """Spells each column as the first part does. A column whose type differs among the parts becomes JSON text."""
    spellings: dict[str, str] = {}
    kinds: dict[str, set[str]] = {}
    renamed = []
    for part in parts:
        rows = part.rows if part.rows.features else datasets.concatenate_datasets([part.rows])  # finds a stream's
        names = {name: spellings.get(name.lower(), name) for name in rows.features}
        names = {old: new for old, new in names.items() if new not in rows.features}
        rows = rows.rename_columns(names) if names else rows
        encoded = frozenset(names.get(name, name) for name in part.encoded)
        for name, feature in rows.features.items():
            spellings.setdefault(name.lower(), name)
            kinds.setdefault(name, set()).add("json" if name in encoded else repr(feature))
        renamed.append(replace(part, rows=rows, encoded=encoded))
    return [_as_json(part, {name for name in part.rows.features if len(kinds[name]) > 1}) for part in renamed]


def _as_json(part: Source, names: set[str]) -> Source:
    def encode(value: Any, name: str) -> str:
        try:
            return json.dumps(value)
        except TypeError as error:
            raise ValueError(f"the column `{name}` of {part.name} cannot be mixed with text. Leave it out.") from error

    rows = part.rows
    for name in sorted(names - part.encoded):
        rows = _map_column(rows, name, partial(encode, name=name), Value("large_string"))
    return replace(part, rows=rows, encoded=part.encoded | names)


def _map_column(rows: Any, name: str, change: Callable[[Any], Any], feature: Any) -> Any:
    """Applies `change` to each value of a column, except nulls."""

    def batch(values: list[Any]) -> dict[str, list[Any]]:
        return {name: [None if value is None else change(value) for value in values]}

    options = {"keep_in_memory": True, "new_fingerprint": uuid4().hex} if isinstance(rows, Dataset) else {}
    return rows.map(
        batch, batched=True, input_columns=name, features=Features(rows.features | {name: feature}), **options
    )


def _by_fraction(tables: list[Any], mixture: Any) -> list[Any]:
    """Takes the first rows of each table, in the requested shares and as many as possible without repeating a row."""
    fractions = [entry.fraction for entry in mixture.datasets]
    if all(fraction is None for fraction in fractions):
        return tables
    if None in fractions:
        raise ValueError("`fraction` must be set for every entry or for none.")
    if min(fractions) < 0 or not sum(fractions):
        raise ValueError("no `fraction` may be below 0, and one must be above it.")
    if not all(isinstance(table, Dataset) for table in tables):
        raise ValueError("`fraction` cannot be honoured for a stream, which has no length.")
    shares = [fraction / sum(fractions) for fraction in fractions]
    total = min(len(table) / share for table, share in zip(tables, shares, strict=True) if share)
    return [table.select(range(round(share * total))) for table, share in zip(tables, shares, strict=True)]
