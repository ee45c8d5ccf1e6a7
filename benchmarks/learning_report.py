"""Results of `benchmarks.learning` as a table and a chart: `python -m benchmarks.learning_report RESULTS.json`."""

import argparse
import json
from pathlib import Path
from statistics import mean
from typing import Any

_STYLES = {
    "trl": ("TRL", "#6b6b6b"),
    "volley": ("Volley", "#d95f02"),
    "dynamic": ("Volley, dynamic sampling", "#1b9e77"),
    "fp8": ("Volley, FP8", "#7570b3"),
}
_CLOCKS = {"wall": ("seconds", "Seconds"), "cpu": ("cpu_seconds", "CPU seconds")}


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--chart", type=Path, help="draw the curves here")
    parser.add_argument("--clock", default="wall", choices=_CLOCKS, help="for the chart; cpu suits a shared CPU")
    parser.add_argument("--window", type=int, default=5, help="a reward is the mean of this many steps")


def show(results: dict[str, Any], options: argparse.Namespace) -> None:
    print(table(results, options.window))
    if options.chart:
        chart(results, options.chart, options.clock, options.window)


def table(results: dict[str, Any], window: int) -> str:
    lines = [
        f"{results['task']} on {results['machine']}",
        "",
        "| Arm | Seed | Steps | First rewards | Last rewards | Flat groups | Seconds | CPU seconds |",
        "|---" * 8 + "|",
    ]
    for arm, runs in results["runs"].items():
        for run in runs:
            rewards = run["reward"]
            cpu = f"{run['cpu_seconds'][-1]:.1f}" if "cpu_seconds" in run else ""
            lines.append(
                f"| {arm} | {run['seed']} | {len(rewards)} | {mean(rewards[:window]):.2f} "
                f"| {mean(rewards[-window:]):.2f} | {mean(run['flat']):.0%} | {run['seconds'][-1]:.1f} | {cpu} |"
            )
    return "\n".join(lines)


def chart(results: dict[str, Any], path: Path, clock: str, window: int) -> None:
    """A dot is one step, and a line is the mean of the last `window` steps."""
    from matplotlib.figure import Figure

    column, unit = _CLOCKS[clock]
    figure = Figure(figsize=(8, 3.2), layout="constrained")
    by_step, by_clock = figure.subplots(1, 2, sharey=True)
    for arm, runs in results["runs"].items():
        name, colour = _STYLES[arm]
        for run in runs:
            rewards = run["reward"]
            steps = range(1, len(rewards) + 1)
            smooth = [mean(rewards[max(0, step - window) : step]) for step in steps]
            for axis, places in ((by_step, steps), (by_clock, run[column])):
                axis.plot(places, rewards, ".", color=colour, alpha=0.3)
                axis.plot(places, smooth, color=colour, label=name if run is runs[0] else None)
    by_step.set(xlabel="Optimizer step", ylabel="Reward")
    by_clock.set(xlabel=unit, xlim=(0, None))
    by_step.legend(frameon=False)
    figure.savefig(path, dpi=110)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path)
    add_options(parser)
    args = parser.parse_args(argv)
    show(json.loads(args.results.read_text()), args)


if __name__ == "__main__":
    main()
