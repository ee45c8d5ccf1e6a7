"""Matrix products. With few rows they only stream the weights, which these kernels do faster than cuBLAS."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from rollout.backends.resident.ops.kernels.launch import gpu, overlap, wait_for_inputs
from rollout.backends.resident.ops.kernels.layers import MAX_PARTS

_COLUMNS = 64


class Tile(NamedTuple):
    rows: int
    depth: int
    stages: int


# By the number of rows, from sweeps over the benchmark's shapes on an H100.
_PROJECT_TILES = Tile(16, 128, 6), Tile(32, 128, 6), Tile(64, 128, 6)
_GATE_TILES = Tile(16, 128, 4), Tile(32, 128, 3), Tile(64, 64, 4), Tile(128, 64, 3)


def _tile(tiles: tuple[Tile, ...], inputs: torch.Tensor) -> Tile | None:
    """Returns the tile to use, or None for cuBLAS: with many rows, or on a GPU that the tiles were not tuned for."""
    tuned = gpu(inputs.device).hopper or gpu(inputs.device).interpreted
    return next((tile for tile in tiles if tuned and len(inputs) <= tile.rows), None)


def project(inputs: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    if (tile := _tile(_PROJECT_TILES, inputs)) is None:
        return _project_by_cublas(inputs, weight)
    # A narrow product has too few tiles to fill the GPU, so its depth is split too.
    parts = max(1, min(MAX_PARTS, gpu(inputs.device).processors // triton.cdiv(len(weight), _COLUMNS)))
    out = inputs.new_empty(parts, len(inputs), len(weight), dtype=torch.float32)
    return _launch(inputs, weight, out, tile, parts, gated=False)


def _project_by_cublas(inputs: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    """Splits a deep, narrow product along its depth.

    cuBLAS alone would fill the GPU with small tiles, which is slower.
    """
    (rows, depth), columns = inputs.shape, len(weight)
    room = gpu(inputs.device).processors // (triton.cdiv(rows, 128) * triton.cdiv(columns, 128))
    if room < 2 or depth < 2 * columns or depth % 64:
        return torch.mm(inputs, weight.T)[None]
    parts = 4 if room >= 4 else 2
    return torch.bmm(inputs.view(rows, parts, -1).transpose(0, 1), weight.view(columns, parts, -1).permute(1, 2, 0))


def gate(inputs: torch.Tensor, gate_up: torch.Tensor, is_gelu: bool) -> torch.Tensor:
    if (tile := _tile(_GATE_TILES, inputs)) is None:
        return gate_by_cublas(inputs, gate_up, is_gelu)
    return _launch(inputs, gate_up, inputs.new_empty(len(inputs), len(gate_up) // 2), tile, 1, True, is_gelu)


def gate_by_cublas(inputs: torch.Tensor, gate_up: torch.Tensor, is_gelu: bool) -> torch.Tensor:
    rows, width = len(inputs), len(gate_up) // 2
    both, out = torch.mm(inputs, gate_up.T), inputs.new_empty(rows, width)
    _gate[rows, triton.cdiv(width, 2048)](both, out, width, 2048, is_gelu, **overlap(inputs.device))
    return out


def logits(hidden: torch.Tensor, head: torch.Tensor, out: torch.Tensor) -> None:
    if out.dtype == head.dtype:
        torch.mm(hidden, head.T, out=out)
    else:
        torch.mm(hidden, head.T, out_dtype=out.dtype, out=out)


def squash(logits: torch.Tensor, scale: float, cap: float) -> None:
    rows, width = logits.shape
    _squash[rows, triton.cdiv(width, 4096)](logits, scale, width, float(cap), 4096)


def _launch(
    inputs: torch.Tensor,
    weight: torch.Tensor,
    out: torch.Tensor,
    tile: Tile,
    parts: int,
    gated: bool,
    is_gelu: bool = False,
) -> torch.Tensor:
    (rows, depth), columns = inputs.shape, len(weight)
    span = triton.cdiv(triton.cdiv(depth, tile.depth), parts) * tile.depth
    _matmul[triton.cdiv(columns, _COLUMNS), parts](
        inputs, weight, out, rows, columns, depth, span, tile.rows, _COLUMNS, tile.depth,
        columns % _COLUMNS == 0 and depth % tile.depth == 0, gated, is_gelu,
        num_stages=tile.stages, **overlap(inputs.device),
    )  # fmt: skip
    return out


@triton.jit
def _gated(gates, ups, GELU: tl.constexpr):
    """Returns SiLU or GELU of the gates, times the ups. GELU's tanh form can be written with a sigmoid too."""
    return gates * tl.sigmoid(1.5957691216 * gates * (1 + 0.044715 * gates * gates) if GELU else gates) * ups


@triton.jit
def _squash(logits, scale, WIDTH: tl.constexpr, CAP: tl.constexpr, BLOCK: tl.constexpr):
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    at = logits + tl.program_id(0) * WIDTH + column
    scaled = tl.load(at, column < WIDTH).to(tl.float32) * scale
    tl.store(at, CAP * (2 * tl.sigmoid(2 * scaled / CAP) - 1) if CAP > 0 else scaled, column < WIDTH)


@triton.jit
def _gate(both, out, WIDTH: tl.constexpr, BLOCK: tl.constexpr, GELU: tl.constexpr, OVERLAP: tl.constexpr):
    row, column = tl.program_id(0), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    mask, gates = column < WIDTH, both + row * 2 * WIDTH + column
    wait_for_inputs(OVERLAP)
    gated = _gated(tl.load(gates, mask, 0.0).to(tl.float32), tl.load(gates + WIDTH, mask, 0.0).to(tl.float32), GELU)
    tl.store(out + row * WIDTH + column, gated, mask)


@triton.jit(do_not_specialize=["rows"])
def _matmul(
    inputs, weight, out, rows, columns, depth, span,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr,
    EVEN: tl.constexpr, GATED: tl.constexpr, GELU: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    """Computes one tile of `inputs @ weight.T` over one `span` of the depth.

    Weights take the tensor core's long side.
    """
    tile, part = tl.program_id(0), tl.program_id(1)
    row, column, lane = tl.arange(0, ROWS), tile * COLUMNS + tl.arange(0, COLUMNS), tl.arange(0, DEPTH)
    # Gates and ups alternate within a tile, so that it can multiply them itself.
    source = column // 2 + column % 2 * (columns // 2) if GATED else column
    if not EVEN:
        source = tl.minimum(source, columns - 1)
    start, end = part * span, tl.minimum(part * span + span, depth)
    if OVERLAP:  # the first two rounds of weights come into the L2 cache while the kernel before is still running
        lines = weight + source[:, None] * depth + tl.minimum(start + tl.arange(0, DEPTH // 32)[None] * 64, depth - 1)
        tl.inline_asm_elementwise("prefetch.global.L2 [$1]; // $0", "=r,l", [lines], tl.int32, is_pure=False, pack=1)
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
        half = tile * (COLUMNS // 2) + tl.arange(0, COLUMNS // 2)
        width = tl.multiple_of(columns // 2, 8)
        mask = (row[:, None] < rows) & (half[None] < width)
        tl.store(out + row[:, None] * width + half[None], _gated(gates, ups, GELU), mask)
    else:
        mask = (row[None] < rows) & (column[:, None] < columns)
        tl.store(out + (part * rows + row[None]) * columns + column[:, None], total, mask)
