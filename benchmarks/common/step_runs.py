"""Training with either trainer, in a process of its own, and timing each step."""

import importlib
import multiprocessing
import os
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from transformers import AutoConfig, PrinterCallback, TrainerCallback

from benchmarks.common import checkpoints, worker

_kept: dict[str, Any] = {}


def in_processes(function: Callable[..., Any], calls: list[tuple[Any, ...]]) -> Iterator[Any]:
    """One call at a time. A process holds one engine; on a GPU the next does its imports meanwhile."""
    pools = [ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) for _ in calls]
    for at, (arm, *arguments) in enumerate(calls):
        for ahead in range(at, min(len(calls), at + 1 + torch.cuda.is_available())):
            pools[ahead].submit(_preload, calls[ahead][0])
        with pools[at] as pool:
            yield pool.submit(function, arm, *arguments).result()


def _preload(arm: str) -> None:
    os.environ.setdefault("MASTER_ADDR", "127.0.0.1")
    worker.preload("volley" if arm == "loop" else arm)
    importlib.import_module("trl.trainer.grpo_trainer")


def build(
    arm: str, model: str, dataset: Any, reward: Any, settings: dict[str, Any], kv_gib: float, folder: str, **parts: Any
) -> Any:
    """Either trainer. `parts` are further arguments for it."""
    package: Any = importlib.import_module("trl" if arm == "trl" else "trainers")
    on_gpu, has_images = torch.cuda.is_available(), "image" in dataset.features
    config = AutoConfig.from_pretrained(model)
    if not on_gpu:  # TRL cannot sync vLLM's CPU build, so both arms then sample with Transformers
        settings = settings | {"use_cpu": True, "bf16": False, "gradient_checkpointing": False}
        settings["use_vllm"] = has_images and arm != "trl"  # but for images, which Volley's decoder there lacks
    elif arm == "trl":  # at its fastest: the engine never sleeps, and has room for the whole batch
        settings = settings | {"use_vllm": True, "vllm_enable_sleep_mode": False, "vllm_gpu_memory_utilization": 0.01}
        fix_trls_engine(config, has_images, kv_gib)
    quiet = {"logging_steps": 1, "report_to": "none", "save_strategy": "no", "disable_tqdm": True}
    parts.setdefault("processing_class", checkpoints.load_processing_class(model, has_images))
    trainer = package.GRPOTrainer(model, reward, package.GRPOConfig(folder, **quiet, **settings), dataset, **parts)
    trainer.remove_callback(PrinterCallback)
    if arm == "trl" and has_images:  # in its favour: it would decode each row's image again for every micro-batch
        read_once = importlib.import_module("trainers.data.repeats").with_each_row_read_once
        trainer.train_dataset = read_once(dataset, trainer.args.steps_per_generation)
    return trainer


def fix_trls_engine(config: Any, has_images: bool, kv_gib: float, **options: Any) -> None:
    """Gives the engine that TRL will start a KV cache of this size, and `options`. TRL has a setting for neither."""
    generation: Any = importlib.import_module("trl.generation.vllm_generation")
    options |= {"kv_cache_memory_bytes": int(kv_gib * 2**30)} | checkpoints.vllm_options(config, has_images)
    generation.LLM = partial(_trls_engine, config.image_token_id if has_images else None, **options)


def train(
    arm: str,
    model: str,
    dataset: Any,
    reward: Any,
    settings: dict[str, Any],
    kv_gib: float,
    lora: dict[str, Any] | None = None,
    warm_ups: int = 0,
    lengths: list[list[int]] | None = None,
    stops_after: int | None = None,
    prepare: Callable[[Any], None] | None = None,
) -> list[dict[str, float]]:
    """What was logged for each step, with its `seconds` and, on a GPU, the `peak_gib` that PyTorch allocated.

    `lengths` are those of each batch's completions. `stops_after` breaks training off after so many steps.
    `prepare` is given the trainer before it trains.
    """
    adapter = importlib.import_module("peft").LoraConfig(target_modules="all-linear", **lora) if lora else None
    recorder = Recorder(stops_after)
    with tempfile.TemporaryDirectory() as folder:
        trainer = build(
            arm, model, dataset, reward, settings, kv_gib, folder, callbacks=[recorder], peft_config=adapter
        )
        if prepare:
            prepare(trainer)
        if lengths:
            set_lengths(trainer, arm, lengths)
        if arm == "trl":
            trainer.training_step = partial(_warm_up_or_train, trainer, warm_ups, trainer.training_step)
            trainer._generate = partial(recorder.timed, trainer._generate)
            trainer._generate_single_turn = partial(_replay_or_sample, trainer, warm_ups, trainer._generate_single_turn)
        trainer.train()
    if sampler := getattr(trainer, "sampler", None):
        print(f"{arm} used the {sampler.stats.decoder} decoder", flush=True)
        sampler.close()
    return [measured | logs for logs, measured in zip(trainer.state.log_history[:-1], recorder.steps, strict=True)]


def set_lengths(trainer: Any, arm: str, batches: list[list[int]]) -> None:
    """Neither trainer takes a limit for each row, so these are added on the way to its engine."""
    if arm != "trl":  # it may make a batch's rows some steps ahead
        make_rows, coming = trainer.vllm_generation.rows, iter(batches)
        trainer.vllm_generation.rows = lambda *args: [
            replace(row, max_tokens=length) for row, length in zip(make_rows(*args), next(coming), strict=True)
        ]
    elif trainer.use_vllm:
        generation = trainer.vllm_generation
        generation.llm = _WithLengths(generation.llm, lambda: batches[trainer.state.global_step])
    else:  # Transformers draws the longest for all
        sample = trainer._generate_single_turn

        def cut(*args: Any) -> tuple[Any, ...]:
            (completions, *rest), lengths = sample(*args), batches[trainer.state.global_step]
            return [ids[:length] for ids, length in zip(completions, lengths, strict=True)], *rest

        trainer._generate_single_turn = cut


class _WithLengths:
    """vLLM's `LLM`, with a limit for each request."""

    def __init__(self, engine: Any, lengths: Callable[[], list[int]]) -> None:
        self._engine, self._lengths = engine, lengths

    def __getattr__(self, name: str) -> Any:
        return getattr(self._engine, name)

    def generate(self, prompts: list[Any], sampling_params: Any, **options: Any) -> Any:
        params = [sampling_params.clone() for _ in prompts]
        for own, length in zip(params, self._lengths(), strict=True):
            own.max_tokens = length
        return self._engine.generate(prompts, sampling_params=params, **options)


def _trls_engine(image_token: int | None, **options: Any) -> Any:
    """One for all the trainers of a process, which have one model. Each syncs its own weights to it."""
    if "engine" not in _kept:
        from rollout.backends.vllm.internals import own_classes_for_engine

        with own_classes_for_engine([]):  # or the next trainer would load vLLM's config class for Qwen3.5
            _kept["engine"] = engine = importlib.import_module("vllm").LLM(**options)
        if image_token is not None:
            engine.generate = partial(_with_placeholders, engine.generate, image_token)
    return _kept["engine"]


def _with_placeholders(generate: Callable[..., Any], image_token: int, prompts: list[Any], **options: Any) -> Any:
    """TRL passes an image's whole run of tokens, to which vLLM 0.26 would add another."""
    ids = (checkpoints.with_one_placeholder(prompt["prompt_token_ids"], image_token) for prompt in prompts)
    return generate([one | {"prompt_token_ids": own} for one, own in zip(prompts, ids, strict=True)], **options)


def _replay_or_sample(trainer: Any, warm_ups: int, sample: Callable[..., Any], *args: Any) -> Any:
    """Once the engine is warm, a warm-up step needs only completions of the right length."""
    if trainer.state.global_step >= warm_ups or "completions" not in _kept:
        _kept["completions"] = sample(*args)
    return _kept["completions"]


def _warm_up_or_train(trainer: Any, warm_ups: int, training_step: Callable[..., Any], *args: Any) -> Any:
    """A warm-up step of TRL's runs only its first and last micro-batch."""
    is_first = trainer._step % trainer.args.gradient_accumulation_steps == 0
    if trainer.state.global_step >= warm_ups or is_first or trainer.accelerator.sync_gradients:
        return training_step(*args)
    trainer._step += 1
    return torch.zeros((), device=trainer.args.device)


class Recorder(TrainerCallback):
    """A step runs from the end of the one before, so that data loading and logging count. Evaluation does not."""

    def __init__(self, stops_after: int | None = None) -> None:
        self.steps: list[dict[str, float]] = []
        self._stops_after = stops_after
        self._began = self._generating = 0.0

    def timed(self, generate: Callable[..., Any], *args: Any) -> Any:
        """For TRL, which logs no time for its update."""
        began = time.perf_counter()
        output = generate(*args)
        self._generating += time.perf_counter() - began
        return output

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        self._began = time.perf_counter()

    on_evaluate = on_train_begin

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        control.should_training_stop |= state.global_step == self._stops_after
        step = memory_of_step()
        began, self._began = self._began, time.perf_counter()
        seconds, generating, self._generating = self._began - began, self._generating, 0.0
        self.steps.append(step | {"seconds": seconds, "step/update_seconds": seconds - generating})


def memory_of_step() -> dict[str, float]:
    """Call it as a step ends. It waits for the GPU, and is empty without one."""
    if not torch.cuda.is_available():
        return {}
    torch.cuda.synchronize()
    peak, resting = torch.cuda.max_memory_allocated(), torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    return {"peak_gib": peak / 2**30, "resting_gib": resting / 2**30}  # the second is weights, optimizer and engine
