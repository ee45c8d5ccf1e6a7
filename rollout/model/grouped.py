"""PyTorch's grouped matrix product, as an operator that the compiler does not look into.

Inductor drops a `contiguous()` before PyTorch's own, which then refuses the strides. Ours gets the eager ones.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


def has_grouped_product(device: torch.device) -> bool:
    return device.type == "cpu" or (device.type == "cuda" and torch.cuda.get_device_capability(device)[0] >= 8)


@torch.library.custom_op("volley::grouped_product", mutates_args=(), tags=(torch.Tag.needs_exact_strides,))
def grouped_product(left: Tensor, right: Tensor, ends: Tensor) -> Tensor:
    """Multiplies each group's rows of `left` by its own matrix of the stack `right`. Rows are multiples of 16 bytes.

    The backward pass gives it a `right` that is one matrix. The groups then cut the sum, and the result is a stack.
    """
    return F.grouped_mm(left, right, offs=ends)


def _empty_product(left: Tensor, right: Tensor, ends: Tensor) -> Tensor:
    stacked = [len(ends)] if right.ndim == 2 else []
    return left.new_empty(*stacked, left.size(0), right.size(-1))


def _save(ctx: Any, inputs: tuple, output: Tensor) -> None:
    left, right, ends = inputs
    ctx.save_for_backward(left if ctx.needs_input_grad[1] else None, right, ends)


def _backward(ctx: Any, gradient: Tensor) -> tuple:
    (left, right, ends), gradient = ctx.saved_tensors, gradient.contiguous()
    of_left = grouped_product(gradient, right.mT, ends) if ctx.needs_input_grad[0] else None
    of_right = grouped_product(gradient.T, left, ends).mT if ctx.needs_input_grad[1] else None
    return of_left, of_right, None


grouped_product.register_fake(_empty_product)
grouped_product.register_autograd(_backward, setup_context=_save)
