"""`DistillationConfig` and `DistillationTrainer`. Saved configs name this module, so they stay in it."""

from dataclasses import dataclass
from functools import wraps
from typing import Any

import trl

from rollout.memory.needs import TrainingNeeds
from rollout.model.policy import Policy
from trainers.base import BaseTrainer
from trainers.compat.trl import with_groups
from trainers.config import SamplerArguments
from trainers.packed.budget import Budget, Lengths
from trainers.packed.compiler import Compiler
from trainers.setup.memory import with_teachers


@dataclass
class DistillationConfig(SamplerArguments, trl.DistillationConfig):
    """TRL's arguments, each with its meaning, and ours."""

    _VALID_DICT_FIELDS = [*trl.DistillationConfig._VALID_DICT_FIELDS, "engine_kwargs"]  # noqa: RUF012


class DistillationTrainer(BaseTrainer, trl.DistillationTrainer):
    """TRL's trainer, with the same arguments. It also takes a plain `trl.DistillationConfig`."""

    _config_class = DistillationConfig

    @wraps(trl.DistillationTrainer.__init__, assigned=())  # type: ignore[misc]
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)

    def _prepare_update(self, policy: Policy, lengths: Lengths) -> None:
        eager = Compiler("its layers", False)
        self._budget = Budget(with_groups(self.args), policy, lengths, "padded", eager, self.accelerator.state)

    def _describe_update(self) -> str:
        return "The update is TRL's own."

    def _training_needs(self) -> TrainingNeeds:
        teachers = list(self.teacher_models.values())
        return with_teachers(self._needs_with(teachers, self._budget), self.args, teachers, self._budget.lengths)

    def _check_and_record(self, output: Any) -> Any:
        self._check(self.vllm_generation.draws)
        return output
