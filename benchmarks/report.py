"""Results of `benchmarks.rollout` as a table and a chart: `python -m benchmarks.report RESULTS... --chart FILE`."""

import argparse
import json
import sys
from pathlib import Path
from statistics import median
from typing import Any


def headline(arms: dict[str, Any]) -> dict[str, Any]:
    """The three arms that are compared. Lean vLLM is the faster of its two modes."""
    lean = min((arms[arm] for arm in ("lean", "lean-2proc") if arm in arms), key=seconds, default=None)
    named = {"TRL": arms.get("trl"), "Lean vLLM": lean, "Volley": arms.get("volley")}
    return {name: arm for name, arm in named.items() if arm}


def seconds(arm: dict[str, Any]) -> float:
    return median(arm["seconds"])


def linear_attention(results: dict[str, Any]) -> list[str]:
    return [f"TRL's linear attention: {kernels}."] if (kernels := results.get("linear_attention")) else []


def table(results: dict[str, Any]) -> str:
    lines = [
        f"{results['model']} on {results['machine']}",
        *linear_attention(results),
        "",
        "| Workload | Arm | Seconds | Runs | Volley is faster by | Gap per token | Gap per sequence |",
        "|---|---|---|---|---|---|---|",
    ]
    for name, arms in results["workloads"].items():
        for arm, found in sorted(arms.items(), key=lambda item: -seconds(item[1])):
            ratio = f"{seconds(found) / seconds(arms['volley']):.2f}x" if "volley" in arms and arm != "volley" else ""
            cells = [name, arm, f"{seconds(found):.2f}", len(found["seconds"]), ratio]
            lines.append(
                "| "
                + " | ".join(map(str, [*cells, f"{found['token_gap']:.4f}", f"{found['sequence_gap']:.2f}"]))
                + " |"
            )
    return "\n".join(lines)


def chart(all_results: list[dict[str, Any]], path: Path) -> None:
    from matplotlib.figure import Figure

    panels = [
        (
            results["model"],
            {name: headline(arms) for name, arms in results["workloads"].items() if len(headline(arms)) == 3},
        )
        for results in all_results
    ]
    widths = [len(workloads) for _, workloads in panels]
    figure = Figure(figsize=(1.1 * sum(widths) + 1, 3.6), layout="constrained")
    axes = figure.subplots(1, len(panels), sharey=True, squeeze=False, width_ratios=widths)[0]
    for axis, (model, workloads) in zip(axes, panels, strict=True):
        for offset, (arm, colour) in enumerate({"TRL": "#b8b8b8", "Lean vLLM": "#6f8fb3", "Volley": "#d95f02"}.items()):
            speeds = [seconds(arms["TRL"]) / seconds(arms[arm]) for arms in workloads.values()]
            bars = axis.bar(
                [at + 0.28 * (offset - 1) for at in range(len(speeds))], speeds, 0.27, color=colour, label=arm
            )
            axis.bar_label(bars, fmt="%.1f", fontsize=8)
        axis.set_xticks(range(len(workloads)), list(workloads))
        axis.set_title(model)
        axis.spines[["top", "right"]].set_visible(False)
    axes[0].set_ylabel("Rollout speed, TRL = 1")
    figure.legend(*axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=3, frameon=False)
    figure.savefig(path, dpi=110)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", nargs="+", type=Path)
    parser.add_argument("--chart", type=Path)
    args, loaded = parser.parse_args(argv), []
    for path in args.results:
        if "workloads" in (results := json.loads(path.read_text())):
            loaded.append(results)
        else:
            print(f"{path} is skipped: it is not from `benchmarks.rollout`.", file=sys.stderr)
    print("\n\n".join(map(table, loaded)))
    if args.chart and loaded:
        chart(loaded, args.chart)


if __name__ == "__main__":
    main()
