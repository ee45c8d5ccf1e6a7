"""Reads a run's metrics for the usual ways in which GRPO goes wrong, and warns of each once."""

import logging
import math
from statistics import fmean, variance
from typing import Any

from transformers import TrainerCallback

from recipes.run.report import PHASES

logger = logging.getLogger(__name__)

RECENT_STEPS, TREND_STEPS = 5, 100
History = list[dict[str, Any]]


class Diagnosis(TrainerCallback):
    def __init__(self, has_reward_model: bool) -> None:
        self._checks = [_cut_off, _equal_rewards, _no_progress, _collapsed_entropy, _slow_tools]
        if not has_reward_model:  # a reward model keeps the GPU busy
            self._checks.append(_slow_rewards)

    def on_log(self, args: Any, state: Any, control: Any, logs: dict[str, Any], **_: Any) -> None:
        if "reward" not in logs or state.global_step < RECENT_STEPS:
            return
        history = [entry for entry in state.log_history if "reward" in entry]
        for check in self._checks[:]:
            if warning := check(history, args):
                self._checks.remove(check)
                logger.warning("warning: %s", warning)


def _values(history: History, key: str) -> list[float]:
    return [entry[key] for entry in history if entry.get(key) is not None]


def _recent(history: History, key: str) -> float:
    """Returns a metric's mean over the last few steps.

    If it was not logged that is NaN, which fails every comparison.
    """
    since = history[-1]["step"] - RECENT_STEPS
    return fmean(_values([entry for entry in history[-RECENT_STEPS:] if entry["step"] > since], key) or [math.nan])


def _cut_off(history: History, args: Any) -> str | None:
    if not (share := _recent(history, "completions/clipped_ratio")) > 0.5:
        return None
    return (
        f"{share:.0%} of recent completions were cut off at {args.max_completion_length} tokens, so the rewards see "
        "unfinished answers. Raise `max_completion_length`, or ask for shorter answers in `system_prompt`."
    )


def _equal_rewards(history: History, args: Any) -> str | None:
    # Where every group is like that, the trainer has warned already.
    if not 0.8 < (share := _recent(history, "frac_reward_zero_std")) < 1:
        return None
    return (
        f"In {share:.0%} of recent groups all rewards were equal, and such a group teaches nothing. "
        "`volley eval` shows whether the prompts are too easy or too hard. Change the data, give partial "
        "credit, raise `num_generations`, or set `dynamic_sampling`."
    )


def _no_progress(history: History, args: Any) -> str | None:
    """Compares the first and the last third of the run. Dynamic sampling's choice of groups would hide a rise."""
    rewards = _values(history, "dynamic_sampling/sampled_reward") or _values(history, "reward")
    if history[-1]["step"] < TREND_STEPS or (third := len(rewards) // 3) < 3:
        return None
    first, last = rewards[:third], rewards[-third:]
    if fmean(last) - fmean(first) > math.sqrt((variance(first) + variance(last)) / third):
        return None
    return (
        f"The reward has not risen in {history[-1]['step']} steps: it was {fmean(first):.3f} and is {fmean(last):.3f}. "
        f"Check that better completions score higher, with `log_completions`. If they do, try another `learning_rate` "
        f"than {args.learning_rate:g}. LoRA needs about ten times the rate of full training."
    )


def _collapsed_entropy(history: History, args: Any) -> str | None:
    # A step whose groups were all skipped has no entropy to show.
    history = [entry for entry in history if entry.get("entropy")]
    if not history or not (now := _recent(history, "entropy")) < min(0.1, (first := history[0]["entropy"]) / 5):
        return None
    return (
        f"Entropy has fallen from {first:.2f} to {now:.3f}, so the model has nearly stopped exploring. Unless the task "
        "is solved, lower `learning_rate`, or set `epsilon_high: 0.28`, `entropy_coef` or `beta`."
    )


def _waiting(history: History, key: str) -> float:
    """Returns the share of a step that `key` takes, or 0 unless that is over half of the step and over a second."""
    seconds = _recent(history, key)
    step = sum(_recent(history, f"step/{phase}_seconds") for phase in PHASES)
    return seconds / step if seconds > max(1, step / 2) else 0


def _slow_rewards(history: History, args: Any) -> str | None:
    if not (share := _waiting(history, "step/reward_seconds")):
        return None
    fix = "Make them `async`" if args.stream_rewards else "Set `stream_rewards: true`, and make them `async`"
    return f"The model is idle for {share:.0%} of each step, waiting for the reward functions. {fix}."


def _slow_tools(history: History, args: Any) -> str | None:
    if not (share := _waiting(history, "rollout/tool_wait_seconds")):
        return None
    return (
        f"The model is idle for {share:.0%} of each step, waiting for tools. Make them `async`, or raise "
        "`tool_workers` if they are thread-safe. A larger batch also gives it more to do meanwhile."
    )
