"""`rollout.model.merging` as a kernel, which reads and writes each weight once."""

import torch
import triton
import triton.language as tl

from rollout.backends.resident.linear import Linear
from rollout.backends.resident.ops.kernels.four_bit import expand
from rollout.model.merging import rounding_grid

_LINES, _DEPTH = 64, 128


def merge(linear: Linear, out: torch.Tensor, seed: int) -> None:
    widths, (step, scale) = linear.widths, rounding_grid(out.dtype)
    for at, (weight, own) in enumerate(zip(linear.pieces, out.split(widths), strict=True)):
        if linear.scales is not None:
            weight = expand(weight, linear.scales.split(widths)[at], out.dtype)
        if not linear.adapter:
            own.copy_(weight)
            continue
        down, up = linear.adapter.down.chunk(len(widths))[at], linear.adapter.up.split(widths)[at]
        grid = triton.cdiv(own.size(1), _DEPTH), triton.cdiv(len(own), _LINES)
        own_seed = (seed + at) % 2**31
        _add_and_round[grid](weight, down, up, own, own_seed, *own.shape, len(down), step, scale, _LINES, _DEPTH)


@triton.jit(do_not_specialize=["seed"])
def _add_and_round(
    base, down, up, out, seed, lines, depth,
    RANK: tl.constexpr, STEP: tl.constexpr, SCALE: tl.constexpr, LINES: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    line = tl.program_id(1) * LINES + tl.arange(0, LINES)[:, None]
    lane, rank = tl.program_id(0) * DEPTH + tl.arange(0, DEPTH)[None], tl.arange(0, 16)
    place, inside = line * depth + lane, (line < lines) & (lane < depth)
    weights, added = tl.load(base + place, inside, 0.0), tl.zeros((LINES, DEPTH), tl.float32)
    for at in range(0, RANK, 16):
        ups = tl.load(up + line * RANK + at + rank[None], line < lines, 0.0)
        added = tl.dot(ups, tl.load(down + (at + rank[:, None]) * depth + lane, lane < depth, 0.0), added)
    exact = weights.to(tl.float32) + added
    bits = (exact * SCALE).to(tl.uint32, bitcast=True) + _noise(place, seed) % STEP
    rounded = (bits // STEP * STEP).to(tl.float32, bitcast=True) * (1 / SCALE)
    tl.store(out + place, tl.where(exact == exact, rounded, exact), inside)  # a NaN's bits could carry over


@triton.jit
def _noise(place, seed):
    """MurmurHash3's last stage. Triton's own generator would take longer than the reading and writing."""
    state = place.to(tl.uint32) * 0x9E3779B1 + seed.to(tl.uint32) * 0x7FEB352D
    state = (state ^ (state >> 16)) * 0x85EBCA6B
    state = (state ^ (state >> 13)) * 0xC2B2AE35
    return state ^ (state >> 16)
