"""What each rank of `benchmarks.scaling` runs."""

import gc
import json
import random
import sys
import time
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from accelerate import PartialState
from accelerate.utils import gather_object
from datasets import Dataset
from peft import LoraConfig
from transformers import PrinterCallback, TrainerCallback

from benchmarks.common.launching import ON_GPU, device_settings, join_ranks
from benchmarks.common.workloads import GROUP_SIZE, WORDS, WORKLOADS
from rollout import Prompt
from rollout.model.policy import Policy
from trainers import GRPOConfig, GRPOTrainer


def collectives() -> int:
    """How many this rank has made so far, in all its process groups."""
    groups: list[Any] = [group for group in dist.distributed_c10d._world.pg_map if group.size() > 1]
    return sum(group._get_sequence_number_for_group() for group in groups)


class Recorder(TrainerCallback):
    """A step runs from the end of the one before, so that data loading and logging count."""

    def __init__(self) -> None:
        self.ends: list[tuple[float, int]] = []

    def on_step_end(self, *_: Any, **__: Any) -> None:
        if ON_GPU:
            torch.cuda.synchronize()
        self.ends.append((time.perf_counter(), collectives()))


def prompts(lengths: list[int], seed: int) -> list[dict[str, Any]]:
    rng = random.Random(seed)
    places = rng.sample(range(len(lengths)), len(lengths))
    return [
        {"prompt": " ".join(rng.choices(WORDS, k=length)), "flat": place % 2 == 0}
        for length, place in zip(lengths, places, strict=True)
    ]


def reward(flat: list[bool], **_: Any) -> list[float]:
    return [0.0 if is_flat else float(row % 2) for row, is_flat in enumerate(flat)]


def measure(folder: str, model: str, workload: str, lora: int, micro_batch: int, steps: int) -> dict[str, Any]:
    ranks, work = PartialState().num_processes, WORKLOADS[workload]
    batch, rows = replace(work, groups=work.groups * ranks).batch(0, 100), work.groups * GROUP_SIZE

    def rollout(texts: list[str], trainer: Any) -> dict[str, Any]:
        lengths = batch.lengths[trainer.args.process_index * rows :][:rows]
        drawn = trainer.sampler.generate([Prompt(text, max_tokens=n) for text, n in zip(texts, lengths, strict=True)])
        names = {"prompt_ids": "prompt_token_ids", "completion_ids": "token_ids", "logprobs": "logprobs"}
        return {key: [getattr(completion, name) for completion in drawn] for key, name in names.items()}

    config = GRPOConfig(
        folder, max_steps=steps + 1, shuffle_dataset=False, num_generations=GROUP_SIZE, optim="adamw_torch",
        per_device_train_batch_size=micro_batch, gradient_accumulation_steps=rows // micro_batch,
        max_completion_length=work.max_completion, use_vllm=True,
        vllm_max_model_length=work.max_length, generation_kwargs={"ignore_eos": True, "stop_token_ids": []},
        model_init_kwargs={"dtype": "auto" if ON_GPU else "float32"},
        logging_steps=1, report_to="none", save_strategy="no", disable_tqdm=True, **device_settings(),
    )  # fmt: skip
    sizes = [len(prompt) for prompt in batch.prompts[::GROUP_SIZE]]
    dataset = Dataset.from_list([row for step in range(steps + 1) for row in prompts(sizes, step)])
    adapter, recorder = LoraConfig(r=lora, target_modules="all-linear") if lora else None, Recorder()
    trainer = GRPOTrainer(
        model, reward, config, dataset, callbacks=[recorder], peft_config=adapter, rollout_func=rollout
    )
    trainer.remove_callback(PrinterCallback)
    assert trainer.sampler
    with trainer.sampler as sampler:
        trainer.train()  # which stops if an engine does not hold the policy
        before = collectives()
        sampler.sync_weights()
        in_a_sync = collectives() - before
    check_trained_as_one(trainer)
    timed = []
    for step, logs in enumerate(trainer.state.log_history[1:-1]):
        (began, before), (ended, after) = recorder.ends[step : step + 2]
        kept = {key: round(value, 4) for key, value in logs.items() if key.startswith(("step/", "rollout/logprob_gap"))}
        timed.append(kept | {"seconds": round(ended - began, 3), "collectives": after - before})
    return {"lora": lora, "tokens": sum(batch.lengths), "sync_collectives": in_a_sync, "steps": timed}


def check_trained_as_one(trainer: Any) -> None:
    if not all(0 < logs["grad_norm"] < torch.inf for logs in trainer.state.log_history[:-1]):
        raise RuntimeError("A step's gradient was zero or not finite.")
    if not Policy(trainer.model).is_sharded:  # else each weight exists once
        sums = tuple(weight.detach().double().sum().item() for weight in trainer.model.parameters())
        if len(set(gather_object([sums]))) > 1:
            raise RuntimeError("The ranks have ended with different weights.")


def main(folder: str, job: dict[str, Any]) -> None:
    join_ranks()
    cases = []
    for lora in job.pop("lora"):
        cases.append(measure(folder, lora=lora, **job))
        gc.collect()
    if PartialState().is_main_process:
        Path(folder, "cases.json").write_text(json.dumps(cases))


if __name__ == "__main__":
    main(sys.argv[1], json.loads(sys.argv[2]))
