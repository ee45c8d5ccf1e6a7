"""The update of a trainer whose loss and passes stay wholly TRL's, as distillation's do."""

import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from rollout.model.policy import Policy
from trainers.compat.batches import MicroBatch
from trainers.generation.sampling_masks import SamplingMasks
from trainers.packed.budget import Budget, Lengths
from trainers.packed.compiler import Compiler
from trainers.setup.memory import pass_settings


class TrlUpdate:
    """It has what the trainer's hooks call, and changes nothing. `Update` says what each method is for."""

    def __init__(self, trainer: Any, lengths: Lengths, masks: SamplingMasks) -> None:
        self._held, self._lengths, self._masks = weakref.ref(trainer), lengths, masks
        self._settings = pass_settings(trainer.args, trainer.accelerator.state)

    @property
    def budget(self) -> Budget:
        return Budget(
            self._settings, Policy(self._trainer.model), self._lengths, "padded", Compiler("its layers", False)
        )

    def describe(self) -> str:
        return "The update is TRL's own."

    def fit_memory(self) -> None:
        pass

    def stepping(self, model: Any) -> AbstractContextManager[None]:
        return nullcontext()

    def before_batch(self) -> None:
        pass

    def release(self) -> None:
        pass

    def clear(self) -> None:
        pass

    def after_batch(self, batch: MicroBatch) -> None:
        pass

    def plan(self, batches: list[MicroBatch]) -> None:
        pass

    def loss(self, model: Any, batch: MicroBatch, loss_of: Callable[[MicroBatch], Any]) -> Any:
        return loss_of(batch)

    def score(self, trl_score: Callable[..., Any], model: Any, *args: Any, **kwargs: Any) -> Any:
        return trl_score(model, *args, **kwargs)

    @property
    def _trainer(self) -> Any:
        return self._held()
