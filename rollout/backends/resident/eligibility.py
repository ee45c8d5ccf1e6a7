"""Whether the resident decoder can serve a model."""

from collections.abc import Mapping
from importlib.util import find_spec
from typing import Any

import torch

from rollout.backends.resident.cache import TAPS
from rollout.backends.resident.model import activation
from rollout.model.families import RESIDENT
from rollout.model.spec import ModelSpec

# Engine options that change how the engine holds its weights or cache, or what it computes from them.
_FOREIGN_OPTIONS = (
    "quantization", "quantization_config", "speculative_config", "logits_processors",
    "enable_lora", "cpu_offload_gb", "offload_group_size",
)  # fmt: skip
_MUST_BE_OFF = "mlp_bias", "attention_bias", "enable_moe_block", "attn_logit_softcapping", "use_bidirectional_attention"


def why_not_resident(
    config: Any, device: torch.device, dtype: torch.dtype, engine_kwargs: Mapping[str, Any]
) -> str | None:
    if device.type != "cuda" or not torch.version.cuda or not find_spec("triton"):
        return "it needs an NVIDIA GPU and Triton"
    if torch.cuda.get_device_capability(device) < (8, 0):
        return "it needs a GPU of compute capability 8.0 or later"
    return why_not_this_model(config, dtype, engine_kwargs)


def why_not_this_model(config: Any, dtype: torch.dtype, engine_kwargs: Mapping[str, Any]) -> str | None:
    if config.model_type not in RESIDENT:
        return f"it runs {', '.join(RESIDENT)} models, not {config.model_type}"
    if dtype not in (torch.bfloat16, torch.float16):
        return f"it runs 16-bit weights, not {dtype}. Unset `dtype` in `engine_kwargs`"
    if reason := _why_not_these_layers(config.get_text_config()):
        return reason
    foreign = [name for name in _FOREIGN_OPTIONS if engine_kwargs.get(name)]
    foreign += ["tensor_parallel_size"] * (engine_kwargs.get("tensor_parallel_size", 1) > 1)
    foreign += ["kv_cache_dtype"] * (engine_kwargs.get("kv_cache_dtype", "auto") != "auto")
    overrides = engine_kwargs.get("hf_overrides") or {}
    foreign += ["hf_overrides"] * (callable(overrides) or bool(set(overrides) - {"head_dtype"}))
    return f"it does not run with {', '.join(foreign)}. Unset that" if foreign else None


def _why_not_these_layers(config: Any) -> str | None:
    if name := next((name for name in _MUST_BE_OFF if getattr(config, name, None) not in (None, 0, "vision")), None):
        return f"the model sets `{name}`"
    if activation(config) not in ("silu", "gelu_pytorch_tanh"):
        return f"it has gates of SiLU and of GELU in its tanh form, not {activation(config)}"
    layers = ModelSpec.from_config(config).layers
    if any(layer.head_size not in (32, 64, 128, 256, 512) or layer.heads > 16 * layer.kv_heads for layer in layers):
        return "it needs a head size that is a power of two from 32 to 512, and at most 16 query heads for each KV head"
    if any(layer.mixer == "linear" for layer in layers):
        sizes = config.linear_key_head_dim, config.linear_value_head_dim, config.linear_conv_kernel_dim
        if sizes != (128, 128, TAPS) or all(layer.mixer == "linear" for layer in layers):
            return (
                f"it needs Gated DeltaNets with heads of 128 and a convolution over {TAPS} tokens, and some attention"
            )
    return None
