"""Calls into TRL's private kernels for a Gated DeltaNet over a tree. Their layouts have a contract test."""

import copy
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from importlib import import_module
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from trainers.replacing import replaced

_TREE_KERNELS = "trl.kernels.tree_gated_delta_rule"  # a Gated DeltaNet over segments that go on from one another
TREE_CHUNK = 64  # tokens
_TREE_INDICES = (
    "tree_cu_seqlens_q", "tree_segment_parents", "tree_children", "tree_child_offsets", "tree_chunk_offsets",
    "tree_chunk_indices",
)  # fmt: skip
_TREE_WARPS = {
    "chunk_local_cumsum_scalar_kernel": 2,
    "chunk_gated_delta_rule_fwd_kkt_solve_kernel": 1,
    "recompute_w_u_fwd_kernel": 4,
    "chunk_gated_delta_rule_fwd_kernel_h_blockdim64": 4,
    "chunk_fwd_kernel_o": 4,
    "chunk_bwd_kernel_dv_local": 4,
    "chunk_gated_delta_rule_bwd_kernel_dhu_blockdim64": 4,
    "prepare_wy_repr_bwd_kernel": 2,  # Triton has compiled its like wrongly for 4 on Hopper
}
_remembering = cache(cache)  # TRL asks the driver for all of the GPU's properties before some launches


def tree_indices(starts: Tensor, parents: Tensor, taps: int) -> tuple[Tensor, Tensor, Tensor]:
    """What TRL's kernels need of a tree of two levels, from tensors on the host. A root's parent is -1.

    That is their indices, the size of each kind among them, and `[tokens, taps]`: each token, then those before it.
    """
    kernels, depths = import_module(_TREE_KERNELS), (parents >= 0).long()
    plan = kernels.tree_plan({
        "tree_cu_seqlens_q": starts, "tree_segment_parents": parents, "tree_segment_depths": depths,
        "tree_level_sizes": depths.bincount(minlength=2).tolist(),
        "tree_n_chunks": int((starts.diff() / TREE_CHUNK).ceil().sum()),
    })  # fmt: skip
    kinds = [*plan["tree_levels"], *(plan[name].flatten().long() for name in _TREE_INDICES)]
    # Triton would compile a kernel again for an address that is not a multiple of 16.
    parts = [part for kind in kinds for part in (kind, kind.new_zeros(len(kind) % 2))]
    sources = kernels.tree_path_sources(starts, parents, int(starts[-1]), taps).int()
    return torch.cat(parts), torch.tensor([len(part) for part in parts]), sources


def tree_convolve(mixed: Tensor, weight: Tensor, sources: Tensor, indices: Tensor, sizes: Tensor) -> Tensor:
    """A causal convolution of each channel of `[1, tokens, channels]`, and SiLU."""
    convolution, ctx = import_module(_TREE_KERNELS).TreeConv1d, SimpleNamespace(save_for_backward=lambda *_: None)
    return convolution.forward(ctx, mixed.mT, weight, None, sources, None, True, 1).mT


def tree_convolve_backward(
    grad: Tensor, mixed: Tensor, weight: Tensor, sources: Tensor, indices: Tensor, sizes: Tensor
) -> tuple[Tensor, Tensor]:
    with _tree_kernels(indices, sizes) as (kernels, _, chunks):
        ctx = SimpleNamespace(saved_tensors=(mixed, weight, None, sources, chunks["cu_seqlens"]), silu=True, dilation=1)
        d_mixed, d_weight, *_ = kernels.TreeConv1d.backward(ctx, grad.mT)
    return d_mixed.mT, d_weight


def tree_scan(
    query: Tensor, key: Tensor, value: Tensor, decay: Tensor, beta: Tensor, indices: Tensor, sizes: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """The gated delta rule, on normalised queries and keys. Tensors begin with `[1, tokens, heads]`.

    Returns the output, the decay since each chunk's start as a power of 2, and each chunk's solved system.
    """
    saved: list[Tensor] = []
    ctx = SimpleNamespace(save_for_backward=lambda *tensors: saved.extend(tensors))
    with _tree_kernels(indices, sizes) as (kernels, tree, _):
        inputs = query, key, value, decay, beta, tree, key.size(-1) ** -0.5, False
        return kernels.TreeGatedDeltaRule.forward(ctx, *inputs), saved[-3], saved[-1]


def tree_states_backward(
    grad: Tensor, query: Tensor, key: Tensor, value: Tensor, beta: Tensor, decayed: Tensor, solved: Tensor,
    indices: Tensor, sizes: Tensor, chunk_count: int,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:  # fmt: skip
    """What each token writes, the state before each chunk, and the gradients of those writes and of the state after."""
    with _tree_kernels(indices, sizes) as (kernels, tree, chunks):
        scale = key.size(-1) ** -0.5
        readers, updates = kernels.recompute_w_u_fwd(key, value, beta, solved, decayed, **chunks)
        states, writes = kernels.forward_states(key, readers, updates, decayed, tree)
        within = kernels.chunk_bwd_dv_local(query, key, grad, decayed, scale, **chunks)
        d_states, d_writes = kernels.backward_states(query, key, readers, decayed, grad, within, tree, scale)
    return writes, states, d_writes, d_states


def tree_solve_backward(
    d_readers: Tensor, d_writes: Tensor, d_decayed: Tensor,
    key: Tensor, value: Tensor, beta: Tensor, decayed: Tensor, solved: Tensor, indices: Tensor, sizes: Tensor,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:  # fmt: skip
    """Back through each chunk's system: a part of the keys' gradient, and those of the values, the decay and beta."""
    with _tree_kernels(indices, sizes) as (kernels, _, chunks):
        inputs = key, value, beta, solved, d_readers, d_writes, decayed
        d_key, d_value, d_beta, more = kernels.prepare_wy_repr_bwd(*inputs, **chunks)
        d_decay = kernels.chunk_local_cumsum_scalar(d_decayed + more, reverse=True, **chunks)
    return d_key.to(key.dtype), d_value, d_decay, d_beta


@contextmanager
def _tree_kernels(indices: Tensor, sizes: Tensor) -> Iterator[tuple[Any, dict[str, Any], dict[str, Tensor]]]:
    """Their module, the indices of those that follow the tree, and the indices of those that take single chunks."""
    kernels, kinds = import_module(_TREE_KERNELS), indices.split(sizes.tolist())[::2]
    tree: dict[str, Any] = dict(zip(_TREE_INDICES, kinds[2:], strict=True))
    tree |= {"tree_levels": list(filter(len, kinds[:2])), "tree_chunk_indices": kinds[-1].view(-1, 2)}
    with ExitStack() as stack:
        stack.enter_context(replaced(vars(kernels), check_shared_mem=_remembering(kernels.check_shared_mem)))
        for name, warps in _TREE_WARPS.items():  # or each would compile all of its launch settings, and time them
            tuner = kernel if hasattr(kernel := getattr(kernels, name), "configs") else kernel.fn
            setting = copy.copy(min(tuner.configs, key=lambda one: abs(one.num_warps - warps)))
            setting.num_warps = warps  # which TRL may not offer
            stack.enter_context(replaced(vars(tuner), configs=[setting]))
        yield kernels, tree, {"cu_seqlens": tree["tree_cu_seqlens_q"], "chunk_indices": tree["tree_chunk_indices"]}
