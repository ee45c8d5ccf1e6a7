"""Running a layer's MLP on a part of the row at a time, so that its wide tensors never exist for a whole long row."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

MLP_CHUNKS = 8


def in_chunks(mlp: Callable[[Tensor], Tensor], states: Tensor) -> Tensor:
    """Takes `[1, tokens, hidden size]`. The backward pass calls `mlp` again, with the same random numbers."""
    tokens = states.size(1)
    count = max(1, min(MLP_CHUNKS, tokens // 2))  # a single token could not run compiled
    chunks = states.split([(tokens + index) // count for index in range(count)], 1)
    return torch.cat([checkpoint(mlp, chunk, use_reentrant=False) for chunk in chunks], 1)
