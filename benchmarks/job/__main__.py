"""Time an ordinary GRPO script with Volley, TRL and Unsloth: `python -m benchmarks.job notebook`."""

import argparse
import json
import math
import os
import shutil
import signal
import sys
import tempfile
from contextlib import ExitStack
from dataclasses import asdict
from functools import partial
from pathlib import Path

from benchmarks.job import report, turns
from benchmarks.job.arms import PEERS, VARIANTS, parse_arm
from benchmarks.job.card import Card
from benchmarks.job.jobs import JOBS, Job, Run, parse_job, why_not
from benchmarks.job.process import Process


def parse_args(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks.job", description=__doc__)
    add = parser.add_argument
    add(
        "jobs",
        nargs="+",
        metavar="JOB[:FIELD=VALUE,...][@ARM,...]",
        help=f"one of {', '.join(JOBS)}, with any changes to {', '.join(Job.__annotations__)}. For example, "
        "`notebook:gib=13,fill` fills all of the card but 13 GiB, `short:cold` starts with empty compile caches, "
        "and `notebook:model=Qwen/Qwen3-4B` loads a real checkpoint. `short@loop` adds an arm for that job alone",
    )
    add(
        "--arms",
        nargs="+",
        default=["volley", "trl"],
        help=f"volley, loop, {', '.join(PEERS)}, or volley with any of +{', +'.join(VARIANTS)}. "
        "By default volley and trl",
    )
    add("--steps", type=int, default=3, help="the steps that are timed, by default 3. With 0, only the start is")
    add("--seconds", type=float, default=math.inf, help="a run takes no further step once its steps have had this long")
    add("--warm-ups", type=int, default=1, help="the steps before those, by default 1")
    add("--tokenizer", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="for a shape")
    add("--volley-settings", type=json.loads, default={}, help="further settings for Volley's config, as JSON")
    add("--unsloth-python", default=sys.executable, help="the interpreter that has Unsloth")
    add("--unsloth-path", help="the PYTHONPATH that has Unsloth")
    add("--timeout", type=float, default=1200, help="the most seconds for any one stage of a run")
    add("--profile", action="store_true", help="take one more step, and print where its time goes")
    add("--output", type=Path, help="write the results here as JSON")
    args = parser.parse_args(argv)
    if args.steps < 0 or args.warm_ups < 1 or args.seconds <= 0:
        parser.error("`--steps` must be at least 0, `--warm-ups` at least 1, and `--seconds` above 0")
    if not shutil.which(args.unsloth_python):
        parser.error(f"`--unsloth-python` is no program: {args.unsloth_python}")
    try:
        named = [text.partition("@")[::2] for text in args.jobs]
        args.jobs = {name: parse_job(name) for name, _ in named}
        own = [(name, arm) for name, arms in named for arm in arms.split(",") if arm]
        runs = dict.fromkeys([(name, arm) for arm in args.arms for name in args.jobs] + own)
        # Engines take long to start, so those of one kind start together. Volley's figures come first.
        order = ["volley", "loop", *PEERS]
        args.runs = sorted(runs, key=lambda run: order.index(parse_arm(run[1]).partition("+")[0]))
    except ValueError as error:
        parser.error(str(error))
    return args


def main(argv: list[str] | None = None) -> bool:
    """Returns whether every run finished."""
    args, card = parse_args(argv), Card()
    if args.output:
        args.output.parent.mkdir(parents=True, exist_ok=True)
    results, processes = report.Results(card.name, args.output), []
    with ExitStack() as stack:
        stack.callback(lambda: print(f"\n{report.tables(results.data)}", flush=True))
        folder = stack.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True))
        for name, job in args.jobs.items():
            results.add_job(name, asdict(job))
        for name, arm in args.runs:
            if reason := why_not(arm, args.jobs[name]):
                results.record(name, arm, skipped=reason)
            else:
                processes.append(start(name, arm, args, results, tempfile.mkdtemp(dir=folder)))
                stack.callback(processes[-1].end, "The benchmark was stopped.")
        turns.time_all(processes, card, partial(checkpoint, args.tokenizer, Path(folder)), args.timeout)
    return all(process.stage == "finished" for process in processes)


def start(name: str, arm: str, args: argparse.Namespace, results: report.Results, folder: str) -> Process:
    run = Run(
        job=args.jobs[name],
        arm=arm,
        folder=folder,
        warm_ups=args.warm_ups,
        steps=args.steps,
        seconds=args.seconds,
        volley_settings=args.volley_settings,
        profiles=args.profile,
    )
    python, path = sys.executable, os.environ.get("PYTHONPATH", "")
    if arm == "unsloth":
        python, path = os.path.abspath(shutil.which(args.unsloth_python)), args.unsloth_path or path
    results.record(name, arm, stage="started")
    return Process(f"{name} {arm}", run, partial(results.record, name, arm), python, path)


def checkpoint(tokenizer: str, folder: Path, run: Run) -> str:
    """Returns the name or folder of a run's model. A shape's weights go to the disk only for Unsloth."""
    from benchmarks.common import shapes

    model, has_weights = run.job.model, run.arm == "unsloth"
    if model not in shapes.SHAPES:
        return os.path.abspath(model) if os.path.exists(model) else model
    target = folder / ("with-weights" if has_weights else "without-weights") / model
    if not (target / "config.json").exists():
        (shapes.write_random_model if has_weights else shapes.write_without_weights)(model, tokenizer, str(target))
    return str(target)


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))  # so that the runs are ended and the tables printed
    sys.exit(not main())
