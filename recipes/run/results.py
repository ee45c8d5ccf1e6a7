"""An evaluation's results: the tables that it prints, and `report.json`."""

import json
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from recipes.problems import printable, suggest
from recipes.run import scores
from recipes.run.breakdown import break_down
from recipes.run.scores import Estimate, Sample


@dataclass(frozen=True)
class Options:
    """The command's own flags."""

    model: str | None = None
    baseline: str | None = None
    samples: int = 8
    limit: int | None = None
    pass_reward: str | None = None
    pass_threshold: float = 1.0
    by: str | None = None

    def reward_among(self, known: list[str]) -> str:
        """Returns the name of the reward that decides whether a sample passes."""
        if (name := self.pass_reward or known[0]) not in known:
            raise ValueError(f"`--pass_reward` must be one of {', '.join(known)}, not {name!r}.{suggest(name, known)}")
        return name


def write_report(
    groups: dict[str, list[list[Sample]]], names: dict[str, Any], labels: list[str], options: Options, output: Path
) -> None:
    figures = {role: scores.by_prompt(own) for role, own in groups.items()}
    columns, parts = scores.columns_of(figures), break_down(figures, labels)
    lengths = {role: [one["length"] for group in own for one in group] for role, own in groups.items()}
    spread = {role: np.percentile(own, [50, 95, 100], method="higher").tolist() for role, own in lengths.items()}
    pass_reward = options.reward_among(list(groups["model"][0][0]["rewards"]))

    report: dict[str, Any] = {"prompts": len(groups["model"]), "samples": options.samples}
    report |= {"pass_reward": pass_reward, "pass_threshold": options.pass_threshold}
    report |= _columns_as_json(columns)
    for role, name in names.items():
        report[role] |= {"name": name, "lengths": dict(zip(("median", "p95", "max"), spread[role], strict=True))}
    if options.by:
        values = {label: {"prompts": labels.count(label), **_columns_as_json(own)} for label, own in parts.items()}
        report["by"] = {"column": options.by, "values": values}
    (output / "report.json").write_text(json.dumps(report, indent=2) + "\n")

    table = [["", *columns], *_rows(columns)]
    table.append(["median, p95, max", *(", ".join(map(str, own)) for own in spread.values()), ""][: len(table[0])])
    print("", *(f"{role}: {name}" for role, name in names.items()), "", sep="\n")
    _print_table(table)
    if options.by:
        table = [[options.by, "prompts", "", *columns]]
        for label, own in parts.items():
            heading = [" ".join(printable(label).split())[:40] or "(empty)", str(labels.count(label))]
            table += [[*(["", ""] if at else heading), *row] for at, row in enumerate(_rows(own))]
        print()
        _print_table(table)
    print(f"\nIntervals are 95%. A sample passes if `{pass_reward}` is at least {options.pass_threshold:g}.")
    for role in groups:
        if unscored := sum(one["passed"] is None for group in groups[role] for one in group):
            print(f"It did not score {unscored} of the {role}'s {len(lengths[role])} samples, which are left out.")
    print(*_advice(columns["model"], options.samples), f"The samples and report.json are in {output}", sep="\n")


def _rows(columns: scores.Columns) -> list[list[str]]:
    return [[name, *(_cell(name, role, own[name]) for role, own in columns.items())] for name in columns["model"]]


def _print_table(table: list[list[str]]) -> None:
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    print(*("   ".join(map(str.ljust, row, widths)).rstrip() for row in table), sep="\n")


def _columns_as_json(columns: scores.Columns) -> dict[str, Any]:
    return {role: {name: _as_json(estimate) for name, estimate in own.items()} for role, own in columns.items()}


def _as_json(estimate: Estimate) -> dict[str, float | None]:
    return {key: None if math.isnan(value) else value for key, value in estimate._asdict().items()}


def _cell(name: str, role: str, estimate: Estimate) -> str:
    sign = "+" if role == "difference" else ""
    form = sign + (".1%" if scores.is_share(name) else ".1f" if "length" in name else ".3f")
    value, low, high = (format(number, form) for number in estimate)
    if math.isnan(estimate.value):
        return "no scores"
    return value if math.isnan(estimate.low) else f"{value} [{low}, {high}]"


def _advice(figures: dict[str, Estimate], samples: int) -> list[str]:
    """Returns lines of advice on whether the data can teach this model anything."""
    lines = []
    differ = figures["rewards differ"].value
    if samples > 1 and differ >= 0.2:
        lines.append(f"This model can learn from {differ:.0%} of these prompts: their samples' rewards differ.")
    elif samples > 1 and not math.isnan(figures["reward"].value):
        fix = "Use easier prompts, a stronger model, or a reward with partial credit"
        fix = "Use harder prompts" if figures["always solved"].value > 0.5 else fix
        lines.append(f"There is little to learn: rewards differ between the samples of {differ:.0%} of prompts. {fix}.")
    if figures["cut off"].value > 0.5:
        lines.append("Most samples were cut off. Raise `max_completion_length`, or ask for shorter answers.")
    return lines
