"""The layers' KV pages and recurrent states, as views of raw memory."""

import math
from bisect import bisect_left
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from rollout.model.spec import LayerSpec, ModelSpec

PENDING = 8  # tokens between two writes of a state. A write costs as much as the read that every token needs.
TAPS = 4  # the kernel size of a Gated DeltaNet's convolution
_ALIGNMENT = 256
_FORKS_AT_ONCE = 64  # each takes a temporary copy
_Piece = tuple[tuple[int, ...], torch.dtype]


class State(NamedTuple):
    """A Gated DeltaNet's recurrent state, for each slot.

    `pending` and `inputs` are ring buffers, indexed by position.
    """

    matrix: Tensor  # [slots, heads, key size, value size]
    # [slots, heads, PENDING, key + correction + 4]: updates not yet in the matrix, each with its log decay.
    pending: Tensor
    inputs: Tensor  # [slots, TAPS, channels]: the convolution's latest inputs


class Cache:
    """Holds each layer's `State` or KV pages.

    Pages are `[pages, kv_heads, page_size, 2 * head_size]`, key then value.
    """

    def __init__(
        self, spec: ModelSpec, memory: Sequence[Tensor], dtype: torch.dtype, page_size: int, rows: int, length: int
    ) -> None:
        """Divides up `memory`, which is flat byte tensors.

        It fits up to `rows` states beside one row of `length` tokens, if it can, and gives the rest to pages.
        """

        def pieces(pages: int, slots: int) -> list[_Piece]:
            return [one for layer in spec.layers for one in _pieces(layer, dtype, pages, page_size, slots)]

        def does_not_fit(pages: int, slots: int) -> bool:
            return _place(pieces(pages, slots), memory) is None

        total = sum(map(len, memory))
        least_pages = -(-length // page_size)
        if spec.state_bytes:
            rows = min(rows, 2 * total // (3 * spec.state_bytes))  # the rest is for pages
            rows = bisect_left(range(1, rows + 1), True, key=lambda slots: does_not_fit(least_pages, slots))
        self.slots = max(1, rows)
        counts = range(1, total // (page_size * spec.kv_bytes(dtype)) + 1)
        self.pages = bisect_left(counts, True, key=lambda pages: does_not_fit(pages, self.slots))
        self.page_size = page_size

        chosen = pieces(self.pages, self.slots)
        tensors = (
            memory[home][start:][: math.prod(shape) * kind.itemsize].view(kind).view(shape)
            for (shape, kind), (home, start) in zip(chosen, _place(chosen, memory) or [], strict=True)
        )
        self.of_layers: list[Tensor | State] = []
        for layer in spec.layers:
            if layer.mixer == "linear":
                self.of_layers.append(State(next(tensors), next(tensors), next(tensors)))
            else:
                self.of_layers.append(next(tensors) if layer.kv_source is None else self.of_layers[layer.kv_source])
        self._paged = list({id(one): one for one in self.of_layers if isinstance(one, Tensor)}.values())
        self._states = [part for one in self.of_layers if isinstance(one, State) for part in one]

    @property
    def has_states(self) -> bool:
        return bool(self._states)

    def copy_pages(self, copies: Tensor) -> None:
        """Copies pages in every layer. `copies` is `[count, 2]`: source page, target page."""
        for pages in self._paged:
            pages[copies[:, 1]] = pages[copies[:, 0]]

    def clear_states(self, slots: Tensor) -> None:
        for part in self._states:
            part.index_fill_(0, slots.long(), 0)

    def fork_states(self, copies: Tensor) -> None:
        for some in copies.long().split(_FORKS_AT_ONCE):
            sources, targets = some.T.contiguous()
            for part in self._states:
                part.index_copy_(0, targets, part.index_select(0, sources))


def _pieces(layer: LayerSpec, dtype: torch.dtype, pages: int, page_size: int, slots: int) -> list[_Piece]:
    size = layer.head_size
    if layer.mixer != "linear":
        if layer.kv_source is not None:
            return []
        return [((pages, layer.kv_heads, page_size, 2 * size), dtype)]
    return [
        ((slots, layer.heads, size, size), torch.float32),
        ((slots, layer.heads, PENDING, 2 * size + 4), torch.float32),
        ((slots, TAPS, (2 * layer.kv_heads + layer.heads) * size), dtype),
    ]


def _place(pieces: list[_Piece], memory: Sequence[Tensor]) -> list[tuple[int, int]] | None:
    """Returns each piece's tensor and offset, or None if they do not fit.

    The largest goes first, each to the tensor with most room.
    """
    sizes = [-(-math.prod(shape) * dtype.itemsize // _ALIGNMENT) * _ALIGNMENT for shape, dtype in pieces]
    room, places = [len(flat) for flat in memory], [(0, 0)] * len(pieces)
    for piece in sorted(range(len(pieces)), key=sizes.__getitem__, reverse=True):
        home = room.index(max(room))
        places[piece] = home, len(memory[home]) - room[home]
        room[home] -= sizes[piece]
    return places if min(room) >= 0 else None
