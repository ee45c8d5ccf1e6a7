"""`reward.png`: a run's rewards, and beside them what shows reward hacking or a collapse."""

import math
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from recipes.run.folders import replacing

History = list[dict[str, Any]]
_PANELS = {"completions/mean_length": "mean length", "entropy": "entropy", "kl": "KL", "grad_norm": "gradient's norm"}


def save_chart(folder: Path, history: History) -> None:
    figure = Figure(figsize=(12, 6.5), dpi=100)
    grid = figure.add_gridspec(2, 3, left=0.06, right=0.98, top=0.95, bottom=0.08, hspace=0.3, wspace=0.25)
    total, each, *others = grid.subplots().flat  # type: ignore[union-attr]
    _draw(total, "mean reward", {"training": series(history, "reward")})
    if held_out := series(history, "eval_reward"):
        total.plot(list(held_out), list(held_out.values()), "o--", color="C1", label="held out")
        lows, highs = (series(history, f"eval_reward_{end}") for end in ("low", "high"))
        total.vlines(list(lows), list(lows.values()), list(highs.values()), color="C1")
    names = dict.fromkeys(name for entry in history for name in rewards_of(entry))
    _draw(each, "each reward", {name: series(history, f"rewards/{name}/mean") for name in names})
    for axes, (key, title) in zip(others, _PANELS.items(), strict=True):
        _draw(axes, title, {key: series(history, key)})
    for axes in (total, each):
        if lines := axes.get_lines():
            legend = axes.legend(lines, [line.get_label() for line in lines], frameon=False, fontsize="small")
            for text in legend.get_texts():
                text.set_parse_math(False)  # a reward's name may have dollar signs
    with replacing(folder / "reward.png") as draft:
        figure.savefig(draft, pil_kwargs={"compress_level": 1})


def _draw(axes: Any, title: str, lines: dict[str, dict[int, float]]) -> None:
    for label, points in lines.items():
        axes.plot(list(points), list(points.values()), ".-", label=label)
    axes.set(title=title if any(lines.values()) else f"{title} (not logged)", xlabel="step")
    axes.xaxis.set_major_locator(MaxNLocator(6, integer=True))
    axes.yaxis.set_major_locator(MaxNLocator(5))
    axes.grid(alpha=0.3)


def number(metric: float | None) -> float:
    return math.nan if metric is None else metric  # TRL logs None where every reward was skipped


def series(history: History, key: str) -> dict[int, float]:
    return {entry["step"]: number(entry[key]) for entry in history if key in entry}


def rewards_of(logs: dict[str, Any]) -> dict[str, float]:
    """Returns each reward's mean, by its name. One that scored no row has none, as an agent that returns nothing."""
    means = {key: number(logs[key]) for key in logs if key.startswith("rewards/") and key.endswith("/mean")}
    return {key[len("rewards/") : -len("/mean")]: mean for key, mean in means.items() if not math.isnan(mean)}
