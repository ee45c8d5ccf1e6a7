"""A mixture of experts: the choice of each row's experts, and products that read only the chosen ones.

A row and one of its choices have a place in `[active, rows]`, so the results are parts, which the next norm sums. No
size depends on the choices, as it does in PyTorch's `grouped_mm` on most GPUs, which a CUDA graph then cannot hold.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from rollout.backends.resident.layers import Experts
from rollout.backends.resident.linear import Linear
from rollout.backends.resident.ops.kernels.ahead import Kernel
from rollout.backends.resident.ops.kernels.launch import gpu, overlap, wait_for_inputs
from rollout.backends.resident.ops.kernels.layers import MAX_PARTS, part_limit, sum_parts
from rollout.model.fp8 import FP8

# A tile's most rows, its columns and its depth. With more rows, FP8 would be expanded by way of shared memory.
_TILE, _FP8_TILE = (64, 128, 64), (16, 64, 128)


class _Routes(NamedTuple):
    places: Tensor  # [experts, rows]: each expert's, of which the first `counts` are set
    counts: Tensor
    shares: Tensor  # [active, rows]


def through_experts(inputs: Tensor, scores: Tensor, layer: Experts) -> Tensor:
    routes = _route(scores, layer)
    gated = _project(inputs, routes, layer, layer.gate_up, layer.gate_up_bias, gates=True)
    parts = _project(gated, routes, layer, layer.down, layer.down_bias, gates=False)
    return parts if len(parts) <= MAX_PARTS else parts.sum(0, keepdim=True, dtype=torch.float32)


def _route(scores: Tensor, layer: Experts) -> _Routes:
    (parts, rows, experts), launch = scores.shape, overlap(scores.device)
    ranks, places = (scores.new_empty(experts, rows, dtype=torch.int32) for _ in range(2))
    routes = _Routes(places, places.new_empty(experts), scores.new_empty(layer.active, rows, dtype=torch.float32))
    _choose[(rows,)](
        scores, layer.router_bias, ranks, routes.shares, parts, rows, experts, triton.next_power_of_2(experts),
        layer.active, layer.normalises, part_limit(scores), num_warps=1, **launch,
    )  # fmt: skip
    _group[(experts,)](ranks, places, routes.counts, rows, 256, num_warps=2, **launch)
    return routes


def _project(
    inputs: Tensor, routes: _Routes, layer: Experts, linear: Linear, bias: Tensor | None, gates: bool
) -> Tensor:
    """With `gates`, it applies the activation. Without, it weighs each result by its share."""

    def launch(weight: Tensor, width: int, *ends: Tensor | None, gates: bool = False) -> Tensor:
        (experts, columns, depth), (_, rows) = weight.shape, routes.shares.shape
        height, tile, step = _FP8_TILE if weight.dtype == FP8 else _TILE
        out, tile = inputs.new_empty(layer.active, rows, width), min(tile, max(16, triton.next_power_of_2(columns)))
        _products[triton.cdiv(columns, tile), experts](
            inputs, routes.places, routes.counts, weight, *ends, out, rows, *(layer.clamp or (None, None)),
            columns, depth, *weight.stride()[1:], linear.adapter.up.size(2) if linear.adapter else 0,
            inputs.ndim == 2, gates, 16 if rows <= 32 else height, tile, step,
            num_warps=4, num_stages=4 if gpu(inputs.device).hopper else 3, **overlap(inputs.device),
        )  # fmt: skip
        return out

    ranks = up = None
    if linear.adapter:
        down, up = linear.adapter
        ranks = launch(down, down.size(1), None, None, None, None, None)
    weight = layer.stack(linear) if linear.fp8_scales is None else layer.stack(linear).view(FP8)
    shares = None if gates else routes.shares
    return launch(weight, weight.size(1) // (1 + gates), linear.fp8_scales, ranks, up, bias, shares, gates=gates)


@Kernel
@triton.jit(do_not_specialize=["parts", "rows"])
def _choose(
    scores, bias, ranks, shares, parts, rows, EXPERTS: tl.constexpr, BLOCK: tl.constexpr, ACTIVE: tl.constexpr,
    NORMALISES: tl.constexpr, LIMIT: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    """Ranks one row's experts. Those that it does not choose get -1."""
    row, expert = tl.program_id(0), tl.arange(0, BLOCK)
    exists = expert < EXPERTS
    wait_for_inputs(OVERLAP)
    left = sum_parts(scores + row * EXPERTS + expert, exists, parts, rows * EXPERTS, LIMIT)
    if bias is not None:
        left += tl.load(bias + expert, exists, 0.0)
    left = tl.where(exists, left, -float("inf"))
    share, rank = tl.exp(left - tl.max(left)), tl.full((BLOCK,), -1, tl.int32)
    for choice in tl.static_range(ACTIVE):
        is_best = expert == tl.argmax(left, 0)
        rank, left = tl.where(is_best, choice, rank), tl.where(is_best, -float("inf"), left)
    if NORMALISES:
        share = tl.where(rank >= 0, share, 0.0)
    tl.store(ranks + expert * rows + row, rank, exists)
    tl.store(shares + rank * rows + row, share / tl.sum(share), rank >= 0)


@Kernel
@triton.jit(do_not_specialize=["rows"])
def _group(ranks, places, counts, rows, BLOCK: tl.constexpr, OVERLAP: tl.constexpr):
    """Lists one expert's places, in the order of the rows."""
    expert, count = tl.program_id(0), 0
    wait_for_inputs(OVERLAP)
    for first in range(0, rows, BLOCK):
        row = first + tl.arange(0, BLOCK)
        rank = tl.load(ranks + expert * rows + row, row < rows, -1)
        is_chosen = (rank >= 0).to(tl.int32)
        tl.store(places + expert * rows + count + tl.cumsum(is_chosen, 0) - 1, rank * rows + row, rank >= 0)
        count += tl.sum(is_chosen)
    tl.store(counts + expert, count)


@Kernel
@triton.jit(do_not_specialize=["rows"])
def _products(
    inputs, places, counts, weight, fp8_scales, ranks, up, bias, shares, out, rows, slope, limit,
    COLUMNS: tl.constexpr, DEPTH: tl.constexpr, COLUMN_STRIDE: tl.constexpr, DEPTH_STRIDE: tl.constexpr,
    RANK: tl.constexpr, HAS_ROWS: tl.constexpr, GATES: tl.constexpr,
    HEIGHT: tl.constexpr, TILE: tl.constexpr, STEP: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    """Computes some columns of one expert, for all its places. With `HAS_ROWS`, a row's places share an input."""
    expert, column = tl.program_id(1).to(tl.int64), tl.program_id(0) * TILE + tl.arange(0, TILE)
    exists = column < COLUMNS
    if GATES and limit is None:  # each gate comes beside its value, which gpt-oss's weights have already
        column = column // 2 + column % 2 * (COLUMNS // 2)
    weight += expert * (COLUMNS * DEPTH) + column[None] * COLUMN_STRIDE
    wait_for_inputs(OVERLAP)
    count = tl.load(counts + expert)
    for first in range(0, count, HEIGHT):
        entry = first + tl.arange(0, HEIGHT)
        used = entry < count
        place = tl.load(places + expert * rows + entry, used, 0)
        source = place % rows if HAS_ROWS else place
        total = tl.zeros((HEIGHT, TILE), tl.float32)
        total = _add_product(total, inputs + source[:, None] * DEPTH, used, weight, exists, DEPTH, DEPTH_STRIDE, STEP)
        if fp8_scales is not None:
            total *= tl.load(fp8_scales + expert * COLUMNS + column, exists, 0.0)[None]
        if up is not None:
            ups = up + (expert * COLUMNS + column[None]) * RANK
            total = _add_product(total, ranks + place[:, None] * RANK, used, ups, exists, RANK, 1, 16)
        if bias is not None:
            total += tl.load(bias + expert * COLUMNS + column, exists, 0.0)[None]
        if shares is not None:
            total *= tl.load(shares + place, used, 0.0)[:, None]
        if GATES:
            gate, value = tl.split(tl.reshape(total, (HEIGHT, TILE // 2, 2)))
            if limit is None:
                result = gate * tl.sigmoid(gate) * value
            else:
                gate = tl.minimum(gate, limit)
                result = gate * tl.sigmoid(slope * gate) * (tl.minimum(tl.maximum(value, -limit), limit) + 1)
            half = tl.program_id(0) * (TILE // 2) + tl.arange(0, TILE // 2)
            tl.store(out + place[:, None] * (COLUMNS // 2) + half[None], result, used[:, None] & (half < COLUMNS // 2))
        else:
            tl.store(out + place[:, None] * COLUMNS + column[None], total, used[:, None] & exists[None])


@triton.jit
def _add_product(total, inputs, used, weight, exists, DEPTH: tl.constexpr, STRIDE: tl.constexpr, STEP: tl.constexpr):
    for start in range(0, DEPTH, STEP):
        at = start + tl.arange(0, STEP)
        own = tl.load(inputs + at[None], used[:, None] & (at < DEPTH)[None], 0.0)
        weights = tl.load(weight + at[:, None] * STRIDE, (at < DEPTH)[:, None] & exists[None], 0.0)
        total = tl.dot(own, weights.to(own.dtype), total)
    return total
