"""The small kernels between the matrix products. Each also sums the parts of the product before it."""

import torch
import triton
import triton.language as tl

from rollout.resident.batch import ForwardBatch
from rollout.resident.kernels.launch import overlap, wait_for_inputs
from rollout.resident.model import Layer

MAX_PARTS = 8


def add_norm(update: torch.Tensor, residual: torch.Tensor, weight: torch.Tensor, eps: float) -> torch.Tensor:
    parts, rows, width = update.shape
    normed = weight.new_empty(rows, width)
    _add_norm[(rows,)](
        update, residual, weight, normed, parts, eps, width, triton.next_power_of_2(width), _part_limit(update),
        num_warps=8, **overlap(update.device),
    )  # fmt: skip
    return normed


def rotate_and_store(
    qkv: torch.Tensor, layer: Layer, angles: torch.Tensor, batch: ForwardBatch, eps: float
) -> torch.Tensor:
    parts, rows, width = qkv.shape
    _, kv_heads, page_size, _ = layer.cache.shape
    size = angles.shape[1]
    heads, block = width // size - 2 * kv_heads, 8
    queries = layer.cache.new_empty(rows, heads, size)
    _rotate_and_store[rows, triton.cdiv(width // size, block)](
        qkv, layer.qkv_bias, layer.query_norm, layer.key_norm, angles, batch.positions, batch.tables, batch.pages,
        queries, layer.cache, parts, eps, heads, kv_heads, size, page_size, block, _part_limit(qkv),
        num_warps=4, **overlap(qkv.device),
    )  # fmt: skip
    return queries


def _part_limit(parts: torch.Tensor) -> int:
    """One compiled kernel serves every split product, and another every whole one."""
    return 1 if len(parts) == 1 else MAX_PARTS


@triton.jit
def _sum_parts(first, mask, parts, stride, LIMIT: tl.constexpr):
    total = tl.load(first, mask, 0.0).to(tl.float32)
    for part in tl.static_range(1, LIMIT):  # unrolled, so that all the loads are in flight together
        total += tl.load(first + part * stride, mask & (part < parts), 0.0)
    return total


@triton.jit(do_not_specialize=["parts"])
def _add_norm(
    update, residual, weight, normed, parts, eps,
    WIDTH: tl.constexpr, BLOCK: tl.constexpr, LIMIT: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    column = tl.arange(0, BLOCK)
    mask, at = column < WIDTH, tl.program_id(0) * WIDTH + column
    scale = tl.load(weight + column, mask, 0.0).to(tl.float32)
    wait_for_inputs(OVERLAP)
    total = tl.load(residual + at, mask, 0.0) + _sum_parts(update + at, mask, parts, tl.num_programs(0) * WIDTH, LIMIT)
    tl.store(residual + at, total, mask)
    tl.store(normed + at, total * tl.rsqrt(tl.sum(total * total) / WIDTH + eps) * scale, mask)


@triton.jit(do_not_specialize=["parts"])
def _rotate_and_store(
    qkv, bias, query_norm, key_norm, angles, positions, tables, pages, queries, cache, parts, eps,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, SIZE: tl.constexpr, PAGE: tl.constexpr,
    BLOCK: tl.constexpr, LIMIT: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    HALF: tl.constexpr = SIZE // 2
    WIDTH: tl.constexpr = (HEADS + 2 * KV_HEADS) * SIZE
    row, head, lane = (
        tl.program_id(0),
        tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[:, None],
        tl.arange(0, HALF)[None],
    )
    is_query, is_value, mask = head < HEADS, head >= HEADS + KV_HEADS, head < HEADS + 2 * KV_HEADS
    live = tl.load(positions + row) >= 0
    position = tl.maximum(tl.load(positions + row), 0)
    page = tl.load(pages + tl.load(tables + row) + position // PAGE, live, 0).to(tl.int64)
    cos = tl.load(angles + position * SIZE + lane).to(tl.float32)
    sin = tl.load(angles + position * SIZE + HALF + lane).to(tl.float32)
    column = head * SIZE + lane
    low, high = tl.zeros((BLOCK, HALF), tl.float32), tl.zeros((BLOCK, HALF), tl.float32)
    if bias is not None:
        low, high = low + tl.load(bias + column, mask, 0.0), high + tl.load(bias + column + HALF, mask, 0.0)
    if query_norm is not None:
        low_scale = tl.where(is_query, tl.load(query_norm + lane), tl.load(key_norm + lane))
        high_scale = tl.where(is_query, tl.load(query_norm + HALF + lane), tl.load(key_norm + HALF + lane))

    wait_for_inputs(OVERLAP)
    source, stride = qkv + row * WIDTH + column, tl.num_programs(0) * WIDTH
    low += _sum_parts(source, mask, parts, stride, LIMIT)
    high += _sum_parts(source + HALF, mask, parts, stride, LIMIT)
    if query_norm is not None:
        norm = tl.rsqrt(tl.sum(low * low + high * high, 1, keep_dims=True) / SIZE + eps)
        low, high = tl.where(is_value, low, low * norm * low_scale), tl.where(is_value, high, high * norm * high_scale)
    low, high = tl.where(is_value, low, low * cos - high * sin), tl.where(is_value, high, high * cos + low * sin)

    query = queries + row * HEADS * SIZE + column
    tl.store(query, low, is_query)
    tl.store(query + HALF, high, is_query)
    kv_head = head - tl.where(is_value, HEADS + KV_HEADS, HEADS)
    entry = (
        cache + ((page * KV_HEADS + kv_head) * PAGE + position % PAGE) * 2 * SIZE + tl.where(is_value, SIZE, 0) + lane
    )
    tl.store(entry, low, mask & ~is_query & live)
    tl.store(entry + HALF, high, mask & ~is_query & live)
