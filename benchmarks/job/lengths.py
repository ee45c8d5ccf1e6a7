"""Giving each completion its own length. Neither trainer takes a limit for a row, so it is added on the way."""

import itertools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from benchmarks.common.workloads import WORKLOADS, Workload
from benchmarks.job.jobs import Job, Run


def lengths(job: Job) -> list[int]:
    """Returns the length of each row's completion. Every step has the same ones."""
    if not job.median:
        return [job.tokens] * job.rows
    tail = Workload(job.prompt_tokens, job.median, WORKLOADS["reasoning"].sigma, job.tokens, groups=job.prompts)
    drawn = tail.lengths
    return [drawn[row % len(drawn)] for row in range(job.rows)]


def set_lengths(trainer: Any, run: Run) -> None:
    timed = lengths(run.job)
    # A long tail meets all the same batch sizes if each row is an eighth as long. Stale rows last into later steps.
    warm_up = timed if run.staleness else [-(-length // 8) for length in timed]
    coming = itertools.chain([warm_up] * run.warm_ups, itertools.repeat(timed)).__next__
    if run.is_volley:
        make_rows = trainer.vllm_generation.rows
        trainer.vllm_generation.rows = lambda *args: [
            replace(row, max_tokens=length) for row, length in zip(make_rows(*args), coming(), strict=True)
        ]
    elif trainer.use_vllm:
        trainer.vllm_generation.llm = _WithLengths(trainer.vllm_generation.llm, coming)
    else:  # Transformers draws the longest for all
        sample = trainer._generate_single_turn

        def cut(*args: Any) -> tuple[Any, ...]:
            completions, *rest = sample(*args)
            return [ids[:length] for ids, length in zip(completions, coming(), strict=True)], *rest

        trainer._generate_single_turn = cut


class _WithLengths:
    """vLLM's `LLM`, with a limit for each request."""

    def __init__(self, engine: Any, coming: Callable[[], list[int]]) -> None:
        self._engine, self._coming = engine, coming

    def __getattr__(self, name: str) -> Any:
        return getattr(self._engine, name)

    def generate(self, prompts: list[Any], sampling_params: Any, **options: Any) -> Any:
        params = [sampling_params.clone() for _ in prompts]
        for own, length in zip(params, self._coming(), strict=True):
            own.max_tokens = length
        return self._engine.generate(prompts, sampling_params=params, **options)
