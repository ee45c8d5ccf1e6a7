"""Attention over segments of the paged cache, and the merge of their partial results."""

import math

import torch
import triton
import triton.language as tl

from rollout.backends.resident.batch import ForwardBatch
from rollout.backends.resident.linear import Quantized
from rollout.backends.resident.ops.kernels.ahead import Kernel
from rollout.backends.resident.ops.kernels.fp8 import empty_quantized, load_in_pairs, quantized, store_quantized
from rollout.backends.resident.ops.kernels.launch import gpu, overlap, row_warps, wait_for_inputs
from rollout.backends.resident.segments import Heads, Tiling

_QUERIES = 64  # tokens x query heads of one KV head: the height of Hopper's tensor core instruction
_FEW_QUERIES = tl.constexpr(16)  # enough for a row's own segment
_KEYS, _TILE = 64, 64 * 128  # the most keys in a tile, and the most numbers
_LOG2_E = tl.constexpr(math.log2(math.e))


def tiling(shapes: Heads, device: torch.device) -> Tiling:
    rows = min(_step_queries(heads // kv_heads, size) // (heads // kv_heads) for heads, kv_heads, size in shapes)
    group, kv_heads = max((heads // kv_heads, kv_heads) for heads, kv_heads, _ in shapes)
    programs = max(1, 2 * gpu(device).processors // kv_heads)  # at least two fit on a multiprocessor
    # On an H100, sharing a prefix paid at every length that was tried, down to 16 tokens.
    return Tiling(
        rows, _QUERIES // group, shared_segments=programs, own_segments=programs, min_piece=128, min_shared=16
    )


def _step_queries(group: int, size: int) -> int:
    """Returns the queries in a decode tile.

    With heads of 256, half the usual number lets two programs fit on a multiprocessor, which is a third faster.
    """
    return _QUERIES // 2 if size == 256 and group <= 4 else _QUERIES


def attend(
    queries: torch.Tensor, cache: torch.Tensor, batch: ForwardBatch, scale: float, window: int,
    sinks: torch.Tensor | None = None,
) -> torch.Tensor:  # fmt: skip
    results, weights = _attend_to_segments(queries, cache, batch, scale, window, sinks)
    if weights is None:
        return results
    (rows, heads, size), out = queries.shape, torch.empty_like(queries)
    _merge[rows, heads](
        results, weights, batch.partials, sinks, out, heads, size, 8, num_warps=1, **overlap(out.device)
    )
    return out


def attend_and_quantize(
    queries: torch.Tensor, cache: torch.Tensor, batch: ForwardBatch, scale: float, window: int,
    sinks: torch.Tensor | None = None,
) -> Quantized:  # fmt: skip
    """A row's scale needs all its heads, so one program merges them all. A prefill has no merge to do it in."""
    results, weights = _attend_to_segments(queries, cache, batch, scale, window, sinks)
    if weights is None:
        return quantized(results.flatten(1))
    (rows, heads, size), exact = queries.shape, torch.empty_like(queries).flatten(1)
    out, block = Quantized(exact, *empty_quantized(exact)), triton.next_power_of_2(heads)
    # Left to itself, the assembler would take 32 registers, too few to have all the loads in flight.
    _merge_and_quantize[(rows,)](
        results, weights, batch.partials, sinks, *out, heads, block, size, 8,
        num_warps=row_warps(block * size), maxnreg=64, **overlap(exact.device),
    )  # fmt: skip
    return out


def _attend_to_segments(
    queries: torch.Tensor, cache: torch.Tensor, batch: ForwardBatch, scale: float, window: int,
    sinks: torch.Tensor | None,
) -> tuple[torch.Tensor, torch.Tensor | None]:  # fmt: skip
    """Returns each segment's result, and in a decoding step the weights by which those are to be merged."""
    (_, heads, size), (_, kv_heads, page_size, _) = queries.shape, cache.shape
    results, weights, height, keys = torch.empty_like(queries), None, _QUERIES, min(_KEYS, _TILE // size)
    if batch.partials is not None:
        height = _step_queries(heads // kv_heads, size)
        if size == 128 and cache.itemsize == 2 and gpu(queries.device).hopper:
            keys //= 2  # three programs then fit on a multiprocessor, which is up to a tenth faster
        results = queries.new_empty(batch.partial_count, heads, size)
        weights = queries.new_empty(batch.partial_count, heads, dtype=torch.float32)
    # Triton spends two stages on each tile of keys in flight, as a tile's address needs a page number first.
    _attend[(len(batch.segments) * kv_heads,)](
        queries, cache, batch.pages, batch.positions, batch.segments, batch.partials, sinks, results, weights,
        _LOG2_E.value * scale, heads, kv_heads, size, page_size, window, height,
        keys, num_warps=4 if height * size <= _TILE else 8,
        num_stages=5 if gpu(queries.device).hopper else 3 if size <= 256 else 1, **overlap(queries.device),
    )  # fmt: skip
    return results, weights


@Kernel
@triton.jit
def _attend(
    queries, cache, pages, positions, segments, places, sinks, out, weights, scale,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, SIZE: tl.constexpr, PAGE: tl.constexpr, WINDOW: tl.constexpr,
    QUERIES: tl.constexpr, KEYS: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    """Computes one segment for the query heads of one KV head. `places` is None in a prefill, which needs no merge."""
    segment = segments + tl.program_id(0) // KV_HEADS * 6
    count = tl.load(segment + 1)
    arguments = queries, cache, pages, positions, segment, places, sinks, out, weights, scale
    if places is None or count * (HEADS // KV_HEADS) > _FEW_QUERIES:
        _attend_segment(*arguments, HEADS, KV_HEADS, SIZE, PAGE, WINDOW, QUERIES, KEYS, OVERLAP)
    elif count > 0:
        _attend_segment(*arguments, HEADS, KV_HEADS, SIZE, PAGE, WINDOW, _FEW_QUERIES, KEYS, OVERLAP)


@triton.jit
def _attend_segment(
    queries, cache, pages, positions, segment, places, sinks, out, weights, scale,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, SIZE: tl.constexpr, PAGE: tl.constexpr, WINDOW: tl.constexpr,
    QUERIES: tl.constexpr, KEYS: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    GROUP: tl.constexpr = HEADS // KV_HEADS
    IS_FP8: tl.constexpr = cache.dtype.element_ty == tl.float8e4nv
    first, count, table = tl.load(segment), tl.load(segment + 1), pages + tl.load(segment + 2)
    start, end, piece = tl.load(segment + 3), tl.load(segment + 4), tl.load(segment + 5)
    kv_head, entry, lane, key = (
        tl.program_id(0) % KV_HEADS,
        tl.arange(0, QUERIES),
        tl.arange(0, SIZE),
        tl.arange(0, KEYS),
    )
    token, head, used = first + entry // GROUP, kv_head * GROUP + entry % GROUP, entry < count * GROUP
    position = tl.load(positions + token, used, -1)
    if WINDOW:  # from where the earliest live query's window opens
        start = tl.maximum(start, tl.min(tl.where(position < 0, 1 << 30, position)) + 1 - WINDOW)
    if places is None:
        place = token
    else:
        place = tl.load(places + 2 * token, used, 0) + piece
        end = tl.minimum(end, tl.max(position) + 1)  # a row's own segment grows with each step, and empties at its end

    wait_for_inputs(OVERLAP)
    query = tl.load(queries + (token * HEADS + head)[:, None] * SIZE + lane[None], used[:, None], 0.0)
    if IS_FP8:  # FP8 products lose long sums, and float16 is its cheapest conversion
        query = query.to(tl.float16)
    top = tl.full((QUERIES,), -1e30, tl.float32)
    # With few queries the warps divide the keys, and would have to wait for each other to sum the shares of a tile.
    mass = tl.zeros((QUERIES, KEYS if QUERIES == _FEW_QUERIES else 1), tl.float32)
    total = tl.zeros((QUERIES, SIZE // 2 if IS_FP8 else SIZE), tl.float32)
    odd_total = total
    for at in range(start // KEYS * KEYS, end, KEYS):
        page = tl.load(table + at // PAGE).to(tl.int64)
        tile_start = cache + ((page * KV_HEADS + kv_head) * PAGE + at % PAGE) * 2 * SIZE
        entries, stored = tile_start + (key[:, None] * 2 * SIZE + lane[None]), (at + key >= start) & (at + key < end)
        keys = tl.load(entries, stored[:, None], 0.0).to(query.dtype)
        if IS_FP8:
            values, odd_values = load_in_pairs(tile_start + key[:, None] * 2 * SIZE + SIZE, stored[:, None], SIZE)
        else:
            values = tl.load(entries + SIZE, stored[:, None], 0.0)
        visible = key[None] <= position[:, None] - at
        if places is not None:
            visible &= stored[None]
        if WINDOW:
            visible &= key[None] > position[:, None] - at - WINDOW
        scores = tl.where(visible, tl.dot(query, tl.trans(keys)), -float("inf"))
        new_top = tl.maximum(top, tl.max(scores, 1) * scale)
        fade, shares = tl.exp2(top - new_top)[:, None], tl.exp2(scores * scale - new_top[:, None])
        total = tl.dot(shares.to(values.dtype), values, total * fade)
        if IS_FP8:
            odd_total = tl.dot(shares.to(values.dtype), odd_values, odd_total * fade)
        top, mass = new_top, mass * fade + (shares if mass.shape[1] > 1 else tl.sum(shares, 1, keep_dims=True))
    mass = tl.sum(mass, 1)
    if IS_FP8:
        total = tl.interleave(total, odd_total)
    if places is None and sinks is not None:
        mass += tl.exp2(tl.load(sinks + head).to(tl.float32) * _LOG2_E - top)
    mass = tl.where(mass == 0, 1.0, mass)
    tl.store(out + (place * HEADS + head)[:, None] * SIZE + lane[None], total * (1 / mass)[:, None], used[:, None])
    if places is not None:
        tl.store(weights + place * HEADS + head, top + tl.log2(mass), used)


@Kernel
@triton.jit
def _merge(
    partials, weights, places, sinks, out,
    HEADS: tl.constexpr, SIZE: tl.constexpr, PIECES: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    row, head, lane = tl.program_id(0), tl.program_id(1), tl.arange(0, SIZE)
    first, count = tl.load(places + 2 * row), tl.load(places + 2 * row + 1)
    top, mass, total = -1e30, 0.0, tl.zeros((SIZE,), tl.float32)
    wait_for_inputs(OVERLAP)
    for at in range(0, count, PIECES):
        piece = at + tl.arange(0, PIECES)
        place, used = (first + piece) * HEADS + head, piece < count
        weight = tl.load(weights + place, used, -float("inf"))
        values = tl.load(partials + place[:, None] * SIZE + lane[None], used[:, None], 0.0)
        new_top = tl.maximum(top, tl.max(weight))
        fade, shares = tl.exp2(top - new_top), tl.exp2(weight - new_top)
        top, mass, total = new_top, mass * fade + tl.sum(shares), total * fade + tl.sum(values * shares[:, None], 0)
    if sinks is not None:
        mass += tl.exp2(tl.load(sinks + head).to(tl.float32) * _LOG2_E - top)
    tl.store(out + (row * HEADS + head) * SIZE + lane, total / tl.where(mass == 0, 1.0, mass))


@Kernel
@triton.jit
def _merge_and_quantize(
    partials, weights, places, sinks, out, rounded, scales,
    HEADS: tl.constexpr, BLOCK: tl.constexpr, SIZE: tl.constexpr, PIECES: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    """Here the warps divide a row's heads among them, so the pieces are added one by one."""
    row, head, lane = tl.program_id(0), tl.arange(0, BLOCK)[:, None], tl.arange(0, SIZE)[None]
    first, count, is_head = tl.load(places + 2 * row), tl.load(places + 2 * row + 1), head < HEADS
    top, mass = tl.full((BLOCK, 1), -1e30, tl.float32), tl.zeros((BLOCK, 1), tl.float32)
    total = tl.zeros((BLOCK, SIZE), tl.float32)
    wait_for_inputs(OVERLAP, HOLDS_NEXT=True)
    for at in range(0, count, PIECES):
        for piece in tl.static_range(PIECES):  # unrolled, so that the loads are in flight together
            place, used = (first + at + piece) * HEADS + head, is_head & (at + piece < count)
            weight = tl.load(weights + place, used, -float("inf"))
            new_top = tl.maximum(top, weight)
            fade, share = tl.exp2(top - new_top), tl.exp2(weight - new_top)
            top, mass = new_top, mass * fade + share
            total = total * fade + share * tl.load(partials + place * SIZE + lane, used, 0.0)
    if sinks is not None:
        mass += tl.exp2(tl.load(sinks + head, is_head, 0.0).to(tl.float32) * _LOG2_E - top)
    merged, own = (total / tl.where(mass == 0, 1.0, mass)).to(out.dtype.element_ty), (row * HEADS + head) * SIZE + lane
    tl.store(out + own, merged, is_head)
    store_quantized(merged, rounded + own, is_head, scales + row)
