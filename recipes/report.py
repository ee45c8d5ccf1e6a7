"""What a run prints, and what it leaves beside the model."""

import json
import math
from pathlib import Path
from typing import Any

import yaml
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from transformers import TrainerCallback


class Report(TrainerCallback):
    """One short line for each logged step, in place of a dict of forty metrics. The plot follows each save."""

    def on_log(self, args: Any, state: Any, control: Any, logs: dict[str, Any], **_: Any) -> None:
        if not state.is_world_process_zero:
            return
        step = f"step {state.global_step:>{len(str(state.max_steps))}}/{state.max_steps}"
        if "reward" in logs:
            length, seconds = logs["completions/mean_length"], logs.get("step_time") or 0
            print(f"{step}  reward {_number(logs['reward']):.3f}  length {length:5.1f}  {seconds:.1f} s", flush=True)
        if "eval_reward" in logs:
            print(f"{step}  held-out reward {_number(logs['eval_reward']):.3f}", flush=True)

    def on_save(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if args.should_save:
            save_history(Path(args.output_dir), state.log_history)


def _number(metric: float | None) -> float:
    return math.nan if metric is None else metric  # TRL logs None where every reward was skipped


def series(history: list[dict[str, Any]], key: str) -> dict[int, float]:
    return {entry["step"]: _number(entry[key]) for entry in history if key in entry}


def save_config(folder: Path, resolved: dict[str, Any]) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    text = yaml.safe_dump(json.loads(json.dumps(resolved, default=str)), allow_unicode=True, sort_keys=False)
    (folder / "resolved_config.yaml").write_text(text, encoding="utf-8")


def save_history(folder: Path, history: list[dict[str, Any]]) -> None:
    (folder / "metrics.jsonl").write_text("".join(json.dumps(entry) + "\n" for entry in history), encoding="utf-8")
    figure = Figure(figsize=(7, 4), dpi=120, layout="constrained")
    axes = figure.subplots()
    for key, label, style in (("reward", "training", ".-"), ("eval_reward", "held out", "o--")):
        if points := series(history, key):
            axes.plot(list(points), list(points.values()), style, label=label)
            axes.legend(frameon=False)
    axes.set(xlabel="step", ylabel="mean reward")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.grid(alpha=0.3)
    figure.savefig(folder / "reward.png")


def last_text(turns: Any) -> str:
    content = turns if isinstance(turns, str) else turns[-1].get("content") or ""
    return content if isinstance(content, str) else " ".join(part.get("text", "") for part in content).strip()
