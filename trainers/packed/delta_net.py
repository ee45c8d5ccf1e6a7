"""A Gated DeltaNet over one packed row. Each prompt is scanned once, and its completions go on from its last state."""

import inspect
from functools import partial
from importlib import import_module
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad, silu, softplus
from torch.utils.checkpoint import checkpoint

from trainers.packed.attention import Segments
from trainers.packed.delta_tree import Tree

_recompute = partial(checkpoint, use_reentrant=False)


def packed_forward(module: Any, hidden_states: Tensor, row: "Tree | Buckets", **_: Any) -> Tensor:
    """Replaces the forward pass of Transformers' `Qwen3_5GatedDeltaNet`."""
    mixed = row.convolve(module.in_proj_qkv(hidden_states), module.conv1d.weight)
    query, key, value = mixed.split([module.key_dim, module.key_dim, module.value_dim], 2)
    query, key = (one.unflatten(2, (module.num_k_heads, -1)) for one in (query, key))
    decay = -module.A_log.float().exp() * softplus(module.in_proj_a(hidden_states).float() + module.dt_bias)
    beta = module.in_proj_b(hidden_states).sigmoid()
    output = row.scan(query, key, value.unflatten(2, (module.num_v_heads, -1)), decay, beta)
    gates = module.in_proj_z(hidden_states).view(-1, module.head_v_dim)
    return module.out_proj(module.norm(output.flatten(0, 2), gates).view(1, -1, module.value_dim))


class _Bucket(NamedTuple):
    """Segments of similar length, which are scanned as one batch."""

    places: Tensor  # [segments, longest]: their tokens' indices in the row, padded with -1
    parents: Tensor | None  # for each segment, the index of its prompt's state


class Buckets:
    """Does what `Tree` does, in plain PyTorch, on any device and in any type. It cannot be compiled."""

    def __init__(self, segments: Segments, taps: int) -> None:
        device, keys, parents = segments.keys.device, segments.host_keys, segments.parents()
        counts = segments.host_starts[0].diff().tolist()
        windows = [np.lib.stride_tricks.sliding_window_view(np.r_[[-1] * (taps - 1), seen], taps) for seen in keys]
        own = [window[-count:] for window, count in zip(windows, counts, strict=True)]
        self._windows = torch.from_numpy(np.concatenate(own)).to(device)
        """`[tokens, taps]`: the indices of each token's predecessors in its own sequence, and then its own index."""
        self._buckets: list[_Bucket] = []
        states: dict[int, int] = {}  # by a prompt's segment
        scanned = []
        kinds = [(parent >= 0, max(n - 1, 63).bit_length()) for parent, n in zip(parents, counts, strict=True)]
        for kind in sorted(set(kinds)):  # prompts first. Padding at most doubles a segment.
            members = [at for at, other in enumerate(kinds) if other == kind]
            longest = max(counts[at] for at in members)
            places = np.stack([np.r_[keys[at][-counts[at] :], [-1] * (longest - counts[at])] for at in members])
            sources = torch.tensor([states[parents[at]] for at in members], device=device) if kind[0] else None
            states |= {at: len(states) + n for n, at in enumerate(members) if not kind[0]}
            self._buckets.append(_Bucket(torch.from_numpy(places).long().to(device), sources))
            scanned.append(places.ravel())
        self._order = torch.from_numpy(np.concatenate(scanned).argsort()[-sum(counts) :]).to(device)
        """The index of each token among the buckets' outputs."""

    def convolve(self, mixed: Tensor, weight: Tensor) -> Tensor:
        return _recompute(_convolve, mixed[0], weight, self._windows)[None]

    def scan(self, *inputs: Tensor) -> Tensor:
        # Place -1 is a token of zeros, which leaves the state as it is.
        padded = [torch.cat([one[0], torch.zeros_like(one[0, :1])]) for one in inputs]
        outputs = []
        states: list[Tensor] = []
        for places, parents in self._buckets:
            output, state = _recompute(_scan, places, None if parents is None else torch.cat(states)[parents], *padded)
            outputs.append(output.flatten(0, 1))
            if parents is None:
                states.append(state)
        return torch.cat(outputs)[self._order][None]


def _convolve(mixed: Tensor, weight: Tensor, windows: Tensor) -> Tensor:
    taps, padded = weight[:, 0].to(mixed.dtype).float().T, pad(mixed, (0, 0, 0, 1))
    total: Any = sum(padded[places] * tap for places, tap in zip(windows.T, taps, strict=True))
    return silu(total).to(mixed.dtype)


def _scan(places: Tensor, states: Tensor | None, *inputs: Tensor) -> Any:
    query, key, value, decay, beta = (one[places] for one in inputs)
    query, key = (one.repeat_interleave(value.size(2) // one.size(2), 2) for one in (query, key))
    # Unwrap it, because its wrappers would call flash-linear-attention on any device.
    rule = inspect.unwrap(import_module("transformers.models.qwen3_5.modeling_qwen3_5").torch_chunk_gated_delta_rule)
    options = {"initial_state": states, "output_final_state": states is None}
    return rule(query, key, value, g=decay, beta=beta, use_qk_l2norm_in_kernel=True, **options)
