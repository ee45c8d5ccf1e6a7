"""The sampler as a trainer holds it, and the object that stands where TRL keeps its vLLM backend."""

from collections.abc import Sequence
from contextlib import nullcontext
from types import SimpleNamespace
from typing import Any, NamedTuple

from rollout import Completion, Constraint, Prompt, RolloutConfig, RolloutError, RolloutSampler, Sampling
from rollout.completion import Stats
from trainers.scoring import RowSupports


class Call(NamedTuple):
    sampling: Sampling
    completions: list[Completion]
    stats: Stats


class TrainerSampler(RolloutSampler):
    """Samples with the trainer's settings by default, and remembers the calls of the batch being made."""

    def __init__(self, model: Any, processing_class: Any, config: RolloutConfig, sampling: Sampling) -> None:
        super().__init__(model, processing_class, config)
        self._sampling = sampling
        self._batch: list[Call] | None = None
        self._is_stale = False

    def generate(self, prompts: Sequence[Any], sampling: Sampling | None = None, *, n: int = 1) -> list[Completion]:
        sampling = sampling or self._sampling
        if self._batch is None:  # a callback, say: TRL has not synced for it
            self._catch_up()
        completions = super().generate(prompts, sampling, n=n)
        if self._batch is not None:
            self._batch.append(Call(sampling, completions, self.stats))
            for completion in completions if sampling.stop or sampling.stop_token_ids else ():
                if completion.finish_reason == "stop":
                    completion.token_ids[-1] = _LastToken(completion.token_ids[-1])
        return completions

    def sync_weights(self) -> None:
        super().sync_weights()
        self._is_stale = False

    def _catch_up(self) -> None:
        if not self._policy.is_sharded:
            self.sync_weights()
        elif self._is_stale and self._backend.has_weights:  # a sync would hang if only this rank made the call
            raise RolloutError(
                "The sharded policy has changed since the last sync. "
                "Call `trainer.sampler.sync_weights()` on every rank first."
            )


class SamplerGeneration:
    """Answers the calls that TRL makes on `trainer.vllm_generation`."""

    def __init__(self, sampler: TrainerSampler) -> None:
        self._sampler, self.llm = sampler, _NoEngine(sampler.max_model_len)
        self.sync_weights = sampler.sync_weights
        self.constraints: list[Constraint | None] = []
        """Of the rows of the batch being made, as dataset columns do not reach `generate`."""
        self.supports: dict[str, RowSupports] = {}
        """Of the latest batch of each mode: evaluation can come between two uses of one training batch."""

    def generate(self, prompts: list[list[int]], images: Any, num_generations: int, profiler: Any = None) -> tuple:
        """The rows are already repeated, so `num_generations` is not needed: the sampler finds the groups."""
        nothing = [None] * len(prompts)
        settings = zip(prompts, images or nothing, self.constraints or nothing, self._limits(prompts), strict=True)
        rows = [
            Prompt(ids, images=pictures, constraint=own, max_tokens=limit) for ids, pictures, own, limit in settings
        ]
        with profiler or nullcontext():
            completions = self._sampler.generate(rows)
        token_ids = [completion.token_ids[:] for completion in completions]
        return prompts, token_ids, [list(zip(completion.logprobs)) for completion in completions], None, None

    def _limits(self, prompts: list[list[int]]) -> list[int]:
        """In a tool turn, what is left of each row's budget. TRL would ask for all of it again, and cut the excess."""
        first_turn = self._sampler._batch[0].completions if self._sampler._batch else []
        starts = sorted(map(list, {tuple(c.prompt_token_ids) for c in first_turn}), key=len, reverse=True)
        spent = (next((len(ids) - len(start) for start in starts if ids[: len(start)] == start), 0) for ids in prompts)
        return [max(1, self._sampler._sampling.max_tokens - tokens) for tokens in spent]


class _LastToken(int):
    """A stop token, or a token that completed a stop string."""


class StopStringEnd:
    """Among a trainer's end-of-sequence ids, this matches any `_LastToken`.

    TRL counts a completion as truncated unless its last token is in that list, in its metrics and in its mask.
    """

    def __eq__(self, token: object) -> bool:
        return isinstance(token, _LastToken | StopStringEnd)

    def __hash__(self) -> int:
        return 0


class _NoEngine:
    """TRL's tool loop reads the context length here. The engine itself may be asleep or stale, so it is not given."""

    def __init__(self, max_model_len: int) -> None:
        self.llm_engine = SimpleNamespace(model_config=SimpleNamespace(max_model_len=max_model_len))

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(f"`vllm_generation.llm.{name}` is not available. Call `trainer.sampler.generate` instead.")
