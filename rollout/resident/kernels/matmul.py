"""Matrix products. With few rows they only stream the weights, which these kernels do faster than cuBLAS."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from rollout.resident.kernels.launch import gpu, overlap, wait_for_inputs
from rollout.resident.kernels.layers import MAX_PARTS


class Tile(NamedTuple):
    rows: int
    columns: int
    depth: int
    parts: int
    stages: int
    warps: int
    prefetch: int

TILES = {}

def _tile(inputs, weight, gated):
    rows = len(inputs)
    if TILES:
        return TILES.get((rows, *weight.shape))
    if rows > 64:
        return None
    parts = 1 if gated else max(1, min(MAX_PARTS, gpu(inputs.device).processors // triton.cdiv(len(weight), 64), weight.shape[1] // 256))
    return Tile(max(16, triton.next_power_of_2(rows)), 64, 64 if gated else 128, parts, 4, 4, 0)


def project(inputs: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    if (tile := _tile(inputs, weight, False)) is None:
        return torch.mm(inputs, weight.T)[None]
    out = inputs.new_empty(tile.parts, len(inputs), len(weight), dtype=torch.float32 if tile.parts > 1 else None)
    return _launch(inputs, weight, out, tile, gated=False)


def gate(inputs: torch.Tensor, gate_up: torch.Tensor) -> torch.Tensor:
    if (tile := _tile(inputs, gate_up, True)) is None:
        return gate_by_cublas(inputs, gate_up)
    return _launch(inputs, gate_up, inputs.new_empty(len(inputs), len(gate_up) // 2), tile, gated=True)


def gate_by_cublas(inputs: torch.Tensor, gate_up: torch.Tensor) -> torch.Tensor:
    rows, width = len(inputs), len(gate_up) // 2
    both, out = torch.mm(inputs, gate_up.T), inputs.new_empty(rows, width)
    _gate[rows, triton.cdiv(width, 2048)](both, out, width, 2048, **overlap(inputs.device, True))
    return out


def logits(hidden: torch.Tensor, head: torch.Tensor, out: torch.Tensor) -> None:
    if out.dtype == head.dtype:
        torch.mm(hidden, head.T, out=out)
    else:
        torch.mm(hidden, head.T, out_dtype=out.dtype, out=out)


def _launch(inputs: torch.Tensor, weight: torch.Tensor, out: torch.Tensor, tile: Tile, gated: bool) -> torch.Tensor:
    (rows, depth), columns = inputs.shape, len(weight)
    span = triton.cdiv(triton.cdiv(depth, tile.depth), tile.parts) * tile.depth
    _matmul[triton.cdiv(rows, tile.rows), triton.cdiv(columns, tile.columns), tile.parts](
        inputs, weight, out, rows, columns, depth, span, tile.prefetch, tile.rows, tile.columns, tile.depth,
        columns % tile.columns == 0 and depth % tile.depth == 0, gated,
        num_stages=tile.stages, num_warps=tile.warps, **overlap(inputs.device),
    )  # fmt: skip
    return out


@triton.jit
def _silu_times(gates, ups):
    return gates * tl.sigmoid(gates) * ups


@triton.jit
def _gate(both, out, WIDTH: tl.constexpr, BLOCK: tl.constexpr, OVERLAP: tl.constexpr):
    row, column = tl.program_id(0), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    mask, gates = column < WIDTH, both + row * 2 * WIDTH + column
    wait_for_inputs(OVERLAP)
    gated = _silu_times(tl.load(gates, mask, 0.0).to(tl.float32), tl.load(gates + WIDTH, mask, 0.0).to(tl.float32))
    tl.store(out + row * WIDTH + column, gated, mask)


@triton.jit(do_not_specialize=["rows", "prefetch"])
def _matmul(
    inputs, weight, out, rows, columns, depth, span, prefetch,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr,
    EVEN: tl.constexpr, GATED: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    """One tile of `inputs @ weight.T`, over one `span` of the depth. Weights take the long side of the tensor core."""
    row, part = tl.program_id(0) * ROWS + tl.arange(0, ROWS), tl.program_id(2)
    column, lane = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS), tl.arange(0, DEPTH)
    # Gates and ups alternate within a tile, so that it can multiply them itself.
    source = column // 2 + column % 2 * (columns // 2) if GATED else column
    if not EVEN:
        source = tl.minimum(source, columns - 1)
    start, end = part * span, tl.minimum(part * span + span, depth)
    if OVERLAP:
        if (prefetch > 0) & (end > start) & (tl.program_id(0) == 0):
            tl.inline_asm_elementwise(
                "cp.async.bulk.prefetch.L2.global [$1], $2; // $0", "=r,l,r",
                [weight + source * depth + start, tl.minimum(end - start, prefetch) * 2 + 0 * source], tl.int32, is_pure=False, pack=1,
            )  # fmt: skip
    weights = weight + source[:, None] * depth + lane[None]
    values = inputs + tl.minimum(row, rows - 1)[None] * depth + lane[:, None]
    total = tl.zeros((COLUMNS, ROWS), tl.float32)
    wait_for_inputs(OVERLAP)
    for at in range(start, end, DEPTH):
        if EVEN:
            total = tl.dot(tl.load(weights + at), tl.load(values + at), total)
        else:
            inside = at + lane < depth
            total = tl.dot(tl.load(weights + at, inside[None], 0.0), tl.load(values + at, inside[:, None], 0.0), total)
    if GATED:
        gates, ups = tl.split(tl.reshape(tl.trans(total), (ROWS, COLUMNS // 2, 2)))
        half = tl.program_id(1) * (COLUMNS // 2) + tl.arange(0, COLUMNS // 2)
        width = tl.multiple_of(columns // 2, 8)
        mask = (row[:, None] < rows) & (half[None] < width)
        tl.store(out + row[:, None] * width + half[None], _silu_times(gates, ups), mask)
    else:
        mask = (row[None] < rows) & (column[:, None] < columns)
        tl.store(out + (part * rows + row[None]) * columns + column[:, None], total, mask)
