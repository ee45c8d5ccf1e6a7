"""What we log beside TRL's own metrics. TRL logs the mean of each list in `Metrics`."""

import time
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from statistics import fmean
from typing import Any

import torch
from transformers import TrainerCallback

from rollout.completion import Stats
from rollout.memory.sizes import GIB

Metrics = dict[str, list[float]]


class StepClock(TrainerCallback):
    """Where each optimizer step's time went. Evaluation runs between two steps, so it is never counted."""

    def __init__(self, metrics: Metrics) -> None:
        self._metrics = metrics
        self._seconds: Counter[str] = Counter()
        self._phase, self._since, self._synced = "update", 0.0, 0.0

    def enter(self, phase: str) -> None:
        if torch.cuda.is_initialized():
            # Waiting for the whole device would break a graph that another thread is capturing, for a reward's call.
            torch.cuda.current_stream().synchronize()
        now = time.perf_counter()
        self._seconds.update({self._phase: now - self._since})  # type: ignore[dict-item]
        self._phase, self._since = phase, now

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        self.enter("update")
        self._seconds.clear()
        self._synced = sum(self._metrics.get("rollout/sync_seconds", []))

    def on_step_end(self, *_: Any, **__: Any) -> None:
        self.enter("update")
        sync = sum(self._metrics.get("rollout/sync_seconds", [])) - self._synced
        self._seconds.update({"sync": sync, "rollout": -sync})  # type: ignore[dict-item]
        for phase in ("sync", "rollout", "reward", "update"):
            self._metrics[f"step/{phase}_seconds"].append(self._seconds[phase])


def summed_counts(calls: Iterable[Stats]) -> Counter[str]:
    totals: Counter[str] = Counter()
    for stats in calls:
        totals.update({name: value for name, value in vars(stats).items() if isinstance(value, int)})
    return totals


def log_rollout(metrics: Metrics, calls: list[Stats]) -> None:
    totals = summed_counts(calls)
    for stats in calls:
        totals.update({f"{phase}_seconds": seconds for phase, seconds in stats.seconds.items()})
    levels = {f"{place}_gib": size / GIB for stats in calls for place, size in stats.memory.items()}
    levels["cut_short_share"] = totals.pop("cut_short", 0) / max(totals["rows"], 1)
    accepted = totals.pop("accepted_drafts", 0)
    levels["tokens_per_step"] = 1 + accepted / max(totals["completion_tokens"] - accepted, 1)
    for name, value in {**totals, **levels}.items():
        metrics[f"rollout/{name}"].append(value)


def log_unit_ratio(metrics: Metrics, gaps: torch.Tensor) -> None:
    """TRL's `sampling/` metrics, for a loss that has no importance ratio."""
    for statistic in ("mean", "max") if len(gaps) else ():
        metrics[f"sampling/sampling_logp_difference/{statistic}"].append(getattr(gaps, statistic)().item())
    for statistic in ("min", "mean", "max"):
        metrics[f"sampling/importance_sampling_ratio/{statistic}"].append(1.0)
        metrics[f"sampling/raw_importance_sampling_ratio/{statistic}"].append(1.0)
    metrics["sampling/frac_modified_importance_sampling_ratio"].append(0.0)


@contextmanager
def weighted(metrics: Metrics, rows: int) -> Iterator[None]:
    """Passes differ in size, so what one adds to a list is repeated for each of its rows."""
    before = {name: len(values) for name, values in metrics.items()}
    yield
    for name, values in metrics.items():
        values += values[before.get(name, 0) :] * (rows - 1)


@contextmanager
def as_one_rollout(metrics: Metrics) -> Iterator[None]:
    """Leaves one value of each of the sampler's metrics for all rounds inside, and none of TRL's lengths."""
    before = {name: len(values) for name, values in metrics.items()}
    yield
    for name, values in metrics.items():
        start = before.get(name, 0)
        if name.startswith("completions/"):
            del values[start:]
        elif name.startswith("rollout/") and values[start:]:
            is_mean = name.endswith(("_share", "_gap", "_per_step"))
            combine: Any = max if name.endswith("_gib") else fmean if is_mean else sum
            values[start:] = [combine(values[start:])]


def log_lengths(metrics: Metrics, lengths: torch.Tensor, ended: torch.Tensor) -> None:
    """TRL's `completions/` metrics, for the rows that dynamic sampling chose."""
    metrics["completions/clipped_ratio"].append(1 - ended.mean().item())
    terminated = lengths[ended > 0] if ended.any() else lengths.new_zeros(1)
    for name, values in {"length": lengths, "terminated_length": terminated}.items():
        for statistic in ("mean", "min", "max"):
            metrics[f"completions/{statistic}_{name}"].append(getattr(values, statistic)().item())
