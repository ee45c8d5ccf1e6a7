"""The layers' KV pages and recurrent states, as views of raw memory."""

from bisect import bisect_left
from typing import NamedTuple

import torch
from torch import Tensor

from rollout.memory.block import Piece, cut, size_of
from rollout.model.spec import LayerSpec, ModelSpec

PENDING = 8  # tokens between two writes of a state. A write costs as much as the read that every token needs.
TAPS = 4  # the kernel size of a Gated DeltaNet's convolution
_FORKS_AT_ONCE = 64  # each takes a temporary copy


class State(NamedTuple):
    """A Gated DeltaNet's recurrent state, for each slot.

    `pending` and `inputs` are ring buffers, indexed by position.
    """

    matrix: Tensor  # [slots, heads, key size, value size]
    # [slots, heads, PENDING, key + correction + 4]: updates not yet in the matrix, each with its log decay.
    pending: Tensor
    inputs: Tensor  # [slots, TAPS, channels]: the convolution's latest inputs


class CacheSize(NamedTuple):
    page_size: int
    slots: int  # the most rows that run at once
    pages: int
    window_pages: int = 0  # for layers with a sliding window, if they need fewer than the others
    kv_dtype: torch.dtype | None = None  # of keys and values, by default the model's

    @property
    def longest_row(self) -> int:
        """A prefill holds window pages for all of its tokens."""
        return (self.window_pages or self.pages) * self.page_size


def fit_cache(
    spec: ModelSpec, size: int, dtype: torch.dtype, page_size: int, rows: int, length: int,
    window_share: float = 1.0, kv_dtype: torch.dtype | None = None,
) -> CacheSize:  # fmt: skip
    """Divides up `size` bytes.

    It fits up to `rows` states beside one row of `length` tokens, if it can, and gives the rest to pages. Layers with a
    sliding window get `window_share` as many pages as the others, but enough for that row.
    """
    least_pages = -(-length // page_size)

    def sized(slots: int, pages: int) -> CacheSize:
        window_pages = max(least_pages, int(window_share * pages), 1)
        return CacheSize(page_size, slots, pages, window_pages if window_pages < pages and spec.window else 0, kv_dtype)

    def is_too_large(slots: int, pages: int) -> bool:
        return size_of([one for layer in spec.layers for one in _pieces(layer, dtype, sized(slots, pages))]) > size

    if spec.state_bytes:
        rows = min(rows, 2 * size // (3 * spec.state_bytes))  # the rest is for pages
        rows = max(1, bisect_left(range(1, rows + 1), True, key=lambda slots: is_too_large(slots, least_pages)))
    counts = range(1, int(size / (page_size * spec.kv_bytes(kv_dtype or dtype) * window_share)) + 1)
    return sized(rows, bisect_left(counts, True, key=lambda pages: is_too_large(rows, pages)))


class Cache:
    """Holds each layer's `State` or KV pages.

    Pages are `[pages, kv_heads, page_size, 2 * head_size]`, key then value.
    """

    def __init__(self, spec: ModelSpec, size: CacheSize, dtype: torch.dtype, memory: Tensor) -> None:
        """`memory` is the flat bytes that `size` was fitted to."""
        self.size = size
        tensors = iter(cut(memory, [one for layer in spec.layers for one in _pieces(layer, dtype, size)]))
        self.of_layers: list[Tensor | State] = []
        self._paged: list[tuple[Tensor, bool]] = []  # with whether they are window pages
        for layer in spec.layers:
            if layer.mixer == "linear":
                self.of_layers.append(State(next(tensors), next(tensors), next(tensors)))
            elif layer.kv_source is not None:
                self.of_layers.append(self.of_layers[layer.kv_source])
            else:
                self.of_layers.append(pages := next(tensors))
                copied = pages.view(torch.uint8) if pages.itemsize == 1 else pages  # not every device indexes FP8
                self._paged.append((copied, bool(layer.window and size.window_pages)))
        self._states = [part for one in self.of_layers if isinstance(one, State) for part in one]

    @property
    def has_states(self) -> bool:
        return bool(self._states)

    def copy_pages(self, copies: Tensor, window_copies: Tensor | None) -> None:
        """Copies pages in every layer. `copies` is `[count, 2]`: source page, target page."""
        for pages, is_window in self._paged:
            sources, targets = (window_copies if is_window and window_copies is not None else copies).T
            pages[targets] = pages[sources]

    def clear_states(self, slots: Tensor) -> None:
        for part in self._states:
            part.index_fill_(0, slots.long(), 0)

    def fork_states(self, copies: Tensor) -> None:
        for some in copies.long().split(_FORKS_AT_ONCE):
            sources, targets = some.T.contiguous()
            for part in self._states:
                part.index_copy_(0, targets, part.index_select(0, sources))


def _pieces(layer: LayerSpec, dtype: torch.dtype, sizes: CacheSize) -> list[Piece]:
    size, slots = layer.head_size, sizes.slots
    if layer.mixer != "linear":
        if layer.kv_source is not None:
            return []
        pages = sizes.window_pages if layer.window and sizes.window_pages else sizes.pages
        return [((pages, layer.kv_heads, sizes.page_size, 2 * size), sizes.kv_dtype or dtype)]
    return [
        ((slots, layer.heads, size, size), torch.float32),
        ((slots, layer.heads, PENDING, 2 * size + 4), torch.float32),
        ((slots, TAPS, (2 * layer.kv_heads + layer.heads) * size), dtype),
    ]
