"""The tensors that describe one forward pass, and one draw."""

from typing import NamedTuple

import torch

from rollout.config import Sampling


class Spans(NamedTuple):
    """The rows of a prefill, for a recurrent layer.

    Inputs are indexed with the rows' stored ones first, then the new tokens'.
    """

    slots: torch.Tensor
    bounds: torch.Tensor  # where each row's tokens start, and the last one's end
    taps: torch.Tensor  # [taps, tokens]: the index of each input to each token's convolution
    last_inputs: torch.Tensor  # [rows, taps]: the indices of the inputs that each row stores for later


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
    shifts: torch.Tensor | None = None  # rotary position minus cache index: added to `positions`, it indexes the angles
    angles: torch.Tensor | None = None  # rotary cosines and sines that replace the model's table
    # The image tokens' indices, and features by level.
    images: tuple[torch.Tensor, tuple[torch.Tensor, ...]] | None = None
    layer_embeddings: torch.Tensor | None = None
    window_pages: torch.Tensor | None = None  # as `pages`, for the layers with a sliding window, if theirs differ
    router_scores: list[torch.Tensor] | None = None  # if it is given, each mixture of experts adds its router's


class DrawInputs(NamedTuple):
    sampling: Sampling
    settings: torch.Tensor  # the numbers of `sampling`, on the device so that a graph serves any values
    seeds: torch.Tensor
    positions: torch.Tensor
    slots: torch.Tensor  # each row's index in `seen`
    bias: torch.Tensor | None  # [vocab]
    seen: torch.Tensor | None  # [slots, words]: a bitmask of the tokens so far. A draw adds its token.
    masks: torch.Tensor | None = None  # [rows, words]: a bitmask of the tokens that a constraint allows
