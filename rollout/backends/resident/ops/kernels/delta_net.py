"""One token through a Gated DeltaNet: convolution, recurrence, norm and gate.

The time goes in moving the state's matrix, so a step only reads it. What a token adds is one outer product, which waits
as two vectors and is replayed by later tokens, until every `PENDING`-th writes them all into the matrix.
"""

import torch
import triton
import triton.language as tl

from rollout.backends.resident.batch import ForwardBatch
from rollout.backends.resident.cache import PENDING, TAPS
from rollout.backends.resident.layers import DeltaNet
from rollout.backends.resident.ops.kernels.ahead import Kernel
from rollout.backends.resident.ops.kernels.launch import overlap, wait_for_inputs
from rollout.backends.resident.ops.kernels.layers import part_limit, sum_parts

# The matrix streams through in blocks of rows. Within one warp, their sums need no shared memory.
_BLOCK, _WARPS = 16, 1


def delta_step(qkvz: torch.Tensor, rates: torch.Tensor, layer: DeltaNet, batch: ForwardBatch) -> torch.Tensor:
    (_, rows, width), (_, heads, size, _) = qkvz.shape, layer.state.matrix.shape
    out, scratch = layer.norm.new_empty(rows, heads * size), layer.state.matrix.new_empty(rows, heads, 2 * size)
    _delta_step[heads, rows](
        qkvz, rates, layer.convolution, layer.log_decay, layer.decay_bias, layer.norm, *layer.state,
        batch.positions, batch.slots, scratch, out, len(qkvz), len(rates), layer.eps,
        heads, width // size // 2 - heads, size, PENDING, TAPS, _BLOCK, part_limit(qkvz), part_limit(rates),
        num_warps=_WARPS, **overlap(qkvz.device),
    )  # fmt: skip
    return out


@Kernel
@triton.jit(do_not_specialize=["parts", "rate_parts"])
def _delta_step(
    qkvz, rates, convolution, log_decays, decay_biases, norm, matrices, pending, inputs, positions, slots,
    scratch, out, parts, rate_parts, eps,
    HEADS: tl.constexpr, KEY_HEADS: tl.constexpr, SIZE: tl.constexpr, PENDING: tl.constexpr, TAPS: tl.constexpr,
    BLOCK: tl.constexpr, LIMIT: tl.constexpr, RATE_LIMIT: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    CHANNELS: tl.constexpr = (2 * KEY_HEADS + HEADS) * SIZE
    WIDTH: tl.constexpr = CHANNELS + HEADS * SIZE
    ENTRY: tl.constexpr = 2 * SIZE + 4
    head, row, rows = tl.program_id(0), tl.program_id(1), tl.num_programs(1)
    lane, position, slot = tl.arange(0, SIZE), tl.load(positions + row), tl.load(slots + row).to(tl.int64)
    result_at, live = out + (row * HEADS + head) * SIZE + lane, position >= 0
    wait_for_inputs(OVERLAP)
    if position < 0:
        tl.store(result_at, tl.zeros((SIZE,), tl.float32))
        return

    projected, stride = qkvz + row * WIDTH, rows * WIDTH
    source = projected, parts, stride, convolution, inputs + slot * TAPS * CHANNELS, position
    key_head = head // (HEADS // KEY_HEADS)
    query = _convolve(*source, key_head * SIZE + lane, CHANNELS, TAPS, LIMIT)
    key = _convolve(*source, (KEY_HEADS + key_head) * SIZE + lane, CHANNELS, TAPS, LIMIT)
    value = _convolve(*source, (2 * KEY_HEADS + head) * SIZE + lane, CHANNELS, TAPS, LIMIT)
    query *= tl.rsqrt((tl.sum(query * query) + 1e-6) * SIZE)
    key *= tl.rsqrt(tl.sum(key * key) + 1e-6)

    # Only through memory can a vector be read in blocks.
    vectors = scratch + (row * HEADS + head) * 2 * SIZE
    tl.store(vectors + lane, key)
    tl.store(vectors + SIZE + lane, query)
    tl.debug_barrier()
    matrix, entries = matrices + (slot * HEADS + head) * SIZE * SIZE, pending + (slot * HEADS + head) * PENDING * ENTRY
    waiting = position % PENDING
    if waiting == 0:
        recalled, result = _read(matrix, vectors, entries, SIZE, BLOCK, PENDING)
    else:
        recalled, result = _read(matrix, vectors, entries, SIZE, BLOCK, 0)
    for at in range(waiting):
        earlier = entries + at * ENTRY
        earlier_key, added = tl.load(earlier + lane), tl.load(earlier + SIZE + lane)
        fade = tl.exp(tl.load(earlier + 2 * SIZE))
        recalled = fade * recalled + tl.sum(earlier_key * key) * added
        result = fade * result + tl.sum(earlier_key * query) * added

    own_rates = rates + row * 2 * HEADS + head
    learning = tl.sigmoid(sum_parts(own_rates, live, rate_parts, rows * 2 * HEADS, RATE_LIMIT))
    step = sum_parts(own_rates + HEADS, live, rate_parts, rows * 2 * HEADS, RATE_LIMIT) + tl.load(decay_biases + head)
    step = tl.where(step < -9, tl.exp(step), tl.maximum(step, 0) + tl.log(1 + tl.exp(-tl.abs(step))))  # softplus
    log_decay = -tl.exp(tl.load(log_decays + head).to(tl.float32)) * step
    correction = learning * (value - tl.exp(log_decay) * recalled)
    result = tl.exp(log_decay) * result + tl.sum(query * key) * correction

    gate = sum_parts(projected + CHANNELS + head * SIZE + lane, live, parts, stride, LIMIT)
    result *= tl.rsqrt(tl.sum(result * result) / SIZE + eps) * tl.load(norm + lane)
    tl.store(result_at, result * gate * tl.sigmoid(gate))
    tl.debug_barrier()  # the first entry has just been read, if it was written in
    tl.store(entries + waiting * ENTRY + lane, key)
    tl.store(entries + waiting * ENTRY + SIZE + lane, correction)
    tl.store(entries + waiting * ENTRY + 2 * SIZE, log_decay)


@triton.jit
def _convolve(
    projected, parts, stride, weights, ring, position, channel,
    CHANNELS: tl.constexpr, TAPS: tl.constexpr, LIMIT: tl.constexpr,
):  # fmt: skip
    """Convolves the newest input with those in the ring, and stores it.

    Heads that share a key all write it, to the one entry of the ring that none of them reads.
    """
    newest = sum_parts(projected + channel, position >= 0, parts, stride, LIMIT).to(ring.dtype.element_ty)
    total = newest.to(tl.float32) * tl.load(weights + channel * TAPS + TAPS - 1)
    for tap in tl.static_range(TAPS - 1):
        earlier = tl.load(ring + (position + 1 + tap) % TAPS * CHANNELS + channel)
        total += earlier.to(tl.float32) * tl.load(weights + channel * TAPS + tap)
    tl.store(ring + position % TAPS * CHANNELS + channel, newest)
    return total * tl.sigmoid(total)


@triton.jit
def _read(matrix, vectors, entries, SIZE: tl.constexpr, BLOCK: tl.constexpr, WRITTEN_IN: tl.constexpr):
    """Returns the matrix times the key and times the query, after writing `WRITTEN_IN` pending updates into it."""
    ENTRY: tl.constexpr = 2 * SIZE + 4
    lane = tl.arange(0, SIZE)[None]
    recalled, result = tl.zeros((SIZE,), tl.float32), tl.zeros((SIZE,), tl.float32)
    for start in range(0, SIZE, BLOCK):
        rows = start + tl.arange(0, BLOCK)[:, None]
        block = tl.load(matrix + rows * SIZE + lane, eviction_policy="evict_first")
        if WRITTEN_IN:
            for at in range(WRITTEN_IN):
                entry = entries + at * ENTRY
                block = block * tl.exp(tl.load(entry + 2 * SIZE)) + tl.load(entry + rows) * tl.load(entry + SIZE + lane)
            tl.store(matrix + rows * SIZE + lane, block)
        recalled += tl.sum(block * tl.load(vectors + rows), 0)
        result += tl.sum(block * tl.load(vectors + SIZE + rows), 0)
    return recalled, result
