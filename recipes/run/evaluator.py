"""Sampling and scoring exactly as training does, with the same tools, environments and rewards, but no update."""

import math
from collections.abc import Iterable, Iterator
from contextlib import nullcontext
from copy import deepcopy
from itertools import islice
from typing import Any

from recipes.run.scores import Sample
from trainers import GRPOTrainer
from trainers.compat.trl import SCORER
from trainers.replacing import replaced


class _Scored(Exception):
    """Ends TRL's making of a batch, once the rewards are known."""


def numbered(names: list[str]) -> list[str]:
    """Tells rewards apart, as two files may each have a function of one name."""
    return [f"{name}#{at}" if names.count(name) > 1 else name for at, name in enumerate(names, 1)]


class Evaluator(GRPOTrainer):
    def sample_groups(self, rows: Iterable[dict[str, Any]], size: int) -> Iterator[list[Sample]]:
        """`size` samples for each row, in order. A batch has as many as one of training would."""
        self.model.eval()
        self.num_generations_eval, rows = size, iter(rows)
        per_batch = max(self.args.generation_batch_size, self.args.per_device_eval_batch_size, size) // size
        with self.sampler.awake() if self.sampler else nullcontext():
            while batch := list(islice(rows, per_batch)):
                samples = self._sample([deepcopy(row) for row in batch for _ in range(size)])
                yield from (samples[at : at + size] for at in range(0, len(samples), size))

    def _describe_update(self) -> str:
        return ""

    def _sample(self, inputs: list[dict[str, Any]]) -> list[Sample]:
        stand_ins = {"_calculate_rewards": self._score, SCORER: lambda *_, **__: (None,) * 3}  # no logprobs are needed
        try:
            with replaced(self.__dict__, **stand_ins):
                self._generate_and_score_completions(inputs)
        except _Scored as scored:
            self._pending_extra_logs.clear()
            return scored.args[0]
        raise AssertionError("TRL made a batch without rewards.")

    def _score(self, inputs: Any, prompts: Any, completions: Any, completion_ids_list: Any) -> Any:
        scores = super()._calculate_rewards(inputs, prompts, completions, completion_ids_list).tolist()
        names = numbered(self.reward_func_names)
        ends, weights, samples = [*self.eos_token_ids, self._tokenizer.pad_token_id], self.reward_weights.tolist(), []
        for row, prompt, completion, ids, own in zip(
            inputs, prompts, completions, completion_ids_list, scores, strict=True
        ):
            weighted = [score * weight for score, weight in zip(own, weights, strict=True) if not math.isnan(score)]
            samples.append({
                "prompt": prompt,
                "completion": completion,
                "reward": sum(weighted) if weighted else None,
                "rewards": {name: None if math.isnan(score) else score for name, score in zip(names, own, strict=True)},
                "length": len(ids),
                "cut_off": ids[-1] not in ends,
                "columns": {name: value for name, value in row.items() if name != "prompt"},
            })  # fmt: skip
        raise _Scored(samples)
