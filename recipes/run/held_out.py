"""Choosing a run's held-out rows, so that none has a prompt that its model was or will be trained on."""

import logging
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
from datasets import Dataset

from recipes.data.split import FILE, NO_KEYS, Split, draw, rows_for
from recipes.run.folders import CONFIG, settings_of

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class KeyedRows:
    rows: Dataset
    """The rows, without those that were dropped as overlong."""
    keys: np.ndarray
    """The key of every stored row's prompt.

    It includes dropped rows, since another context length would drop others.
    """
    dropped: list[int]

    def select(self, chosen: np.ndarray) -> Dataset:
        """Returns the chosen rows that were not dropped. `chosen` is a mask over `keys`."""
        return self.rows.select(np.flatnonzero(np.delete(chosen, self.dropped)), keep_in_memory=True)


@dataclass(frozen=True)
class Division:
    train: Dataset
    test: Dataset | None
    split: Split | None
    """The split for the run to store. None if it was only inferred, and so must not be stored as a record."""
    is_certain: bool = True
    """False if the division is right only as long as the data is the same as in an earlier run."""


@dataclass(frozen=True)
class History:
    """The prompts that the earlier runs of some models trained on and held out."""

    split: Split
    folders: list[Path]
    is_certain: bool

    @classmethod
    def of(cls, models: list[str], data: KeyedRows, settings: dict[str, Any]) -> Self:
        """Reads the split of each model's run, or infers it. `settings` are those of the present run."""
        splits, is_certain = {}, True
        for folder in map(Path, models):
            if has_record(folder):
                splits[folder] = Split.read(folder / FILE)
            elif _is_of_a_run(folder) and settings["test_split_size"]:
                splits[folder], is_certain = _infer_split(folder, data, settings), False
        trained = np.concatenate([NO_KEYS, *(split.trained for split in splits.values())])
        held_out = np.concatenate([NO_KEYS, *(split.held_out for split in splits.values())])
        sizes = {split.size for split in splits.values()}
        split = Split(trained, np.setdiff1d(held_out, trained), sizes.pop() if len(sizes) == 1 else None)
        return cls(split, list(splits), is_certain)

    @property
    def name(self) -> str:
        return f"the run of {' and '.join(map(str, self.folders))}"


def has_record(folder: Path) -> bool:
    return (folder / FILE).is_file()


def divide_as_recorded(data: KeyedRows, models: list[str]) -> Division | None:
    """Holds out what the models' runs did. None if they held out none of this data, or most of it is new to them."""
    history = History.of(models, data, {"test_split_size": None})
    is_held = np.isin(data.keys, history.split.held_out)
    if not len(test := data.select(is_held)) or np.mean(is_held | np.isin(data.keys, history.split.trained)) <= 0.5:
        return None
    is_certain = all(has_record(folder) or not _is_of_a_run(folder) for folder in map(Path, models))
    return Division(data.select(~is_held), test, None, is_certain)


def _is_of_a_run(folder: Path) -> bool:
    is_checkpoint = re.fullmatch(r"checkpoint-\d+", folder.name)
    return (folder / CONFIG).is_file() or bool(is_checkpoint and (folder.parent / CONFIG).is_file())


def divide(data: KeyedRows, settings: dict[str, Any], models: list[str], checkpoint: Path | None) -> Division:
    """Applies `test_split_size`, if it is set. `models` are those that the run starts from or evaluates."""
    size = settings["test_split_size"] or None
    if size and checkpoint and not has_record(checkpoint):
        return _resume_without_record(data, settings, checkpoint)
    history = History.of([str(checkpoint)] if checkpoint else models, data, settings)
    is_held = _choose(data.keys, size, history, bool(checkpoint)) if size else np.zeros(len(data.keys), bool)
    trained = np.union1d(history.split.trained, data.keys[~is_held])
    held_out = np.setdiff1d(np.union1d(history.split.held_out if checkpoint else NO_KEYS, data.keys[is_held]), trained)
    split = Split(trained, held_out, size)
    if not size:
        return Division(data.rows, None, split)
    train, test = data.select(~is_held), data.select(is_held)
    if not len(test):
        raise ValueError("every row that `test_split_size` holds out is dropped as overlong. Hold out more.")
    return Division(train, test, split, history.is_certain)


def _choose(keys: np.ndarray, size: float, history: History, resumes: bool) -> np.ndarray:
    """Returns whether each row is held out."""
    earlier = history.split
    is_held = np.isin(keys, earlier.held_out)
    if is_held.any() and (resumes or earlier.size == size):
        if missing := len(np.setdiff1d(earlier.held_out, keys)):
            logger.warning("%d of the prompts that %s held out are no longer in the data.", missing, history.name)
        return is_held
    if resumes:
        raise ValueError(f"it has none of the prompts that {history.name} held out. Restore them, or start a new run.")

    count = rows_for(size, len(keys))
    if count >= len(keys):
        raise ValueError(f"`test_split_size` would hold out {count} rows of {len(keys)}, and leave none to train on.")
    is_held = draw(keys, count, earlier)
    if is_held.all():
        raise ValueError(
            f"its {len(keys)} rows have only {len(np.unique(keys))} different prompts. `test_split_size` keeps each "
            "prompt on one side, and would leave none to train on. Hold out fewer, or set `dataset_test_split`."
        )
    if not is_held.any():
        raise ValueError(
            f"{history.name} was given every one of its prompts to train on, so none can be held out. "
            "Add other prompts, or set `test_split_size` to 0."
        )
    if is_held.sum() < count:
        logger.warning("Only %d rows are held out, because %s trained on the rest.", is_held.sum(), history.name)
    if len(earlier.held_out) and not np.isin(keys, earlier.held_out).any():
        logger.warning("The data has none of the prompts that %s held out, so others are chosen.", history.name)
    return is_held


def leave_out_trained(test: KeyedRows, trained: np.ndarray, name: str) -> Dataset:
    """Drops training prompts from the data's own test split. If it has no others, that is taken as intended."""
    is_trained = np.isin(test.keys, trained)
    unseen = test.select(~is_trained)
    if not len(unseen):
        logger.warning("Every prompt of the split %r is a training prompt too, so it is not truly held out.", name)
        return test.rows
    if is_trained.any():
        logger.warning("%d rows of the split %r are left out: their prompts are trained on.", is_trained.sum(), name)
    return unseen


def _infer_split(folder: Path, data: KeyedRows, settings: dict[str, Any]) -> Split:
    """Works out the split of a run that stored its settings but not its split."""
    before = settings_of(folder)
    size = before.get("test_split_size")
    if size:
        is_held = _held_by_place(folder, data, size)
        return Split(data.keys[~is_held], np.setdiff1d(data.keys[is_held], data.keys[~is_held]), size)
    if _data_of(before) == _data_of(settings):
        return Split(data.keys, NO_KEYS, None)
    logger.warning("warning: %s has no record of its prompts. It may have been trained on those held out now.", folder)
    return Split(NO_KEYS, NO_KEYS, None)


def _data_of(settings: dict[str, Any]) -> list[Any]:
    """Returns the settings that identify the data.

    A file's folder is left out, since a relative path depends on the working folder.
    """
    others = [settings.get(key) or None for key in ("datasets", "dataset_config", "dataset_train_split")]
    return [Path(settings.get("dataset_name") or "").name, *others]


def _resume_without_record(data: KeyedRows, settings: dict[str, Any], checkpoint: Path) -> Division:
    """Divides the data for a checkpoint without a stored split.

    The training rows must stay as they were, since the run resumes from a position among them.
    """
    is_held = _held_by_place(checkpoint, data, settings["test_split_size"])
    test = KeyedRows(data.select(is_held), np.delete(data.keys, data.dropped)[np.delete(is_held, data.dropped)], [])
    return Division(data.select(~is_held), leave_out_trained(test, data.keys[~is_held], "held out"), None, False)


def _held_by_place(folder: Path, data: KeyedRows, size: float) -> np.ndarray:
    """Returns the mask of rows that a run without a stored split held out. It chose them by position, not by prompt."""
    logger.warning(
        "warning: %s has no record of its held-out prompts, so they are worked out again from the rows' places. If a "
        "row was added, removed or moved since that run, some of them were trained on. Then restore the data, or "
        "evaluate on new prompts with `--dataset_name FILE --test_split_size 0`.", folder,
    )  # fmt: skip
    places = np.arange(len(data.keys))
    before = settings_of(folder)
    if before and "rollout_func" not in before:  # a run whose settings lack this key dropped overlong rows first
        places = np.delete(places, data.dropped)
    held = np.random.default_rng(0).permutation(places)[: rows_for(size, len(places))]
    return np.isin(np.arange(len(data.keys)), held)
