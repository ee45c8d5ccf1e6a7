"""What a run shows as it goes: a line for each logged step, `metrics.jsonl` and `reward.png`."""

import json
import math
import time
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from tqdm import tqdm
from transformers import TrainerCallback

from recipes.run.folders import replacing

PHASES = ("sync", "rollout", "reward", "update")


class Report(TrainerCallback):
    def __init__(self) -> None:
        self._first: tuple[int, float] | None = None  # the first step that this process took, and when it ended
        self._chart = Chart()

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if args.should_save:  # a resumed run drops what was logged after its checkpoint
            with replacing(Path(args.output_dir, "metrics.jsonl")) as draft:
                draft.write_text("".join(json.dumps(entry) + "\n" for entry in state.log_history))
            self._chart.save(Path(args.output_dir), state.log_history)

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._first = self._first or (state.global_step, time.monotonic())

    def on_log(self, args: Any, state: Any, control: Any, logs: dict[str, Any], **_: Any) -> None:
        if args.should_save:
            with Path(args.output_dir, "metrics.jsonl").open("a") as file:
                file.write(json.dumps(state.log_history[-1]) + "\n")
            if logs.keys() & {"reward", "eval_reward"}:
                self._chart.save(Path(args.output_dir), state.log_history)
        if not state.is_world_process_zero:
            return
        step = f"step {state.global_step:>{len(str(state.max_steps))}}/{state.max_steps}"
        if "reward" in logs:
            print(f"{step}  {_describe(logs)}{self._time_left(state)}", flush=True)
        if "eval_reward" in logs:
            print(f"{step}  held-out reward {_number(logs['eval_reward']):.3f}", flush=True)

    def _time_left(self, state: Any) -> str:
        """Formats the time left, at the pace after the first step, which also compiles. Evaluations and saves count."""
        if not self._first or not (steps := state.global_step - self._first[0]):
            return ""
        pace = (time.monotonic() - self._first[1]) / steps
        return f"  {tqdm.format_interval(pace * (state.max_steps - state.global_step))} left"


def _describe(logs: dict[str, Any]) -> str:
    seconds = {phase: logs.get(f"step/{phase}_seconds") or 0 for phase in PHASES}
    parts = ", ".join(f"{phase} {value:.1f}" for phase, value in seconds.items() if value >= 0.05 or phase != "sync")
    return (
        f"reward {_number(logs['reward']):.3f}  length {logs['completions/mean_length']:5.1f}  "
        f"cut off {logs['completions/clipped_ratio']:4.0%}  {sum(seconds.values()):.1f} s ({parts})"
    )


class Chart:
    """The reward plot. Its figure is built only once, because it is redrawn after every logged step."""

    def __init__(self) -> None:
        self._figure = Figure(figsize=(7, 4), dpi=100)
        self._axes = axes = self._figure.add_axes((0.11, 0.12, 0.86, 0.84), xlabel="step", ylabel="mean reward")
        self._lines = {
            "reward": axes.plot([], ".-", label="training")[0],
            "eval_reward": axes.plot([], "o--", label="held out")[0],
        }
        axes.legend(frameon=False, loc="lower right")
        axes.xaxis.set_major_locator(MaxNLocator(6, integer=True))
        axes.yaxis.set_major_locator(MaxNLocator(5))
        axes.grid(alpha=0.3)

    def save(self, folder: Path, history: list[dict[str, Any]]) -> None:
        for key, line in self._lines.items():
            points = series(history, key)
            line.set_data(list(points), list(points.values()))
        self._axes.relim()
        self._axes.autoscale_view()
        with replacing(folder / "reward.png") as draft:
            self._figure.savefig(draft, pil_kwargs={"compress_level": 1})


def _number(metric: float | None) -> float:
    return math.nan if metric is None else metric  # TRL logs None where every reward was skipped


def series(history: list[dict[str, Any]], key: str) -> dict[int, float]:
    return {entry["step"]: _number(entry[key]) for entry in history if key in entry}


def last_text(turns: Any) -> str:
    content = turns if isinstance(turns, str) else turns[-1].get("content") or ""
    return content if isinstance(content, str) else " ".join(part.get("text", "") for part in content).strip()
