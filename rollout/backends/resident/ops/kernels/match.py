"""`speculation.match` as a kernel, which reads a group's text twice: to count the votes, and to find the winner."""

import torch
import triton
import triton.language as tl

from rollout.backends.resident.ops.kernels.ahead import Kernel
from rollout.backends.resident.speculation.match import BUCKETS, CONTEXT, OWN_VOTES

_PARTS, _BLOCK = 16, 1024


def best_match(text: torch.Tensor, bounds: torch.Tensor, places: torch.Tensor) -> torch.Tensor:
    votes, ranks = text.new_zeros(len(places), BUCKETS), places.new_empty(len(places), _PARTS)
    for out in (None, ranks):
        _match[len(places), _PARTS](text, bounds, places, votes, out, CONTEXT, OWN_VOTES, BUCKETS, _BLOCK)
    return -ranks.amax(1) & (1 << 24) - 1


@Kernel
@triton.jit
def _match(
    text, bounds, places, votes, ranks,
    CONTEXT: tl.constexpr, OWN_VOTES: tl.constexpr, BUCKETS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    row, part, parts = tl.program_id(0), tl.program_id(1), tl.num_programs(1)
    place, own_start = tl.load(places + row), tl.load(bounds + 3 * row + 1)
    token = tl.load(text + place)
    end = tl.where(token < 0, 0, tl.load(bounds + 3 * row + 2) - 1)
    best = tl.zeros((BLOCK,), tl.int64)
    for start in range(tl.load(bounds + 3 * row) + part * BLOCK, end, parts * BLOCK):
        at = start + tl.arange(0, BLOCK)
        following = tl.load(text + at + 1, at < end, -1)
        is_match = (tl.load(text + at, at < end, -1) == token) & (following >= 0)
        length, so_far = is_match.to(tl.int32), is_match
        for back in tl.static_range(1, CONTEXT):
            wanted = tl.load(text + place - back)
            so_far &= (tl.load(text + at - back, is_match, -1) == wanted) & (wanted >= 0)
            length += so_far.to(tl.int32)
        tally = votes + row * BUCKETS + (following & BUCKETS - 1)
        if ranks is None:
            weight = tl.where((own_start <= at) & (at < place), OWN_VOTES, 1)
            tl.atomic_add(tally, weight * length * length * length, is_match, sem="relaxed")
        else:
            rank = tl.load(tally, is_match, 0).to(tl.int64) << 32 | (length << 24 | (1 << 24) - at).to(tl.int64)
            best = tl.maximum(best, tl.where(is_match, rank, 0))
    if ranks is not None:
        tl.store(ranks + row * parts + part, tl.max(best))
