"""Casts float32 weights once a step under autocast, which by itself would cast them in every pass."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor

from rollout.model.modules import modules_of
from rollout.model.policy import is_a
from trainers.packed.four_bit import following_autocast
from trainers.replacing import replaced

_MOST_RANK = 64  # the copies of an adapter up to this rank are so small that they are always kept


class Casts:
    def __init__(self) -> None:
        self._copies: dict[Tensor, tuple[int, Tensor]] = {}
        self.may_keep = False
        """True only inside a training step, where the trainer sees each change to the weights and calls `clear`."""

    def clear(self) -> None:
        self._copies.clear()

    @contextmanager
    def applied(self, layer: Any, keep: bool) -> Iterator[None]:
        """Temporarily replaces the weights of the layer's linear modules with their cast copies.

        Pass `keep` for a layer that is not recomputed: its backward pass holds the copies in any case.
        """
        modules = modules_of(layer)
        # DoRA needs the weights' own norms, and an adapter on a parameter takes it out of its module for each call.
        reads_weights = any(vars(module).get("lora_variant") or is_a(module, "ParamWrapper") for module in modules)
        linears = [] if reads_weights else list(filter(_needs_cast, modules))
        copies = self._cast([linear.weight for linear in linears], keep)
        if trained := [weight for weight in copies if weight.requires_grad]:
            copies |= zip(trained, _StandIns.apply([copies[weight] for weight in trained], *trained), strict=True)
        with following_autocast(modules), ExitStack() as stack:
            for linear in linears:
                stack.enter_context(replaced(linear._parameters, weight=copies[linear.weight]))
            yield

    def _cast(self, weights: list[Tensor], keep: bool) -> dict[Tensor, Tensor]:
        kept = {weight: self._copies.pop(weight, (None, weight)) for weight in weights}
        copies = {weight: copy for weight, (version, copy) in kept.items() if version == weight._version}
        if stale := [weight for weight in kept if weight not in copies]:
            copies |= zip(stale, _cast_together(stale, torch.get_autocast_dtype(stale[0].device.type)), strict=True)
        if self.may_keep:
            self._copies |= {one: (one._version, copies[one]) for one in kept if keep or min(one.shape) <= _MOST_RANK}
        return copies


@torch.no_grad()
def _cast_together(tensors: Sequence[Tensor], dtype: torch.dtype) -> list[Tensor]:
    """In one launch. A layer with LoRA has fourteen."""
    copies = [torch.empty_like(tensor, dtype=dtype) for tensor in tensors]
    if copies:
        torch._foreach_copy_(copies, list(tensors))
    return copies


def _needs_cast(module: Any) -> bool:
    """Returns whether this is a float32 `Linear` under autocast.

    One whose weight ZeRO-3, FSDP or a device map has yet to fetch does not count.
    """
    if type(module) is not torch.nn.Linear:
        return False
    # ZeRO-3 would take `module.weight` for a use, and expect one in each pass, even of an adapter that is off.
    if (weight := dict.get(module._parameters, "weight")) is None or weight.dtype != torch.float32:
        return False
    is_here = type(weight) is torch.nn.Parameter and not hasattr(weight, "ds_id") and "forward" not in vars(module)
    return is_here and torch.is_autocast_enabled(weight.device.type)


class _StandIns(torch.autograd.Function):
    """Returns the cast copies in the forward pass, and hands their gradients to the original weights."""

    @staticmethod
    def forward(ctx: Any, copies: list[Tensor], *weights: Tensor) -> tuple[Tensor, ...]:
        ctx.set_materialize_grads(False)  # an unused weight gets no gradient
        return tuple(copy.detach() for copy in copies)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple:
        exact = iter(_cast_together([grad for grad in grads if grad is not None], torch.float32))
        return None, *(None if grad is None else next(exact) for grad in grads)
