"""A mixture's frozen experts in FP8, with a scale for each output of each expert.

Only the weights are rounded. An expert gets few rows in a decoding step, so its time goes to reading them.
"""

from collections.abc import Callable, Iterable, Sequence
from importlib import import_module
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from rollout.model import fp8
from rollout.model.experts import STACKS, through_experts
from rollout.model.policy import compute_dtype

SCALE_BITS = {name: f"{name}_scale_bits" for name in STACKS}


class Fp8Experts(nn.Module):
    """Experts that `quantize_experts` has changed. As in `Fp8Linear`, weights and scales are held as integers."""

    original_class: Any
    original_dtype: torch.dtype
    is_transposed: bool

    def scales_of(self, name: str) -> Tensor:
        return getattr(self, SCALE_BITS[name]).view(torch.float32)

    def forward(self, hidden: Tensor, chosen: Tensor, shares: Tensor, wrappers: Sequence[Any] = ()) -> Tensor:
        """`wrappers` hold the adapters."""
        if hasattr(self, "parametrizations"):
            raise ValueError("PEFT cannot add an adapter to experts in FP8. Add it before a trainer gets the model.")
        dtype = compute_dtype(hidden)
        return through_experts(self, wrappers, self._multiply, hidden.to(dtype), chosen, shares).to(hidden.dtype)

    def _multiply(self, inputs: Tensor, name: str, ends: Tensor) -> Tensor:
        return _grouped_product(inputs, getattr(self, name), self.scales_of(name), ends, not self.is_transposed)

    def _apply_gate(self, both: Tensor) -> Tensor:
        return self.original_class._apply_gate(self, both)


def are_quantizable(module: Any) -> bool:
    """Whether these are gated experts in Transformers' common layout, in sizes that a grouped product takes."""
    if not getattr(module, "has_gate", False) or not module._parameters.keys() >= set(STACKS):
        return False
    return all(side % fp8.MULTIPLE == 0 for name in STACKS for side in getattr(module, name).shape[1:])


def quantize_stack(
    stack: Tensor, is_transposed: bool, quantize: Callable[[Tensor], tuple[Tensor, Tensor]] = fp8.quantize
) -> tuple[Tensor, Tensor]:
    """Returns FP8's bytes, and scales that broadcast to them. A transposed stack is `[experts, depth, columns]`."""
    rows = stack.mT if is_transposed else stack
    rounded, scales = quantize(rows.contiguous().flatten(0, 1))
    rounded = rounded.view(torch.uint8).view(rows.shape)
    rounded = rounded.mT.contiguous() if is_transposed else rounded
    return rounded, scales.view(scales_shape(stack.shape, is_transposed))


def scales_shape(shape: Sequence[int], is_transposed: bool) -> tuple[int, int, int]:
    return (shape[0], 1, shape[2]) if is_transposed else (shape[0], shape[1], 1)


@torch.no_grad()
def quantize_experts(experts: Any, device: torch.device) -> None:
    """Makes `Fp8Experts` of Transformers' own, in place. Their stacks end up on `device`."""
    experts.original_class, experts.original_dtype = type(experts), experts.down_proj.dtype
    for name in STACKS:
        weight, scales = quantize_stack(getattr(experts, name).to(device, fp8.SOURCE), experts.is_transposed)
        setattr(experts, name, nn.Parameter(weight, requires_grad=False))
        setattr(experts, SCALE_BITS[name], nn.Parameter(scales.view(torch.int32), requires_grad=False))
    experts.__class__ = Fp8Experts


def dequantize_experts(experts: Any) -> None:
    """Makes Transformers' own of `Fp8Experts` again, in place. Their weights keep FP8's rounding."""
    for name in STACKS:
        weight = _expanded(getattr(experts, name), experts.scales_of(name), experts.original_dtype)
        setattr(experts, name, nn.Parameter(weight, requires_grad=False))
        delattr(experts, SCALE_BITS[name])
    experts.__class__ = experts.original_class
    del experts.original_class, experts.original_dtype


def expanded_stack_bytes(modules: Iterable[Any], itemsize: int) -> int:
    """Returns the working memory of a pass through these modules, which expands one stack at a time."""
    sizes = (module.get_parameter("gate_up_proj").numel() for module in modules if isinstance(module, Fp8Experts))
    return itemsize * max(sizes, default=0)


def _expanded(stack: Tensor, scales: Tensor, dtype: torch.dtype) -> Tensor:
    return stack.view(fp8.FP8).to(dtype).mul_(scales)


def _expanded_quickly(stack: Tensor, scales: Tensor, dtype: torch.dtype) -> Tensor:
    """For training, whose GPU has FP8. A merge or an export may run on one that Triton cannot convert it on."""
    if not stack.is_cuda:
        return _expanded(stack, scales, dtype)
    return import_module("rollout.model.fp8_kernels").expand(stack.view(fp8.FP8), scales, dtype)


@torch.library.custom_op("volley::grouped_fp8_product", mutates_args=())
def _grouped_product(inputs: Tensor, stack: Tensor, scales: Tensor, ends: Tensor, transposes: bool) -> Tensor:
    """It is an operator of its own, or the compiler could keep each expanded stack until the backward pass."""
    weight = _expanded_quickly(stack, scales, inputs.dtype)
    return F.grouped_mm(inputs.contiguous(), weight.mT if transposes else weight, offs=ends)


def _empty_product(inputs: Tensor, stack: Tensor, scales: Tensor, ends: Tensor, transposes: bool) -> Tensor:
    return inputs.new_empty(inputs.size(0), stack.size(1 if transposes else 2))


def _save(ctx: Any, inputs: tuple, output: Tensor) -> None:
    ctx.save_for_backward(*inputs[1:-1])
    ctx.transposes = inputs[-1]


def _backward(ctx: Any, gradient: Tensor) -> tuple:
    return _grouped_product(gradient, *ctx.saved_tensors, not ctx.transposes), *[None] * 4


_grouped_product.register_fake(_empty_product)
_grouped_product.register_autograd(_backward, setup_context=_save)
