"""The gated delta rule over the tokens of a prefill.

A column of a head's matrix never meets another. So each program keeps a few columns in registers, in float32, and walks
through its row's tokens.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from rollout.backends.resident.ops.kernels.ahead import Kernel

_COLUMNS = 16  # so few that one warp holds them, and its sums need no shared memory


def scan(
    queries: Tensor, keys: Tensor, values: Tensor, log_decays: Tensor, rates: Tensor, matrices: Tensor, bounds: Tensor
) -> tuple[Tensor, Tensor]:
    (rows, heads, size, _), results, matrices = matrices.shape, torch.empty_like(values), matrices.clone()
    _scan[size // _COLUMNS, heads, rows](
        queries, keys, values, log_decays.contiguous(), rates.contiguous(), matrices, bounds, results,
        heads, keys.size(1), size, _COLUMNS, num_warps=1,
    )  # fmt: skip
    return results, matrices


@Kernel
@triton.jit
def _scan(
    queries, keys, values, log_decays, rates, matrices, bounds, results,
    HEADS: tl.constexpr, KEY_HEADS: tl.constexpr, SIZE: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    head, row = tl.program_id(1), tl.program_id(2)
    lane, column = tl.arange(0, SIZE)[:, None], tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)[None]
    place = matrices + ((row * HEADS + head) * SIZE + lane) * SIZE + column
    matrix = tl.load(place)
    for token in tl.range(tl.load(bounds + row), tl.load(bounds + row + 1), num_stages=4):
        key_at, own = (token * KEY_HEADS + head // (HEADS // KEY_HEADS)) * SIZE + lane, token * HEADS + head
        query, key = tl.load(queries + key_at).to(tl.float32), tl.load(keys + key_at).to(tl.float32)
        query *= tl.rsqrt((tl.sum(query * query) + 1e-6) * SIZE)
        key *= tl.rsqrt(tl.sum(key * key) + 1e-6)
        matrix *= tl.exp(tl.load(log_decays + own))
        recalled = tl.sum(matrix * key, 0, keep_dims=True)
        matrix += key * (tl.load(rates + own) * (tl.load(values + own * SIZE + column) - recalled))
        tl.store(results + own * SIZE + column, tl.sum(matrix * query, 0, keep_dims=True))
    tl.store(place, matrix)
