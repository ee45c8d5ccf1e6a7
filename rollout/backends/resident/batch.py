"""The tensors that describe one forward pass, and one draw."""

from typing import NamedTuple

import torch

from rollout.config import Sampling


class Spans(NamedTuple):
    """A prefill's rows, for a recurrent layer. Its inputs are numbered: those that the rows kept, then the tokens'."""

    slots: torch.Tensor
    bounds: torch.Tensor  # where each row's tokens start, and the last one's end
    taps: torch.Tensor  # [taps, tokens]: the inputs of each token's convolution
    last_inputs: torch.Tensor  # [rows, taps]: those that each row keeps


class ForwardBatch(NamedTuple):
    tokens: torch.Tensor
    positions: torch.Tensor  # -1 for a finished or padding row, which stores nothing
    tables: torch.Tensor  # where each token's row starts in `pages`
    pages: torch.Tensor  # the rows' page numbers, end to end
    segments: torch.Tensor
    partials: torch.Tensor | None = None  # in a decode step: each row's first partial result, and how many it has
    partial_count: int = 0
    slots: torch.Tensor | None = None  # in a decode step: where each row's recurrent state is
    spans: Spans | None = None
    shifts: torch.Tensor | None = None  # added to `positions`, they give each token's row in the table of angles
    angles: torch.Tensor | None = None  # in place of the model's table
    images: tuple[torch.Tensor, tuple[torch.Tensor, ...]] | None = None  # their tokens' places, and features by level
    layer_embeddings: torch.Tensor | None = None


class DrawInputs(NamedTuple):
    sampling: Sampling
    settings: torch.Tensor  # the numbers of `sampling`, on the device so that a graph serves any values
    seeds: torch.Tensor
    positions: torch.Tensor
    slots: torch.Tensor  # each row's index in `seen`
    bias: torch.Tensor | None  # [vocab]
    seen: torch.Tensor | None  # [slots, words]: a bitmask of the tokens so far. A draw adds its token.
    masks: torch.Tensor | None = None  # [rows, words]: a bitmask of the tokens that a constraint allows
