"""Learn a task of widely varying lengths, on-policy and with `max_staleness`.

Run `python -m benchmarks.experiments.staleness`.
"""

import argparse
import json
import tempfile
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np
from transformers import TrainerCallback

from benchmarks.common import either_trainer
from benchmarks.common.machine import machine
from benchmarks.experiments import countdown
from benchmarks.job.clock import now

_GROUP = 8  # rows
_KEPT = ("reward", "completions/mean_length", "completions/max_length", "step/rollout_seconds", "staleness/mean")
_MARGIN = 0.01  # of reward. The on-policy run hovers around its last one, and so has reached that within a margin.


def parse_args() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    add = parser.add_argument
    add("--max-staleness", type=int, default=3)
    add("--seeds", nargs="+", type=int, default=[0, 1, 2])
    add("--steps", type=int, default=24)
    add("--eval-steps", type=int, default=3, help="between two evaluations, whose time does not count")
    add("--groups", type=int, default=16, help=f"in a step, each of {_GROUP} rows")
    add("--median", type=int, default=192, help="of the lengths. The longest are 12 times that, or 2,048")
    add("--learning-rate", type=float, default=6e-4)
    add("--model", help="what an earlier `countdown.write_model` made, to save teaching one")
    add("--output", type=Path, help="write the results here as JSON")
    args = parser.parse_args()
    if min(args.max_staleness, args.steps, args.eval_steps, args.groups, args.median) < 1:
        parser.error("`--max-staleness`, `--steps`, `--eval-steps`, `--groups` and `--median` must be at least 1")
    if args.steps % args.eval_steps:
        parser.error("`--steps` must be a multiple of `--eval-steps`")
    return args


def main(args: argparse.Namespace) -> None:
    settings = {name: getattr(args, name) for name in ("steps", "groups", "median", "learning_rate")}
    results: dict[str, Any] = {"machine": machine(), "settings": settings, "runs": []}
    with tempfile.TemporaryDirectory() as folder:
        if not args.model:
            countdown.write_model(folder)
        model = args.model or folder
        learn(model, args.max_staleness, 0, 4, args)  # compiles the kernels, which the timed runs find cached
        for seed in args.seeds:
            for limit in (0, args.max_staleness):
                results["runs"].append(run := learn(model, limit, seed, args.steps, args))
                print(json.dumps(run), flush=True)
                if args.output:
                    args.output.write_text(json.dumps(results) + "\n")
    print(table(results))


def learn(model: str, limit: int, seed: int, steps: int, args: argparse.Namespace) -> dict[str, Any]:
    """Rewards are those of held-out prompts. In training, staleness changes which prompts a step is scored on."""
    rows, length = args.groups * _GROUP, countdown.most_tokens(args.median)
    settings = {
        "max_staleness": limit, "seed": seed, "max_steps": steps, "learning_rate": args.learning_rate,
        "num_generations": _GROUP, "per_device_train_batch_size": rows, "max_completion_length": length,
        "vllm_max_model_length": length + 1, "eval_strategy": "steps", "eval_steps": args.eval_steps,
        "num_generations_eval": 1, "per_device_eval_batch_size": rows,
        "vllm_importance_sampling_mode": "token_truncate",  # in both arms, so that only staleness differs
    }  # fmt: skip
    data, held_out = countdown.prompts(4096, args.median, 0), countdown.prompts(rows, args.median, 1)
    timer = _StepTimer()
    with tempfile.TemporaryDirectory() as folder:
        parts = {"callbacks": [timer], "eval_dataset": held_out}
        trainer = either_trainer.build("volley", model, data, countdown.share_right, settings, 0, folder, **parts)
        with trainer.sampler:
            trainer.train()
    logs, seconds = trainer.state.log_history, np.cumsum(timer.seconds).round(2).tolist()
    return {
        "max_staleness": limit,
        "seed": seed,
        "decoder": trainer.sampler.stats.decoder,
        "held_out": [
            {"step": log["step"], "seconds": seconds[log["step"] - 1], "reward": round(log["eval_reward"], 4)}
            for log in logs
            if "eval_reward" in log
        ],
        **{key: [round(log.get(key, 0), 4) for log in logs if "reward" in log] for key in _KEPT},
    }


class _StepTimer(TrainerCallback):
    """A step runs from the end of the one before, so that loading data and logging count. Evaluation does not."""

    def __init__(self) -> None:
        self.seconds: list[float] = []
        self._began = 0.0

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        self._began = now()

    on_evaluate = on_train_begin

    def on_step_end(self, *_: Any, **__: Any) -> None:
        began, self._began = self._began, now()
        self.seconds.append(self._began - began)


def table(results: dict[str, Any]) -> str:
    lines = [
        f"countdown on {results['machine']}",
        "",
        "| Seed | `max_staleness` | Mean staleness | Target | Steps to it | Seconds to it | Final reward | All seconds "
        "| Of which rollout |",
        "|---" * 9 + "|",
    ]
    on_policy = {run["seed"]: run["held_out"][-1]["reward"] for run in results["runs"] if not run["max_staleness"]}
    for run in results["runs"]:
        target, last = on_policy[run["seed"]] - _MARGIN, run["held_out"][-1]
        first = next((point for point in run["held_out"] if point["reward"] >= target), None)
        reached = f"{first['step']} | {first['seconds']:.1f}" if first else "not reached | "
        lines.append(
            f"| {run['seed']} | {run['max_staleness']} | {fmean(run['staleness/mean']):.1f} | {target:.3f} | {reached} "
            f"| {last['reward']:.3f} | {last['seconds']:.1f} | {sum(run['step/rollout_seconds']):.1f} |"
        )
    return "\n".join(lines)


if __name__ == "__main__":
    main(parse_args())
