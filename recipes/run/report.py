"""What a run shows as it goes: a line for each logged step, `metrics.jsonl`, `samples.jsonl` and `reward.png`."""

import json
import math
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from tqdm import tqdm
from transformers import TrainerCallback

from recipes.problems import printable
from recipes.run.chart import History, number, rewards_of, save_chart
from recipes.run.folders import replacing

PHASES = ("sync", "rollout", "reward", "update")
_SAVED_SAMPLES = 4
_CHART_SECONDS = 15  # between two drawings, as one takes as long as a small model's step
Sample = tuple[Any, Any, dict[str, float]]  # a prompt, its completion, and the rewards by name


class Report(TrainerCallback):
    def __init__(self, latest_samples: Callable[[], list[Sample]]) -> None:
        self._latest_samples = latest_samples
        self._first: tuple[int, float] | None = None  # the first step that this process took, and when it ended
        self._next_chart = time.monotonic() + _CHART_SECONDS

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if args.should_save:  # a resumed run drops what was logged after its checkpoint
            with replacing(Path(args.output_dir, "metrics.jsonl")) as draft:
                draft.write_text("".join(json.dumps(entry) + "\n" for entry in state.log_history))
            _drop_later_samples(Path(args.output_dir, "samples.jsonl"), state.global_step)

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._first = self._first or (state.global_step, time.monotonic())

    def on_log(self, args: Any, state: Any, control: Any, logs: dict[str, Any], **_: Any) -> None:
        if args.should_save:
            with Path(args.output_dir, "metrics.jsonl").open("a") as file:
                file.write(json.dumps(state.log_history[-1]) + "\n")
            if "reward" in logs:
                self._save_samples(Path(args.output_dir, "samples.jsonl"), state.global_step)
            if time.monotonic() >= self._next_chart:
                self.draw(Path(args.output_dir), state.log_history)
        if not state.is_world_process_zero:
            return
        step = f"step {state.global_step:>{len(str(state.max_steps))}}/{state.max_steps}"
        if "reward" in logs:
            print(f"{step}  {_describe(logs)}{self._time_left(state)}", flush=True)
        if "eval_reward" in logs:
            print(f"{step}  held-out reward {held_out_reward(logs)}", flush=True)

    def draw(self, folder: Path, history: History) -> None:
        save_chart(folder, history)
        self._next_chart = time.monotonic() + _CHART_SECONDS

    def _save_samples(self, path: Path, step: int) -> None:
        """From the best to the worst, as the best are where a reward is being gamed."""
        ranked = sorted(self._latest_samples(), key=lambda one: -math.fsum(filter(math.isfinite, one[2].values())))
        places = sorted({at * (len(ranked) - 1) // (_SAVED_SAMPLES - 1) for at in range(_SAVED_SAMPLES)})
        with path.open("a", encoding="utf-8", errors="backslashreplace") as file:
            for prompt, completion, rewards in (ranked[at] for at in places if ranked):
                scores = {name: None if math.isnan(score) else score for name, score in rewards.items()}
                sample = {"step": step, "prompt": prompt, "completion": completion, "rewards": scores}
                print(json.dumps(sample, ensure_ascii=False, default=as_text), file=file)

    def _time_left(self, state: Any) -> str:
        """Formats the time left, at the pace after the first step, which also compiles. Evaluations and saves count."""
        if not self._first or not (steps := state.global_step - self._first[0]):
            return ""
        pace = (time.monotonic() - self._first[1]) / steps
        return f"  {tqdm.format_interval(pace * (state.max_steps - state.global_step))} left"


def _drop_later_samples(path: Path, step: int) -> None:
    if path.exists():
        with replacing(path) as draft, path.open("rb") as old, draft.open("wb") as new:
            new.writelines(line for line in old if line.endswith(b"\n") and json.loads(line)["step"] <= step)


def _describe(logs: dict[str, Any]) -> str:
    seconds = {phase: logs.get(f"step/{phase}_seconds") or 0 for phase in PHASES}
    phases = ", ".join(f"{phase} {value:.1f}" for phase, value in seconds.items() if value >= 0.05 or phase != "sync")
    rewards = rewards_of(logs)
    each = ", ".join(f"{printable(name)} {mean:.3f}" for name, mean in rewards.items())
    parts = [
        f"reward {number(logs['reward']):.3f}" + f" ({each})" * (len(rewards) > 1),
        f"length {logs['completions/mean_length']:5.1f}",
        f"cut off {logs['completions/clipped_ratio']:4.0%}",
    ]
    named = {"entropy": "entropy", "kl": "KL", "grad_norm": "gradient"}
    parts += [f"{name} {number(logs[key]):#.3g}" for key, name in named.items() if key in logs]
    return "  ".join([*parts, f"{sum(seconds.values()):.1f} s ({phases})"])


def held_out_reward(logs: dict[str, Any]) -> str:
    """Formats an evaluation's mean reward, with its interval if it has one."""
    interval = "eval_reward_low" in logs and f" [{logs['eval_reward_low']:.3f}, {logs['eval_reward_high']:.3f}]"
    return f"{number(logs['eval_reward']):.3f}{interval or ''}"


def as_text(value: Any) -> str:
    """For JSON."""
    return "<image>" if hasattr(value, "getpixel") else str(value)


def last_text(turns: Any) -> str:
    content = turns if isinstance(turns, str) else turns[-1].get("content") or ""
    return content if isinstance(content, str) else " ".join(part.get("text", "") for part in content).strip()
