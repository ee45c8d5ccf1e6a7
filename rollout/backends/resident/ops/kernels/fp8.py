"""Rounding to FP8, as `rollout.model.fp8` does."""

import torch
import triton
import triton.language as tl

from rollout.backends.resident.linear import Quantized
from rollout.backends.resident.ops.kernels.ahead import Kernel
from rollout.backends.resident.ops.kernels.launch import overlap, row_warps, wait_for_inputs
from rollout.model import fp8

_LARGEST, _LEAST_SCALE = tl.constexpr(fp8.LARGEST), tl.constexpr(fp8.LEAST_SCALE)
_IS_INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)


def quantize(rows: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    rounded, scales = empty_quantized(rows)
    block = triton.next_power_of_2(rows.size(1))
    _quantize[(len(rows),)](
        rows, rounded, scales, rows.size(1), block, num_warps=row_warps(block), **overlap(rows.device)
    )
    return rounded, scales


def quantized(rows: torch.Tensor) -> Quantized:
    return Quantized(rows, *quantize(rows))


def empty_quantized(rows: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    return rows.new_empty(rows.shape, dtype=fp8.FP8), rows.new_empty(len(rows), dtype=torch.float32)


@Kernel
@triton.jit
def _quantize(rows, rounded, scales, WIDTH: tl.constexpr, BLOCK: tl.constexpr, OVERLAP: tl.constexpr):
    column = tl.arange(0, BLOCK)
    mask, at = column < WIDTH, tl.program_id(0) * WIDTH + column
    wait_for_inputs(OVERLAP, HOLDS_NEXT=True)
    store_quantized(tl.load(rows + at, mask, 0.0), rounded + at, mask, scales + tl.program_id(0))


@triton.jit
def store_quantized(row, addresses, mask, scale_address):
    """`row` must be zero outside `mask`."""
    row = row.to(tl.float32)
    scale = tl.maximum(tl.max(tl.abs(row)) / _LARGEST, _LEAST_SCALE)
    tl.store(scale_address, scale)
    tl.store(addresses, saturated(row / scale), mask)


@triton.jit
def saturated(values):
    """Rounds float32 to FP8. A GPU's conversion saturates. The interpreter's misrounds, so there it is spelt out."""
    if _IS_INTERPRETED:
        bits = (tl.minimum(tl.abs(values), _LARGEST) * 2.0**-60 * 2.0**-60).to(tl.int32, bitcast=True)
        nearest = (bits + 0x7FFFF + (bits >> 20 & 1)) >> 20
        rounded = (
            (nearest + (values.to(tl.int32, bitcast=True) >> 24 & 128)).to(tl.uint8).to(tl.float8e4nv, bitcast=True)
        )
    else:
        rounded = values.to(tl.float8e4nv)
    return rounded
