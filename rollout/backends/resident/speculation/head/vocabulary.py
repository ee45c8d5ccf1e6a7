"""Choosing the few thousand tokens among which the head guesses. All of them would take longer than the head does."""

from typing import NamedTuple

import torch
from torch import Tensor

from rollout.backends.resident.speculation.head.network import DTYPE
from rollout.backends.resident.speculation.head.plain import Vocabulary
from rollout.draw import BLOCK

DRAFT_WORDS = 4096


class Tables(NamedTuple):
    """The policy's own input and output layers, which the head only reads."""

    embeddings: Tensor
    output: Tensor
    logit_scale: float = 1.0
    logit_cap: float = 0.0


def new_vocabulary(tables: Tables, most: int) -> Vocabulary:
    (tokens, hidden), size = tables.output.shape, min(most, len(tables.output))
    blocks = -(-tokens // BLOCK)
    with torch.device(tables.output.device):
        words, block_starts = (torch.zeros(count, dtype=torch.int32) for count in (size, blocks + 1))
        return Vocabulary(words, torch.zeros(size, hidden, dtype=DTYPE), torch.zeros(size), block_starts)


def fill(vocabulary: Vocabulary, tables: Tables, shares: Tensor, mean: Tensor, deviation: Tensor) -> None:
    """Makes it the tokens with the greatest `shares`, for states that were scaled by `mean` and `deviation`."""
    words = shares.topk(len(vocabulary.words)).indices.sort().values
    weights = tables.output[words].float() * tables.logit_scale
    block_starts = torch.searchsorted(words, BLOCK * torch.arange(len(vocabulary.block_starts), device=words.device))
    for part, values in zip(vocabulary, (words, weights * deviation, weights @ mean, block_starts), strict=True):
        part.copy_(values)


def count_tokens(tokens: Tensor, size: int) -> Tensor:
    """Leaves gaps out. Unlike `bincount`, it does not wait for the device."""
    counts = torch.zeros(size, dtype=torch.float32, device=tokens.device)
    return counts.index_add_(0, tokens.clamp(min=0), (tokens >= 0).float())
