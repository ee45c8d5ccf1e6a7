"""Matrix products. With few rows they only stream the weights, which these kernels do faster than cuBLAS."""

from collections.abc import Callable
from functools import partial
from itertools import accumulate
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from rollout.backends.resident.linear import Linear, Quantized, exact, inputs_for
from rollout.backends.resident.ops.kernels.ahead import Kernel
from rollout.backends.resident.ops.kernels.four_bit import (
    expand,
    expanded,
    for_tensor_core,
    lookup,
    reading_order,
    words_of,
)
from rollout.backends.resident.ops.kernels.fp8 import empty_quantized, quantize, quantized, store_quantized
from rollout.backends.resident.ops.kernels.launch import gpu, overlap, row_warps, wait_for_inputs
from rollout.backends.resident.ops.kernels.layers import MAX_PARTS, sum_parts
from rollout.backends.resident.ops.kernels.tuning import fastest
from rollout.model import fp8

Inputs = torch.Tensor | Quantized
_MOST_ROWS = 256  # with more, cuBLAS is faster, even if a 4-bit weight must first be expanded for it


class Tile(NamedTuple):
    rows: int
    depth: int
    stages: int
    programs: int = 1  # that it takes to keep one multiprocessor busy
    columns: int = 64


# For Hopper, by the number of rows. They are from sweeps over the benchmark's shapes on an H100 and an H200.
# FP8's for 32 and 64 rows have not been swept, and hold as many bytes as the 16-bit ones.
_PROJECT_TILES = Tile(16, 128, 6), Tile(32, 128, 6), Tile(64, 128, 6)
_GATE_TILES = Tile(16, 128, 3), Tile(32, 128, 3), Tile(64, 64, 4), Tile(128, 64, 3)
_FP8_PROJECT_TILES = Tile(16, 256, 4), Tile(32, 256, 6), Tile(64, 256, 5), Tile(128, 128, 4), Tile(256, 128, 5)
_FP8_GATE_TILES = Tile(16, 128, 4), Tile(32, 256, 3), Tile(64, 128, 4), Tile(128, 128, 3), Tile(256, 128, 5)
_FOUR_BIT_TILES = Tile(16, 128, 4, 4), Tile(32, 128, 4, 3), Tile(64, 128, 3, 2)  # `expanded` sets their depth
_WIDE_TILE = Tile(256, 64, 5)  # slower than cuBLAS, but it takes all pieces in one launch
_ADAPTER_TILE = Tile(16, 256, 4, columns=16)  # many small programs, which fit beside the base's
# Other GPUs time these depths, stages and programs against cuBLAS.
_OTHER_TILES, _OTHER_FOUR_BIT_TILES = ((128, 3, 1), (64, 4, 2), (64, 4, 4)), ((128, 3, 2), (128, 3, 4))
_OTHER_FP8_TILES = (256, 3, 1), (128, 4, 2), (128, 4, 4)


def project(inputs: Inputs, linear: Linear) -> torch.Tensor:
    run = partial(_project, inputs_for(linear, inputs, quantize), linear)
    return run(_tile(_PROJECT_TILES if linear.fp8_scales is None else _FP8_PROJECT_TILES, exact(inputs), linear, run))


def gate(inputs: Inputs, gate_up: Linear, is_gelu: bool) -> torch.Tensor:
    run = partial(_project_and_gate, inputs_for(gate_up, inputs, quantize), gate_up, is_gelu)
    return run(_tile(_GATE_TILES if gate_up.fp8_scales is None else _FP8_GATE_TILES, exact(inputs), gate_up, run))


def gate_and_quantize(inputs: Inputs, gate_up: Linear, is_gelu: bool) -> Quantized:
    """With few rows, the product gates its own tiles. None of those sees a whole row, whose scale is needed."""
    rows, width = len(exact(inputs)), gate_up.columns // 2
    if rows <= _MOST_ROWS:
        return quantized(gate(inputs, gate_up, is_gelu))
    both, gated = _by_cublas(inputs_for(gate_up, inputs, quantize), gate_up), exact(inputs).new_empty(rows, width)
    out, block = Quantized(gated, *empty_quantized(gated)), triton.next_power_of_2(width)
    _gate[rows, 1](both, *out, width, len(both), block, is_gelu, num_warps=row_warps(block), **overlap(both.device))
    return out


def _project(inputs: Inputs, linear: Linear, tile: Tile | None) -> torch.Tensor:
    if tile is None:
        return project_by_cublas(inputs, linear)
    # A narrow product has too few tiles to fill the GPU, so its depth is split too.
    rows = exact(inputs)
    parts = max(1, min(MAX_PARTS, tile.programs * gpu(rows.device).processors // _count(tile, rows, linear)))
    return _launch(inputs, linear, rows.new_empty(parts, len(rows), linear.columns, dtype=torch.float32), tile)


def _project_and_gate(inputs: Inputs, gate_up: Linear, is_gelu: bool, tile: Tile | None) -> torch.Tensor:
    if tile is None:
        return gate_by_cublas(inputs, gate_up, is_gelu)
    out = exact(inputs).new_empty(1, len(exact(inputs)), gate_up.columns // 2)
    return _launch(inputs, gate_up, out, tile, GATED=True, GELU=is_gelu)[0]


def _tile(
    tiles: tuple[Tile, ...], inputs: torch.Tensor, linear: Linear, run: Callable[[Tile | None], torch.Tensor]
) -> Tile | None:
    """Returns the tile to use, or None for cuBLAS. That takes a launch for each piece, and knows no 4 bits."""
    device, rows, is_four_bit = gpu(inputs.device), len(inputs), linear.scales is not None
    if rows > _MOST_ROWS:
        return None
    is_fp8, is_gate = linear.fp8_scales is not None, tiles in (_GATE_TILES, _FP8_GATE_TILES)
    own = _FOUR_BIT_TILES if is_four_bit else tiles
    tile = next((tile for tile in own if rows <= tile.rows), own[-1])
    if not device.hopper and not device.interpreted:
        others = _OTHER_FOUR_BIT_TILES if is_four_bit else _OTHER_FP8_TILES if is_fp8 else _OTHER_TILES
        height = min(tile.rows, 128)
        ways = [None, *(Tile(height, *other) for other in others)]
        size = triton.cdiv(rows, height), inputs.size(1), *linear.widths, linear.adapter and len(linear.adapter.down)
        return fastest(ways, run, (*size, is_four_bit, is_gate), inputs.device)
    if is_four_bit or is_fp8:
        return tile
    if rows > tile.rows:
        joining = [] if _is_one_tensor(linear) else [tile, _WIDE_TILE] if rows > 128 else [tile]
        return next((way for way in joining if _count(way, inputs, linear) <= device.processors), None)
    # A gate's programs should all run at once. The fewer share a multiprocessor, the further ahead each can read.
    sharing = triton.cdiv(_count(tile, inputs, linear), device.processors)
    return tile._replace(stages={1: 6, 2: 4}.get(sharing, tile.stages)) if is_gate else tile


def _count(tile: Tile, inputs: torch.Tensor, linear: Linear) -> int:
    return triton.cdiv(linear.columns, tile.columns) * triton.cdiv(len(inputs), tile.rows)


def _is_one_tensor(linear: Linear) -> bool:
    return len(linear.pieces) == 1 and linear.adapter is None and linear.scales is None


def project_by_cublas(inputs: Inputs, linear: Linear) -> torch.Tensor:
    """Splits a deep, narrow product along its depth.

    cuBLAS alone would fill the GPU with small tiles, which is slower.
    """
    if isinstance(inputs, Quantized):
        return _by_cublas(inputs, linear)
    (rows, depth), columns = inputs.shape, linear.columns
    room = gpu(inputs.device).processors // (triton.cdiv(rows, 128) * triton.cdiv(columns, 128))
    if room < 2 or depth < 2 * columns or depth % 64 or not _is_one_tensor(linear):
        return _by_cublas(inputs, linear)
    parts, weight = 4 if room >= 4 else 2, linear.pieces[0]
    return torch.bmm(inputs.view(rows, parts, -1).transpose(0, 1), weight.view(columns, parts, -1).permute(1, 2, 0))


def gate_by_cublas(inputs: Inputs, gate_up: Linear, is_gelu: bool) -> torch.Tensor:
    rows, width = len(exact(inputs)), gate_up.columns // 2
    both, out = _by_cublas(inputs, gate_up), exact(inputs).new_empty(rows, width)
    _gate[rows, triton.cdiv(width, 2048)](both, out, None, None, width, len(both), 2048, is_gelu, **overlap(out.device))
    return out


def _by_cublas(given: Inputs, linear: Linear) -> torch.Tensor:
    """An adapter gets a part of its own. Added to a base that is already rounded, a small one would be lost."""
    inputs, adapter, widths = exact(given), linear.adapter, linear.widths
    out = inputs.new_empty(2 if adapter else 1, len(inputs), linear.columns)
    for at, (weight, own) in enumerate(zip(linear.pieces, out[0].split(widths, 1), strict=True)):
        if linear.scales is not None:
            weight = expand(weight, linear.scales.split(widths)[at], inputs.dtype)
        if isinstance(given, Quantized) and linear.fp8_scales is not None:
            scales = linear.fp8_scales.split(widths)[at]
            own.copy_(fp8.product(given.rounded, given.scales, weight.view(fp8.FP8), scales, inputs.dtype))
        else:
            torch.mm(inputs, weight.T, out=own)
    if adapter:
        ranks = torch.mm(inputs, adapter.down.T).chunk(len(widths), 1)
        for own_ranks, up, own in zip(ranks, adapter.up.split(widths), out[1].split(widths, 1), strict=True):
            torch.mm(own_ranks, up.T, out=own)
    return out


def logits(hidden: torch.Tensor, head: torch.Tensor, out: torch.Tensor) -> None:
    if out.dtype == head.dtype:
        torch.mm(hidden, head.T, out=out)
    else:
        torch.mm(hidden, head.T, out_dtype=out.dtype, out=out)


def squash(logits: torch.Tensor, scale: float, cap: float) -> None:
    rows, width = logits.shape
    _squash[rows, triton.cdiv(width, 4096)](logits, scale, width, float(cap), 4096)


def _launch(given: Inputs, linear: Linear, out: torch.Tensor, tile: Tile, **options: Any) -> torch.Tensor:
    """`out` is `[parts, rows, width]`. An adapter's first product is cut into as many parts as the base's."""
    inputs = exact(given)
    (rows, depth), parts, columns = inputs.shape, len(out), linear.columns
    pieces, scales, ranks, up = list(linear.pieces), None, None, None
    if linear.adapter:
        down, up = linear.adapter
        ranks = _launch(inputs, Linear((down,)), inputs.new_empty(parts, rows, len(down)), _ADAPTER_TILE, LEADS=True)
        options["RANK"] = up.size(1)
    if linear.scales is not None:
        options |= lookup(pieces[0], inputs.dtype) | {"WORDS": depth // 8}
        pieces, scales = list(map(words_of, pieces)), linear.scales.view(torch.int32)
    if isinstance(given, Quantized):
        options |= {"input_scales": given.scales, "fp8_scales": linear.fp8_scales}
        inputs, pieces = given.rounded, [piece.view(fp8.FP8) for piece in pieces]
    span = triton.cdiv(triton.cdiv(depth, tile.depth), parts) * tile.depth
    first, second, third = [*pieces, None, None][:3]
    second_start, third_start = [*accumulate(linear.widths), columns][:2]
    _matmul[triton.cdiv(columns, tile.columns), parts, triton.cdiv(rows, tile.rows)](
        inputs, first, second, third, scales, ranks, up, out, rows, second_start, third_start, columns, depth,
        span, tile.rows, tile.columns, tile.depth, columns % tile.columns == 0 and depth % tile.depth == 0,
        num_stages=tile.stages, **overlap(inputs.device), **options,
    )  # fmt: skip
    return out


@triton.jit
def _gated(gates, ups, GELU: tl.constexpr):
    """Returns SiLU or GELU of the gates, times the ups. GELU's tanh form can be written with a sigmoid too."""
    return gates * tl.sigmoid(1.5957691216 * gates * (1 + 0.044715 * gates * gates) if GELU else gates) * ups


@Kernel
@triton.jit
def _squash(logits, scale, WIDTH: tl.constexpr, CAP: tl.constexpr, BLOCK: tl.constexpr):
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    at = logits + tl.program_id(0) * WIDTH + column
    scaled = tl.load(at, column < WIDTH).to(tl.float32) * scale
    tl.store(at, CAP * (2 * tl.sigmoid(2 * scaled / CAP) - 1) if CAP > 0 else scaled, column < WIDTH)


@Kernel
@triton.jit
def _gate(
    both, out, rounded, scales,
    WIDTH: tl.constexpr, PARTS: tl.constexpr, BLOCK: tl.constexpr, GELU: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    row, column = tl.program_id(0), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    mask, gates, stride = column < WIDTH, both + row * 2 * WIDTH + column, tl.num_programs(0) * 2 * WIDTH
    wait_for_inputs(OVERLAP)
    ups = sum_parts(gates + WIDTH, mask, PARTS, stride, PARTS)
    gated = _gated(sum_parts(gates, mask, PARTS, stride, PARTS), ups, GELU).to(out.dtype.element_ty)
    tl.store(out + row * WIDTH + column, gated, mask)
    if rounded is not None:
        store_quantized(gated, rounded + row * WIDTH + column, mask, scales + row)


@triton.jit
def _prefetch(addresses):
    tl.inline_asm_elementwise("prefetch.global.L2 [$1]; // $0", "=r,l", [addresses], tl.int32, is_pure=False, pack=1)


@Kernel
@triton.jit(do_not_specialize=["rows", "second_start", "third_start"])
def _matmul(
    inputs, first, second, third, scales, ranks, up, out, rows, second_start, third_start, columns, depth, span,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr, EVEN: tl.constexpr, OVERLAP: tl.constexpr,
    GATED: tl.constexpr = False, GELU: tl.constexpr = False, LEADS: tl.constexpr = False, RANK: tl.constexpr = 0,
    table=None, SCALING: tl.constexpr = None, WORDS: tl.constexpr = 0, input_scales=None, fp8_scales=None,
):  # fmt: skip
    """Computes one tile of a `Linear`'s product over one `span` of the depth. Weights take the tensor core's long side.

    An adapter's first product `LEADS`: it lets the base's kernel start as soon as the inputs of both are there. The two
    then run side by side, and the base waits for the result, `ranks`, only when it has read all of its own weights.
    """
    tile, part = tl.program_id(0), tl.program_id(1)
    row, column = tl.program_id(2) * ROWS + tl.arange(0, ROWS), tile * COLUMNS + tl.arange(0, COLUMNS)
    lane, read = tl.arange(0, DEPTH), column
    if scales is not None:
        lane, read = reading_order(lane, column)
    source = _source(read, columns, GATED, EVEN)
    width = depth if scales is None else WORDS
    lines = first + source * width
    if second is not None:
        lines = tl.where(source < second_start, lines, second + (source - second_start) * width)
    if third is not None:
        lines = tl.where(source < third_start, lines, third + (source - third_start) * width)
    start, end = part * span, tl.minimum(part * span + span, depth)
    values = inputs + tl.minimum(row, rows - 1)[None] * depth + lane[:, None]

    if OVERLAP:  # the first rounds of weights come into the L2 cache while the kernel before is still running
        if scales is None:
            _prefetch(lines[:, None] + tl.minimum(start + tl.arange(0, DEPTH // 32)[None] * 64, width - 1))
        else:
            _prefetch(lines[:, None] + tl.minimum(start // 8 + tl.arange(0, 2)[None] * 32, width - 1))
        if RANK:
            _prefetch(up + source * RANK)
        if scales is None and not LEADS:
            gdc_launch_dependents()
        if not RANK:
            gdc_wait()
        if LEADS:
            gdc_launch_dependents()
    total = tl.zeros((COLUMNS, ROWS), tl.float32)
    for at in range(start, end, DEPTH):
        if scales is None:
            weights = _load(lines[:, None] + lane[None] + at, at + lane[None] < depth, EVEN)
        else:
            word = at // DEPTH * 16 + tl.arange(0, 16)[None]
            words = _load(lines[:, None] + word, word < WORDS, EVEN)
            pairs = tl.load(scales + source[:, None, None] * ((WORDS + 15) // 16) + at // DEPTH)
            weights = for_tensor_core(expanded(words, pairs, table, SCALING, inputs.dtype.element_ty))
        total = tl.dot(weights, _load(values + at, at + lane[:, None] < depth, EVEN), total)

    if OVERLAP and scales is not None:  # any sooner, and the next product's programs would be spread unevenly
        gdc_launch_dependents()
    if fp8_scales is not None:
        total *= tl.load(fp8_scales + source)[:, None] * tl.load(input_scales + tl.minimum(row, rows - 1))[None]
    if RANK:
        if OVERLAP:
            gdc_wait()
        source = _source(column, columns, GATED, EVEN)
        PIECES: tl.constexpr = 1 + (second is not None) + (third is not None)
        piece = (source >= second_start).to(tl.int32) + (source >= third_start).to(tl.int32)
        own_ranks = ranks + (part * rows + tl.minimum(row, rows - 1)) * PIECES * RANK
        total = _add_adapter(total, up + source * RANK, piece, own_ranks, PIECES, RANK)
    if GATED:
        gates, ups = tl.split(tl.reshape(tl.trans(total), (ROWS, COLUMNS // 2, 2)))
        half = tile * (COLUMNS // 2) + tl.arange(0, COLUMNS // 2)
        halves = tl.multiple_of(columns // 2, 8)
        mask = (row[:, None] < rows) & (half[None] < halves)
        tl.store(out + row[:, None] * halves + half[None], _gated(gates, ups, GELU), mask)
    else:
        mask = (row[None] < rows) & (column[:, None] < columns)
        tl.store(out + (part * rows + row[None]) * columns + column[:, None], total, mask)


@triton.jit
def _load(addresses, inside, EVEN: tl.constexpr):
    return tl.load(addresses) if EVEN else tl.load(addresses, inside, 0.0)


@triton.jit
def _source(column, columns, GATED: tl.constexpr, EVEN: tl.constexpr):
    """Returns a column's line of the weights. Gates and ups alternate within a tile, so that it can multiply them."""
    source = column // 2 + column % 2 * (columns // 2) if GATED else column
    return source if EVEN else tl.minimum(source, columns - 1)


@triton.jit
def _add_adapter(total, ups, piece, ranks, PIECES: tl.constexpr, RANK: tl.constexpr):
    """Adds an adapter's second product. Each column takes only the ranks of its own `piece`."""
    STEP: tl.constexpr = RANK if RANK < 64 else 64
    lane = tl.arange(0, STEP)
    for at in tl.static_range(0, PIECES * RANK, STEP):
        # Loaded in the shape of the 4-bit words, they would make Triton lay those out for its own access.
        weights = tl.trans(tl.load(ups[None] + at % RANK + lane[:, None], (piece == at // RANK)[None], 0.0))
        total = tl.dot(weights, tl.load(ranks[None] + at + lane[:, None]), total)
    return total
