"""What a trainer learns of its prompts before the first step: which fit the context, and how long they are."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

from datasets import Dataset, IterableDataset

from rollout.model.policy import Policy
from rollout.model.rotary import fixed_frequencies, longrope_switch
from trainers.compat.phases import longest_row
from trainers.compat.tools import tools_by_environment
from trainers.packed.budget import Lengths
from trainers.setup.memory import measure_lengths, stream_lengths
from trainers.setup.overlong import PromptLimit, model_context

_NAMES = {"train": "the training data", "eval": "the evaluation data"}
_USUAL_CONTEXT = 1 << 15


class Prompts:
    def __init__(self, trainer: Any, has_sampler: bool, first_row: dict[str, Any]) -> None:
        """Fits the trainer's datasets to the context. `first_row` is that of a stream."""
        args, policy, asked = trainer.args, Policy(trainer.model), trainer.args.vllm_max_model_length
        if trainer.agent_func and "prompt" not in (first_row or trainer.train_dataset[0]):
            raise ValueError("The data has no `prompt` column. TRL needs one, even for an agent that does not read it.")
        self._limits: dict[str, list[PromptLimit]] = {"train": [], "eval": []}
        self.context: int | None = None
        self.fit_datasets(
            trainer, policy.context_length(asked) if has_sampler else asked or model_context(policy.config)
        )
        data, processor, context = trainer.train_dataset, trainer.processing_class, self.context or _USUAL_CONTEXT
        if isinstance(data, IterableDataset):
            self.lengths: Lengths = stream_lengths(args, first_row, processor, context)
        else:
            self.lengths = measure_lengths(args, data or [], processor, context)
        if trainer.agent_func and asked:  # `max_completion_length` limits only one of an agent's replies
            room = context - self.lengths.longest_prompt
            self.lengths = self.lengths._replace(completion=max(self.lengths.completion, room))
        self.long_factors: bool | None = False if has_sampler else None
        """Which of LongRoPE's factors the model keeps to. None where TRL generates, whose rows may pass the context."""
        self.rotary_note: str | None = None
        self._switch = longrope_switch(policy.config) if has_sampler else None
        if self._switch:
            self._choose_factors(trainer, self._switch, context)

    def fit_datasets(self, trainer: Any, context: int | None) -> None:
        if context != self.context:
            self.context = context
            trainer.train_dataset = self.fit(trainer, trainer.train_dataset, "train")
            trainer.eval_dataset = self.fit(trainer, trainer.eval_dataset, "eval")

    def fit(self, trainer: Any, data: Any, mode: str) -> Any:
        """Returns `data` under the trainer's `overlong_prompts`."""
        if not self.context or getattr(trainer, "rollout_func", None):  # which makes its own token ids
            return data
        limit = _limit(trainer, self.context)
        data = limit.apply(data, _NAMES[mode])
        if limit.streams:
            self._limits[mode].append(limit)
        return data

    def report_dropped(self, mode: str) -> None:
        for limit in self._limits[mode]:
            limit.report_streams()

    def fixed_rotary(self, trainer: Any) -> AbstractContextManager[None]:
        """Inside, a token is scored with the rotary frequencies that it was drawn with."""
        if self.long_factors is None:
            return nullcontext()
        models = trainer.model, getattr(trainer, "ref_model", None)
        return fixed_frequencies((model for model in models if model is not None), self.long_factors)

    def check_rotary(self, generated: Any) -> None:
        """Raises if a row that TRL's `_generate` has returned is too long for the factors that the model keeps to."""
        if not self._switch or self.long_factors:
            return
        if (longest := longest_row(generated)) > self._switch:
            raise ValueError(
                f"A row has {longest} tokens, but the model keeps to LongRoPE's short factors, which end at "
                f"{self._switch}. Give the constructor every dataset that you evaluate on. If your rows come from a "
                "stream, an environment or a `rollout_func`, set `vllm_max_model_length` to their greatest length."
            )

    def _choose_factors(self, trainer: Any, switch: int, context: int) -> None:
        prompt = _limit(trainer, switch).longest({"train": trainer.train_dataset, "eval": trainer.eval_dataset})
        if not isinstance(trainer.train_dataset, Dataset):
            prompt = max(prompt, self.lengths.longest_prompt)
        makes_own_prompts = getattr(trainer, "rollout_func", None) or getattr(trainer, "environment_factories", None)
        if makes_own_prompts or not isinstance(trainer.train_dataset, Dataset):
            prompt = max(prompt, trainer.args.vllm_max_model_length or 0)
        longest = min(prompt + self.lengths.completion, context)
        self.long_factors = longest > switch
        kind = "long" if self.long_factors else "short"
        self.rotary_note = (
            f"LongRoPE keeps to its {kind} factors: rows may reach {longest} tokens, and it switches at {switch}."
        )


def _limit(trainer: Any, context: int) -> PromptLimit:
    template = {"tools": tools_by_environment(trainer), "chat_template": getattr(trainer, "chat_template", None)}
    return PromptLimit(trainer.args, trainer.processing_class, context, template)
