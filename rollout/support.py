"""The set of tokens that each draw of a completion could have picked."""

from collections.abc import Iterable, Sequence
from functools import cache
from itertools import chain, pairwise
from typing import Any, Self

import numpy as np
import torch


def pack(allowed: torch.Tensor) -> torch.Tensor:
    """Packs booleans `[..., vocab]` into an int32 bitmask: token `t` is bit `t % 32` of word `t // 32`."""
    bits = torch.nn.functional.pad(allowed, (0, -allowed.shape[-1] % 32)).unflatten(-1, (-1, 32))
    return (bits.int() << torch.arange(32, dtype=torch.int32, device=bits.device)).sum(-1, dtype=torch.int32)


def unpack(bitmask: torch.Tensor, vocab: int) -> torch.Tensor:
    shifts = torch.arange(32, dtype=torch.int32, device=bitmask.device)
    return (bitmask[..., None] >> shifts & 1).bool().flatten(-2)[..., :vocab]


class Support(Sequence[list[int]]):
    """`support[i]` lists the token ids that draw `i` chose among.

    A set is kept as the non-zero words of its bitmask: 8 bytes a token if it is narrow, as under top-k, and at most
    twice the bitmask if it is wide. Draws with the same set, as most are under a constraint, share it.
    """

    def __init__(self, sets: Iterable[np.ndarray]) -> None:
        self._sets = list(sets)  # each is [2, words]: their indices, and their bits

    def __len__(self) -> int:
        return len(self._sets)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return Support(self._sets[index])
        places, words = self._sets[index]
        word, bit = np.nonzero(words[:, None] >> np.arange(32, dtype=np.int32) & 1)
        return (places[word] * 32 + bit).tolist()

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Sequence) and list(self) == list(other)

    def __repr__(self) -> str:
        return f"<support of {len(self)} draws>"

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickles the sets as one array, which is many times faster than one array for each draw."""
        distinct = {id(found): found for found in self._sets}
        order = {key: at for at, key in enumerate(distinct)}
        entries = np.concatenate([np.zeros((2, 0), np.int32), *distinct.values()], 1)
        counts = np.array([found.shape[1] for found in distinct.values()], int)
        return _unpickle, (entries, counts, [order[id(found)] for found in self._sets])

    @classmethod
    def from_ids(cls, sets: Sequence[np.ndarray]) -> Self:
        draw = np.repeat(np.arange(len(sets)), [len(ids) for ids in sets])
        ids = np.concatenate(sets).astype(np.int64)
        keys, word = np.unique(draw << 32 | ids >> 5, return_inverse=True)
        words = np.zeros(len(keys), np.int64)
        np.bitwise_or.at(words, word, 1 << (ids & 31))
        return cls(_split(np.stack([keys, words]).astype(np.int32), np.bincount(keys >> 32, minlength=len(sets))))

    @classmethod
    def everything(cls, draws: int, vocab: int) -> Self:
        """Returns a support of the whole vocabulary, for draws that no filter applied to."""
        words = np.arange(-(-vocab // 32), dtype=np.int32)
        return cls([np.stack([words, np.full_like(words, -1)])] * draws)

    @classmethod
    def join(cls, parts: Iterable[Self]) -> Self:
        return cls(chain.from_iterable(part._sets for part in parts))

    def to_tensors(self) -> list[torch.Tensor]:
        """Returns tensors for saving: the distinct sets end to end, their sizes, and each draw's set."""
        _, first, which = np.unique([id(found) for found in self._sets], return_index=True, return_inverse=True)
        sets = [self._sets[at] for at in first]
        return [torch.as_tensor(part) for part in (np.concatenate(sets, 1), [one.shape[1] for one in sets], which)]

    @classmethod
    def from_tensors(cls, entries: torch.Tensor, sizes: torch.Tensor, which: torch.Tensor) -> Self:
        return cls(map(_split(entries.numpy(), sizes.numpy()).__getitem__, which.tolist()))

    def bitmasks(self, draws: np.ndarray, vocab: int, device: torch.device) -> torch.Tensor:
        """Returns the dense `[len(draws), words]` bitmasks of some draws."""
        sets = [self._sets[draw] for draw in draws]
        _, first, which = np.unique([id(found) for found in sets], return_index=True, return_inverse=True)
        dense = np.zeros((len(first), -(-vocab // 32)), np.int32)
        for row, (places, words) in enumerate(sets[at] for at in first):
            dense[row, places] = words
        return torch.from_numpy(dense).to(device)[torch.from_numpy(which).to(device)]


class SupportTable:
    """Keeps the distinct sets of one call, so that only a new set is copied from the device."""

    def __init__(self) -> None:
        self._sets: dict[int, np.ndarray] = {}

    def from_bitmasks(self, bitmasks: torch.Tensor) -> Support:
        """Converts `[draws, words]` bitmasks, on any device, to a `Support`."""
        factors = _hash_factors(bitmasks.shape[1], bitmasks.device)
        keys = torch.cat([(part * factors).sum(1) for part in bitmasks.split(2048)]).tolist()
        new = [pair for pair in dict(zip(keys, range(len(keys)), strict=True)).items() if pair[0] not in self._sets]
        for start in range(0, len(new), 2048):
            new_keys, draws = zip(*new[start : start + 2048], strict=True)
            masks = bitmasks[list(draws)]
            row, place = masks.nonzero().T
            entries = torch.stack([place.int(), masks[row, place]]).cpu().numpy()
            self._sets.update(zip(new_keys, _split(entries, masks.count_nonzero(1).cpu().numpy()), strict=True))
        return Support(map(self._sets.__getitem__, keys))


@cache
def _hash_factors(words: int, device: torch.device) -> torch.Tensor:
    """Returns the fixed odd factors of a 64-bit multilinear hash."""
    return torch.from_numpy(np.random.default_rng(0).integers(-(1 << 63), 1 << 63, words) | 1).to(device)


def _unpickle(entries: np.ndarray, counts: np.ndarray, draws: list[int]) -> Support:
    return Support(map(_split(entries, counts).__getitem__, draws))


def _split(entries: np.ndarray, counts: np.ndarray) -> list[np.ndarray]:
    return [entries[:, start:end] for start, end in pairwise([0, *counts.cumsum().tolist()])]
