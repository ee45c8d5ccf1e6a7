"""A group's rows have the same images, which TRL would decode again for each of them."""

import copy
from typing import Any

from datasets import Dataset

from trainers.compat.batches import copied


def with_each_row_read_once(data: Any, repeats: int) -> Any:
    """For a data loader, which asks for each row once for each generation, and for the whole batch `repeats` times."""
    # A transform may change a row at random, and then each generation has its own.
    if not isinstance(data, Dataset) or data.format["type"] or not data.features.keys() & {"image", "images"}:
        return data
    stand_in = copy.copy(data)
    stand_in.__getitems__ = _BatchReader(data, repeats)
    return stand_in


class _BatchReader:
    """TRL generates from the first of a batch's repeats, and does not look at the others."""

    def __init__(self, data: Dataset, repeats: int) -> None:
        self._data, self._repeats, self._left = data, repeats, 0
        self._indices: list[int] = []

    def __call__(self, indices: list[int]) -> list[Any]:
        if not self._left or indices != self._indices:
            distinct = list(dict.fromkeys(indices))
            read = dict(zip(distinct, self._data.__getitems__(distinct), strict=True))
            self._rows, self._indices, self._left = [copied(read[at]) for at in indices], indices, self._repeats
        self._left -= 1
        return self._rows
