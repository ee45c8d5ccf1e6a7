"""A linear layer as the decoder reads it: a base in some format, and an optional adapter."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

FOUR_BIT_BLOCK = 64  # weights that share one scale


class Adapter(NamedTuple):
    """LoRA for each piece of a `Linear`. Zeros pad all pieces to one rank. Experts have a stack of each matrix."""

    down: Tensor  # [pieces * rank, depth]
    up: Tensor  # [columns, rank], with the adapter's scaling in it


class Quantized(NamedTuple):
    """The inputs of a product in FP8. An adapter reads them as they were."""

    exact: Tensor
    rounded: Tensor
    scales: Tensor

    @property
    def dtype(self) -> torch.dtype:
        return self.exact.dtype


class Linear(NamedTuple):
    """Projections of one input, such as the queries, keys and values, with their outputs side by side."""

    pieces: tuple[Any, ...]
    """Up to three weights, each `[columns, depth]` or a `Params4bit` of that shape. They may be the policy's own."""
    adapter: Adapter | None = None
    scales: Tensor | None = None
    """For 4-bit pieces, `[columns, blocks]` in float16: each block's scale, with any double quantisation undone."""
    fp8_scales: Tensor | None = None
    """For pieces that hold the bytes of FP8, `[columns]` in float32. Those of a stack broadcast to it."""
    counter: Tensor | None = None
    """With an adapter, one int32 by which a kernel's programs wait for each other. It is 0 between launches."""

    @property
    def widths(self) -> list[int]:
        return [len(piece) if self.scales is None else piece.quant_state.shape[0] for piece in self.pieces]

    @property
    def columns(self) -> int:
        return sum(self.widths)

    @property
    def is_one_tensor(self) -> bool:
        return len(self.pieces) == 1 and self.adapter is None and self.scales is None

    @property
    def nbytes(self) -> int:
        derived = [*(self.adapter or ()), self.scales, self.fp8_scales]
        return sum(tensor.nbytes for tensor in (*self.pieces, *derived) if tensor is not None)


def inputs_for(linear: Linear, inputs: Tensor | Quantized, quantize: Callable[[Tensor], Any]) -> Tensor | Quantized:
    """Returns the inputs quantised if `linear` is in FP8, and exact if it is not."""
    if linear.fp8_scales is None:
        return exact(inputs)
    return inputs if isinstance(inputs, Quantized) else Quantized(inputs, *quantize(inputs))


def exact(inputs: Tensor | Quantized) -> Tensor:
    return inputs.exact if isinstance(inputs, Quantized) else inputs


def padded_rank(rank: int) -> int:
    """Rounds a rank up to what the kernels take: 16, 32, or a multiple of 64."""
    return next((size for size in (0, 16, 32) if rank <= size), -(-rank // 64) * 64)


def scales_width(depth: int) -> int:
    """Returns the number of scales in a row. Kernels read them in pairs, so a zero may follow the last."""
    return -(-depth // (2 * FOUR_BIT_BLOCK)) * 2


def four_bit_scales(weight: Any) -> Tensor:
    """Returns the scales of a bitsandbytes weight, as `Linear.scales` has them but in float32."""
    from bitsandbytes.functional import dequantize_blockwise

    state = weight.quant_state
    scales = dequantize_blockwise(state.absmax, state.state2) + state.offset if state.nested else state.absmax
    scales = scales.view(state.shape[0], -1)
    return torch.nn.functional.pad(scales, (0, 1)) if scales.size(1) % 2 else scales
