"""The script that is timed. Its arms differ in the package that it imports, and in the settings that only one has."""

from collections.abc import Callable
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import torch
from peft import LoraConfig
from transformers import BitsAndBytesConfig, PrinterCallback

from benchmarks.job import data, peers
from benchmarks.job.clock import Clock
from benchmarks.job.jobs import Job, Run
from benchmarks.job.lengths import lengths, set_lengths

ON_GPU = torch.cuda.is_available()
DEVICE = "cuda:0" if ON_GPU else "cpu"


def train(run: Run, clock: Clock, checkpoint: str, **overrides: Any) -> None:
    """`overrides` are settings for the trainer's config."""
    job = run.job
    package = import_module("trainers" if run.is_volley else "trl")

    clock.start()
    if run.arm == "unsloth":
        model, processor = peers.load_with_unsloth(job, checkpoint)
    else:  # the trainer quantises a base to FP8 on its way from the host
        on_host = job.lora and run.own_settings.get("quantization")
        model, processor = load(job, checkpoint, "cpu" if on_host else DEVICE)
    clock.model_loaded()

    last_batch: list[Any] = []

    def reward(prompts: list[Any], completion_ids: list[list[int]], **_: Any) -> list[float]:
        clock.rollout_ended()
        last_batch[:] = prompts, completion_ids
        return data.rewards(len(prompts))

    config = package.GRPOConfig(**settings(run) | overrides)
    if run.arm.startswith("trl"):
        peers.prepare_trl(job, checkpoint)
    trainer = package.GRPOTrainer(
        model=model,
        reward_funcs=reward,
        args=config,
        train_dataset=data.dataset(job, processor, config.max_steps + 1),  # so that the last step also loads ahead
        processing_class=processor,
        **_optional_arguments(run),
    )
    if job.median:
        set_lengths(trainer, run)
    if job.image_tokens and not run.is_volley:
        peers.decode_images_once(trainer)
    if "replay" in run.variants:
        import_module("benchmarks.common.decoders").replay_drafts(trainer)
    if run.staleness:
        clock.report(batch_tokens=sum(lengths(job)))
    trainer.remove_callback(PrinterCallback)
    clock.watch(trainer)
    trainer.train()
    if not run.is_volley:
        return
    clock.report(decoder=trainer.sampler.stats.decoder)
    if not job.image_tokens and hasattr(model.config.get_text_config(), "num_experts_per_tok"):
        from benchmarks.job.routers import experts_read  # which the other arms do without

        prompts, completions = last_batch
        clock.report(experts_read=experts_read(trainer.model, processor(text=prompts)["input_ids"], completions))


def _optional_arguments(run: Run) -> dict[str, Any]:
    job, arguments = run.job, dict[str, LoraConfig | Callable[..., Any]]()
    if job.lora and run.arm != "unsloth":  # whose model has its adapter already
        arguments["peft_config"] = adapter(job)
    if job.drawn:
        arguments["rollout_func"] = data.with_made_up_starts(job)
    return arguments


def adapter(job: Job) -> LoraConfig:
    targets = ["q_proj", "k_proj", "v_proj", "o_proj"] if job.attention_only else "all-linear"
    return LoraConfig(r=job.lora, lora_alpha=2 * job.lora, target_modules=targets)


def load(job: Job, checkpoint: str, device: str = DEVICE) -> tuple[Any, Any]:
    """Returns the model on the device, and its tokenizer or processor."""
    from benchmarks.common import checkpoints, random_weights, shapes  # which Unsloth's arm does without

    dtype, options = getattr(torch, job.dtype), {}
    if job.quantization != "none":
        options["quantization_config"] = BitsAndBytesConfig(
            load_in_4bit=True,
            bnb_4bit_quant_type="nf4",
            bnb_4bit_use_double_quant=job.quantization == "nf4-double",
            bnb_4bit_compute_dtype=dtype,
        )
    if job.model in shapes.SHAPES:
        model = random_weights.load(checkpoint, device, dtype, DEVICE, **options)
    else:
        model = checkpoints.load_model(checkpoint, dtype=dtype, device_map=device, **options)
    return model, checkpoints.load_processing_class(checkpoint, bool(job.image_tokens))


def settings(run: Run) -> dict[str, Any]:
    """Returns the arguments for the trainer's config."""
    job = run.job
    common = {
        "output_dir": run.folder,
        "num_generations": job.group,
        "per_device_train_batch_size": job.micro_batch,
        "gradient_accumulation_steps": job.rows // job.micro_batch,
        "max_completion_length": job.tokens,
        "generation_kwargs": {"ignore_eos": True, "stop_token_ids": []},
        "max_steps": run.batches,
        "use_vllm": ON_GPU,
        "bf16": ON_GPU,
        "use_cpu": not ON_GPU,
        "logging_steps": 1,
        "report_to": "none",
        "save_strategy": "no",
        "disable_tqdm": True,
    }
    if run.arm == "unsloth":  # it is given the length as it loads the model
        return common
    common["vllm_max_model_length"] = job.max_length
    if run.is_volley:
        return common | _volleys_settings(run) | run.own_settings
    if not ON_GPU:  # it samples with Transformers there
        return common | {"generation_kwargs": {"min_new_tokens": job.tokens}}
    return common | {"vllm_gpu_memory_utilization": 0.01}  # vLLM only checks that so much is free


def _volleys_settings(run: Run) -> dict[str, Any]:
    return {
        "use_vllm": True if find_spec("vllm") else None,
        "memory_budget": run.memory_budget if ON_GPU else "auto",
        # Every arm has the importance ratio, and so one loss. Made-up tokens have no logprobs for it.
        "vllm_importance_sampling_correction": not run.job.drawn,
    }
