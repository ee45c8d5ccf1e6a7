"""Matrix products. With few rows they only stream the weights, which these kernels do faster than cuBLAS."""

from functools import partial
from itertools import accumulate
from typing import Any

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from rollout.backends.resident.linear import Linear, Quantized, exact, inputs_for
from rollout.backends.resident.ops.kernels.adapter import adapter_arguments, add_second_product, first_product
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
from rollout.backends.resident.ops.kernels.launch import gpu, overlap, prefetch, row_warps, wait_for_inputs
from rollout.backends.resident.ops.kernels.layers import MAX_PARTS, sum_parts
from rollout.backends.resident.ops.kernels.tiles import Tile, choose_tile, most_rows
from rollout.model import fp8

Inputs = torch.Tensor | Quantized


def project(inputs: Inputs, linear: Linear) -> torch.Tensor:
    run = partial(_project, inputs_for(linear, inputs, quantize), linear)
    return run(choose_tile(exact(inputs), linear, False, run))


def gate(inputs: Inputs, gate_up: Linear, is_gelu: bool) -> torch.Tensor:
    run = partial(_project_and_gate, inputs_for(gate_up, inputs, quantize), gate_up, is_gelu)
    return run(choose_tile(exact(inputs), gate_up, True, run))


def gate_and_quantize(inputs: Inputs, gate_up: Linear, is_gelu: bool) -> Quantized:
    """With few rows, the product gates its own tiles. None of those sees a whole row, whose scale is needed."""
    rows, width = len(exact(inputs)), gate_up.columns // 2
    if rows <= most_rows(gate_up):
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
    parts = max(1, min(MAX_PARTS, tile.programs * gpu(rows.device).processors // tile.tiles_in(len(rows), linear)))
    return _launch(inputs, linear, rows.new_empty(parts, len(rows), linear.columns, dtype=torch.float32), tile)


def _project_and_gate(inputs: Inputs, gate_up: Linear, is_gelu: bool, tile: Tile | None) -> torch.Tensor:
    if tile is None:
        return gate_by_cublas(inputs, gate_up, is_gelu)
    out = exact(inputs).new_empty(1, len(exact(inputs)), gate_up.columns // 2)
    return _launch(inputs, gate_up, out, tile, GATED=True, GELU=is_gelu)[0]


def project_by_cublas(inputs: Inputs, linear: Linear) -> torch.Tensor:
    """Splits a deep, narrow product along its depth.

    cuBLAS alone would fill the GPU with small tiles, which is slower.
    """
    if isinstance(inputs, Quantized):
        return _by_cublas(inputs, linear)
    (rows, depth), columns = inputs.shape, linear.columns
    room = gpu(inputs.device).processors // (triton.cdiv(rows, 128) * triton.cdiv(columns, 128))
    if room < 2 or depth < 2 * columns or depth % 64 or not linear.is_one_tensor:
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
    """`out` is `[parts, rows, width]`."""
    inputs = exact(given)
    (rows, depth), parts, columns = inputs.shape, len(out), linear.columns
    pieces, scales = list(linear.pieces), None
    options |= adapter_arguments(inputs, linear, tile, parts)
    if linear.scales is not None:
        options |= lookup(pieces[0], inputs.dtype) | {"WORDS": depth // 8}
        pieces, scales = list(map(words_of, pieces)), linear.scales.view(torch.int32)
    if isinstance(given, Quantized):
        options |= {"input_scales": given.scales, "fp8_scales": linear.fp8_scales}
        inputs, pieces = given.rounded, [piece.view(fp8.FP8) for piece in pieces]
    span = triton.cdiv(triton.cdiv(depth, tile.depth), parts) * tile.depth
    first, second, third = [*pieces, None, None][:3]
    second_start, third_start = [*accumulate(linear.widths), columns][:2]
    _matmul[(options["leaders"] + tile.tiles_in(rows, linear) * parts,)](
        inputs, first, second, third, scales, out, rows, second_start, third_start, columns, depth,
        span, tile.rows, tile.columns, tile.depth, columns % tile.columns == 0 and depth % tile.depth == 0,
        num_stages=tile.stages, num_warps=tile.columns // 16, **overlap(inputs.device), **options,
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


@Kernel
@triton.jit(do_not_specialize=["leaders", "rows", "second_start", "third_start"])
def _matmul(
    inputs, first, second, third, scales, out, rows, second_start, third_start, columns, depth, span,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr, EVEN: tl.constexpr, OVERLAP: tl.constexpr, leaders,
    exact=None, down=None, up=None, ranks=None, counter=None, RANK: tl.constexpr = 0, LEADER_DEPTH: tl.constexpr = 0,
    GATED: tl.constexpr = False, GELU: tl.constexpr = False,
    table=None, SCALING: tl.constexpr = None, WORDS: tl.constexpr = 0, input_scales=None, fp8_scales=None,
):  # fmt: skip
    """Computes one tile of a `Linear`'s product over one `span` of the depth. Weights take the tensor core's long side.

    The first programs, the `leaders`, compute an adapter's first product instead.
    """
    PIECES: tl.constexpr = 1 + (second is not None) + (third is not None)
    if RANK and tl.program_id(0) < leaders:
        WARPS: tl.constexpr = COLUMNS // 16
        first_product(exact, down, ranks, counter, rows, depth, span, PIECES * RANK, LEADER_DEPTH, WARPS, OVERLAP)
        return
    # Programs that read the same weights are neighbours, so that only one of them goes to memory.
    program, bands, tiles = tl.program_id(0) - leaders, tl.cdiv(rows, ROWS), tl.cdiv(columns, COLUMNS)
    tile, part = program // bands % tiles, program // bands // tiles
    row, column = program % bands * ROWS + tl.arange(0, ROWS), tile * COLUMNS + tl.arange(0, COLUMNS)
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
    # A tile's spare rows wrap around. If all of them read the last row, a product would take up to twice as long.
    taken = row % rows
    values = inputs + taken[None] * depth + lane[:, None]

    if OVERLAP:  # the first rounds of weights come into the L2 cache while the kernel before is still running
        if scales is None:
            prefetch(lines[:, None] + tl.minimum(start + tl.arange(0, DEPTH // 32)[None] * 64, width - 1))
        else:
            prefetch(lines[:, None] + tl.minimum(start // 8 + tl.arange(0, 2)[None] * 32, width - 1))
        if RANK:
            prefetch(up + source * RANK)
        if scales is None:
            gdc_launch_dependents()
    if fp8_scales is not None:
        own_scales = tl.load(fp8_scales + source)
    if OVERLAP:
        gdc_wait()
    if fp8_scales is not None and ROWS <= 32:
        row_scales = tl.load(input_scales + taken)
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
        if ROWS > 32:  # more would take too many registers during the loop
            row_scales = tl.load(input_scales + taken)
        total *= own_scales[:, None] * row_scales[None]
    if RANK:
        source = _source(column, columns, GATED, EVEN)
        piece = (source >= second_start).to(tl.int32) + (source >= third_start).to(tl.int32)
        own_ranks = ranks + (part * rows + taken) * PIECES * RANK
        total = add_second_product(total, up + source * RANK, piece, own_ranks, counter, leaders, PIECES, RANK)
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
