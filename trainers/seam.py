"""The object that stands where TRL keeps its vLLM backend."""

from contextlib import nullcontext
from types import SimpleNamespace
from typing import Any

import numpy as np

from rollout import RolloutSampler, Sampling
from rollout.completion import Stats
from rollout.support import Support
from trainers.scoring import RowSupports


class SamplerGeneration:
    """Answers the calls that TRL makes on `trainer.vllm_generation`."""

    def __init__(self, sampler: RolloutSampler, sampling: Sampling, keeps_support: bool) -> None:
        self.sampler, self.sampling, self._keeps_support = sampler, sampling, keeps_support
        self.llm = _NoEngine(sampler.max_model_len)
        self.supports: dict[str, RowSupports] = {}
        """Of the latest batch of each mode: evaluation can come between two uses of one training batch."""
        self.begin_batch()

    def begin_batch(self) -> None:
        self.calls: list[Stats] = []
        self._drawn: list[Support] = []

    def sync_weights(self) -> None:
        self.sampler.sync_weights()

    def generate(self, prompts: list[list[int]], images: Any, num_generations: int, profiler: Any = None) -> tuple:
        """The rows are already repeated, so `num_generations` is not needed: the sampler finds the groups."""
        with profiler or nullcontext():
            completions = self.sampler.generate(prompts, self.sampling)
        self.calls.append(self.sampler.stats)
        # TRL splices candidate sets across tool turns. It gets a number for each draw, not the set itself.
        draw_numbers = []
        count = sum(map(len, self._drawn))
        for completion in completions:
            if self._keeps_support and isinstance(completion.support, Support):
                self._drawn.append(completion.support)
                draw_numbers.append(list(range(count, count := count + len(completion.support))))
        logprobs = [[(logprob,) for logprob in completion.logprobs] for completion in completions]
        return prompts, [completion.token_ids for completion in completions], logprobs, None, draw_numbers or None

    def end_batch(self, mode: str, draw_numbers: list[list[Any]] | None) -> list[list[list[int]]] | None:
        """Keep the batch's supports, and return a `sampling_mask` that holds only each row's number.

        TRL carries that through its shuffling and slicing, and so tells the scorer which rows it has.
        """
        if draw_numbers is None:
            return None
        rows = [np.array([draw if isinstance(draw, int) else -1 for draw in row]) for row in draw_numbers]
        self.supports[mode] = RowSupports(Support.join(self._drawn), rows)
        self._drawn = []
        return [[[row]] for row in range(len(rows))]


class _NoEngine:
    """TRL's tool loop reads the context length here. The engine itself may be asleep or stale, so it is not given."""

    def __init__(self, max_model_len: int) -> None:
        self.llm_engine = SimpleNamespace(model_config=SimpleNamespace(max_model_len=max_model_len))

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(f"`vllm_generation.llm.{name}` is not available. Call `trainer.sampler.generate` instead.")
