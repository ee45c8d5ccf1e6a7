"""RMSNorm as one kernel. Transformers spells it out in some twenty, counting the backward pass."""

from functools import partial
from typing import Any

import torch


def fuse_norms(backbone: torch.nn.Module) -> None:
    """For a model that can be packed. Gemma's norm is of another form, and one that a library has replaced stays."""
    for module in backbone.modules():
        is_plain = type(module).__module__.startswith("transformers.") and "forward" not in vars(module)
        if is_plain and type(module).__name__.endswith("RMSNorm") and hasattr(module, "variance_epsilon"):
            module.forward = partial(_forward, module)  # unlike a closure, this can be copied and pickled


def _forward(norm: Any, states: torch.Tensor) -> Any:
    if states.dtype != norm.weight.dtype:
        return type(norm).forward(norm, states)
    with torch.autocast(states.device.type, enabled=False):  # the kernel works in float32 by itself
        return torch.nn.functional.rms_norm(states, states.shape[-1:], norm.weight, norm.variance_epsilon)
