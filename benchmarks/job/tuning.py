"""Finding TRL's best settings for the memory that is free, by trying its update on made-up rows."""

import gc
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import torch
import trl
from transformers import AutoConfig, PrinterCallback, TrainerCallback

from benchmarks.common import checkpoints
from benchmarks.job import data, peers, script
from benchmarks.job.clock import now
from benchmarks.job.jobs import Run

_MOST_TOKENS = 1 << 16  # in a micro-batch. Well before that, the GPU no longer waits for the host.
_ENGINE_RUNTIME = 3 << 30  # its graphs and buffers, and a margin

Settings = dict[str, Any]


def best_settings(run: Run, checkpoint: str, report: Callable[..., None]) -> Settings:
    """Returns the fastest settings that fit. The engine sleeps only if none fit beside it."""
    for sleeps in (False, True):
        fitting = []
        for checkpointing in (False, True):
            for settings in _largest_first(run, checkpointing):
                seconds = _seconds_a_row(run, checkpoint, settings, sleeps)
                report(trials=[settings | {"vllm_enable_sleep_mode": sleeps, "seconds_a_row": seconds}])
                if seconds is not None:
                    fitting.append((seconds, settings))
                    break
        if fitting:
            return min(fitting, key=lambda trial: trial[0])[1] | {"vllm_enable_sleep_mode": sleeps}
    raise MemoryError(f"No settings of TRL's fit in {run.job.gib} GiB.")


def _largest_first(run: Run, checkpointing: bool) -> Iterator[Settings]:
    job = run.job
    for size in range(job.rows, 0, -1):
        if job.rows % size == 0 and size <= max(job.micro_batch, _MOST_TOKENS // job.max_length):
            yield {
                "gradient_checkpointing": checkpointing,
                "per_device_train_batch_size": size,
                "gradient_accumulation_steps": job.rows // size,
            }


def _seconds_a_row(run: Run, checkpoint: str, settings: Settings, sleeps: bool) -> float | None:
    """Returns None if the update runs out of memory beside what the engine will hold."""
    try:
        seconds = _time_update(run, checkpoint, settings, _engine_bytes(run, checkpoint, sleeps))
    except RuntimeError as error:  # torch, Triton and cuBLAS each have their own
        if not any(sign in str(error) for sign in ("out of memory", "ALLOC_FAILED")):
            raise
        seconds = None
    gc.collect()  # only now has the error let go of the trainer
    torch.cuda.empty_cache()
    return seconds


def _engine_bytes(run: Run, checkpoint: str, sleeps: bool) -> int:
    if not script.ON_GPU:
        return 0
    weights = 2 * checkpoints.meta_model(AutoConfig.from_pretrained(checkpoint)).num_parameters()
    return _ENGINE_RUNTIME + (0 if sleeps else weights + int(run.job.kv_gib * 2**30))


def _time_update(run: Run, checkpoint: str, settings: Settings, engine_bytes: int) -> float:
    """Times the second of two short steps, in which gradients and the optimizer's state exist."""
    size = settings["per_device_train_batch_size"]
    passes = 2 if size == 1 else min(2, settings["gradient_accumulation_steps"])
    job = replace(run.job, prompts=1, group=size * passes, micro_batch=size)
    short = {"gradient_accumulation_steps": passes, "max_steps": 2, "use_vllm": False, "generation_kwargs": None}
    config = trl.GRPOConfig(**script.settings(replace(run, job=job)) | settings | short)
    _in_place_of_engine = torch.empty(engine_bytes, dtype=torch.uint8, device=script.DEVICE)
    model, processor = script.load(job, checkpoint)
    timer = _UpdateTimer()

    def made_up(prompts: list[Any], trainer: Any) -> dict[str, Any]:
        if job.image_tokens:
            (ids,) = processor.apply_chat_template(prompts[:1], tokenize=True, add_generation_prompt=True)
        else:
            ids = processor(prompts[0])["input_ids"]
        completion = [ids[-1]] * job.tokens
        return {"prompt_ids": [ids] * job.rows, "completion_ids": [completion] * job.rows, "logprobs": None}

    trainer = trl.GRPOTrainer(
        model=model,
        reward_funcs=timer.reward,
        args=config,
        train_dataset=data.dataset(job, processor, 2),
        processing_class=processor,
        peft_config=script.adapter(job) if job.lora else None,
        rollout_func=made_up,
        callbacks=[timer],
    )
    peers.adapt(trainer, replace(run, job=replace(job, median=0)))
    trainer.remove_callback(PrinterCallback)
    trainer.train()
    return timer.seconds / job.rows


class _UpdateTimer(TrainerCallback):
    """Keeps the time from the last rewards to the end of their step."""

    seconds = _began = 0.0

    def reward(self, completions: list[Any], **_: Any) -> list[float]:
        self._began = now()
        return data.rewards(len(completions))

    def on_step_end(self, *_: Any, **__: Any) -> None:
        self.seconds = now() - self._began
