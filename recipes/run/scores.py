"""Computes means, pass@k and their 95% intervals. The unit is the prompt, because its samples are correlated."""

import math
from typing import Any, NamedTuple

import numpy as np
from scipy import stats

Sample = dict[str, Any]


class Estimate(NamedTuple):
    value: float
    low: float
    high: float


Columns = dict[str, dict[str, Estimate]]  # for each model, and for their difference: each metric


def pass_at_k(samples: int, passed: int, k: int) -> float:
    """Returns the unbiased pass@k: the chance that `k` of the samples, drawn without replacement, include a pass."""
    return 1 - math.comb(samples - passed, k) / math.comb(samples, k) if k <= samples else math.nan


def by_prompt(groups: list[list[Sample]]) -> dict[str, np.ndarray]:
    """Returns each metric's value for each prompt. It is NaN where a reward gave the prompt no score."""
    size, rows = len(groups[0]), []
    ks = sorted({2**power for power in range(size.bit_length())} | {size})
    for group in groups:
        judged = [one["passed"] for one in group if one["passed"] is not None]
        totals = {one["reward"] for one in group} - {None}
        rows.append({
            "reward": _mean([one["reward"] for one in group]),
            **{f"rewards/{name}": _mean([one["rewards"][name] for one in group]) for name in group[0]["rewards"]},
            **{f"pass@{k}": pass_at_k(len(judged), sum(judged), k) for k in ks},
            "always solved": all(judged) if judged else math.nan,
            "never solved": not any(judged) if judged else math.nan,
            "rewards differ": len(totals) > 1,
            "cut off": _mean([one["cut_off"] for one in group]),
            "mean length": _mean([one["length"] for one in group]),
        })  # fmt: skip
    return {name: np.array([row[name] for row in rows], float) for name in rows[0]}


def _mean(values: list[Any]) -> float:
    return float(np.mean([value for value in values if value is not None] or [math.nan]))


def is_share(name: str) -> bool:
    return name not in ("reward", "mean length") and not name.startswith("rewards/")


def estimate_mean(values: np.ndarray) -> Estimate:
    """Returns the mean, with Student's t interval."""
    values = values[~np.isnan(values)]
    if len(values) < 2:
        return Estimate(_mean(list(values)), math.nan, math.nan)
    mean, margin = float(values.mean()), float(stats.t.ppf(0.975, len(values) - 1) * stats.sem(values))
    return Estimate(mean, mean - margin, mean + margin)


def estimate_share(values: np.ndarray) -> Estimate:
    """Returns the mean with Wilson's interval, which stays between 0 and 1 and keeps a width at either end.

    It is for independent trials. So the prompts count as that number of trials which would have the same variance.
    A few prompts may miss the rare very easy or very hard one, so that variance is taken with one of each added.
    """
    values = values[~np.isnan(values)]
    if len(values) < 2:
        return estimate_mean(values)
    share, widened = float(values.mean()), np.append(values, [0, 1])
    trials = len(values) * float(widened.mean() * (1 - widened.mean()) / widened.var())
    slack = float(stats.t.ppf(0.975, len(values) - 1)) ** 2 / trials
    margin = math.sqrt(slack * share * (1 - share) + slack**2 / 4)
    low, high = ((share + slack / 2 + sign * margin) / (1 + slack) for sign in (-1, 1))
    return Estimate(share, max(low, 0), min(high, 1))


def columns_of(figures: dict[str, dict[str, np.ndarray]]) -> Columns:
    """`figures` are those of the "model", and perhaps of a "baseline"."""
    columns = {role: summarise(own) for role, own in figures.items()}
    if "baseline" in figures:
        columns["difference"] = compare(figures["model"], figures["baseline"])
    return columns


def summarise(figures: dict[str, np.ndarray]) -> dict[str, Estimate]:
    return {name: (estimate_share if is_share(name) else estimate_mean)(values) for name, values in figures.items()}


def compare(figures: dict[str, np.ndarray], baseline: dict[str, np.ndarray]) -> dict[str, Estimate]:
    """Estimates the differences prompt by prompt, so that their varying difficulty does not widen the interval."""
    return {
        name: (_estimate_change if is_share(name) else estimate_mean)(values - baseline[name])
        for name, values in figures.items()
    }


def _estimate_change(values: np.ndarray) -> Estimate:
    """Estimates a difference of two shares. It lies in [-1, 1], so it is rescaled to [0, 1] for a share's interval."""
    _, low, high = estimate_share((values + 1) / 2)
    return Estimate(estimate_mean(values).value, 2 * low - 1, 2 * high - 1)
