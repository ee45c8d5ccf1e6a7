"""A LoRA policy's frozen base in FP8. The policy and the resident decoder then compute with the same bytes."""

from collections.abc import Iterator
from typing import Any, NoReturn

import torch
from peft.tuners import lora

from rollout.model import fp8
from rollout.model.modules import backbone_of, modules_of
from rollout.model.policy import Policy, is_a


class LoraOnFp8(lora.Linear):
    """PEFT's layer, which by itself would add its adapter to the bytes of an FP8 weight."""

    fp8_layers: list[fp8.Fp8Linear]
    """All of the model's that are still in FP8, with or without an adapter. Its adapted layers share one list."""

    def merge(self, safe_merge: bool = False, adapter_names: list[str] | None = None) -> NoReturn:
        raise ValueError("FP8 is too coarse to hold a merged adapter. `merge_and_unload()` gives a model without FP8.")

    def unload_and_optionally_merge_module(self, merge: bool, **options: Any) -> Any:
        """PEFT calls it in `merge_and_unload` and `unload`. They leave a plain model, which any library can load."""
        while self.fp8_layers:
            fp8.dequantize_layer(self.fp8_layers.pop())
        if merge:
            super().merge(**options)
        return self.get_base_layer()


def quantize_base(policy: Policy, device: torch.device) -> None:
    """Quantises the frozen projections in place, one at a time, each on `device`. A second call changes nothing."""
    for layer in _frozen_projections(policy):
        fp8.quantize_layer(layer, device)
    modules = modules_of(policy.module)
    layers = [module for module in modules if isinstance(module, fp8.Fp8Linear)]
    for module in modules:
        if type(module) in (lora.Linear, LoraOnFp8):
            module.__class__, module.fp8_layers = LoraOnFp8, layers


def round_base(policy: Policy) -> None:
    """Gives the frozen projections the values that they would have in FP8, in place. They keep their type."""
    for layer in _frozen_projections(policy):
        fp8.quantize_layer(layer, layer.weight.device)
        fp8.dequantize_layer(layer)


def _frozen_projections(policy: Policy) -> Iterator[torch.nn.Linear]:
    for name, module in backbone_of(policy.base).layers.named_modules():
        # A copy that PEFT trains is frozen too in an evaluation.
        is_base = type(module) is torch.nn.Linear and not module.weight.requires_grad and "modules_to_save" not in name
        if is_base and fp8.is_quantizable(f"{name.removesuffix('.base_layer')}.weight", module.weight.shape):
            yield module


def why_base_cannot_be_fp8(policy: Policy) -> str | None:
    modules = modules_of(policy.module)
    for module in modules:
        if is_a(module, "LoraLayer") and (module.lora_variant or is_a(module, "ParamWrapper")):
            return "DoRA and `target_parameters` read the base's weights in full precision. Use plain LoRA"
        if is_a(module, "LoraLayer") and module.merged:
            return "the adapter is merged into its base. Call `unmerge_adapter()` first"
    if not any(isinstance(module, lora.Linear) for module in modules):
        return "no linear layer has an adapter. Add one to `target_modules`"
    if len(set((getattr(policy.base, "hf_device_map", None) or {}).values())) > 1:
        return "a device map spreads the model over several devices. Load it on one, or set `CUDA_VISIBLE_DEVICES`"
    return "it cannot shard a frozen base in FP8. Use DDP" if policy.is_sharded else None
