"""The tensors that describe one forward pass, and one draw."""

from typing import NamedTuple

import torch

from rollout.config import Sampling


class ForwardBatch(NamedTuple):
    tokens: torch.Tensor
    positions: torch.Tensor  # -1 for a finished or padding row, which stores nothing
    tables: torch.Tensor  # where each token's row starts in `pages`
    pages: torch.Tensor  # the rows' page numbers, end to end
    segments: torch.Tensor
    partials: torch.Tensor | None = None  # in a decode step: each row's first partial result, and how many it has
    partial_count: int = 0


class DrawInputs(NamedTuple):
    sampling: Sampling
    settings: torch.Tensor  # the numbers of `sampling`, on the device so that a graph serves any values
    seeds: torch.Tensor
    positions: torch.Tensor
    slots: torch.Tensor  # each row's index in `seen`
    bias: torch.Tensor | None  # [vocab]
    seen: torch.Tensor | None  # [slots, words]: a bitmask of the tokens so far. A draw adds its token.
    masks: torch.Tensor | None = None  # [rows, words]: a bitmask of the tokens that a constraint allows
