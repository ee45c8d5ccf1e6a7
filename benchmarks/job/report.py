"""Results of `benchmarks.job` as tables and a chart: `python -m benchmarks.job.report RESULTS.json ...`."""

import argparse
import json
import threading
from pathlib import Path
from statistics import median
from typing import Any

from benchmarks.job.arms import PEERS
from benchmarks.job.chart import Pair, draw

Figures = dict[str, Any]
_PRINTED = ("seconds", "step/update_seconds", "rollout/decode_seconds")  # of a step. The file has all its figures.
_LEAST_SPREAD = 0.75  # of the experts that even routers would read


class Results:
    """Each figure is printed and saved as it comes, so that a benchmark that is cut short loses nothing."""

    def __init__(self, machine: str, path: Path | None) -> None:
        self.data: dict[str, Any] = {"machine": machine, "jobs": {}}
        self._path, self._lock = path, threading.Lock()

    def add_job(self, job: str, fields: Figures) -> None:
        with self._lock:
            self.data["jobs"][job] = {"fields": fields, "arms": {}}

    def record(self, job: str, arm: str, **figures: Any) -> None:
        """A list is added to the earlier ones of its name."""
        with self._lock:
            run = self.data["jobs"][job]["arms"].setdefault(arm, {})
            for name, value in _rounded(figures).items():
                run[name] = run.get(name, []) + value if isinstance(value, list) else value
                if name in ("steps", "warm_ups"):
                    value = {key: value[0][key] for key in _PRINTED if key in value[0]}
                if name != "plan":  # the trainer has printed it
                    print(f"[{job} {arm}] {name}: {value}", flush=True)
            if self._path:
                partial = self._path.with_name(f"{self._path.name}.partial")
                partial.write_text(json.dumps(self.data, indent=1) + "\n")
                partial.replace(self._path)


def _rounded(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _rounded(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_rounded(item) for item in value]
    return round(value, 5) if isinstance(value, float) else value


def tables(results: dict[str, Any]) -> str:
    """Returns a table of steps, one of memory and start-up, and what went wrong."""
    steps, starts, notes = [], [], []
    for job, entry in results["jobs"].items():
        for arm, run in entry["arms"].items():
            names = {"Job": job, "Arm": arm}
            if run.get("steps"):
                own = _typical_steps(run, entry["fields"])
                steps.append(names | _step_cells(own, run["steps"], volley=_volleys_seconds(entry, arm)))
            if "started_alone" in run:
                starts.append(names | _start_cells(run))
            notes += [f"- {job}, {arm}: {note}" for note in _notes(run)]
    parts = [f"On {results['machine']}. Times are in seconds, and sizes in GiB.", _table(steps), _table(starts)]
    return "\n\n".join(filter(None, [*parts, "\n".join(notes)]))


def _typical_steps(run: Figures, job: Figures) -> list[Figures]:
    """Stale steps differ in what they draw and train on, and become one step that does both for one batch's tokens."""
    steps = run["steps"]
    if "batch_tokens" not in run:
        return steps
    total = {key: sum(step.get(key, 0) for step in steps) for key in steps[0]}
    drawn = total["staleness/drawn_tokens"] / run["batch_tokens"]
    trained = total["completions/mean_length"] * job["prompts"] * job["group"] / run["batch_tokens"]
    rollout = total["step/rollout_seconds"]
    scaled = {key: total[key] / trained for key in ("step/sync_seconds", "step/update_seconds")}
    seconds = rollout / drawn + (total["seconds"] - rollout) / trained
    return [scaled | {"seconds": seconds, "step/rollout_seconds": rollout / drawn}]


def _volleys_seconds(entry: Figures, arm: str) -> float | None:
    """Returns the step that another arm of this job is compared with."""
    volley = entry["arms"].get("volley", {})
    return _seconds(_typical_steps(volley, entry["fields"])) if arm != "volley" and "steps" in volley else None


def _seconds(steps: list[Figures]) -> float:
    return median(step["seconds"] for step in steps)


def _step_cells(typical: list[Figures], steps: list[Figures], volley: float | None) -> dict[str, str]:
    seconds = [step["seconds"] for step in steps]
    cells = {"Step": f"{_seconds(typical):.2f}", "Spread": f"{min(seconds):.2f} to {max(seconds):.2f} ({len(steps)})"}
    parts = [_parts(step) for step in typical if "step/update_seconds" in step]
    for name in ("Rollout", "Of which decoding", "Update", "Rest"):
        cells[name] = _median([part[name] for part in parts], ".2f")
    gaps = [step.get("sampling/sampling_logp_difference/mean", step.get("rollout/logprob_gap")) for step in steps]
    cells["Logprob gap"] = _median(gaps, ".4f")
    cells["Tokens a row"] = _median([step.get("completions/mean_length") for step in steps], ".0f")
    return cells | {"Over Volley's": f"{_seconds(typical) / volley:.2f}x" if volley else ""}


def _parts(step: Figures) -> dict[str, float | None]:
    """Splits a step of Volley's. The rollout includes the sync and the check."""
    rollout, update = step["step/sync_seconds"] + step["step/rollout_seconds"], step["step/update_seconds"]
    return {
        "Rollout": rollout,
        "Of which decoding": step.get("rollout/decode_seconds"),
        "Update": update,
        "Rest": step["seconds"] - rollout - update,
    }


def _start_cells(run: Figures) -> dict[str, str]:
    def cell(name: str) -> str:
        return f"{run[name]:.1f}" if name in run else ""

    return {
        "Decoder": run.get("decoder", ""),
        "Memory": cell("memory_gib") + (", filled" if run.get("filled") else ""),
        "Planned": cell("planned_gib"),
        "Peak": cell("peak_gib"),
        "Started": "alone" if run["started_alone"] else "with others",
        "Imports": cell("import_seconds"),
        "Loading": cell("load_seconds"),
        "Then to the first rollout's end": cell("first_rollout_seconds"),
        "To the first step's": cell("first_step_seconds"),
    }


def _notes(run: Figures) -> list[str]:
    notes = [f"{name.replace('_', ' ')}: {run[name]}" for name in ("best_settings", "linear_attention") if name in run]
    if "batch_tokens" in run:
        notes.append(f"its step is scaled to one batch's {run['batch_tokens']:,} tokens, drawn and trained on.")
    if read := run.get("experts_read"):
        notes.append(
            f"a step reads {read['share']:.0%} of the experts, and even routers would read {read['if_even']:.0%}."
        )
        if read["share"] < _LEAST_SPREAD * read["if_even"]:
            notes.append("its routers do not spread the tokens, so decoding may look faster than it is.")
    if "skipped" in run:
        notes.append(f"not run, as {run['skipped']}.")
    elif "failed" in run:
        notes.append(f"failed. {run['failed'].splitlines()[0]}")
    elif run.get("stage") != "finished":
        notes.append("did not finish.")
    return notes


def _median(values: list[float | None], form: str) -> str:
    known = [value for value in values if value is not None]
    return format(median(known), form) if known else ""


def _table(rows: list[dict[str, str]]) -> str:
    if not rows:
        return ""
    lines = [list(rows[0]), ["---"] * len(rows[0]), *(list(row.values()) for row in rows)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def against_fastest_peer(files: list[dict[str, Any]]) -> dict[str, Pair]:
    """Returns a pair for each job that Volley and another trainer have both finished, by a label for the chart.

    Of several runs of a job, the smallest gain counts. A peer that ran without Volley is marked, and is compared with
    Volley's slowest run of the same job on the same kind of card.
    """
    runs = [(one["machine"], entry["fields"], _finished(entry)) for one in files for entry in one["jobs"].values()]
    pairs: dict[str, Pair] = {}
    for machine, job, seconds in runs:
        volleys = [other["volley"] for *which, other in runs if which == [machine, job] and "volley" in other]
        if volleys and (peers := seconds.keys() & PEERS):
            peer = min(peers, key=seconds.__getitem__)
            name = PEERS[peer] + ("" if "volley" in seconds else ", from another run")
            pair, label = Pair(name, seconds[peer], seconds.get("volley", max(volleys))), _label(job)
            pairs[label] = min(pairs.get(label, pair), pair, key=lambda one: one.gain)
    return dict(sorted(pairs.items(), key=lambda item: item[1].gain))


def _finished(entry: Figures) -> dict[str, float]:
    """Returns the seconds of a step, for each of a job's arms that has finished."""
    runs = {arm: run for arm, run in entry["arms"].items() if run.get("stage") == "finished" and "steps" in run}
    return {arm: _seconds(_typical_steps(run, entry["fields"])) for arm, run in runs.items()}


def _label(job: Figures) -> str:
    model = job["model"].title().replace("Gpt-Oss", "gpt-oss") + " with LoRA" * bool(job["lora"])
    tokens = f"{'up to ' * bool(job['median'])}{job['tokens']:,}"
    batch = f"{job['prompts']} x {job['group']} rows, {job['prompt_tokens']:,} + {tokens} tokens"
    return f"{model}\n{batch}" + " and an image" * bool(job["image_tokens"])


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", nargs="+", type=Path)
    parser.add_argument("--chart", type=Path, help="draw Volley against the fastest other trainer on each job")
    args = parser.parse_args(argv)
    loaded = [json.loads(path.read_text()) for path in args.results]
    print("\n\n".join(map(tables, loaded)))
    if args.chart:
        if not (pairs := against_fastest_peer(loaded)):
            parser.error("there is nothing to draw: no job was finished by both `volley` and another trainer")
        draw(pairs, args.chart)


if __name__ == "__main__":
    main()
