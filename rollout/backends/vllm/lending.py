"""Building the resident decoder from what an engine holds."""

from functools import partial
from importlib import import_module
from typing import Any

import torch
from torch import Tensor

from rollout.backends.resident.cache import Cache
from rollout.backends.resident.decoder import PAGE_SIZE, ResidentDecoder
from rollout.backends.resident.model import Model, Parts
from rollout.backends.resident.vision import Vision
from rollout.backends.vllm import internals
from rollout.backends.vllm.estimate import step_rows
from rollout.backends.vllm.model_config import VllmConfig
from rollout.memory.needs import TrainingNeeds
from rollout.model.families import family_of
from rollout.model.spec import ModelSpec


def resident_ops() -> Any:
    """Returns the Triton kernels, which are slow to import and only a GPU can run."""
    return import_module("rollout.backends.resident.ops.kernels")


def build_resident(
    ops: Any,
    llm: Any,
    vllm_config: VllmConfig,
    meta_model: Any,
    processing_class: Any,
    needs: TrainingNeeds,
    speculation: bool | str,
) -> ResidentDecoder:
    """`meta_model` is the policy's architecture, without weights."""
    model, options = internals.model_of(llm), vllm_config.options
    weights = dict(model.named_parameters())
    weights |= {name: buffer for name, buffer in model.named_buffers() if name.endswith(".layer_scalar")}
    logits_dtype = internals.config_of(llm).model_config.head_dtype
    vision = None
    has_encoder = family_of(meta_model.config).takes_images and any("visual." in name for name in weights)
    prepares_otherwise = options.get("mm_processor_kwargs") or options.get("mm_device_do_normalize")
    if has_encoder and hasattr(processing_class, "image_processor") and not prepares_otherwise:
        vision = Vision(meta_model, processing_class.image_processor, partial(internals.encode_images, llm))
    spec, memory = ModelSpec.from_config(meta_model.config), cache_memory(llm)
    with torch.inference_mode(False):
        cache = Cache(spec, memory, options["dtype"], PAGE_SIZE, step_rows(needs), needs.row_tokens)
        parts = Parts(vllm_config.config.get_text_config(), weights, cache, internals.delta_rule, logits_dtype)
        resident = Model(ops, meta_model, parts, options["max_model_len"])
        tokenizer = getattr(processing_class, "tokenizer", processing_class)
        return ResidentDecoder(resident, tokenizer, vision, speculation=speculation)


def cache_memory(llm: Any) -> list[Tensor]:
    """As bare bytes, so the layout, which varies by release and back end, is of no concern."""
    storages = {cache.untyped_storage().data_ptr(): cache for cache in internals.kv_caches(llm) if cache.numel()}
    return [cache.new_empty(0, dtype=torch.uint8).set_(cache.untyped_storage()) for cache in storages.values()]
