"""Timing the steps of `recipes/loop.py`: its `update`, between a sampler's call and its sync, with no trainer."""

import time
from collections.abc import Callable
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks.common.step_runs import memory_of_step
from benchmarks.common.workloads import GROUP_SIZE, Workload
from recipes.loop import update
from rollout import Prompt, RolloutConfig, RolloutSampler, Sampling
from trainers import PackedScorer

Rows = list[dict[str, Any]]


def train(
    name: str, batches: list[tuple[Workload, Rows]], reward: Callable[..., list[float]], memory_budget: str
) -> list[dict[str, float]]:
    """Returns the figures of each step, under the names that a trainer logs. Weights and optimizer are a trainer's."""
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = AutoModelForCausalLM.from_pretrained(name, dtype="auto").to(device)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-6, weight_decay=0, fused=True)
    scorer = PackedScorer(model, autocast=torch.bfloat16 if device == "cuda" else None, memory_budget=memory_budget)
    config = RolloutConfig(max_model_len=max(work.max_length for work, _ in batches), memory_budget=memory_budget)
    steps = []
    with RolloutSampler(model, AutoTokenizer.from_pretrained(name), config) as sampler:
        for work, rows in batches:
            began, rows = time.perf_counter(), [row for row in rows for _ in range(GROUP_SIZE)]
            prompts = [Prompt(row["prompt"], max_tokens=size) for row, size in zip(rows, work.lengths, strict=True)]
            completions = sampler.generate(prompts, Sampling(ignore_eos=True))
            sampled = time.perf_counter()
            rewards = torch.tensor(reward([row["flat"] for row in rows]), device=device).view(-1, GROUP_SIZE)
            update(scorer, optimizer, completions, rewards)
            memory, updated = memory_of_step(), time.perf_counter()
            sampler.sync_weights()
            length = sum(len(one.token_ids) for one in completions) / len(completions)
            seconds = {"seconds": time.perf_counter() - began, "step/update_seconds": updated - sampled}
            steps.append(memory | seconds | {"completions/mean_length": length})
        print(f"The loop used the {sampler.stats.decoder} decoder. {scorer.budget.describe()}", flush=True)
    return steps
