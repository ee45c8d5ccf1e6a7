"""An adapter's two products, within the kernel of its base's product.

That kernel's first programs, the *leaders*, compute the adapter's first product, `ranks`, and count themselves once it
is stored. The others read their own weights meanwhile, and wait for the count only before they add the second product.
A GPU starts programs in order, so none of them waits for one that has no room to run.
"""

from typing import Any

import torch
import triton
import triton.language as tl

from rollout.backends.resident.linear import Linear
from rollout.backends.resident.ops.kernels.launch import gpu, prefetch, wait_for_inputs
from rollout.backends.resident.ops.kernels.tiles import Tile

_SIDE, _STAGES = tl.constexpr(16), tl.constexpr(4)  # of a leader's tile


def adapter_arguments(inputs: torch.Tensor, linear: Linear, tile: Tile, parts: int) -> dict[str, Any]:
    """Returns the kernel's arguments. The first product is cut into as many parts as the base's."""
    if not linear.adapter:
        return {"leaders": 0}
    (down, up), side = linear.adapter, _SIDE.value
    # A leader waits for memory, so it reads as far ahead as fits into the shared memory that it has in any case.
    room = tile.shared_bytes(linear) // ((_STAGES.value - 1) * 2 * side * inputs.itemsize)
    depth = next((one for one in (1024, 512, 256) if one <= room), 256 if gpu(inputs.device).hopper else 128)
    return {
        "leaders": len(down) // side * triton.cdiv(len(inputs), side) * parts,
        "exact": inputs, "down": down, "up": up, "ranks": inputs.new_empty(parts, len(inputs), len(down)),
        "counter": linear.counter, "RANK": up.size(1), "LEADER_DEPTH": depth,
    }  # fmt: skip


@triton.jit
def first_product(
    inputs, down, ranks, counter, rows, depth, span,
    WIDTH: tl.constexpr, DEPTH: tl.constexpr, WARPS: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    """Computes one tile over one `span` of the depth. The tile is so small that the warps divide the depth instead."""
    bands, tile, rest = tl.cdiv(rows, _SIDE), tl.program_id(0) % (WIDTH // _SIDE), tl.program_id(0) // (WIDTH // _SIDE)
    column, row, part = tile * _SIDE + tl.arange(0, _SIDE), rest % bands * _SIDE + tl.arange(0, _SIDE), rest // bands
    lane = tl.arange(0, WARPS)[:, None, None] * (DEPTH // WARPS) + tl.arange(0, DEPTH // WARPS)[None, None]
    lines, values = down + column * depth, inputs + tl.minimum(row, rows - 1) * depth
    start, end = part * span, tl.minimum(part * span + span, depth)
    if OVERLAP:
        for at in range(start, end, 512):
            prefetch(lines[:, None] + tl.minimum(at + tl.arange(0, 8)[None] * 64, end - 1))
    wait_for_inputs(OVERLAP)
    sums = tl.zeros((WARPS, _SIDE, _SIDE), tl.float32)
    for at in tl.range(start, end, DEPTH, num_stages=_STAGES):
        weights = tl.load(lines[None, :, None] + at + lane, at + lane < end, 0.0)
        sums = tl.dot(tl.load(values[None, :, None] + at + lane, at + lane < end, 0.0), weights.trans(0, 2, 1), sums)
    tl.store(ranks + (part * rows + row[:, None]) * WIDTH + column[None], tl.sum(sums, 0), row[:, None] < rows)
    tl.debug_barrier()
    tl.atomic_add(counter, 1, sem="release")


@triton.jit
def add_second_product(total, ups, piece, ranks, counter, leaders, PIECES: tl.constexpr, RANK: tl.constexpr):
    """Waits for the leaders. Each column takes only the ranks of its own `piece`."""
    STEP: tl.constexpr = RANK if RANK < 64 else 64
    lane, thread = tl.arange(0, STEP), tl.arange(0, 256)
    while tl.atomic_add(counter, 0, sem="acquire") < leaders:
        pass
    # These programs count themselves too, and the last sets the count back. As a scalar, it would hold up all threads.
    count = tl.atomic_add(counter + 0 * thread, 1, thread == 0, sem="relaxed")
    for at in tl.static_range(0, PIECES * RANK, STEP):
        # Loaded in the shape of the 4-bit words, they would make Triton lay those out for its own access.
        weights = tl.trans(tl.load(ups[None] + at % RANK + lane[:, None], (piece == at // RANK)[None], 0.0))
        total = tl.dot(weights, tl.load(ranks[None] + at + lane[:, None]), total)
    tl.store(counter + 0 * thread, 0, (thread == 0) & (count == tl.num_programs(0) - 1))
    return total
