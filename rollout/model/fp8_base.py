"""A LoRA policy's frozen base in FP8. The policy and the resident decoder then compute with the same bytes."""

from collections.abc import Iterator
from typing import Any

import torch
from peft.tuners import lora
from torch import Tensor

from rollout.model import fp8
from rollout.model.experts import STACKS, RoutedLora, is_on_experts, is_on_router
from rollout.model.fp8_experts import Fp8Experts, are_quantizable, dequantize_experts, quantize_experts
from rollout.model.modules import backbone_of, joined_with, modules_of
from rollout.model.policy import Policy, is_a


class _OnFp8:
    """It goes before one of PEFT's layers, which by itself would add its adapter to the bytes of an FP8 weight."""

    fp8_layers: list[Any]
    """All of the model's that are still in FP8, with or without an adapter. Its adapted layers share one list."""

    def merge(self, safe_merge: bool = False, adapter_names: list[str] | None = None) -> None:
        if self.fp8_layers:
            raise ValueError("FP8 is too coarse for a merged adapter. `merge_and_unload()` gives a model without FP8.")
        super().merge(safe_merge, adapter_names)  # type: ignore[misc]

    def unload_and_optionally_merge_module(self: Any, merge: bool, **options: Any) -> Any:
        """PEFT calls it in `merge_and_unload` and `unload`. They leave a plain model, which any library can load."""
        while self.fp8_layers:
            _dequantize(self.fp8_layers.pop())
        layer = self
        while isinstance(layer, _OnFp8):  # the wrappers of experts nest
            if merge:
                layer.merge(**options)
            layer = layer.base_layer  # type: ignore[attr-defined]
        return layer


class LoraOnFp8(_OnFp8, lora.Linear):  # type: ignore[misc]
    pass


class RoutedLoraOnFp8(_OnFp8, RoutedLora):  # type: ignore[misc]
    def forward(self, hidden: Tensor, *routes: Any, **options: Any) -> Tensor:  # type: ignore[override]
        self._check_forward_args(hidden, **options)
        experts: Any = self.get_base_layer()
        return experts(hidden, *routes, self.chain())


class LoraModelOnFp8(lora.LoraModel):
    def _check_merge_allowed(self) -> None:
        """PEFT calls it before any merge. An adapter that was added since may have wrapped further layers."""
        _guard_adapters(self)
        super()._check_merge_allowed()


def quantize_base(policy: Policy, device: torch.device) -> None:
    """Quantises the frozen weights in place, one at a time, each on `device`. A second call changes nothing."""
    for layer in list(_frozen_layers(backbone_of(policy.base).layers)):
        _quantize(layer, device)
    _guard_adapters(policy.module)


def _guard_adapters(model: Any) -> None:
    modules = modules_of(model)
    layers = [module for module in modules if isinstance(module, fp8.Fp8Linear | Fp8Experts)]
    for module in modules:
        if type(module) is lora.LoraModel:
            module.__class__ = LoraModelOnFp8
        elif type(module) in (lora.Linear, LoraOnFp8):
            module.__class__, module.fp8_layers = LoraOnFp8, layers
        elif is_a(module, "ParamWrapper") and isinstance(module.get_base_layer(), Fp8Experts):
            module.__class__, module.fp8_layers = RoutedLoraOnFp8, layers


def round_base(policy: Policy) -> None:
    """Gives the frozen weights the values that they would have in FP8, in place. They keep their type."""
    for layer in list(_frozen_layers(backbone_of(policy.base).layers)):
        _quantize(layer, next(layer.parameters()).device)
        _dequantize(layer)


def why_base_cannot_be_fp8(policy: Policy) -> str | None:
    modules = modules_of(policy.module)
    for module in modules:
        if is_a(module, "LoraLayer") and module.lora_variant:
            return "DoRA reads the base's weights in full precision. Use plain LoRA"
        if is_a(module, "ParamWrapper") and not (is_on_experts(module) or is_on_router(module)):
            return f"`target_parameters` may name only a mixture's routers and experts, not `{module.parameter_name}`"
        if is_a(module, "LoraLayer") and module.merged:
            return "the adapter is merged into its base. Call `unmerge_adapter()` first"
    if not any(isinstance(module, lora.Linear) or _adapts_experts(module) for module in modules):
        return "no linear layer or expert has an adapter. Add one to `target_modules`"
    if len(set((getattr(policy.base, "hf_device_map", None) or {}).values())) > 1:
        return "a device map spreads the model over several devices. Load it on one, or set `CUDA_VISIBLE_DEVICES`"
    return "it cannot shard a frozen base in FP8. Use DDP" if policy.is_sharded else None


def _adapts_experts(module: Any) -> bool:
    return is_a(module, "ParamWrapper") and is_on_experts(module)


def _quantize(layer: Any, device: torch.device) -> None:
    (fp8.quantize_layer if isinstance(layer, torch.nn.Linear) else quantize_experts)(layer, device)


def _dequantize(layer: Any) -> None:
    (dequantize_experts if isinstance(layer, Fp8Experts) else fp8.dequantize_layer)(layer)


def _frozen_layers(parent: Any) -> Iterator[Any]:
    """Yields the projections and experts within `parent` that are yet to be quantised.

    The decoder runs the projections of one input as one product, so all of those are in FP8 or none is. A module that
    PEFT trains whole keeps its type, and so does its original, which is the reference for the KL.
    """
    children = {name: _without_lora(child) for name, child in parent._modules.items()}
    for name, child in children.items():
        if child is None or is_a(child, "ModulesToSaveWrapper") or isinstance(child, Fp8Experts):
            continue
        if are_quantizable(child):
            if not any(getattr(child, stack).requires_grad for stack in STACKS):
                yield child
        elif all(_is_frozen_projection(one, children[one]) for one in joined_with(name) if one in children):
            yield child
        else:
            yield from _frozen_layers(child)


def _is_frozen_projection(name: str, module: Any) -> bool:
    is_frozen = type(module) is torch.nn.Linear and not module.weight.requires_grad
    return is_frozen and fp8.is_quantizable(f"{name}.weight", module.weight.shape)


def _without_lora(module: Any) -> Any:
    return module.get_base_layer() if is_a(module, "LoraLayer") else module
