"""Sampling and scoring exactly as training does, with the same tools, environments and rewards, but no update."""

import math
from collections.abc import Iterable, Iterator
from contextlib import nullcontext
from copy import deepcopy
from itertools import islice
from typing import Any

from recipes.run.functions import numbered
from recipes.run.scores import Sample
from trainers import GRPOTrainer
from trainers.compat.phases import Phases
from trainers.compat.rewards import has_ended
from trainers.generation.several_rows import without_folds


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
        scored = Phases(self).sample_and_score(inputs)
        names, weights, samples = numbered(self.reward_func_names), self.reward_weights.tolist(), list[Sample]()
        columns = (
            scored.inputs,
            scored.prompts,
            scored.generated.completions,
            without_folds(scored.generated.completion_ids),
        )
        for row, prompt, completion, ids, own in zip(*columns, scored.rewards.tolist(), strict=True):
            weighted = [score * weight for score, weight in zip(own, weights, strict=True) if not math.isnan(score)]
            samples.append({
                "prompt": prompt,
                "completion": completion,
                "reward": sum(weighted) if weighted else None,
                "rewards": {name: None if math.isnan(score) else score for name, score in zip(names, own, strict=True)},
                "length": len(ids),
                "cut_off": not has_ended(self, ids),
                "columns": {name: value for name, value in row.items() if name != "prompt"},
            })  # fmt: skip
        return samples
