"""Whether the resident decoder can serve a model, and building it over the engine's memory."""

import math
from collections.abc import Mapping, Sequence
from importlib.util import find_spec
from typing import Any

import torch

from rollout.resident.decoder import ResidentDecoder
from rollout.resident.model import Model
from rollout.spec import ModelSpec

RESIDENT_FAMILIES = ("llama", "mistral", "qwen2", "qwen3")
PAGE_SIZE = 64
# Engine options that change how the engine holds its weights or cache, or what it computes from them.
_FOREIGN_OPTIONS = (
    "quantization", "quantization_config", "speculative_config", "logits_processors",
    "enable_lora", "cpu_offload_gb", "offload_group_size",
)  # fmt: skip


def why_not_resident(
    config: Any, device: torch.device, dtype: torch.dtype, max_length: int, engine_kwargs: Mapping[str, Any]
) -> str | None:
    if device.type != "cuda" or not torch.version.cuda or not find_spec("triton"):
        return "it needs an NVIDIA GPU and Triton"
    if torch.cuda.get_device_capability(device) < (8, 0):
        return "it needs a GPU of compute capability 8.0 or later"
    return why_not_this_model(config, dtype, max_length, engine_kwargs)


def why_not_this_model(
    config: Any, dtype: torch.dtype, max_length: int, engine_kwargs: Mapping[str, Any]
) -> str | None:
    if config.model_type not in RESIDENT_FAMILIES:
        return f"it runs {', '.join(RESIDENT_FAMILIES)} models, not {config.model_type}"
    if dtype not in (torch.bfloat16, torch.float16):
        return f"it runs 16-bit weights, not {dtype}. Unset `dtype` in `engine_kwargs`"
    windowed = "sliding_attention" in (getattr(config, "layer_types", None) or ["sliding_attention"])
    if windowed and (getattr(config, "sliding_window", None) or max_length) < max_length:
        return (
            f"the model's sliding window of {config.sliding_window} is shorter than max_model_len={max_length}. "
            "Lower that limit to the window"
        )
    rope = config.rope_parameters
    if rope["rope_type"] not in ("default", "linear", "llama3", "yarn") or rope.get("partial_rotary_factor", 1) != 1:
        return f"it does not have this model's rotary embedding ({rope})"
    if config.hidden_act != "silu" or getattr(config, "mlp_bias", False) or getattr(config, "attention_bias", False):
        return "it needs SiLU gates, and no bias in the MLP or the attention output"
    layer = ModelSpec.from_config(config).layers[0]
    if layer.head_size not in (32, 64, 128) or layer.heads > 16 * layer.kv_heads:
        return "it needs a head size of 32, 64 or 128, and at most 16 query heads for each KV head"
    foreign = [name for name in _FOREIGN_OPTIONS if engine_kwargs.get(name)]
    foreign += ["tensor_parallel_size"] * (engine_kwargs.get("tensor_parallel_size", 1) > 1)
    foreign += ["kv_cache_dtype"] * (engine_kwargs.get("kv_cache_dtype", "auto") != "auto")
    overrides = engine_kwargs.get("hf_overrides") or {}
    foreign += ["hf_overrides"] * (callable(overrides) or bool(set(overrides) - {"head_dtype"}))
    return f"it does not run with {', '.join(foreign)}. Unset that" if foreign else None


def build_on_gpu(
    config: Any,
    weights: Mapping[str, torch.Tensor],
    engine_caches: Sequence[torch.Tensor],
    logits_dtype: torch.dtype,
    max_length: int,
    tokenizer: Any,
    max_rows: int,
) -> ResidentDecoder:
    from rollout.resident import kernels

    # The engine's cache is taken as bare memory, so its layout, which varies by release and back end, is of no concern.
    storages = list({cache.untyped_storage().data_ptr(): cache.untyped_storage() for cache in engine_caches}.values())
    assert config.num_hidden_layers % len(storages) == 0, "the engine's cache is not split evenly by layer"
    layers, page = (
        config.num_hidden_layers // len(storages),
        (config.num_key_value_heads, PAGE_SIZE, 2 * ModelSpec.from_config(config).layers[0].head_size),
    )
    norm = weights["model.norm.weight"]
    pages = min(storage.nbytes() for storage in storages) // (layers * math.prod(page) * norm.itemsize)
    assert pages * PAGE_SIZE >= max_length, "the engine's cache cannot hold one row of the greatest length"
    with torch.inference_mode(False):
        memory = [norm.new_empty(0).set_(storage)[: layers * pages * math.prod(page)] for storage in storages]
        caches = [cache for flat in memory for cache in flat.view(layers, pages, *page)]
        return ResidentDecoder(Model(kernels, config, weights, caches, max_length, logits_dtype), tokenizer, max_rows)
