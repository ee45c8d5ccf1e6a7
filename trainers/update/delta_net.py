"""A Gated DeltaNet over one packed row. Each prompt is scanned once, and its completions go on from its last state."""

import sys
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad, silu, softplus
from torch.utils.checkpoint import checkpoint

from trainers.update.attention import Segments


class _Bucket(NamedTuple):
    """Segments of like length, which are scanned side by side."""

    places: Tensor  # [segments, longest]: of their tokens in the row, padded with -1
    parents: Tensor | None  # for each, the number of its prompt's state, or 0 for none


class Scan:
    """What every such layer needs to know of a packed row."""

    def __init__(self, segments: Segments, taps: int) -> None:
        device, keys = segments.keys.device, segments.host_keys
        counts = segments.host_starts[0].diff().tolist()
        windows = [np.lib.stride_tricks.sliding_window_view(np.r_[[-1] * (taps - 1), seen], taps) for seen in keys]
        own = [window[-count:] for window, count in zip(windows, counts, strict=True)]
        self.windows = torch.from_numpy(np.concatenate(own)).to(device)
        """`[tokens, taps]`: each token's predecessors in its own text, then itself."""
        self.buckets: list[_Bucket] = []
        states, scanned = {-1: 0}, []  # by a prompt's last token
        ends = [int(seen[-n - 1]) if len(seen) > n else -1 for seen, n in zip(keys, counts, strict=True)]
        kinds = [(end >= 0, max(n - 1, 63).bit_length()) for end, n in zip(ends, counts, strict=True)]
        for kind in sorted(set(kinds)):  # prompts first. Padding at most doubles a segment.
            members = [at for at, other in enumerate(kinds) if other == kind]
            longest = max(counts[at] for at in members)
            places = np.stack([np.r_[keys[at][-counts[at] :], [-1] * (longest - counts[at])] for at in members])
            parents = torch.tensor([states[ends[at]] for at in members], device=device) if kind[0] else None
            states |= {int(keys[at][-1]): len(states) + n for n, at in enumerate(members) if not kind[0]}
            self.buckets.append(_Bucket(torch.from_numpy(places).long().to(device), parents))
            scanned.append(places.ravel())
        self.order = torch.from_numpy(np.concatenate(scanned).argsort()[-sum(counts) :]).to(device)
        """Where each token is among the buckets' outputs."""


def packed_forward(module: Any, scan: Scan, hidden_states: Tensor, **_: Any) -> Tensor:
    """Stands in for the forward pass of Transformers' `Qwen3_5GatedDeltaNet`."""
    hidden, heads, recompute = hidden_states[0], module.num_v_heads, partial(checkpoint, use_reentrant=False)
    mixed = recompute(_convolve, module.in_proj_qkv(hidden), module.conv1d.weight, scan.windows)
    query, key, value = mixed.split([module.key_dim, module.key_dim, module.value_dim], 1)
    query, key = (one.unflatten(1, (module.num_k_heads, -1)) for one in (query, key))
    decay = -module.A_log.float().exp() * softplus(module.in_proj_a(hidden).float() + module.dt_bias)
    inputs = query, key, value.unflatten(1, (heads, -1)), decay, module.in_proj_b(hidden).sigmoid()
    # Place -1 is a token of zeros, which leaves the state as it is.
    padded = [torch.cat([one, torch.zeros_like(one[:1])]) for one in inputs]
    # Transformers' own, which is flash-linear-attention's where that is installed.
    rule = sys.modules[type(module).__module__].torch_chunk_gated_delta_rule
    outputs, states = [], [decay.new_zeros(1, heads, module.head_k_dim, module.head_v_dim)]
    for places, parents in scan.buckets:
        output, state = recompute(_scan, rule, places, parents, torch.cat(states), *padded)
        outputs.append(output.flatten(0, 1))
        states += [state] if parents is None else []
    gates = module.in_proj_z(hidden).view(-1, module.head_v_dim)
    return module.out_proj(module.norm(torch.cat(outputs)[scan.order].flatten(0, 1), gates).view(1, len(hidden), -1))


def _convolve(mixed: Tensor, weight: Tensor, windows: Tensor) -> Tensor:
    taps, padded = weight[:, 0].to(mixed.dtype).float().T, pad(mixed, (0, 0, 0, 1))
    total: Any = sum(padded[places] * tap for places, tap in zip(windows.T, taps, strict=True))
    return silu(total).to(mixed.dtype)


def _scan(rule: Any, places: Tensor, parents: Tensor | None, states: Tensor, *inputs: Tensor) -> Any:
    query, key, value, decay, beta = (one[places] for one in inputs)
    query, key = (one.repeat_interleave(value.size(2) // one.size(2), 2) for one in (query, key))
    options = {"initial_state": None if parents is None else states[parents], "output_final_state": parents is None}
    return rule(query, key, value, g=decay, beta=beta, use_qk_l2norm_in_kernel=True, **options)
