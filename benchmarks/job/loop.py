"""The job with no trainer: the `update` of `recipes/loop.py`, between a sampler's call and its sync."""

import itertools

import torch

from benchmarks.job import data, script
from benchmarks.job.clock import Clock
from benchmarks.job.jobs import Run
from benchmarks.job.lengths import lengths
from recipes.loop import update
from rollout import Prompt, RolloutConfig, RolloutSampler, Sampling
from trainers import PackedScorer


def train(run: Run, clock: Clock, checkpoint: str) -> None:
    """The weights and the optimizer are those that a trainer would have."""
    job, budget = run.job, run.memory_budget
    clock.start()
    model, tokenizer = script.load(job, checkpoint)
    clock.model_loaded()

    optimizer = torch.optim.AdamW(model.parameters(), 1e-6, weight_decay=0, fused=True)
    scorer = PackedScorer(model, autocast=torch.bfloat16 if script.ON_GPU else None, memory_budget=budget)
    texts = (row["prompt"] for row in data.dataset(job, tokenizer, run.batches))
    with RolloutSampler(model, tokenizer, RolloutConfig(max_model_len=job.max_length, memory_budget=budget)) as sampler:
        while not clock.has_ended:
            rows = [text for text in itertools.islice(texts, job.prompts) for _ in range(job.group)]
            prompts = [Prompt(text, max_tokens=length) for text, length in zip(rows, lengths(job), strict=True)]
            completions = sampler.generate(prompts, Sampling(ignore_eos=True))
            clock.rollout_ended()
            rewards = torch.tensor(data.rewards(job.rows), device=script.DEVICE).view(-1, job.group)
            update(scorer, optimizer, completions, rewards)
            sampler.sync_weights()
            clock.step_ended({"completions/mean_length": sampler.stats.completion_tokens / job.rows})
        clock.report(decoder=sampler.stats.decoder)
