"""The small kernels between the matrix products. Each also sums the parts of the product before it."""

import torch
import triton
import triton.language as tl

from rollout.backends.resident.batch import ForwardBatch
from rollout.backends.resident.layers import Attention, ResidualNorm
from rollout.backends.resident.linear import Quantized
from rollout.backends.resident.ops.kernels.ahead import Kernel
from rollout.backends.resident.ops.kernels.fp8 import empty_quantized, saturated, store_quantized
from rollout.backends.resident.ops.kernels.launch import overlap, row_warps, wait_for_inputs

MAX_PARTS = 8


def add_norm(update: torch.Tensor, residual: torch.Tensor, norms: ResidualNorm) -> torch.Tensor:
    normed = update.new_empty(residual.shape, dtype=norms.dtype)
    _launch_add_norm(update, residual, norms, normed)
    return normed


def add_norm_and_quantize(update: torch.Tensor, residual: torch.Tensor, norms: ResidualNorm) -> Quantized:
    normed = Quantized(update.new_empty(residual.shape, dtype=norms.dtype), *empty_quantized(residual))
    _launch_add_norm(update, residual, norms, *normed)
    return normed


def _launch_add_norm(
    update: torch.Tensor, residual: torch.Tensor, norms: ResidualNorm,
    normed: torch.Tensor, rounded: torch.Tensor | None = None, scales: torch.Tensor | None = None,
) -> None:  # fmt: skip
    parts, rows, width = update.shape
    block = triton.next_power_of_2(width)
    _add_norm[(rows,)](
        update, residual, norms.after, norms.keep, norms.before, normed, rounded, scales, parts, norms.eps, norms.scale,
        norms.offset, width, block, part_limit(update), num_warps=row_warps(block), **overlap(update.device),
    )  # fmt: skip


def rotate_and_store(
    qkv: torch.Tensor, layer: Attention, angles: torch.Tensor | None, batch: ForwardBatch
) -> torch.Tensor:
    (parts, rows, _), (_, kv_heads, page_size, width) = qkv.shape, layer.cache.shape
    size, kv_heads = width // 2, kv_heads * layer.stores
    queries, block = layer.cache.new_empty(rows, layer.heads, size, dtype=layer.query_dtype), min(8, 1024 // size)
    _rotate_and_store[rows, triton.cdiv(layer.heads + 2 * kv_heads, block)](
        qkv, layer.bias, layer.query_norm, layer.key_norm, angles, batch.positions, batch.shifts, batch.tables,
        batch.pages, queries, layer.cache, parts, layer.eps, layer.norm_offset,
        layer.heads, kv_heads, size, 0 if angles is None else angles.size(1) // 2, page_size, block,
        layer.is_gated, layer.norms_values, part_limit(qkv), num_warps=4, **overlap(qkv.device),
    )  # fmt: skip
    return queries


def part_limit(parts: torch.Tensor) -> int:
    """Returns the most parts to compile for: one kernel serves every split product, and another every unsplit one."""
    return 1 if len(parts) == 1 else MAX_PARTS


@triton.jit
def sum_parts(first, mask, parts, stride, LIMIT: tl.constexpr):
    total = tl.load(first, mask, 0.0).to(tl.float32)
    for part in tl.static_range(1, LIMIT):  # unrolled, so that all the loads are in flight together
        total += tl.load(first + part * stride, mask & (part < parts), 0.0)
    return total


@Kernel
@triton.jit(do_not_specialize=["parts"])
def _add_norm(
    update, residual, after, keep, before, normed, rounded, scales, parts, eps, scale, offset,
    WIDTH: tl.constexpr, BLOCK: tl.constexpr, LIMIT: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    column = tl.arange(0, BLOCK)
    mask, at = column < WIDTH, tl.program_id(0) * WIDTH + column
    if after is not None:
        after_weight = tl.load(after + column, mask, 0.0).to(tl.float32) + offset
    if before is not None:
        before_weight = tl.load(before + column, mask, 0.0).to(tl.float32) + offset
    wait_for_inputs(OVERLAP, HOLDS_NEXT=True)  # the next product then fetches its weights while the memory is idle
    total = tl.load(residual + at, mask, 0.0)
    added = sum_parts(update + at, mask, parts, tl.num_programs(0) * WIDTH, LIMIT)
    if after is not None:
        added *= tl.rsqrt(tl.sum(added * added) / WIDTH + eps) * after_weight
    total += scale * added
    if keep is not None:
        total *= tl.load(keep).to(tl.float32)
    tl.store(residual + at, total, mask)
    if before is not None:
        total *= tl.rsqrt(tl.sum(total * total) / WIDTH + eps) * before_weight
    tl.store(normed + at, total, mask)
    if rounded is not None:  # from the 16-bit values, as in the policy
        store_quantized(total.to(normed.dtype.element_ty), rounded + at, mask, scales + tl.program_id(0))


@Kernel
@triton.jit(do_not_specialize=["parts"])
def _rotate_and_store(
    qkv, bias, query_norm, key_norm, angles, positions, shifts, tables, pages, queries, cache, parts, eps, offset,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, SIZE: tl.constexpr, PAIRS: tl.constexpr, PAGE: tl.constexpr,
    BLOCK: tl.constexpr, GATED: tl.constexpr, NORM_VALUES: tl.constexpr, LIMIT: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    """Applies bias, norms and RoPE, and stores keys and values.

    A head is held as two halves, whose first `PAIRS` elements rotate with each other.
    """
    HALF: tl.constexpr = SIZE // 2
    WIDTH: tl.constexpr = (HEADS * (2 if GATED else 1) + 2 * KV_HEADS) * SIZE
    row, pair = tl.program_id(0), tl.arange(0, HALF)[None]
    head = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[:, None]
    is_query, is_value, mask = head < HEADS, head >= HEADS + KV_HEADS, head < HEADS + 2 * KV_HEADS
    lows, highs = pair, pair + HALF
    if PAIRS < HALF:
        lows, highs = tl.where(pair < PAIRS, pair, pair + PAIRS), pair + tl.where(pair < PAIRS, PAIRS, HALF)
    live = tl.load(positions + row) >= 0
    position = tl.maximum(tl.load(positions + row), 0)
    page = tl.load(pages + tl.load(tables + row) + position // PAGE, live, 0).to(tl.int64)
    if angles is not None:
        turn = position if shifts is None else tl.maximum(position + tl.load(shifts + row), 0)
        cos = tl.load(angles + turn * 2 * PAIRS + pair, pair < PAIRS, 1.0).to(tl.float32)
        sin = tl.load(angles + turn * 2 * PAIRS + PAIRS + pair, pair < PAIRS, 0.0).to(tl.float32)
    column = (head + tl.minimum(head, HEADS) if GATED else head) * SIZE
    low, high = tl.zeros((BLOCK, HALF), tl.float32), tl.zeros((BLOCK, HALF), tl.float32)
    if bias is not None:
        low, high = low + tl.load(bias + column + lows, mask, 0.0), high + tl.load(bias + column + highs, mask, 0.0)
    if query_norm is not None:
        low_scale = tl.where(is_query, tl.load(query_norm + lows), tl.load(key_norm + lows)).to(tl.float32) + offset
        high_scale = tl.where(is_query, tl.load(query_norm + highs), tl.load(key_norm + highs)).to(tl.float32) + offset

    wait_for_inputs(OVERLAP)
    source, stride = qkv + row * WIDTH + column, tl.num_programs(0) * WIDTH
    low += sum_parts(source + lows, mask, parts, stride, LIMIT)
    high += sum_parts(source + highs, mask, parts, stride, LIMIT)
    if query_norm is not None:
        norm = tl.rsqrt(tl.sum(low * low + high * high, 1, keep_dims=True) / SIZE + eps)
        for_values = norm if NORM_VALUES else 1.0
        low *= tl.where(is_value, for_values, norm * low_scale)
        high *= tl.where(is_value, for_values, norm * high_scale)
    if angles is not None:
        low, high = tl.where(is_value, low, low * cos - high * sin), tl.where(is_value, high, high * cos + low * sin)

    query = queries + (row * HEADS + head) * SIZE
    tl.store(query + lows, low, is_query)
    tl.store(query + highs, high, is_query)
    kv_head = head - tl.where(is_value, HEADS + KV_HEADS, HEADS)
    entry = cache + ((page * KV_HEADS + kv_head) * PAGE + position % PAGE) * 2 * SIZE + tl.where(is_value, SIZE, 0)
    if cache.dtype.element_ty == tl.float8e4nv:
        low, high = saturated(low), saturated(high)
    tl.store(entry + lows, low, mask & ~is_query & live)
    tl.store(entry + highs, high, mask & ~is_query & live)
