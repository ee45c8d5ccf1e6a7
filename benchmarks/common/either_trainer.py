"""Building Volley's trainer or TRL's from the same settings, and fixing the size of TRL's engine."""

from collections.abc import Callable
from functools import partial
from importlib import import_module
from typing import Any

import torch
from transformers import AutoConfig, PrinterCallback

from benchmarks.common import checkpoints


def build(
    arm: str, model: str, dataset: Any, reward: Any, settings: dict[str, Any], kv_gib: float, folder: str, **parts: Any
) -> Any:
    """Returns a trainer on text. `parts` are further arguments for it."""
    package: Any = import_module("trl" if arm == "trl" else "trainers")
    if not torch.cuda.is_available():  # TRL cannot sync vLLM's CPU build, so both arms then sample with Transformers
        settings = settings | {"use_cpu": True, "bf16": False, "gradient_checkpointing": False, "use_vllm": False}
    elif arm == "trl":  # at its fastest: the engine never sleeps, and has room for the whole batch
        settings = settings | {"use_vllm": True, "vllm_enable_sleep_mode": False, "vllm_gpu_memory_utilization": 0.01}
        fix_trls_engine(AutoConfig.from_pretrained(model), False, kv_gib)
    quiet = {"logging_steps": 1, "report_to": "none", "save_strategy": "no", "disable_tqdm": True}
    parts.setdefault("processing_class", checkpoints.load_processing_class(model, False))
    trainer = package.GRPOTrainer(model, reward, package.GRPOConfig(folder, **quiet, **settings), dataset, **parts)
    trainer.remove_callback(PrinterCallback)
    return trainer


def fix_trls_engine(config: Any, has_images: bool, kv_gib: float, **options: Any) -> None:
    """Gives the engine that TRL will start a KV cache of this size, and `options`. TRL has a setting for neither."""
    generation: Any = import_module("trl.generation.vllm_generation")
    options |= {"kv_cache_memory_bytes": int(kv_gib * 2**30)} | checkpoints.vllm_options(config, has_images)
    generation.LLM = partial(_trls_engine, config.image_token_id if has_images else None, **options)


def _trls_engine(image_token: int | None, **options: Any) -> Any:
    engine = import_module("vllm").LLM(**options)
    if image_token is not None:
        engine.generate = partial(_with_placeholders, engine.generate, image_token)
    return engine


def _with_placeholders(generate: Callable[..., Any], image_token: int, prompts: list[Any], **options: Any) -> Any:
    """TRL passes an image's whole run of tokens, to which vLLM 0.26 would add another."""
    ids = (checkpoints.with_one_placeholder(prompt["prompt_token_ids"], image_token) for prompt in prompts)
    return generate([one | {"prompt_token_ids": own} for one, own in zip(prompts, ids, strict=True)], **options)
