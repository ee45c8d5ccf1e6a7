"""The callback that times a run, and reports each figure as it comes."""

import time
from collections.abc import Callable
from typing import Any

import torch
from transformers import TrainerCallback

from benchmarks.job.jobs import Run
from benchmarks.job.profile import GpuProfile, HostProfile

_KEPT = ("step/", "rollout/", "staleness/", "completions/mean_length", "sampling/sampling_logp_difference/mean")


class OnlyStart(Exception):
    """Ends a run that has no steps to time."""


class Clock(TrainerCallback):
    """A step runs from the end of the one before, so that loading data and logging count."""

    def __init__(self, run: Run, report: Callable[..., None], wait_for_turn: Callable[[], object]) -> None:
        self._run, self.report, self._wait_for_turn = run, report, wait_for_turn
        self._profiles: list[HostProfile | GpuProfile] = []
        self._began = self._loaded = 0.0
        self._has_sampled = False
        self._steps = 0
        self._timed: list[float] = []
        self.has_ended = False

    def start(self) -> None:
        self._began = time.perf_counter()

    def model_loaded(self) -> None:
        self._loaded = now()
        self.report(load_seconds=self._loaded - self._began)
        self._began = self._loaded

    def rollout_ended(self) -> None:
        if not self._has_sampled:
            self._has_sampled = True
            self.report(first_rollout_seconds=now() - self._loaded)
        if not self._run.steps:
            self._wait_for_turn()
            raise OnlyStart
        if self._profiles and torch.cuda.is_available():  # a rollout's million kernels would swamp it
            self._profiles.append(GpuProfile())

    def watch(self, trainer: Any) -> None:
        trainer.add_callback(self)
        if plan := getattr(getattr(trainer, "sampler", None), "plan", None):
            self.report(plan=str(plan), planned_gib=plan.peak / 2**30)

    def on_log(self, args: Any, state: Any, control: Any, logs: dict[str, Any], **_: Any) -> None:
        if "loss" in logs:  # which every step has, and the summary after the last one lacks
            self.step_ended(logs)
            control.should_training_stop |= self.has_ended

    def step_ended(self, logs: dict[str, Any]) -> None:
        """Reporting and waiting count for no step."""
        run, seconds = self._run, now() - self._began
        self._steps += 1
        if self._profiles:
            print(*(one.end() for one in self._profiles), sep="\n")
            self.has_ended = True
            return
        step = {"seconds": seconds} | {key: logs[key] for key in logs if key.startswith(_KEPT)}
        if self._steps == 1:
            self.report(first_step_seconds=seconds)
        if self._steps <= run.warm_ups:
            self.report(warm_ups=[step])
        else:
            self.report(steps=[step])
            self._timed.append(seconds)
        if self._steps == run.warm_ups:
            self._wait_for_turn()
        # Stale steps differ, as about every third rollout is long, so all of them are needed.
        if len(self._timed) == run.steps or (sum(self._timed) >= run.seconds and not run.staleness):
            self.has_ended = not run.profiles
            self._profiles += [HostProfile()] if run.profiles else []
        self._began = time.perf_counter()


def now() -> float:
    """Returns the time once the GPU has finished its work."""
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter()
