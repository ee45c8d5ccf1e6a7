"""Packed attention in Triton, for Hopper GPUs. A completion reads its prompt's keys where they are, without a copy.

Tensors are `[tokens, heads, size]`. A segment's keys are a *prefix*, which is its prompt, and then its own tokens. The
prefix lies earlier in the row, so one rule covers both: a query sees the keys that are not after it.
"""

from typing import NamedTuple

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

_LOG2_E = tl.constexpr(1.4426950408889634)
_VARYING = ["tokens", "segments"]  # Triton would compile again whenever one is a multiple of 16


class KernelTiles(NamedTuple):
    queries: int
    keys: int
    warps: int
    stages: int


# The fastest of those tried on an H200, with heads of 128.
FORWARD, QUERY_GRADIENT, KEY_GRADIENT = KernelTiles(64, 64, 4, 3), KernelTiles(64, 64, 4, 2), KernelTiles(32, 64, 4, 3)
_HEADS_TOGETHER = 8  # the most query heads that one program sums a key's gradient over


def forward(
    query: Tensor, key: Tensor, value: Tensor, keys: Tensor, starts: Tensor, host_starts: Tensor, scale: float
) -> tuple[Tensor, Tensor]:
    """Returns the output, and the logarithm to base 2 of each query's sum of weights."""
    output, log_sums = torch.empty_like(query), query.new_empty(query.size(1), len(query), dtype=torch.float32)
    blocks = -(-_longest(host_starts)[0] // FORWARD.queries)
    _launch(_forward, FORWARD, blocks, 1, query, key, value, keys, starts, scale, output, log_sums)
    return output, log_sums


def backward(
    grad: Tensor, output: Tensor, log_sums: Tensor, query: Tensor, key: Tensor, value: Tensor,
    keys: Tensor, starts: Tensor, host_starts: Tensor, scale: float,
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    most_queries, most_keys = _longest(host_starts)
    grad_query, dots = torch.empty_like(query), torch.empty_like(log_sums)
    sums = key.new_zeros(2, *key.shape, dtype=torch.float32).unbind()
    shared = query, key, value, keys, starts, scale, grad, log_sums, dots
    blocks = -(-most_queries // QUERY_GRADIENT.queries)
    _launch(_query_gradient, QUERY_GRADIENT, blocks, 1, *shared, output, grad_query)
    together = max(n for n in range(1, _HEADS_TOGETHER + 1) if query.size(1) // key.size(1) % n == 0)
    blocks = -(-most_keys // KEY_GRADIENT.keys) + 1  # the prefix may end inside a block
    _launch(_key_gradient, KEY_GRADIENT, blocks, together, *shared, *sums)
    return grad_query, sums[0].to(key.dtype), sums[1].to(key.dtype)


def _longest(host_starts: Tensor) -> list[int]:
    """Returns the most queries and the most keys that any segment has."""
    return np.diff(host_starts.numpy()).max(1).tolist()


def _launch(
    kernel: triton.JITFunction, tiling: KernelTiles, blocks: int, together: int, *inputs: Tensor | float
) -> None:
    query, key, _, _, starts = (tensor for tensor in inputs[:5] if isinstance(tensor, Tensor))
    (tokens, heads, size), segments = query.shape, starts.size(1) - 1
    with torch.cuda.device_of(query):
        kernel[heads // together * segments, blocks](
            *inputs, tokens, segments, heads, key.size(1), together, size, tiling.queries, tiling.keys,
            num_warps=tiling.warps, num_stages=tiling.stages,
        )  # fmt: skip


@triton.jit
def _segment(keys, starts, segments, PROGRAMS: tl.constexpr):
    """Returns this program's index within its segment, and where the segment's prefix and own tokens start and end."""
    segment = tl.program_id(0) // PROGRAMS
    start, end = tl.load(starts + segment), tl.load(starts + segment + 1)
    first_key, last_key = tl.load(starts + segments + 1 + segment), tl.load(starts + segments + 2 + segment)
    prefix_start = tl.load(keys + first_key).to(tl.int32)
    return tl.program_id(0) % PROGRAMS, prefix_start, prefix_start + last_key - first_key - (end - start), start, end


@triton.jit
def _tile(tensor, rows, head, HEADS: tl.constexpr, SIZE: tl.constexpr):
    return tensor + (rows[:, None] * HEADS + head) * SIZE + tl.arange(0, SIZE)[None, :]


@triton.jit
def _key_blocks(prefix_start, prefix_end, start, end, first, EDGE: tl.constexpr, M: tl.constexpr, N: tl.constexpr):
    """Finds the blocks of keys that all queries from `first` see in full or, with `EDGE`, those that need a mask.

    Returns how many lie in the prefix and how many in all, and where the prefix's and the segment's own start.
    """
    whole = (prefix_end - prefix_start) // N
    if EDGE:
        in_prefix = tl.cdiv(prefix_end - prefix_start, N) - whole
        return in_prefix, in_prefix + tl.cdiv(tl.minimum(M, end - first), N), prefix_start + whole * N, first
    else:
        return whole, whole + (first - start) // N, prefix_start, start


@triton.jit(do_not_specialize=_VARYING)
def _forward(
    query, key, value, keys, starts, scale, output, log_sums, tokens, segments,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, _: tl.constexpr, SIZE: tl.constexpr, M: tl.constexpr, N: tl.constexpr,
):  # fmt: skip
    head, prefix_start, prefix_end, start, end = _segment(keys, starts, segments, HEADS)
    first = start + (tl.num_programs(1) - 1 - tl.program_id(1)) * M  # the longest programs start first
    if first >= end:
        return
    rows, kv_head = first + tl.arange(0, M), head // (HEADS // KV_HEADS)
    q = tl.load(_tile(query, tl.minimum(rows, end - 1), head, HEADS, SIZE))
    top, total = tl.full([M], -float("inf"), tl.float32), tl.zeros([M], tl.float32)
    mixed = tl.zeros([M, SIZE], tl.float32)
    for EDGE in tl.static_range(2):
        in_prefix, count, prefix_at, own_at = _key_blocks(prefix_start, prefix_end, start, end, first, EDGE, M, N)
        for block in range(count):
            columns = tl.where(block < in_prefix, prefix_at, own_at - in_prefix * N) + block * N + tl.arange(0, N)
            places = tl.minimum(columns, end - 1) if EDGE else columns
            scores = tl.dot(q, tl.load(_tile(key, places, kv_head, KV_HEADS, SIZE)).T) * (scale * _LOG2_E)
            if EDGE:
                last = tl.where(block < in_prefix, prefix_end - 1, rows)
                scores = tl.where(columns[None, :] <= last[:, None], scores, -float("inf"))
            new_top = tl.maximum(top, tl.max(scores, 1))
            weights, shrink = tl.exp2(scores - new_top[:, None]), tl.exp2(top - new_top)
            top, total = new_top, total * shrink + tl.sum(weights, 1)
            v = tl.load(_tile(value, places, kv_head, KV_HEADS, SIZE))
            mixed = tl.dot(weights.to(v.dtype), v, mixed * shrink[:, None])
    tl.store(_tile(output, rows, head, HEADS, SIZE), mixed / total[:, None], rows[:, None] < end)
    tl.store(log_sums + head * tokens + rows, top + tl.log2(total), rows < end)


@triton.jit(do_not_specialize=_VARYING)
def _query_gradient(
    query, key, value, keys, starts, scale, grad, log_sums, dots, output, grad_query, tokens, segments,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, _: tl.constexpr, SIZE: tl.constexpr, M: tl.constexpr, N: tl.constexpr,
):  # fmt: skip
    """Computes the queries' gradient. It also stores `dots`, the dot product of each output with its gradient."""
    head, prefix_start, prefix_end, start, end = _segment(keys, starts, segments, HEADS)
    first = start + (tl.num_programs(1) - 1 - tl.program_id(1)) * M
    if first >= end:
        return
    rows, kv_head = tl.minimum(first + tl.arange(0, M), end - 1), head // (HEADS // KV_HEADS)
    q, g = tl.load(_tile(query, rows, head, HEADS, SIZE)), tl.load(_tile(grad, rows, head, HEADS, SIZE))
    dot = tl.sum(g.to(tl.float32) * tl.load(_tile(output, rows, head, HEADS, SIZE)).to(tl.float32), 1)
    log_sum, result = tl.load(log_sums + head * tokens + rows), tl.zeros([M, SIZE], tl.float32)
    for EDGE in tl.static_range(2):
        in_prefix, count, prefix_at, own_at = _key_blocks(prefix_start, prefix_end, start, end, first, EDGE, M, N)
        for block in range(count):
            columns = tl.where(block < in_prefix, prefix_at, own_at - in_prefix * N) + block * N + tl.arange(0, N)
            places = tl.minimum(columns, end - 1) if EDGE else columns
            k = tl.load(_tile(key, places, kv_head, KV_HEADS, SIZE))
            weights = tl.exp2(tl.dot(q, k.T) * (scale * _LOG2_E) - log_sum[:, None])
            if EDGE:
                last = tl.where(block < in_prefix, prefix_end - 1, rows)
                weights = tl.where(columns[None, :] <= last[:, None], weights, 0.0)
            slopes = weights * (tl.dot(g, tl.load(_tile(value, places, kv_head, KV_HEADS, SIZE)).T) - dot[:, None])
            result = tl.dot(slopes.to(k.dtype), k, result)
    is_real = first + tl.arange(0, M) < end
    tl.store(_tile(grad_query, rows, head, HEADS, SIZE), result * scale, is_real[:, None])
    tl.store(dots + head * tokens + rows, dot, is_real)


@triton.jit(do_not_specialize=_VARYING)
def _key_gradient(
    query, key, value, keys, starts, scale, grad, log_sums, dots, grad_key, grad_value, tokens, segments,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, TOGETHER: tl.constexpr,
    SIZE: tl.constexpr, M: tl.constexpr, N: tl.constexpr,
):  # fmt: skip
    """Adds what one segment's queries, of a few heads, contribute to the gradient of one block of keys and values."""
    part, prefix_start, prefix_end, start, end = _segment(keys, starts, segments, HEADS // TOGETHER)
    block = tl.program_id(1) - tl.cdiv(prefix_end - prefix_start, N)  # negative in the prefix
    first = tl.where(block < 0, prefix_start + tl.program_id(1) * N, start + block * N)
    if first >= end:
        return
    columns, kv_head = first + tl.arange(0, N), part * TOGETHER // (HEADS // KV_HEADS)
    is_real = (columns < tl.where(block < 0, prefix_end, end))[:, None]
    k = tl.load(_tile(key, columns, kv_head, KV_HEADS, SIZE), is_real, 0.0)
    v = tl.load(_tile(value, columns, kv_head, KV_HEADS, SIZE), is_real, 0.0)
    key_sum, value_sum = tl.zeros([N, SIZE], tl.float32), tl.zeros([N, SIZE], tl.float32)
    first_query = tl.maximum(first, start)
    for step in range(tl.cdiv(end - first_query, M) * TOGETHER):
        head, rows = part * TOGETHER + step % TOGETHER, first_query + step // TOGETHER * M + tl.arange(0, M)
        places = tl.minimum(rows, end - 1)
        q, g = tl.load(_tile(query, places, head, HEADS, SIZE)), tl.load(_tile(grad, places, head, HEADS, SIZE))
        log_sum, dot = tl.load(log_sums + head * tokens + places), tl.load(dots + head * tokens + places)
        weights = tl.exp2(tl.dot(k, q.T) * (scale * _LOG2_E) - log_sum[None, :])
        weights = tl.where(columns[:, None] <= tl.where(rows < end, rows, -1)[None, :], weights, 0.0)
        value_sum = tl.dot(weights.to(g.dtype), g, value_sum)
        key_sum = tl.dot((weights * (tl.dot(v, g.T) - dot[None, :])).to(q.dtype), q, key_sum)
    tl.atomic_add(_tile(grad_key, columns, kv_head, KV_HEADS, SIZE), key_sum * scale, is_real, sem="relaxed")
    tl.atomic_add(_tile(grad_value, columns, kv_head, KV_HEADS, SIZE), value_sum, is_real, sem="relaxed")
