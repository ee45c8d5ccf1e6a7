"""Float32 weights under autocast: casting them once a step, where autocast would in every pass."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor

from trainers.replacing import replaced


class Casts:
    def __init__(self) -> None:
        self._copies: dict[Tensor, tuple[int, Tensor]] = {}
        self.may_keep = False
        """True only inside a training step, where the trainer sees each change to the weights and calls `clear`."""

    def clear(self) -> None:
        self._copies.clear()

    @contextmanager
    def applied(self, layer: Any, keep: bool) -> Iterator[None]:
        """Inside, the layer's linear modules hold their copies.

        Pass `keep` for a layer that is not recomputed: its backward pass holds the copies in any case.
        """
        with ExitStack() as stack:
            for module in layer.modules():
                if getattr(module, "lora_variant", None):  # DoRA takes norms of the weights, in their own type
                    stack.close()
                    break
                if _needs_cast(module):
                    stack.enter_context(replaced(module._parameters, weight=self._cast(module.weight, keep)))
            yield

    def _cast(self, weight: Tensor, keep: bool) -> Tensor:
        version, copy = self._copies.pop(weight, (None, weight))
        if version != weight._version:
            copy = weight.detach().to(torch.get_autocast_dtype(weight.device.type))
        if keep and self.may_keep:
            self._copies[weight] = weight._version, copy
        return _StandIn.apply(weight, copy)


def _needs_cast(module: Any) -> bool:
    """Not where ZeRO-3, FSDP or a device map has yet to fetch the weight."""
    if type(module) is not torch.nn.Linear or (weight := module.weight).dtype != torch.float32:
        return False
    is_here = type(weight) is torch.nn.Parameter and not hasattr(weight, "ds_id") and "forward" not in vars(module)
    return is_here and torch.is_autocast_enabled(weight.device.type)


class _StandIn(torch.autograd.Function):
    """Gives the copy's value, and hands its gradient to the weight."""

    @staticmethod
    def forward(ctx: Any, weight: Tensor, copy: Tensor) -> Tensor:
        return copy.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad, None
