"""The 4-bit linear layers of bitsandbytes in a packed pass."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from types import MethodType
from typing import Any

import torch
from torch import Tensor

from rollout.model.fp8_experts import expanded_stack_bytes
from rollout.model.policy import is_a
from trainers.replacing import replaced


@contextmanager
def following_autocast(modules: Iterable[Any]) -> Iterator[None]:
    """Inside, the 4-bit layers among `modules` compute and answer in autocast's type, as any other `Linear` does.

    By themselves they answer in their input's type, so one float32 norm would double all activations after it. And
    autocast does not reach their product in a compiled graph, where it would run in float32, their default.
    """
    with ExitStack() as stack:
        for linear in filter(_is_under_autocast, modules):
            dtype = torch.get_autocast_dtype(linear.weight.device.type)
            forward = MethodType(_forward, linear)
            stack.enter_context(replaced(vars(linear), forward=forward, compute_dtype=dtype, compute_type_is_set=True))
            if linear.bias is not None:  # which the layer would round for good
                stack.enter_context(replaced(linear._parameters, bias=linear.bias.to(dtype)))
        yield


def expanded_bytes(modules: Iterable[Any], itemsize: int) -> int:
    """Returns the working memory for expanding the largest 4-bit weight, whose product has numbers of `itemsize` bytes.

    A weight is expanded for one product and then freed. It first takes the type that it was quantised from. An FP8
    weight is likewise transposed for its backward pass, and a stack of experts in FP8 is expanded.
    """
    modules = list(modules)
    sizes = [
        expanded_stack_bytes(modules, itemsize),
        *(module.weight.nbytes for module in modules if is_a(module, "Fp8Linear")),
    ]
    for linear in (module for module in modules if is_a(module, "Linear4bit")):
        state = getattr(linear.weight, "quant_state", None)
        first = state.dtype.itemsize if state else itemsize
        sizes.append(linear.in_features * linear.out_features * (first + itemsize * (first != itemsize)))
    return max(sizes)


def _is_under_autocast(module: Any) -> bool:
    """Returns whether this is a 4-bit layer under autocast, whose weights ZeRO-3 or a device map need not fetch."""
    is_here = is_a(module, "Linear4bit") and "forward" not in vars(module) and not hasattr(module.weight, "ds_id")
    return is_here and torch.is_autocast_enabled(module.weight.device.type)


def _forward(linear: Any, states: Tensor) -> Tensor:
    return type(linear).forward(linear, states.to(linear.compute_dtype))
