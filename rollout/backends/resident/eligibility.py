"""Whether the resident decoder can serve a model."""

from collections.abc import Mapping
from importlib.util import find_spec
from typing import Any

import torch

from rollout.backends.base import decoder_dtype
from rollout.backends.resident.cache import TAPS
from rollout.backends.resident.model import activation
from rollout.config import RolloutConfig, fp8_setting
from rollout.model.families import RESIDENT
from rollout.model.fp8_base import why_base_cannot_be_fp8
from rollout.model.policy import Policy
from rollout.model.spec import ModelSpec
from rollout.model.structure import FORWARD_HOOKS, find_hook, find_own_code
from rollout.model.weights import why_not_streamed

# Of vLLM's options, those that it honours, and those that change only how fast an engine would run, or what it logs.
_HONOURED = {"dtype", "enable_sleep_mode", "gpu_memory_utilization", "kv_cache_memory_bytes", "trust_remote_code"}
_FOR_AN_ENGINE = {
    "async_scheduling", "attention_backend", "block_size", "compilation_config", "cudagraph_capture_sizes",
    "disable_cascade_attn", "disable_custom_all_reduce", "disable_log_stats", "enable_chunked_prefill",
    "enable_prefix_caching", "enforce_eager", "gdn_prefill_backend", "limit_mm_per_prompt",
    "max_cudagraph_capture_size", "max_num_batched_tokens", "max_num_seqs", "mm_processor_cache_gb", "model_impl",
    "skip_mm_profiling", "use_tqdm_on_load",
}  # fmt: skip
_HEAD_DTYPES = {"model": None, "float32": torch.float32, torch.float32: torch.float32}
_MUST_BE_OFF = "mlp_bias", "enable_moe_block", "attn_logit_softcapping", "use_bidirectional_attention"


def resident_device(policy: Policy) -> torch.device | None:
    """Returns the GPU to decode on. The policy may be elsewhere, until its trainer places it or for good."""
    if not torch.cuda.is_available() or not torch.version.cuda or not find_spec("triton"):
        return None
    device = policy.device if policy.device.type == "cuda" else torch.device("cuda", torch.cuda.current_device())
    return device if torch.cuda.get_device_capability(device) >= (8, 0) else None


def why_not_resident(policy: Policy, engine_kwargs: Mapping[str, Any], tensor_parallel_size: int) -> str | None:
    if (device := resident_device(policy)) is None:
        return "it needs an NVIDIA GPU of compute capability 8.0 or later, and Triton"
    if tensor_parallel_size > 1:
        return "it does not run with tensor_parallel_size. Unset that"
    if problem := why_not_streamed(policy):
        return problem.removesuffix(".")
    dtype = decoder_dtype(policy, device, engine_kwargs.get("dtype", "auto"))
    if device.type == "cuda" and dtype not in (torch.bfloat16, torch.float16):
        return f"it runs 16-bit weights, not {dtype}. Unset `dtype` in `engine_kwargs`"
    return why_not_this_model(policy.config, engine_kwargs)


def check_fp8(policy: Policy, config: RolloutConfig) -> None:
    """Raises `ValueError` if `config` asks for FP8 and cannot have it. Call it before the policy is quantised."""
    if not (setting := fp8_setting(config)):
        return
    if reason := why_not_resident(policy, config.engine_kwargs, config.tensor_parallel_size):
        reason = f"it needs the resident decoder, which cannot serve because {reason}"
    elif change := find_hook(policy, FORWARD_HOOKS) or find_own_code(policy):
        reason = f"it needs the resident decoder, which runs the stock model, but {change}"
    elif config.quantization and getattr(policy.base, "is_quantized", False):
        reason = "the model is quantised already. Load it in 16 bits"
    elif config.quantization and policy.has_lora:
        reason = why_base_cannot_be_fp8(policy)
    if reason := reason or why_no_fp8_on(resident_device(policy)):
        raise ValueError(f"`{setting}` cannot be honoured: {reason}.")


def why_no_fp8_on(device: torch.device | None) -> str | None:
    if device and device.type == "cuda" and (capability := torch.cuda.get_device_capability(device)) < (8, 9):
        return "it needs a GPU of compute capability 8.9 or later, and this one has {}.{}".format(*capability)
    return None


def logits_dtype(engine_kwargs: Mapping[str, Any], dtype: torch.dtype) -> torch.dtype:
    return _HEAD_DTYPES[(engine_kwargs.get("hf_overrides") or {}).get("head_dtype", "model")] or dtype


def why_not_this_model(config: Any, engine_kwargs: Mapping[str, Any]) -> str | None:
    if config.model_type not in RESIDENT:
        return f"it runs {', '.join(RESIDENT)} models, not {config.model_type}"
    if reason := _why_not_these_layers(config.get_text_config()):
        return reason
    foreign = [name for name, value in engine_kwargs.items() if not _is_known_option(name, value)]
    return f"it does not run with {', '.join(foreign)}. Unset that" if foreign else None


def _is_known_option(name: str, value: Any) -> bool:
    if name in _HONOURED or name in _FOR_AN_ENGINE or value is None:
        return True
    if name == "hf_overrides" and isinstance(value, Mapping):
        return all(key == "head_dtype" and own in _HEAD_DTYPES for key, own in value.items())
    return (name, value) == ("kv_cache_dtype", "auto")


def _why_not_these_layers(config: Any) -> str | None:
    if name := next((name for name in _MUST_BE_OFF if getattr(config, name, None) not in (None, 0, "vision")), None):
        return f"the model sets `{name}`"
    if activation(config) not in ("silu", "gelu_pytorch_tanh"):
        return f"it has gates of SiLU and of GELU in its tanh form, not {activation(config)}"
    layers = ModelSpec.from_config(config).layers
    if any(layer.experts for layer in layers) and activation(config) != "silu":
        return f"its experts have gates of SiLU, not {activation(config)}"
    if any(layer.head_size not in (32, 64, 128, 256, 512) or layer.heads > 16 * layer.kv_heads for layer in layers):
        return "it needs a head size that is a power of two from 32 to 512, and at most 16 query heads for each KV head"
    if any(layer.mixer == "linear" for layer in layers):
        sizes = config.linear_key_head_dim, config.linear_value_head_dim, config.linear_conv_kernel_dim
        if sizes != (128, 128, TAPS) or all(layer.mixer == "linear" for layer in layers):
            return (
                f"it needs Gated DeltaNets with heads of 128 and a convolution over {TAPS} tokens, and some attention"
            )
    return None
