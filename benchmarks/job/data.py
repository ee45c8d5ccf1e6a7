"""A job's prompts, rewards and lengths."""

import random
from collections.abc import Callable
from typing import Any

from datasets import Dataset

from benchmarks.common.workloads import WORDS, WORKLOADS, Workload, warm_up_lengths
from benchmarks.job.jobs import Job, Run


def dataset(job: Job, processor: Any, steps: int) -> Dataset:
    """Returns different prompts for every step, so that no cache helps."""
    rng, tokenizer = random.Random(0), getattr(processor, "tokenizer", processor)
    images = Workload(job.prompt_tokens, job.tokens, image_tokens=job.image_tokens)
    rows: list[dict[str, Any]] = []
    for _ in range(job.prompts * steps):
        text = tokenizer.decode(_words(tokenizer, job.prompt_tokens, rng))
        if image := images.image(rng):
            rows.append({"prompt": [{"role": "user", "content": text}], "image": image})
        else:
            rows.append({"prompt": text})
    return Dataset.from_list(rows)


def rewards(rows: int) -> list[float]:
    """No reward is its group's mean, so no trainer can skip a row."""
    return [float(row % 2) for row in range(rows)]


def lengths(job: Job) -> list[int]:
    """Returns the length of each row's completion. Every step has the same ones."""
    if not job.median:
        return [job.tokens] * job.rows
    tail = Workload(job.prompt_tokens, job.median, WORKLOADS["reasoning"].sigma, job.tokens, groups=job.prompts)
    drawn = tail.lengths
    return [drawn[row % len(drawn)] for row in range(job.rows)]


def lengths_by_step(run: Run) -> list[list[int]]:
    timed = lengths(run.job)
    warm_up = warm_up_lengths(timed) if run.job.median else timed
    return [warm_up] * run.warm_ups + [timed] * (run.steps + run.profiles)


def volleys_rollout_func(run: Run) -> Callable[[list[str], Any], dict[str, Any]]:
    """Returns a `rollout_func` that gives each row its length, and samples only the last `job.drawn` tokens if set."""
    from rollout import Prompt

    job, rng, limits = run.job, random.Random(1), lengths_by_step(run)

    def rollout(prompts: list[str], trainer: Any) -> dict[str, Any]:
        tokenizer = getattr(trainer.processing_class, "tokenizer", trainer.processing_class)
        prompt_ids = tokenizer(prompts)["input_ids"]
        starts = [_words(tokenizer, job.tokens - job.drawn, rng) if job.drawn else [] for _ in prompts]
        rows = zip(prompt_ids, starts, limits[trainer.state.global_step], strict=True)
        ends = trainer.sampler.generate(
            [Prompt(ids + start, max_tokens=job.drawn or limit) for ids, start, limit in rows]
        )
        return {
            "prompt_ids": prompt_ids,
            "completion_ids": [start + end.token_ids for start, end in zip(starts, ends, strict=True)],
            "logprobs": [[0.0] * len(start) + end.logprobs for start, end in zip(starts, ends, strict=True)],
        }

    return rollout


def _words(tokenizer: Any, tokens: int, rng: random.Random) -> list[int]:
    text = " ".join(rng.choices(WORDS, k=tokens))
    return tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"][:tokens]
