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
_UNPAIR = tl.constexpr(
    "{ .reg .b32 sorted; .reg .b16 evens, odds; prmt.b32 sorted, $2, 0, 0x3120; mov.b32 {evens, odds}, sorted; "
    "cvt.rn.f16x2.e4m3x2 $0, evens; cvt.rn.f16x2.e4m3x2 $1, odds; }"
)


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


@triton.jit
def load_in_pairs(lines, mask, WIDTH: tl.constexpr):
    """Returns the even and the odd columns of some lines of FP8, in float16.

    A tensor core's loader can transpose only 16-bit numbers. Any others would be read from shared memory one by one.
    """
    pairs = tl.load(lines.to(tl.pointer_type(tl.int16)) + tl.arange(0, WIDTH // 2)[None], mask, 0)
    if _IS_INTERPRETED:
        evens = pairs.to(tl.int8).to(tl.float8e4nv, bitcast=True).to(tl.float16)
        odds = (pairs >> 8).to(tl.int8).to(tl.float8e4nv, bitcast=True).to(tl.float16)
    else:
        evens, odds = tl.inline_asm_elementwise(
            _UNPAIR, "=r,=r,r", [pairs], (tl.float16, tl.float16), is_pure=True, pack=2
        )
    return evens, odds
