"""What TRL and Unsloth get beyond the script: a KV cache of a fixed size, and a few changes in their favour.

vLLM sizes its cache by watching the whole card, which fails beside other processes. Each function imports what it
needs, as Unsloth has a TRL of its own.
"""

import functools
from importlib import import_module
from typing import Any

import torch
from transformers import AutoConfig

from benchmarks.job.jobs import Job

_PROJECTIONS = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]


def prepare_trl(job: Job, checkpoint: str) -> None:
    """Call it before TRL's trainer is built."""
    from benchmarks.common import either_trainer, shapes

    if torch.cuda.is_available():
        # TRL sends the engine all weights before the first rollout, so it need not find any in the folder.
        options = {"load_format": "dummy"} if job.model in shapes.SHAPES else {}
        either_trainer.fix_trls_engine(
            AutoConfig.from_pretrained(checkpoint), bool(job.image_tokens), job.kv_gib, **options
        )


def speed_up_linear_attention(checkpoint: str) -> str | None:
    """Gives TRL's update fast kernels for Qwen3.5, and returns which."""
    from benchmarks.common import checkpoints

    config = AutoConfig.from_pretrained(checkpoint)
    if not checkpoints.has_linear_attention(config):
        return None
    return import_module("benchmarks.common.linear_attention").speed_up(config)


def load_with_unsloth(job: Job, checkpoint: str) -> tuple[Any, Any]:
    """Returns the model with its adapter, and the tokenizer. Unsloth starts its engine as it loads."""
    import vllm
    from unsloth import FastLanguageModel

    start = vllm.LLM.__init__

    @functools.wraps(start)
    def with_fixed_cache(*args: Any, **options: Any) -> None:
        start(*args, **options | {"kv_cache_memory_bytes": int(job.kv_gib * 2**30), "gpu_memory_utilization": 0.01})

    vllm.LLM.__init__ = with_fixed_cache
    model, tokenizer = FastLanguageModel.from_pretrained(
        checkpoint,
        max_seq_length=job.max_length,
        load_in_4bit=job.quantization != "none",
        fast_inference=True,
        max_lora_rank=job.lora,
        gpu_memory_utilization=0.9,
    )
    model = FastLanguageModel.get_peft_model(
        model, r=job.lora, lora_alpha=2 * job.lora, target_modules=_PROJECTIONS, use_gradient_checkpointing="unsloth"
    )
    return model, tokenizer


def decode_images_once(trainer: Any) -> None:
    """TRL would decode each row's image again for every micro-batch."""
    read_once = import_module("trainers.data.repeats").with_each_row_read_once
    trainer.train_dataset = read_once(trainer.train_dataset, trainer.args.steps_per_generation)
