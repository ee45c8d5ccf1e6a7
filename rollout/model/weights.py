"""Streams the weights of any wrapped policy, named as a plain model of its architecture would hold them."""

import copy
import zlib
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import nn
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import revert_weight_conversion
from transformers.modeling_utils import set_zero3_state

from rollout.errors import ModelNotServed, RolloutError
from rollout.model import fp8
from rollout.model.fp8_experts import SCALE_BITS, Fp8Experts
from rollout.model.merging import Merge, merged, round_stochastically
from rollout.model.modules import modules_of
from rollout.model.policy import Policy, is_a, unwrap
from rollout.model.shards import Shard, gathered, have_changed, shard_of
from rollout.ranks.activity import activity

NamedTensors = Iterator[tuple[str, torch.Tensor]]


class Weight(NamedTuple):
    name: str
    tensor: torch.Tensor
    adapters: list[Any]
    """PEFT's layers that add to it."""
    fp8_scales: torch.Tensor | None = None
    """Set if `tensor` holds the bytes of FP8."""
    active: tuple[str, ...] = ()
    """The names of the adapters that were on when it was found. The user may since have switched to others."""


class WeightStream:
    """Yields parameters and persistent buffers one by one, unsharded and with adapters merged. It changes nothing.

    Iterating is collective under sharding. A tied tensor comes once, under its first name.
    """

    def __init__(self, policy: Policy) -> None:
        if problem := why_not_streamed(policy):
            raise ValueError(problem)
        self._policy = policy
        self.config = copy.deepcopy(policy.config)
        """The config of the plain model that the stream describes."""
        self.config.architectures = [policy.architecture.__name__]
        self.config.tie_word_embeddings = self.config.get_text_config().tie_word_embeddings = policy.is_tied
        vars(self.config).pop("quantization_config", None)
        self.config._attn_implementation = "eager"
        try:
            with torch.device("meta"), set_zero3_state():  # or ZeRO-3 would try to shard the parts of a composite model
                plain = policy.architecture(copy.deepcopy(self.config))
        except Exception as error:
            raise ModelNotServed(f"The model cannot be built again from its config: {error!r}.") from error
        self.meta_model = plain
        """The plain model, on the meta device."""
        self.classes = {type(module) for module in plain.modules()}
        self._names = set(plain.state_dict())
        unique = dict(plain.named_parameters()) | dict(plain.named_buffers())
        self.shapes = {name: tensor.shape for name, tensor in unique.items() if name in self._names}
        self.numel = sum(shape.numel() for shape in self.shapes.values())
        self.rounds_to: torch.dtype | None = None
        """Set it if every tensor will be cast to this type. Shards are then cast before they are sent."""
        self.merges_into = torch.float32
        """The type in which the receiver will hold a weight that has an adapter."""
        self.keeps_small_steps = False
        """Set it if the policy computes with its float32 weights uncast. Those that it trains are then rounded to
        `merges_into` as an adapter is, since the nearest values would leave out most of a small update."""
        self.keeps_frozen = False
        """Set it if there is room for a whole copy of the frozen weights. They are then gathered only once."""
        self._kept: dict[str, torch.Tensor] = {}

    def __iter__(self) -> NamedTensors:
        return self.whole(self.find())

    def why_outdated(self) -> str | None:
        """Returns what has changed in the policy since the stream was made, if that keeps it from being streamed."""
        if self.config.tie_word_embeddings and not self._policy.is_tied:
            return "The model's output layer is no longer tied to its embeddings. Build the sampler after that change."
        return why_not_streamed(self._policy)

    def find(self) -> list[Weight]:
        """Returns the policy's weights as they are held now, each with its active adapters."""
        found = list(_walk(self._policy.base, ""))
        for name, tensor, *_ in found:
            if name not in self._names and isinstance(tensor, nn.Parameter):
                raise RolloutError(f"The policy has a weight that its architecture, and so the sampler, lacks: {name}.")
        weights = [weight for weight in found if weight.name in self.shapes]
        # vLLM reports a fused weight as loaded when any one of its parts came, so completeness is checked here.
        if missing := self.shapes.keys() - {weight.name for weight in weights}:
            raise RolloutError(f"The policy lacks weights that the sampler needs: {name_some(missing)}.")
        return weights

    def whole(self, weights: list[Weight]) -> NamedTensors:
        """Yields these weights, in the form in which the stream does."""
        merging = [(one.name, one.tensor, [Merge(layer, one.active) for layer in one.adapters]) for one in weights]
        parts = self._whole_parts(merging)
        for weight, (name, _, merges) in zip(weights, merging, strict=True):
            tensor = next(parts)
            if weight.fp8_scales is not None:
                tensor = fp8.dequantize(tensor, weight.fp8_scales.to(tensor.device))
            is_master = weight.tensor.requires_grad and weight.tensor.dtype == torch.float32 != self.merges_into
            seed = zlib.crc32(name.encode())
            if is_master and self.keeps_small_steps and not merges:
                tensor = round_stochastically(tensor.detach().contiguous().clone(), self.merges_into, seed)
            if merges:
                adapters = [{key: next(parts) for key in merge.adapters} for merge in merges]
                tensor = merged(tensor, merges, adapters, self.merges_into, seed)
            if tensor.shape != self.shapes[name] or tensor.is_meta:
                has = "no data" if tensor.is_meta else f"shape {list(tensor.shape)}"
                raise RolloutError(f"The policy's {name} has {has}. Its config gives {list(self.shapes[name])}.")
            activity.tick()
            yield name, tensor.detach()

    def as_checkpoint(self) -> NamedTensors:
        """Yields the weights with the names and layout of the family's published checkpoints."""
        self.meta_model._weight_conversions = get_model_conversion_mapping(self.meta_model, add_legacy=False)
        for name, tensor in self:
            yield from revert_weight_conversion(self.meta_model, {name: tensor}).items()

    def _whole_parts(self, weights: list[tuple[str, torch.Tensor, list[Merge]]]) -> Iterator[torch.Tensor]:
        """Yields each weight unsharded, followed by the weights of its adapters."""
        parts: list[tuple[str | None, torch.Tensor, Shard | None]] = []  # with the name under which it is kept
        for name, tensor, merges in weights:
            key = name if self.keeps_frozen and not tensor.requires_grad else None
            parts.append((key, tensor, shard_of(tensor, None if merges else self.rounds_to)))
            parts += [(None, one, shard_of(one)) for merge in merges for one in merge.adapters.values()]
        kept = {key: (shard, self._kept[key]) for key, _, shard in parts if shard and key and key in self._kept}
        changed = have_changed(list(kept.values()))  # by a checkpoint, say, or by merging an adapter
        self._kept = {key: kept.pop(key)[1] for key, is_stale in zip(list(kept), changed, strict=True) if not is_stale}
        kept.clear()
        fresh = gathered([shard for key, _, shard in parts if shard and key not in self._kept])
        for key, tensor, shard in parts:
            if not shard:
                yield _whole(tensor)
            elif not key:
                yield next(fresh)
            else:
                if key not in self._kept:
                    self._kept[key] = next(fresh).clone()  # a view could keep its whole bucket alive
                yield self._kept[key]


def name_some(names: Iterable[str]) -> str:
    ordered = sorted(names)
    return ", ".join(ordered[:5]) + (f" and {len(ordered) - 5} more" if len(ordered) > 5 else "")


def checksum(tensor: torch.Tensor) -> torch.Tensor:
    """The wrapping sum of the bits, which neither fusing tensors nor padding them with zeros changes."""
    bits = tensor.detach().flatten().view(torch.uint8)
    if len(bits) % 4 or bits.storage_offset() % 4:
        bits = torch.cat([bits, bits.new_zeros(-len(bits) % 4)])
    return bits.view(torch.int32).sum(dtype=torch.int32)


def total_checksum(checksums: list[torch.Tensor]) -> int:
    return int(torch.stack([one.to(checksums[0].device) for one in checksums]).sum(dtype=torch.int32))


def _walk(module: Any, prefix: str) -> Iterator[Weight]:
    module = unwrap(module)
    if is_a(module, "ModulesToSaveWrapper"):
        active = [name for name in module.active_adapters if name in module.modules_to_save]
        trained = active and not module.disable_adapters
        yield from _walk(module.modules_to_save[active[0]] if trained else module.original_module, prefix)
        return
    adapters = []
    while is_a(module, "LoraLayer"):  # they nest when several parameters of one module are adapted
        if module.disable_adapters and module.merged:  # PEFT would take it out again in its next forward pass
            raise RolloutError("An adapter is turned off, but is still merged. Call `unmerge_adapter()` first.")
        if not (module.disable_adapters or module.merged):
            adapters.append(module)
        module = unwrap(module.base_layer)
    scales = _fp8_scales(module)
    for name, tensor in (*module._parameters.items(), *module._buffers.items()):
        if tensor is not None and not (scales and name.endswith("scale_bits")):
            layers = [layer for layer in adapters if vars(layer).get("parameter_name", "weight") == name]
            names = tuple(layers[0].active_adapters) if layers else ()
            yield Weight(prefix + name, tensor, layers, scales.get(name), names)
    for name, child in module._modules.items():  # `named_children` would skip a module's second name
        if child is not None:
            yield from _walk(child, f"{prefix}{name}.")


def _fp8_scales(module: Any) -> dict[str, torch.Tensor]:
    """Returns the scales of each of the module's own weights that is in FP8."""
    if isinstance(module, Fp8Experts):
        return {name: module.scales_of(name) for name in SCALE_BITS}
    return {"weight": module.weight_scales} if isinstance(module, fp8.Fp8Linear) else {}


def _whole(parameter: Any) -> torch.Tensor:
    """Gathers and dequantises a weight that cannot go in a bucket."""
    if is_a(parameter, "DTensor"):
        return parameter.detach().to(parameter.device_mesh.device_type).full_tensor()
    if hasattr(parameter, "ds_id"):
        import deepspeed

        with deepspeed.zero.GatheredParameters([parameter]):
            return dequantised(parameter).detach().clone()  # the storage goes when the gather ends
    return dequantised(parameter)


def dequantised(parameter: Any) -> torch.Tensor:
    if is_a(parameter, "Params4bit"):
        import bitsandbytes

        state = parameter.quant_state
        if getattr(state, "packing_format_for_cpu", False):
            raise RolloutError(
                "bitsandbytes has repacked a 4-bit weight for this CPU, and cannot dequantise it any more. "
                "Set `support_avx512bf16_for_cpu = False` on each `Linear4bit` before the first forward pass."
            )
        return bitsandbytes.functional.dequantize_4bit(parameter.data.to(state.absmax.device), state)
    return parameter


def trains_ties_apart(policy: Policy) -> bool:
    """Whether the base ties its embeddings to its output layer, and PEFT adds to each or copies each by itself."""
    ends = [policy.base.get_input_embeddings(), policy.base.get_output_embeddings()]
    first, last = (getattr(end, "original_module", end).weight for end in ends)
    return first is last and (not policy.is_tied or any(is_a(end, "LoraLayer") for end in ends))


def why_not_streamed(policy: Policy) -> str | None:
    for name, config in getattr(policy.module, "peft_config", {}).items():
        if not is_a(config, "LoraConfig"):
            return (
                f"Adapter {name!r} is a {type(config).__name__}, and only LoRA can be merged. "
                'Use `LoraConfig`, or `decoder="transformers"`.'
            )
        for option in ("lora_bias", "trainable_token_indices", "layer_replication", "alora_invocation_tokens"):
            if getattr(config, option, None):
                return f'LoRA with `{option}` cannot be merged. Unset it, or use `decoder="transformers"`.'
    if (method := getattr(policy.base, "quantization_method", None)) not in (None, "bitsandbytes"):
        name = getattr(method, "value", method)
        return f"Weights quantised with {name} cannot be sent to the engine. Use 16 bits, or bitsandbytes."
    if trains_ties_apart(policy):
        return (
            "The model ties its embeddings to its output layer, but PEFT trains them apart. Take them out of "
            "`target_modules`; for `modules_to_save`, set `ensure_weight_tying=True` or take them out too."
        )
    for module in modules_of(policy.module):
        if is_a(module, "FullyShardedDataParallel"):
            return "FSDP1 is not supported. Set `fsdp_version: 2`."
        if variants := is_a(module, "LoraLayer") and module.lora_variant:
            is_dora = all(type(variant).__name__ == "DoraLinearVariant" for variant in variants.values())
            if not is_dora or module.fan_in_fan_out or len(module.active_adapters) > 1:
                return (
                    "Of LoRA's variants, only DoRA can be merged, on linear layers and as the one "
                    'active adapter. Use that or plain LoRA, or `decoder="transformers"`.'
                )
        if is_a(module, "Linear8bitLt"):
            return "8-bit weights cannot be sent to the engine. Load the model in 4 or 16 bits."
    return None
