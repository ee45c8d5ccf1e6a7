"""The changes that a sampler or a scorer makes to the model that it is given. No weight changes."""

from typing import Any

from rollout.model.experts import route_adapters
from rollout.model.modules import modules_of
from rollout.model.policy import is_a


def prepare(model: Any) -> None:
    route_adapters(model)
    for module in modules_of(model):
        if is_a(module, "Linear4bit"):
            # On some CPUs, the first evaluation would repack the weight for a kernel that has no backward pass.
            module.support_avx512bf16_for_cpu = False
