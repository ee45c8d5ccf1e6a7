"""TRL's data loader asks for each row once for each generation, and for the whole batch once for each micro-batch."""

import copy
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Self

from datasets import Dataset

from trainers.compat.batches import copied

_COPYING_THREADS = 8


def with_each_row_read_once(data: Any, repeats: int) -> Any:
    """Returns a stand-in for a table, for a data loader that asks for each batch `repeats` times."""
    # A transform may change a row at random, and then each generation has its own.
    if not isinstance(data, Dataset) or data.format["type"]:
        return data
    stand_in = copy.copy(data)
    stand_in.__getitems__ = _BatchReader(data, repeats)
    return stand_in


class _Rows(list[Any]):
    """An unformatted table's rows hold no tensor, so the loader need not search them for any to pin or move."""

    def pin_memory(self) -> Self:
        return self

    def to(self, *_: Any, **__: Any) -> Self:
        return self


class _BatchReader:
    def __init__(self, data: Dataset, repeats: int) -> None:
        self._data, self._repeats, self._left = data, repeats, 0
        self._has_images = bool(data.features.keys() & {"image", "images"})
        self._indices: list[int] = []

    def __call__(self, indices: list[int]) -> list[Any]:
        if is_new := not self._left or indices != self._indices:
            distinct = list(dict.fromkeys(indices))
            self._read = dict(zip(distinct, self._data.__getitems__(distinct), strict=True))
            self._indices, self._left = indices, self._repeats
        if not self._has_images:
            self._rows = _Rows(copied(self._read[at]) for at in indices)
        elif is_new:  # copying images takes long, and TRL does not look at a batch's further repeats
            with ThreadPoolExecutor(_COPYING_THREADS) as pool:  # Pillow copies without the GIL
                self._rows = _Rows(pool.map(copied, (self._read[at] for at in indices)))
        self._left -= 1
        return self._rows
