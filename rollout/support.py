"""The set of tokens that each draw of a completion could have picked."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch


def pack(allowed: torch.Tensor) -> torch.Tensor:
    """Booleans `[..., vocab]` as an int32 bitmask: token `t` is bit `t % 32` of word `t // 32`."""
    bits = torch.nn.functional.pad(allowed, (0, -allowed.shape[-1] % 32)).unflatten(-1, (-1, 32))
    return (bits.int() << torch.arange(32, dtype=torch.int32, device=bits.device)).sum(-1, dtype=torch.int32)


def unpack(bitmask: torch.Tensor, vocab: int) -> torch.Tensor:
    shifts = torch.arange(32, dtype=torch.int32, device=bitmask.device)
    return (bitmask[..., None] >> shifts & 1).bool().flatten(-2)[..., :vocab]


@dataclass(frozen=True, eq=False, repr=False)
class Support(Sequence[list[int]]):
    """`support[i]` lists the token ids that draw `i` chose among.

    Only the non-zero words of each draw's bitmask are kept. That takes 8 bytes a token for a narrow set, and
    never more than twice the bitmask for a wide one, as top-p gives where the model is unsure.
    """

    _starts: np.ndarray  # [draws + 1]: where each draw's words begin
    _places: np.ndarray  # each word's index in the bitmask
    _words: np.ndarray

    def __len__(self) -> int:
        return len(self._starts) - 1

    def __getitem__(self, index: Any) -> Any:
        draws = range(len(self))[index]
        if isinstance(draws, range):
            if draws.step != 1:
                return [self[draw] for draw in draws]
            starts = self._starts[draws.start : draws.start + len(draws) + 1]
            span = slice(starts[0], starts[-1])
            return Support(starts - starts[0], self._places[span], self._words[span])
        span = slice(*self._starts[draws : draws + 2])
        word, bit = np.nonzero(self._words[span, None] >> np.arange(32, dtype=np.int32) & 1)
        return (self._places[span][word] * 32 + bit).tolist()

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Sequence) and list(self) == list(other)

    def __repr__(self) -> str:
        return f"<support of {len(self)} draws>"

    @classmethod
    def from_bitmasks(cls, bitmasks: torch.Tensor) -> Self:
        """From `[draws, words]`, on any device."""
        draws, width = bitmasks.shape
        flat = bitmasks.flatten()
        found = flat.nonzero()[:, 0]
        starts = torch.searchsorted(found, torch.arange(draws + 1, device=flat.device) * width)
        return cls(starts.cpu().numpy(), (found % width).int().cpu().numpy(), flat[found].cpu().numpy())

    @classmethod
    def from_ids(cls, sets: Sequence[np.ndarray]) -> Self:
        draw = np.repeat(np.arange(len(sets)), [len(ids) for ids in sets])
        ids = np.concatenate(sets).astype(np.int64)
        keys, word = np.unique(draw << 32 | ids >> 5, return_inverse=True)
        words = np.zeros(len(keys), np.int64)
        np.bitwise_or.at(words, word, 1 << (ids & 31))
        starts = np.searchsorted(keys >> 32, np.arange(len(sets) + 1))
        return cls(starts, keys.astype(np.int32), words.astype(np.int32))

    @classmethod
    def join(cls, parts: Sequence[Self]) -> Self:
        counts = np.concatenate([[0], *(np.diff(part._starts) for part in parts)])
        places = np.concatenate([part._places for part in parts])
        return cls(counts.cumsum(), places, np.concatenate([part._words for part in parts]))

    def bitmasks(self, draws: np.ndarray, vocab: int, device: torch.device) -> torch.Tensor:
        """The dense `[len(draws), words]` bitmasks of some draws."""
        counts = self._starts[draws + 1] - self._starts[draws]
        found = np.repeat(self._starts[draws] - (counts.cumsum() - counts), counts) + np.arange(counts.sum())
        row = np.repeat(np.arange(len(draws), dtype=np.int32), counts)
        row_at, place, word = torch.from_numpy(np.stack([row, self._places[found], self._words[found]])).to(device)
        dense = torch.zeros(len(draws), -(-vocab // 32), dtype=torch.int32, device=device)
        dense[row_at, place] = word
        return dense
