"""`dataset_name` or `datasets` -> the splits that a run needs."""

import logging
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import datasets
from datasets.data_files import DataFilesDict, DataFilesList
from datasets.io.parquet import ParquetDatasetReader

from recipes.data.files import READERS, Source, extension, read_files
from recipes.data.mixture import read_mixture
from recipes.problems import suggest
from recipes.tasks import DATASETS

logger = logging.getLogger(__name__)
Splits = Mapping[str, Callable[[], Source]]


def find_splits(recipe: Any, mixture: Any) -> Splits:
    """Returns a loader for each split, so that only the splits in use are read."""
    name = recipe.dataset_name
    streaming = recipe.dataset_streaming or mixture.streaming
    if mixture.datasets:
        return {"train": partial(read_mixture, recipe, mixture)}
    if name in DATASETS and not Path(name).exists():
        return _loaded(DATASETS[name](), name)
    path = Path(name).expanduser()
    if path.is_dir():
        return _folder(path, recipe, streaming)
    if path.exists():
        return {recipe.dataset_train_split: partial(_files, [path], recipe, streaming)}
    if extension(path) in (*READERS, ".parquet", ".xlsx") or looks_like_path(name):
        nearby = (entry.name for entry in path.parent.glob("*"))
        raise ValueError(f"there is no such file or folder as {path.absolute()}.{suggest(path.name, nearby)}")
    return _loaded(datasets.load_dataset(name, recipe.dataset_config, streaming=streaming), name)


def looks_like_path(name: str) -> bool:
    """A name on the hub is `name` or `owner/name`."""
    return name.startswith((".", "/", "~")) or name.count("/") > 1


def _folder(path: Path, recipe: Any, streaming: bool) -> Splits:
    if (path / "dataset_dict.json").exists() or (path / "state.json").exists():  # of `save_to_disk`
        saved = datasets.load_from_disk(path)
        return _loaded(saved if isinstance(saved, dict) else {recipe.dataset_train_split: saved}, str(path), path)
    builder = datasets.load_dataset_builder(str(path), recipe.dataset_config)
    files = {str(split): list(map(Path, names)) for split, names in builder.config.data_files.items()}
    if all(extension(file) in READERS for names in files.values() for file in names):
        return {key: partial(_files, names, recipe, streaming) for key, names in files.items()}
    return _loaded(datasets.load_dataset(str(path), recipe.dataset_config, streaming=streaming), str(path), path)


def _files(paths: list[Path], recipe: Any, streaming: bool) -> Source:
    path = paths[0]
    if extension(path) == ".parquet":
        # A list of data files is taken as it is, where a name would be read as a pattern.
        files = DataFilesList([str(path.absolute())], [(path.stat().st_mtime_ns,)])
        rows = ParquetDatasetReader(DataFilesDict(train=files), streaming=streaming).read()["train"]
        return Source(rows, str(path), folder=path.parent)
    if extension(path) not in READERS:
        raise ValueError(f"this kind of file is not read. Save it as one of {', '.join(READERS)} or .parquet.")
    if streaming:
        logger.warning("%s is read whole, not streamed, so that every row is checked first.", path)
    return read_files(paths, recipe.dataset_prompt_column, recipe.dataset_encoding)


def _loaded(splits: Mapping[str, Any], name: str, folder: Path = Path()) -> Splits:
    return {key: partial(Source, rows, f"{name} ({key})", folder=folder) for key, rows in splits.items()}
