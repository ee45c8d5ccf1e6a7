"""Expanding a stack of FP8 weights in one pass. PyTorch takes two, each at a quarter of the memory's speed."""

import torch
import triton
import triton.language as tl
from torch import Tensor

_ROWS, _COLUMNS = 32, 256


def expand(stack: Tensor, scales: Tensor, dtype: torch.dtype) -> Tensor:
    """`stack` is in FP8, and `scales` broadcast to it."""
    (experts, rows, columns), out = stack.shape, stack.new_empty(stack.shape, dtype=dtype)
    with torch.cuda.device_of(stack):
        _expand[triton.cdiv(columns, _COLUMNS), triton.cdiv(rows, _ROWS), experts](
            stack.contiguous(), scales.contiguous(), out, rows, columns, scales.size(2) == 1, _ROWS, _COLUMNS
        )
    return out


@triton.jit
def _expand(stack, scales, out, rows, columns, BY_ROW: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    expert = tl.program_id(2).to(tl.int64)
    row = tl.program_id(1) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)[None]
    if BY_ROW:
        scale = tl.load(scales + expert * rows + row, row < rows)
    else:
        scale = tl.load(scales + expert * columns + column, column < columns)
    at, inside = (expert * rows + row) * columns + column, (row < rows) & (column < columns)
    tl.store(out + at, tl.load(stack + at, inside).to(tl.float32) * scale, inside)
