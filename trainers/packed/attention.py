"""Attention over one packed row, in which each completion sees its prompt and itself.

It is an operator of its own, which the compiler does not look into, so a layer compiles once for all lengths. Outside
`kernels.py`, each completion needs a copy of its prompt's keys and values. Those exist only while the operator runs.
"""

from collections.abc import Iterator
from contextlib import AbstractContextManager
from functools import cache, partial
from importlib import import_module
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface

from rollout.model.policy import compute_dtype
from trainers.packed.sinks import sinks_gradient, with_sinks
from trainers.replacing import replaced

_NAME = "volley_packed"
_ENDLESS = 1 << 30  # a window that hides no key
_MASK_ELEMENTS = 1 << 25  # the most in one call of the plain attention. A whole row's mask grows with its square.


class Segments:
    """A packed row, cut into runs of queries. Each attends to a list of positions that ends with its own.

    It is not a dataclass or a tuple, which FSDP would take apart on its way to the layers.
    """

    def __init__(self, query_counts: list[int], keys: list[np.ndarray], device: torch.device) -> None:
        self.host_keys, self.keys = keys, torch.from_numpy(np.concatenate(keys)).to(device)
        counts = torch.tensor([[0, *query_counts], [0, *map(len, keys)]])
        self.host_starts = counts.cumsum(1).int()
        """`[2, segments + 1]`: where each segment's queries and keys start. Reading it does not wait for the GPU."""
        self.starts = self.host_starts.to(device, copy=True)
        prefixes = (seen[:-count] for seen, count in zip(keys, query_counts, strict=True) if len(seen) > count)
        self.window = _ENDLESS if any(prefix[-1] - prefix[0] >= len(prefix) for prefix in prefixes) else 0
        """For layers without one. Our kernels cannot read a prefix that has gaps, and step aside for any window."""

    def parents(self) -> list[int]:
        """Returns the index of the segment that each segment continues, or -1."""
        numbers = {int(seen[-1]): number for number, seen in enumerate(self.host_keys)}
        pairs = zip(self.host_keys, self.host_starts[0].diff().tolist(), strict=True)
        return [numbers[int(seen[-count - 1])] if len(seen) > count else -1 for seen, count in pairs]


def packed_attention(config: Any) -> AbstractContextManager[None]:
    """Switches the model to packed attention, in which a layer takes `Segments` as its `attention_mask`.

    Any other attention would fail on that.
    """
    return replaced(vars(config), _attn_implementation_internal=_NAME)  # the public setter is slow


def _attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, segments: Segments,
    *, scaling: float, sliding_window: int | None = None, s_aux: Tensor | None = None, **_: Any,
) -> tuple[Tensor, None]:  # fmt: skip
    """Runs `attend` for Transformers. It takes `[1, heads, tokens, size]`, and returns `[1, tokens, heads, size]`."""
    device, dtype = query.device, compute_dtype(query)
    states = [states[0].transpose(0, 1).to(dtype).contiguous() for states in (query, key, value)]
    layout = segments.keys.to(device), segments.starts.to(device), segments.host_starts
    return attend(*states, *layout, scaling, sliding_window or segments.window, s_aux)[0][None], None


@torch.library.custom_op("volley::attend", mutates_args=())
def attend(
    query: Tensor, key: Tensor, value: Tensor,
    keys: Tensor, starts: Tensor, host_starts: Tensor, scale: float, window: int, sinks: Tensor | None,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """Returns the attention output, and the log-sum-exp for the backward pass. Inputs are `[tokens, heads, size]`."""
    if sinks is None and (kernels := _own_kernels(query, window)):
        return kernels.forward(query, key, value, keys, starts, host_starts, scale)
    key, value = key.index_select(0, keys), value.index_select(0, keys)
    if not has_flash(query):
        return _plain(query, key, value, host_starts, scale, window, sinks)
    # PyTorch's own FlashAttention. `varlen_attn` wraps it, and takes grouped heads differently in each release.
    layout, options = _flash_arguments(starts, host_starts, scale, window)
    output, log_sum_exp, *_ = torch.ops.aten._flash_attention_forward(query, key, value, *layout, False, **options)
    return (output, log_sum_exp) if sinks is None else with_sinks(output, log_sum_exp, sinks)


@torch.library.custom_op("volley::attend_backward", mutates_args=())
def _attend_backward(
    grad: Tensor, output: Tensor, log_sum_exp: Tensor, query: Tensor, key: Tensor, value: Tensor,
    keys: Tensor, starts: Tensor, host_starts: Tensor, scale: float, window: int, sinks: Tensor | None,
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    if sinks is None and (kernels := _own_kernels(query, window)):
        return kernels.backward(grad, output, log_sum_exp, query, key, value, keys, starts, host_starts, scale)
    inputs = query, key.index_select(0, keys), value.index_select(0, keys)
    if has_flash(query):
        layout, options = _flash_arguments(starts, host_starts, scale, window)
        no_dropout = [query.new_empty(2, dtype=torch.uint64)] * 2
        grads = torch.ops.aten._flash_attention_backward(
            grad, *inputs, output, log_sum_exp, *layout, *no_dropout, **options
        )
    else:
        grads = _plain_backward(grad, *inputs, host_starts, scale, window, sinks)
    # A prompt's gradient is summed over its completions in float32.
    sums = [torch.zeros_like(key, dtype=torch.float32).index_add_(0, keys, copies.float()) for copies in grads[1:]]
    return grads[0].contiguous(), sums[0].to(key.dtype), sums[1].to(key.dtype)


def _own_kernels(query: Tensor, window: int) -> Any:
    """Returns our Triton kernels' module where they were measured to be faster, or else None.

    Like all of Triton, they need a C compiler.
    """
    fits = has_flash(query) and not window and query.size(-1) in (64, 128) and query.numel() < 1 << 31
    is_hopper = fits and gpu_generation(query.device) == 9
    return import_module("trainers.packed.kernels") if is_hopper and triton_works() else None


@cache
def triton_works() -> bool:
    try:
        import_module("triton").runtime.driver.active.get_current_target()  # this builds its launcher
    except Exception:  # the compiler's own message gives the cause
        return False
    return True


def has_flash(query: Tensor) -> bool:
    fits = query.dtype in (torch.bfloat16, torch.float16) and query.size(-1) in range(8, 257, 8)
    return fits and query.is_cuda and gpu_generation(query.device) >= 8


@cache
def gpu_generation(device: torch.device) -> int:
    return 0 if torch.version.hip else torch.cuda.get_device_capability(device)[0]


def _flash_arguments(starts: Tensor, host_starts: Tensor, scale: float, window: int) -> tuple[tuple, dict[str, Any]]:
    """Returns FlashAttention's positional and keyword arguments. It aligns a segment's last query with its last key."""
    most_queries, most_keys = host_starts.diff().amax(1).tolist()
    is_windowed = 0 < window < most_keys
    options = {"scale": scale, "window_size_left": window - 1 if is_windowed else -1, "window_size_right": 0}
    return (starts[0], starts[1], most_queries, most_keys, 0.0, not is_windowed), options


def _plain(
    query: Tensor, key: Tensor, value: Tensor, host_starts: Tensor, scale: float, window: int, sinks: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Computes the attention one block at a time in plain PyTorch, on any device and in any type."""
    output, log_sum_exp = _empty_outputs(query)
    for own, seen in _blocks(host_starts, window, sinks):
        output[own], log_sum_exp[:, own] = _plain_block(query[own], key[seen], value[seen], scale, window, sinks)
    return output, log_sum_exp


def _plain_backward(
    grad: Tensor, query: Tensor, key: Tensor, value: Tensor,
    host_starts: Tensor, scale: float, window: int, sinks: Tensor | None,
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    """Returns the gradients of `_plain`. Those of the keys and values are summed over the blocks in float32."""
    grad_query = torch.empty_like(query)
    grad_key, grad_value = (torch.zeros_like(states, dtype=torch.float32) for states in (key, value))
    attend_block = partial(_plain_block, scale=scale, window=window, sinks=sinks)
    for own, seen in _blocks(host_starts, window, sinks):
        backward = torch.func.vjp(attend_block, query[own], key[seen], value[seen], has_aux=True)[1]
        grad_query[own], of_key, of_value = backward(grad[own])
        grad_key[seen] += of_key
        grad_value[seen] += of_value
    return grad_query, grad_key, grad_value


def _blocks(host_starts: Tensor, window: int, sinks: Tensor | None) -> Iterator[tuple[slice, slice]]:
    """Yields runs of a segment's queries, each with the keys that it sees. A run's last key is its last query's own."""
    elements = _MASK_ELEMENTS // (1 if sinks is None else len(sinks))  # with sinks, each head's scores are held
    for (start, first_key), (end, end_key) in pairwise(host_starts.T.tolist()):
        step, shift = max(1, elements // (end_key - first_key)), end_key - end
        for first in range(start, end, step):
            last = min(first + step, end)
            earliest = max(first_key, first + shift - window + 1) if window else first_key
            yield slice(first, last), slice(earliest, last + shift)


def _plain_block(
    q: Tensor, k: Tensor, v: Tensor, scale: float, window: int, sinks: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Only the gradient of sinks needs the log-sum-exp, so without them it is left at zero."""
    visible = torch.ones(len(q), len(k), dtype=torch.bool, device=q.device).tril(len(k) - len(q))
    if window:
        visible = visible.triu(len(k) - len(q) - window + 1)
    k, v = (states.repeat_interleave(q.size(1) // k.size(1), 1) for states in (k, v))
    q, k, v = (states.transpose(0, 1)[None] for states in (q, k, v))
    output = scaled_dot_product_attention(q, k, v, visible, scale=scale)[0].transpose(0, 1)
    if sinks is None:
        return output, q.new_zeros(())
    with torch.autocast(q.device.type, enabled=False):
        scores = (q[0].float() @ k[0].float().mT * scale).masked_fill(~visible, -torch.inf)
    return with_sinks(output, scores.logsumexp(-1), sinks)


def _empty_outputs(query: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return torch.empty_like(query), query.new_empty(query.size(1), query.size(0), dtype=torch.float32)


def _save(ctx: Any, inputs: tuple, output: tuple) -> None:
    *tensors, scale, window, sinks = inputs
    ctx.save_for_backward(*output, *tensors, sinks)
    ctx.options = scale, window


def _backward(ctx: Any, grad: Tensor, _: Tensor) -> tuple:
    output, log_sum_exp, *inputs, sinks = ctx.saved_tensors
    grads = _attend_backward(grad.contiguous(), output, log_sum_exp, *inputs, *ctx.options, sinks)
    of_sinks = sinks_gradient(grad, output, log_sum_exp, sinks) if ctx.needs_input_grad[-1] else None
    return *grads, *[None] * 5, of_sinks


attend.register_fake(_empty_outputs)
_attend_backward.register_fake(lambda *inputs: tuple(map(torch.empty_like, inputs[3:6])))
attend.register_autograd(_backward, setup_context=_save)
AttentionInterface.register(_NAME, _attention)
