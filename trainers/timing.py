"""Logging where each optimizer step's time went."""

import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from transformers import TrainerCallback

from trainers.base import MixinBase


class TimingMixin(MixinBase):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._clock = _StepClock(self._metrics["train"])
        self.add_callback(self._clock)

    def _generate(self, prompts: list[Any]) -> Any:
        with self._clock.timing("rollout"):
            return super()._generate(prompts)

    def _calculate_rewards(self, *args: Any, **kwargs: Any) -> Any:
        with self._clock.timing("reward"):
            return super()._calculate_rewards(*args, **kwargs)


class _StepClock(TrainerCallback):
    """Evaluation runs between two steps, so what it adds is cleared before it could be logged."""

    def __init__(self, metrics: dict[str, list[float]]) -> None:
        self._metrics = metrics
        self._seconds: dict[str, float] = defaultdict(float)
        self._began = self._synced = 0.0

    @contextmanager
    def timing(self, phase: str) -> Iterator[None]:
        began = _now()
        yield
        self._seconds[phase] += _now() - began

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        self._seconds.clear()
        self._began, self._synced = _now(), self._sync_seconds()

    def on_step_end(self, *_: Any, **__: Any) -> None:
        sync, rollout, reward = self._sync_seconds() - self._synced, self._seconds["rollout"], self._seconds["reward"]
        update = _now() - self._began - rollout - reward
        for phase, seconds in {"sync": sync, "rollout": rollout - sync, "reward": reward, "update": update}.items():
            self._metrics[f"step/{phase}_seconds"].append(seconds)

    def _sync_seconds(self) -> float:
        return sum(self._metrics.get("rollout/sync_seconds", []))


def _now() -> float:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter()
