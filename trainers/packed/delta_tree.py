"""A Gated DeltaNet's convolution and scan on a GPU: TRL's Triton kernels, as operators that a layer compiles around.

One stage of their backward pass is in PyTorch here. Its kernel refuses to run on a Hopper GPU with a Triton before
3.7.1, which compiles it wrongly.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from trainers.compat import kernels as trl_kernels
from trainers.compat.kernels import TREE_CHUNK
from trainers.packed.attention import gpu_generation, triton_works


def why_no_kernels(config: Any, device: torch.device, dtype: torch.dtype) -> str | None:
    """Returns why the kernels cannot run, with the fix if there is one. Returns None if they can."""
    if device.type != "cuda" or gpu_generation(device) < 8:
        return "its kernels need an NVIDIA GPU from Ampere on"
    if dtype not in (torch.bfloat16, torch.float16):
        return "its kernels work in 16 bits. Set `bf16=True`"
    if config.linear_key_head_dim > 256:
        return "its kernels take heads of up to 256"
    return None if triton_works() else "Triton cannot build its kernels. Install a C compiler and Python's headers"


class Tree:
    """A packed row's segments, as the kernels take them. Nothing here waits for the GPU."""

    def __init__(self, host_starts: Tensor, parents: list[int], taps: int, device: torch.device) -> None:
        def on_device(tensor: Tensor) -> Tensor:
            return (tensor.pin_memory() if device.type == "cuda" else tensor).to(device, non_blocking=True)

        indices, self.host_sizes, sources = trl_kernels.tree_indices(host_starts, torch.tensor(parents), taps)
        bounds = zip(host_starts.tolist(), host_starts[1:].tolist(), strict=False)
        firsts, ends = torch.tensor([(at, end) for start, end in bounds for at in range(start, end, TREE_CHUNK)]).T
        places = firsts[:, None] + torch.arange(TREE_CHUNK)
        self.indices, self.sources = on_device(indices), on_device(sources)
        self.places = on_device(places.minimum(ends[:, None] - 1))
        """`[chunks, 64]`: the indices of each chunk's tokens in the row. A short chunk repeats its last index."""
        self.order = on_device((places < ends[:, None]).flatten().nonzero()[:, 0])
        """The index of each token in the flattened `places`."""

    @property
    def varying(self) -> list[tuple[Tensor, int]]:
        return [(tensor, 0) for tensor in (self.indices, self.sources, self.places, self.order)]

    def convolve(self, mixed: Tensor, weight: Tensor) -> Tensor:
        return _convolve(mixed.contiguous(), weight[:, 0].contiguous(), self.sources, self.indices, self.host_sizes)

    def scan(self, query: Tensor, key: Tensor, value: Tensor, decay: Tensor, beta: Tensor) -> Tensor:
        inputs = _normalised(query), _normalised(key), value, decay, beta.to(value.dtype)
        layout = self.indices, self.host_sizes, self.places, self.order
        return _Scan.apply(*(one.contiguous() for one in inputs), *layout)


def _normalised(heads: Tensor) -> Tensor:
    """L2-normalises each head. TRL's kernel for this would be compiled and tuned again as rows grow."""
    exact = heads.float()
    return (exact * (exact.square().sum(-1, keepdim=True) + 1e-6).rsqrt()).to(heads.dtype)


class _Scan(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, decay: Tensor, beta: Tensor, *tree: Tensor) -> Any:
        output, decayed, solved = _scan(query, key, value, decay, beta, *tree[:2])
        ctx.save_for_backward(query, key, value, beta, decayed, solved, *tree)
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple:
        query, key, value, beta, decayed, solved, indices, sizes, places, order = ctx.saved_tensors
        shared, grad = (key, value, beta, decayed, solved, indices, sizes), grad.contiguous()
        writes, states, d_writes, d_states = _states_backward(grad, query, *shared, places.size(0))
        by_token = query, key, decayed[..., None], grad, writes, d_writes
        d_query, d_key, d_readers, d_decayed = _chunks_backward(by_token, states[0], d_states[0], places, order)
        more, d_value, d_decay, d_beta = _solve_backward(d_readers, d_writes, d_decayed, *shared)
        return d_query.to(key.dtype), (d_key + more).to(key.dtype), d_value, d_decay, d_beta, *[None] * 4


def _chunks_backward(
    by_token: tuple[Tensor, ...], state: Tensor, d_state: Tensor, places: Tensor, order: Tensor
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Backpropagates through what a chunk computes from the state before it. With `d` the decay since its start:

    writes = updates - readers @ state
    output = scale * (d * query @ state + tril(query @ key.T * d / d.T) @ writes)
    next state = d[-1] * state + (key * d[-1] / d).T @ writes
    """
    key_heads, heads = by_token[0].size(2), state.size(1)
    chunked = (one[0].repeat_interleave(heads // one.size(2), 1)[places].transpose(1, 2) for one in by_token)
    query, key, decayed, grad, writes, d_writes = chunked  # [chunks, heads, 64, size]
    is_real = (places == places[:, :1] + torch.arange(TREE_CHUNK, device=places.device))[:, None, :, None]
    is_last = is_real & (places == places[:, -1:])[:, None, :, None]
    grad, writes, scale, last = grad * is_real, writes * is_real, key.size(-1) ** -0.5, decayed[:, :, -1:]

    d_scores = (grad @ writes.mT) * scale * (decayed - decayed.mT).clamp(max=0).exp2().tril()
    d_query = (grad @ state.mT) * (scale * decayed.exp2())
    d_key = (writes @ d_state.mT) * (last - decayed).exp2()
    # The decay's gradient is a sum of terms that largely cancel, so both signs of each come from one float32 product.
    pairs, carried = d_scores * (query @ key.mT), (d_key * key).sum(-1, keepdim=True)
    d_last = carried.sum(2, keepdim=True) + last.exp2() * (state.float() * d_state).sum((2, 3), keepdim=True)
    d_decayed = (d_query * query).sum(-1, keepdim=True) + (pairs - pairs.mT).sum(-1, keepdim=True) - carried
    d_scores = d_scores.to(key.dtype)

    def in_row(chunks: Tensor) -> Tensor:
        return chunks.transpose(1, 2).flatten(0, 1)[order][None]

    d_query, d_key = (
        in_row(one).unflatten(2, (key_heads, -1)).sum(3)
        for one in (d_query + d_scores @ key, d_key + d_scores.mT @ query)
    )
    return d_query, d_key, in_row(-(d_writes @ state.mT)), in_row(d_decayed + is_last * d_last).squeeze(-1)


def _operator(function: Callable[..., Any], fake: Callable[..., Any]) -> Any:
    operator = torch.library.custom_op(f"volley::{function.__name__}", function, mutates_args=())
    operator.register_fake(fake)
    return operator


def _like(*tensors: Tensor) -> tuple[Tensor, ...]:
    return tuple(map(torch.empty_like, tensors))


def _fake_scan(query: Tensor, key: Tensor, value: Tensor, decay: Tensor, *_: Any) -> tuple[Tensor, ...]:
    return *_like(value, decay), value.new_empty(*decay.shape, TREE_CHUNK)


def _fake_states(grad: Tensor, query: Tensor, *others: Any) -> tuple[Tensor, ...]:
    states = grad.new_empty(1, others[-1], grad.size(2), query.size(3), grad.size(3))
    return _like(grad, states, grad, states)


_convolve = _operator(trl_kernels.tree_convolve, lambda mixed, *_: torch.empty_like(mixed))
_convolve_backward = _operator(trl_kernels.tree_convolve_backward, lambda *inputs: _like(*inputs[1:3]))
_convolve.register_autograd(
    lambda ctx, grad: (*_convolve_backward(grad.contiguous(), *ctx.saved_tensors), None, None, None),
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs),
)
_scan = _operator(trl_kernels.tree_scan, _fake_scan)
_states_backward = _operator(trl_kernels.tree_states_backward, _fake_states)
_solve_backward = _operator(trl_kernels.tree_solve_backward, lambda *inputs: _like(*inputs[3:5], inputs[6], inputs[5]))
