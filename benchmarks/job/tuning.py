"""Finding TRL's best settings for a job's memory, by trying its update on made-up rows."""

import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager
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
_ENGINE_RUNTIME = 3 << 30  # the CUDA context, and the engine's graphs and buffers

Settings = dict[str, Any]


def best_settings(run: Run, checkpoint: str, report: Callable[..., None]) -> Settings:
    """Returns the fastest settings that fit. The engine sleeps only if none fit beside it."""
    with _limited_to(run.job.gib):
        for sleeps in (False, True):
            if trials := list(_fitting(run, checkpoint, sleeps, report)):
                return min(trials, key=lambda trial: trial[0])[1] | {"vllm_enable_sleep_mode": sleeps}
    raise MemoryError(f"No settings of TRL's fit in {run.job.gib} GiB.")


@contextmanager
def _limited_to(gib: float) -> Iterator[None]:
    if script.ON_GPU:
        torch.cuda.set_per_process_memory_fraction(min(1.0, gib * 2**30 / torch.cuda.mem_get_info()[1]))
    yield
    if script.ON_GPU:
        torch.cuda.set_per_process_memory_fraction(1.0)


def _fitting(run: Run, checkpoint: str, sleeps: bool, report: Callable[..., None]) -> Iterator[tuple[float, Settings]]:
    """Yields the largest micro-batch that fits with checkpointing, and then without, each with its seconds a row."""
    job = run.job
    largest = max(job.micro_batch, _MOST_TOKENS // job.max_length)
    sizes = [size for size in range(1, largest + 1) if job.rows % size == 0]
    for checkpointing in (True, False):
        while sizes:
            settings = {
                "gradient_checkpointing": checkpointing,
                "per_device_train_batch_size": sizes[-1],
                "gradient_accumulation_steps": job.rows // sizes[-1],
            }
            seconds = _seconds_a_row(run, checkpoint, settings, sleeps)
            report(trials=[settings | {"vllm_enable_sleep_mode": sleeps, "seconds_a_row": seconds}])
            if seconds is not None:
                yield seconds, settings
                break
            sizes.pop()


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
    if job.image_tokens:
        peers.decode_images_once(trainer)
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
