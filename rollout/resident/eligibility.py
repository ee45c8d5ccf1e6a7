"""Whether the resident decoder can serve a model: first by its config, then by its results."""

import math
import random
from array import array
from collections.abc import Callable, Mapping, Sequence
from importlib.util import find_spec
from typing import Any

import torch

from rollout.config import Sampling
from rollout.errors import NonFiniteLogprob
from rollout.groups import Group, Member
from rollout.memory.sizes import head_size
from rollout.resident.decoder import ResidentDecoder
from rollout.resident.model import Model

RESIDENT_FAMILIES = ("llama", "mistral", "qwen2", "qwen3")
PAGE_SIZE = 64
# Two correct bf16 forward passes differ by 0.02 to 0.06 on average. A wrong one is off by several times this.
_MAX_MEAN_GAP = 0.2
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
    if head_size(config) not in (32, 64, 128) or config.num_attention_heads > 16 * config.num_key_value_heads:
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
        (config.num_key_value_heads, PAGE_SIZE, 2 * head_size(config)),
    )
    norm = weights["model.norm.weight"]
    pages = min(storage.nbytes() for storage in storages) // (layers * math.prod(page) * norm.itemsize)
    assert pages * PAGE_SIZE >= max_length, "the engine's cache cannot hold one row of the greatest length"
    with torch.inference_mode(False):
        memory = [norm.new_empty(0).set_(storage)[: layers * pages * math.prod(page)] for storage in storages]
        caches = [cache for flat in memory for cache in flat.view(layers, pages, *page)]
        return ResidentDecoder(Model(kernels, config, weights, caches, max_length, logits_dtype), tokenizer, max_rows)


def compare_logprobs(
    resident: ResidentDecoder, score: Callable[[list[list[int]]], list[list[float]]], vocab_size: int, max_length: int
) -> str | None:
    """Have the engine score what the resident decoder draws. Returns what is wrong, if anything is."""
    rng = random.Random(0)
    drawn = min(16, (max_length - 1) // 2)
    if not drawn:
        return f"max_model_len={max_length} leaves no room to check it"
    groups = []
    for index, length in enumerate((150, 37)):
        # A repeating prompt makes a trained model lean on attention, where a fault is likeliest.
        prompt = ([rng.randrange(vocab_size) for _ in range(23)] * 7)[: min(length, max_length - 1 - drawn)]
        groups.append(Group(array("i", prompt), [Member(row, drawn, row) for row in range(3 * index, 3 * index + 3)]))
    try:
        samples = resident.decode(groups, Sampling(max_tokens=drawn)).samples
    except NonFiniteLogprob:
        if all(map(math.isfinite, score([[*groups[0].prompt, 0]])[0])):
            return "its logprobs are not finite, and the engine's are"
        raise
    rows = [(group.prompt.tolist(), samples[member.row]) for group in groups for member in group.members]
    expected = [logprobs[-drawn:] for logprobs in score([prompt + sample.token_ids for prompt, sample in rows])]
    gap = float((torch.tensor([sample.logprobs for _, sample in rows]) - torch.tensor(expected)).abs().mean())
    return None if gap <= _MAX_MEAN_GAP else f"its logprobs differ from the engine's by {gap:.3f} on average"
