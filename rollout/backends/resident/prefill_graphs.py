"""Short prefills as CUDA graphs.

Launching a prefill's kernels takes the host about a millisecond a layer, which is longer than a small model needs
for a thousand tokens. An episode's later turns are such prefills, and every running row waits for each.
"""

from functools import partial

import numpy as np
import torch

from rollout.backends.resident.batch import ForwardBatch
from rollout.backends.resident.buffers import load_parts, parts_of, upload
from rollout.backends.resident.graphs import Graphs
from rollout.backends.resident.model import Model
from rollout.backends.resident.segments import COLUMNS, COUNT, FIRST, Tiling

MOST_SPANS = 64  # the rows in one graph's chunk
_SIZES = 4  # of graphs, each half the one before


class PrefillGraphs:
    def __init__(self, model: Model, graphs: Graphs, tiling: Tiling, most_tokens: int) -> None:
        self._model, self._graphs, self._tile, self.most_tokens = model, graphs, tiling.prefill_tokens, most_tokens
        self._sizes = [most_tokens >> halved for halved in reversed(range(_SIZES))]
        pages = MOST_SPANS * -(-model.max_length // model.cache.size.page_size)
        with torch.device(model.device):
            self._inputs = torch.zeros(sum(self._layout(most_tokens)) + pages, dtype=torch.int32)
            self._window_pages = torch.zeros(pages, dtype=torch.int32) if model.cache.size.window_pages else None

    def padded(self, tokens: int) -> int:
        return next((size for size in self._sizes if size >= tokens), self.most_tokens)

    def run(self, arrays: list[np.ndarray], window_pages: np.ndarray | None) -> None:
        """`arrays` are the first five fields of a `ForwardBatch`."""
        tokens, positions, tables, pages, segments = arrays
        size = self.padded(len(tokens))
        # The padding attends to nothing. Without segments it would hold anything, which a router cannot take.
        firsts = np.arange(len(tokens), size, self._tile)
        padding = np.zeros((len(firsts), COLUMNS), int)
        padding[:, FIRST], padding[:, COUNT] = firsts, np.minimum(self._tile, size - firsts)
        parts = tokens, positions, tables, np.concatenate([segments, padding]), pages
        load_parts(self._inputs, self._layout(size), parts, positions)
        if self._window_pages is not None and window_pages is not None:
            self._window_pages[: len(pages)].copy_(upload(window_pages, self._model.device))
        self._graphs.run(("prefill", size), partial(self._forward, size), 1)

    def _forward(self, size: int) -> None:
        tokens, positions, tables, segments, pages = parts_of(self._inputs, self._layout(size))
        segments = segments.view(-1, COLUMNS)
        self._model.forward(ForwardBatch(tokens, positions, tables, pages, segments, window_pages=self._window_pages))

    def _layout(self, size: int) -> list[int]:
        """Returns the entries for tokens, positions, tables and segments. The pages take the rest."""
        segments = (size // self._tile + MOST_SPANS + 2) // 2 * 2  # even, so that the pages start on 16 bytes
        return [size, size, size, COLUMNS * segments]
