"""Merging a LoRA adapter into a copy of its weight, so that none of the adapter is lost in expectation.

Early in a run an adapter changes a weight by far less than one step of a 16-bit type. Rounded to the nearest value, the
sum would be the base weight again. Rounded up or down at random, in proportion, it is right on average.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from rollout.model.policy import is_a

_CHUNK = 1 << 24  # elements that get their random numbers at a time
_DROPPED_BITS = {torch.bfloat16: 16, torch.float16: 13}  # of a float32's fraction


class Merge(nn.Module):
    """Adds one PEFT layer's `active` adapters to a float32 weight, in place."""

    def __init__(self, layer: nn.Module, active: Sequence[str]) -> None:
        super().__init__()
        self.layer: Any = layer
        self._active = active
        self.adapters = {name: one for name, one in self.named_parameters() if ".base_layer." not in name}

    def forward(self, weight: Tensor, unrounded: Tensor) -> Tensor:
        layer = self.layer
        for adapter in self._active:
            if adapter in layer.lora_A and is_a(layer.base_layer, "Linear"):  # in place, to need no second copy
                weight.addmm_(layer.lora_B[adapter].weight, layer.lora_A[adapter].weight, alpha=layer.scaling[adapter])
            elif adapter in layer.lora_A or adapter in layer.lora_embedding_A:
                weight += layer.get_delta_weight(adapter)
            if adapter in layer.lora_variant:  # DoRA. PEFT's own merge reads and rewrites the base weight.
                norms = (unrounded + layer.get_delta_weight(adapter)).norm(dim=1)
                weight *= (layer.lora_magnitude_vector[adapter].weight / norms)[:, None]
        return weight


@torch.no_grad()
def merged(
    base: Tensor, merges: list[Merge], adapters: list[dict[str, Tensor]], dtype: torch.dtype, seed: int
) -> Tensor:
    """A copy in `dtype`. Merging in place and undoing it would leave rounding errors in the frozen base.

    `adapters` has each merge's own weights, whole. The base is first rounded as the policy's products round it, so a
    zero adapter changes nothing. The same `seed` gives the same result.
    """
    # The base, or an adapter that is not trained, may be waiting on the host.
    device = next((one.device for own in adapters for one in own.values() if not one.is_cpu), base.device)
    base = base.to(device)
    weight = base.to(dtype).to(torch.float32, copy=True, memory_format=torch.contiguous_format)
    with torch.autocast(device.type, enabled=False):
        for merge, own in zip(merges, adapters, strict=True):
            own = {name: one.to(device).float() for name, one in own.items()}
            weight = torch.func.functional_call(merge, own, (weight, base))
    return round_stochastically(weight, dtype, seed)


def round_stochastically(values: Tensor, dtype: torch.dtype, seed: int) -> Tensor:
    """Each float32 value becomes one of its two neighbours in `dtype`, the nearer more often. Overwrites `values`."""
    if dtype not in _DROPPED_BITS:
        return values.to(dtype)
    (step, scale), generator = rounding_grid(dtype), torch.Generator(values.device).manual_seed(seed)
    values.nan_to_num_(torch.inf, torch.inf, -torch.inf)  # a NaN's bits could carry over into a finite number's
    for chunk in values.view(-1).split(_CHUNK):
        if scale != 1:
            chunk *= scale
        bits = chunk.view(torch.int32)
        bits += torch.empty_like(bits).random_(step, generator=generator)
        bits &= -step
        if scale != 1:
            chunk /= scale
    return values.to(dtype)


def rounding_grid(dtype: torch.dtype) -> tuple[int, float]:
    """Returns a step and a scale. Times the scale, the values of a 16-bit type are every step-th float32.

    The scale makes a subnormal of float16 one of float32, so that it drops as many bits as any other number.
    """
    return 1 << _DROPPED_BITS[dtype], torch.finfo(torch.float32).tiny / torch.finfo(dtype).tiny
