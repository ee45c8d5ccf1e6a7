"""Attention over segments of the paged cache, and the merge of their partial results."""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from rollout.resident.batch import Batch
from rollout.resident.kernels.launch import gpu, overlap, wait_for_inputs, T
from rollout.resident.segments import Tiling


class Tile(NamedTuple):
    queries: int  # tokens x query heads of one KV head
    keys: int
    warps: int
    stages: int
    per_processor: float

A = dict(prefill=Tile(128, 64, 8, 3, 1), shared=Tile(128, 64, 8, 3, 1), own=Tile(16, 64, 4, 3, 2), fused=False, min_piece=128, min_shared=32)


def tiling(heads: int, kv_heads: int, device: torch.device) -> Tiling:
    group, processors = heads // kv_heads, gpu(device).processors
    return Tiling(
        shared_rows=A["shared"].queries // group,
        prefill_tokens=A["prefill"].queries // group,
        shared_segments=max(1, int(processors * A["shared"].per_processor) // kv_heads),
        own_segments=max(1, int(processors * A["own"].per_processor) // kv_heads),
        min_piece=A["min_piece"],
        min_shared=A["min_shared"],
    )


def attend(queries: torch.Tensor, cache: torch.Tensor, batch: Batch) -> torch.Tensor:
    (rows, heads, size), (_, kv_heads, page_size, _) = queries.shape, cache.shape
    out, launch = torch.empty_like(queries), overlap(queries.device)
    inputs = queries, cache, batch.pages, batch.positions
    shape = math.log2(math.e) / math.sqrt(size), heads, kv_heads, size, page_size
    if batch.shared_segments is None:
        tile = A["prefill"]
        _attend[(len(batch.segments) * kv_heads,)](
            *inputs, batch.segments, None, out, None, *shape, tile.queries, tile.keys, False,
            num_warps=tile.warps, num_stages=tile.stages, **launch,
        )  # fmt: skip
        return out
    partials = queries.new_empty(batch.partial_count, heads, size)
    weights = queries.new_empty(batch.partial_count, heads, dtype=torch.float32)
    if A["fused"]:
        tile, own = A["shared"], A["own"]
        _attend_both[((len(batch.segments) + len(batch.shared_segments)) * kv_heads,)](
            *inputs, batch.shared_segments, batch.segments, len(batch.shared_segments) * kv_heads, batch.partials, partials, weights, *shape, tile.queries, tile.keys, own.queries, own.keys,
            num_warps=tile.warps, num_stages=tile.stages, **launch,
        )  # fmt: skip
    else:
      for segments, tile, second in ((batch.shared_segments, A["shared"], False), (batch.segments, A["own"], True)):
        _attend[(len(segments) * kv_heads,)](
            *inputs, segments, batch.partials, partials, weights, *shape, tile.queries, tile.keys, second,
            num_warps=tile.warps, num_stages=tile.stages, **launch,
        )  # fmt: skip
    _merge[rows, heads](partials, weights, batch.partials, out, heads, size, T["merge_parts"], num_warps=T["merge_warps"], **overlap(queries.device, True))
    return out


@triton.jit(do_not_specialize=["shared_programs"])
def _attend_both(
    queries, cache, pages, positions, shared, own, shared_programs, places, out, weights, scale,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, SIZE: tl.constexpr, PAGE: tl.constexpr,
    QUERIES: tl.constexpr, KEYS: tl.constexpr, OWN_QUERIES: tl.constexpr, OWN_KEYS: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    program = tl.program_id(0)
    if program < shared_programs:
        _segment(program, queries, cache, pages, positions, shared, places, out, weights, scale, HEADS, KV_HEADS, SIZE, PAGE, QUERIES, KEYS, OVERLAP)
    else:
        _segment(program - shared_programs, queries, cache, pages, positions, own, places, out, weights, scale, HEADS, KV_HEADS, SIZE, PAGE, OWN_QUERIES, OWN_KEYS, OVERLAP)


@triton.jit
def _attend(
    queries, cache, pages, positions, segments, places, out, weights, scale,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, SIZE: tl.constexpr, PAGE: tl.constexpr,
    QUERIES: tl.constexpr, KEYS: tl.constexpr, SECOND: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    if SECOND and OVERLAP:
        gdc_launch_dependents()
    _segment(tl.program_id(0), queries, cache, pages, positions, segments, places, out, weights, scale, HEADS, KV_HEADS, SIZE, PAGE, QUERIES, KEYS, 0 if SECOND else OVERLAP)
    if SECOND and OVERLAP:
        if tl.program_id(0) == tl.num_programs(0) - 1:
            gdc_wait()


@triton.jit
def _segment(
    program, queries, cache, pages, positions, segments, places, out, weights, scale,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, SIZE: tl.constexpr, PAGE: tl.constexpr,
    QUERIES: tl.constexpr, KEYS: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    GROUP: tl.constexpr = HEADS // KV_HEADS
    segment, kv_head = segments + program // KV_HEADS * 6, program % KV_HEADS
    first, count, table = tl.load(segment), tl.load(segment + 1), pages + tl.load(segment + 2)
    start, end, piece = tl.load(segment + 3), tl.load(segment + 4), tl.load(segment + 5)
    slot, lane, key = tl.arange(0, QUERIES), tl.arange(0, SIZE), tl.arange(0, KEYS)
    token, head, used = first + slot // GROUP, kv_head * GROUP + slot % GROUP, slot < count * GROUP
    if places is None:
        position, place = tl.load(positions + token, used, 0), token
    else:
        place = tl.load(places + 2 * token, used, 0) + piece
        if count == 1:  # the row's own segment grows with each step of a burst, and is empty once it has finished
            end = tl.minimum(end, tl.load(positions + first) + 1)
    if (count > 0) | (program == 0):
        wait_for_inputs(OVERLAP)
    if count > 0:
        query = tl.load(queries + (token * HEADS + head)[:, None] * SIZE + lane[None], used[:, None], 0.0)
        top = tl.full((QUERIES,), -1e30, tl.float32)
        mass, total = tl.zeros((QUERIES,), tl.float32), tl.zeros((QUERIES, SIZE), tl.float32)
        for at in range(start // KEYS * KEYS, end, KEYS):
            page = tl.load(table + at // PAGE).to(tl.int64)
            entries = cache + ((page * KV_HEADS + kv_head) * PAGE + at % PAGE) * 2 * SIZE + (key[:, None] * 2 * SIZE + lane[None])
            stored = (at + key >= start) & (at + key < end)
            keys, values = tl.load(entries, stored[:, None], 0.0), tl.load(entries + SIZE, stored[:, None], 0.0)
            scores = tl.dot(query, tl.trans(keys))
            if places is None:
                scores = tl.where(key[None] <= position[:, None] - at, scores, -float("inf"))
            else:
                scores = tl.where(stored[None], scores, -float("inf"))
            new_top = tl.maximum(top, tl.max(scores, 1) * scale)
            fade, shares = tl.exp2(top - new_top), tl.exp2(scores * scale - new_top[:, None])
            total = tl.dot(shares.to(values.dtype), values, total * fade[:, None])
            top, mass = new_top, mass * fade + tl.sum(shares, 1)
        mass = tl.where(mass == 0, 1.0, mass)
        tl.store(out + (place * HEADS + head)[:, None] * SIZE + lane[None], total * (1 / mass)[:, None], used[:, None])
        if places is not None:
            tl.store(weights + place * HEADS + head, top + tl.log2(mass), used)


@triton.jit
def _merge(partials, weights, places, out, HEADS: tl.constexpr, SIZE: tl.constexpr, PIECES: tl.constexpr, OVERLAP: tl.constexpr):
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
    tl.store(out + (row * HEADS + head) * SIZE + lane, total / tl.where(mass == 0, 1.0, mass))
