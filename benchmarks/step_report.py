"""Results of `benchmarks.step` as tables and a chart: `python -m benchmarks.step_report RESULTS.json ...`."""

import argparse
import json
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

from benchmarks import report
from benchmarks.common.chart import Pair, draw

Steps = list[dict[str, float]]
_DRAWN = "staleness/drawn_tokens"
_LABELS = {"image": "prompts with an image", "reasoning": "long reasoning"}


class Seconds(NamedTuple):
    step: float
    rollout: float
    update: float


def seconds(steps: Steps) -> Seconds:
    """Of a typical step. TRL logs no time for its rollout, which is then all but its update."""
    if _DRAWN in steps[0]:
        return _steady_state(steps)
    rollouts = (step.get("step/rollout_seconds", step["seconds"] - step["step/update_seconds"]) for step in steps)
    whole, update = (median(step[key] for step in steps) for key in ("seconds", "step/update_seconds"))
    return Seconds(whole, median(rollouts), update)


def _steady_state(steps: Steps) -> Seconds:
    """For one batch's tokens. In the long run a step draws as many as it trains on, but a few steps need not.

    So the rollouts' time is divided by the tokens drawn, and the rest by the tokens trained on.
    """
    total = {key: sum(step[key] for step in steps) for key in steps[0] if all(key in step for step in steps)}
    drawn, trained = (total[key] / steps[0]["batch_tokens"] for key in (_DRAWN, "trained_tokens"))
    rollout, rest = total["step/rollout_seconds"], total["seconds"] - total["step/rollout_seconds"]
    return Seconds(rollout / drawn + rest / trained, rollout / drawn, total["step/update_seconds"] / trained)


def table(results: dict[str, Any]) -> str:
    lines = [
        f"{results['model']}{' with LoRA' * bool(results['lora'])} on {results['machine']}",
        *report.linear_attention(results),
        "",
        "| Case | Arm | Micro-batch | Seconds | Steps | Of which rollout | Of which update | Useful TFLOP/s "
        "| First update | Peak GiB | Above rest | Volley is faster by |",
        "|---" * 12 + "|",
    ]
    cases, notes = results["cases"], []
    for case, arms in cases.items():
        # Where TRL lacks a variant, it stands beside Volley with its plain steps.
        plain = cases.get(case.split(",")[0], {})
        for arm, steps in (arms if arms.keys() - {"volley"} else plain | arms).items():
            own = seconds(steps)
            ratio = f"{own.step / seconds(arms['volley']).step:.2f}x" if "volley" in arms and arm != "volley" else ""
            top = max(steps, key=lambda step: step.get("peak_gib", 0))
            peak = f"{top['peak_gib']:.1f} | {top['peak_gib'] - top['resting_gib']:.1f}" if "peak_gib" in top else " | "
            lines.append(
                f"| {case} | {arm}{', plain' * (arm not in arms)} | {top['micro_batch']} | {own.step:.2f} "
                f"| {len(steps)} | {own.rollout:.2f} | {own.update:.2f} | {top['useful_tflop'] / own.update:.0f} "
                f"| {top.get('first_update_seconds', '')} | {peak} | {ratio} |"
            )
            notes += [_as_measured(case, steps)] if _DRAWN in top else []
    return "\n".join(lines + notes)


def _as_measured(case: str, steps: Steps) -> str:
    took, drawn, trained = (sum(step[key] for step in steps) for key in ("seconds", _DRAWN, "trained_tokens"))
    return (
        f'\nThe seconds of "{case}" are for {steps[0]["batch_tokens"]:,} tokens, drawn and trained on. '
        f"Its {len(steps)} steps took {took:.1f} s, drew {drawn:,.0f} tokens, and trained on {trained:,}."
    )


def chart(all_results: list[dict[str, Any]], path: Path) -> None:
    """A pair of bars for each plain case that both trainers ran."""
    cases = {}
    for results in all_results:
        model, card = results["model"].title() + " with LoRA" * bool(results["lora"]), results["machine"].split()[1]
        for case, arms in results["cases"].items():
            if "," not in case and {"trl", "volley"} <= arms.keys():
                cases[f"{model}, {card.strip(',')}\n{_LABELS.get(case, f'{case} prompts')}"] = Pair(
                    "TRL with vLLM", seconds(arms["trl"]).step, seconds(arms["volley"]).step
                )
    draw(cases, path)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", nargs="+", type=Path)
    parser.add_argument("--chart", type=Path)
    args = parser.parse_args(argv)
    loaded = [json.loads(path.read_text()) for path in args.results]
    print("\n\n".join(map(table, loaded)))
    if args.chart:
        chart(loaded, args.chart)


if __name__ == "__main__":
    main()
