"""One token through a Gated DeltaNet: convolution, recurrence, norm and gate.

The time goes in moving the state's matrix, so a step only reads it. What a token adds is one outer product, which waits
as two vectors and is replayed by later tokens, until every `PENDING`-th writes them all into the matrix.
"""

import torch
import triton
import triton.language as tl

from rollout.resident.batch import ForwardBatch
from rollout.resident.cache import PENDING, TAPS
from rollout.resident.kernels.launch import overlap, wait_for_inputs
from rollout.resident.kernels.layers import part_limit, sum_parts
from rollout.resident.layers import DeltaNet

_WARPS = 4


def delta_step(qkvz: torch.Tensor, rates: torch.Tensor, layer: DeltaNet, batch: ForwardBatch) -> torch.Tensor:
    (_, rows, width), (_, heads, size, _) = qkvz.shape, layer.state.matrix.shape
    out = layer.norm.new_empty(rows, heads * size)
    _delta_step[heads, rows](
        qkvz, rates, layer.convolution, layer.log_decay, layer.decay_bias, layer.norm, *layer.state,
        batch.positions, batch.slots, out, len(qkvz), len(rates), layer.eps,
        heads, width // size // 2 - heads, size, PENDING, TAPS, part_limit(qkvz), part_limit(rates),
        num_warps=_WARPS, **overlap(qkvz.device),
    )  # fmt: skip
    return out


@triton.jit
def _convolve(projected, weights, ring, channel, position, parts, stride, WIDTH: tl.constexpr, TAPS: tl.constexpr,
              LIMIT: tl.constexpr):  # fmt: skip
    """Heads that share a key all write its newest input, to the one place in the ring that none of them reads."""
    newest = sum_parts(projected + channel, position >= 0, parts, stride, LIMIT).to(ring.dtype.element_ty)
    total = newest.to(tl.float32) * tl.load(weights + channel * TAPS + TAPS - 1)
    for tap in tl.static_range(TAPS - 1):
        earlier = tl.load(ring + (position + 1 + tap) % TAPS * WIDTH + channel)
        total += earlier.to(tl.float32) * tl.load(weights + channel * TAPS + tap)
    return total * tl.sigmoid(total), newest


@triton.jit(do_not_specialize=["parts", "rate_parts"])
def _delta_step(
    qkvz, rates, convolution, log_decays, decay_biases, norm, matrices, pending, inputs, positions, slots, out,
    parts, rate_parts, eps,
    HEADS: tl.constexpr, KEY_HEADS: tl.constexpr, SIZE: tl.constexpr, PENDING: tl.constexpr, TAPS: tl.constexpr,
    LIMIT: tl.constexpr, RATE_LIMIT: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    CHANNELS: tl.constexpr = (2 * KEY_HEADS + HEADS) * SIZE
    WIDTH: tl.constexpr = CHANNELS + HEADS * SIZE
    ENTRY: tl.constexpr = 2 * SIZE + 4
    head, row, rows = tl.program_id(0), tl.program_id(1), tl.num_programs(1)
    lane, position = tl.arange(0, SIZE), tl.load(positions + row)
    result_at = out + (row * HEADS + head) * SIZE + lane
    wait_for_inputs(OVERLAP)
    if position < 0:
        tl.store(result_at, tl.zeros((SIZE,), tl.float32))
        return
    slot, waiting = tl.load(slots + row).to(tl.int64), position % PENDING
    cells = matrices + (slot * HEADS + head) * SIZE * SIZE + (lane[:, None] * SIZE + lane[None])
    matrix = tl.load(cells)

    projected, ring, stride = qkvz + row * WIDTH, inputs + slot * TAPS * CHANNELS, rows * WIDTH
    query_at = head // (HEADS // KEY_HEADS) * SIZE + lane
    key_at, value_at = KEY_HEADS * SIZE + query_at, (2 * KEY_HEADS + head) * SIZE + lane
    query, new_query = _convolve(projected, convolution, ring, query_at, position, parts, stride, CHANNELS, TAPS, LIMIT)
    key, new_key = _convolve(projected, convolution, ring, key_at, position, parts, stride, CHANNELS, TAPS, LIMIT)
    value, new_value = _convolve(projected, convolution, ring, value_at, position, parts, stride, CHANNELS, TAPS, LIMIT)
    gate = sum_parts(projected + CHANNELS + head * SIZE + lane, position >= 0, parts, stride, LIMIT)
    own_rates, stride = rates + row * 2 * HEADS + head, rows * 2 * HEADS
    learning = tl.sigmoid(sum_parts(own_rates, position >= 0, rate_parts, stride, RATE_LIMIT))
    step = sum_parts(own_rates + HEADS, position >= 0, rate_parts, stride, RATE_LIMIT) + tl.load(decay_biases + head)
    step = tl.where(step < -9, tl.exp(step), tl.maximum(step, 0) + tl.log(1 + tl.exp(-tl.abs(step))))  # softplus
    log_decay = -tl.exp(tl.load(log_decays + head).to(tl.float32)) * step

    entries, entry = pending + (slot * HEADS + head) * PENDING * ENTRY, tl.arange(0, PENDING)
    keys = tl.load(entries + entry[:, None] * ENTRY + lane[None], entry[:, None] < waiting, 0.0)
    corrections = tl.load(entries + entry[:, None] * ENTRY + SIZE + lane[None], entry[:, None] < waiting, 0.0)
    logs = tl.load(entries + entry * ENTRY + 2 * SIZE, entry < waiting, 0.0)
    fades = tl.exp(log_decay + tl.sum(tl.where(entry[None] > entry[:, None], logs[None], 0.0), 1))
    fade = tl.exp(log_decay + tl.sum(logs))

    query *= tl.rsqrt((tl.sum(query * query) + 1e-6) * SIZE)
    key *= tl.rsqrt(tl.sum(key * key) + 1e-6)
    recalled = fade * tl.sum(matrix * key[:, None], 0)
    recalled += tl.sum((fades * tl.sum(keys * key[None], 1))[:, None] * corrections, 0)
    result = fade * tl.sum(matrix * query[:, None], 0)
    result += tl.sum((fades * tl.sum(keys * query[None], 1))[:, None] * corrections, 0)
    correction = learning * (value - recalled)
    result += tl.sum(query * key) * correction
    result *= tl.rsqrt(tl.sum(result * result) / SIZE + eps) * tl.load(norm + lane)
    tl.store(result_at, result * gate * tl.sigmoid(gate))

    newest = ring + position % TAPS * CHANNELS
    tl.store(newest + query_at, new_query)
    tl.store(newest + key_at, new_key)
    tl.store(newest + value_at, new_value)
    if waiting < PENDING - 1:
        tl.store(entries + waiting * ENTRY + lane, key)
        tl.store(entries + waiting * ENTRY + SIZE + lane, correction)
        tl.store(entries + waiting * ENTRY + 2 * SIZE, log_decay)
    else:
        for at in range(PENDING - 1):
            earlier = entries + at * ENTRY
            matrix *= tl.exp(tl.load(earlier + 2 * SIZE))
            matrix += tl.load(earlier + lane[:, None]) * tl.load(earlier + SIZE + lane[None])
        tl.store(cells, matrix * tl.exp(log_decay) + key[:, None] * correction[None])
