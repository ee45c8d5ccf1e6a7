"""A model in the form in which vLLM runs it as Transformers does, where its own config will not do."""

import copy
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from transformers import AutoConfig

from rollout.backends.vllm import internals
from rollout.model.families import family_of
from rollout.model.policy import Policy
from rollout.model.spec import ModelSpec
from rollout.model.weights import NamedTensors, WeightStream


@dataclass
class VllmConfig:
    config: Any
    options: dict[str, Any]
    backbone_name: str = "model."
    fillers: dict[str, tuple[int, ...]] = field(default_factory=dict)
    """The shapes of weights that vLLM holds and never uses, and that the policy lacks."""
    uses_checkpoint_names: bool = False
    """Transformers renames and fuses some models' weights as it loads them, and vLLM may know only the older form."""
    has_states: bool = False

    def tensors(self, weights: WeightStream) -> NamedTensors:
        for name, tensor in weights.as_checkpoint() if self.uses_checkpoint_names else weights:
            yield self.backbone_name + name.removeprefix("model.") if name.startswith("model.") else name, tensor
        yield from ((name, tensor.new_zeros(shape)) for name, shape in self.fillers.items())


def vllm_config_for(config: Any, policy: Policy, options: Mapping[str, Any], has_images: bool) -> VllmConfig:
    """`config` is the model's, with its rotary frequencies fixed."""
    result = VllmConfig(copy.deepcopy(config), dict(options))
    text = result.config.get_text_config()
    if getattr(text, "attn_logit_softcapping", None) and policy.config._attn_implementation == "sdpa":
        text.attn_logit_softcapping = None  # which the policy's attention ignores
    if policy.spec.state_bytes:
        result.has_states = True
        result.options.setdefault("mamba_ssm_cache_dtype", "float32")
        result.options.setdefault("gdn_prefill_backend", "triton")  # FlashInfer's may be missing, and is slow to build
    if family_of(text).in_vllm == "inside its vision model" and not internals.has_class(config.architectures[0]):
        result.config = AutoConfig.for_model(text.model_type.removesuffix("_text"), text_config=text.to_dict())
        result.config.architectures = [config.architectures[0].replace("CausalLM", "ConditionalGeneration")]
        result.config.tie_word_embeddings, result.backbone_name = text.tie_word_embeddings, "model.language_model."
    if result.config.get_text_config() is not result.config and not has_images:
        result.options.setdefault("language_model_only", True)
    if has_images and internals.can_normalise_images_itself():  # it must see the pixels that the policy does
        result.options.setdefault("mm_device_do_normalize", False)
    if family_of(text).in_vllm == "with one head size" and not internals.reads_per_layer_configs():
        _flatten_gemma_4(result, text, policy.spec)
    return result


def _flatten_gemma_4(result: VllmConfig, text: Any, spec: ModelSpec) -> None:
    full = spec.layers[-1]
    flat = {"per_layer_config": None, "global_head_dim": full.head_size, "num_global_key_value_heads": full.kv_heads}
    overrides, backbone = (flat, "model") if text is result.config else ({"text_config": flat}, "model.language_model")
    result.options["hf_overrides"] = overrides | result.options.get("hf_overrides", {})
    for index, layer in enumerate(spec.layers):
        if layer.kv_source is not None:
            projection = layer.kv_heads * layer.head_size, spec.hidden_size
            shapes = {"k_proj": projection, "v_proj": projection, "k_norm": (layer.head_size,)}
            result.fillers |= {f"{backbone}.layers.{index}.self_attn.{name}.weight": shapes[name] for name in shapes}
