"""Train one small model with each trainer and several seeds: `python -m benchmarks.learning --chart FILE`."""

import argparse
import json
import random
import string
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import torch
from datasets import Dataset

from benchmarks.common import copying, step_runs
from benchmarks.rollout import machine

ARMS = {"trl": "#8c8c8c", "volley": "#d95f02", "dynamic": "#1b9e77", "fp8": "#7570b3"}
_VOLLEY_WITH: dict[str, dict[str, Any]] = {
    "dynamic": {"dynamic_sampling": 8},
    "fp8": {"quantization": "fp8", "kv_cache_dtype": "fp8"},
}
_SMOOTHING = 3  # steps


def parse_args() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    add = parser.add_argument
    add("--task", default="copy", choices=["copy", "rare"], help="in `rare`, most groups are flat at first")
    add("--model", help="a checkpoint, for `rare`. `copy` makes its own")
    add("--arms", nargs="+", default=["volley", "trl"], choices=ARMS)
    add("--seeds", nargs="+", type=int, default=[0, 1, 2])
    add("--steps", type=int, default=20)
    add("--rows", type=int, default=128, help="of each step, in groups of 8")
    add("--max-tokens", type=int, default=copying.LENGTH + 1)
    add("--learning-rate", type=float, default=1e-4)
    add("--lora", type=int, default=0, help="the rank of a LoRA on every linear layer")
    add("--target", type=float, default=0.65, help=f"the reward to reach, as a mean over {_SMOOTHING} steps")
    add("--output", type=Path, help="write the results here as JSON")
    add("--chart", type=Path)
    args = parser.parse_args()
    if (args.task == "rare") != bool(args.model):
        parser.error("`--model` and `--task rare` go together")
    return args


def main(args: argparse.Namespace) -> None:
    results: dict[str, Any] = {"task": args.task, "machine": machine(), "runs": {arm: [] for arm in args.arms}}
    with tempfile.TemporaryDirectory() as folder:
        if args.task == "copy":
            copying.write_model(folder)
        calls = [(arm, args.model or folder, seed, args) for seed in args.seeds for arm in args.arms]
        for (arm, *_), run in zip(calls, step_runs.in_processes(learn, calls), strict=True):
            results["runs"][arm].append(run)
            if args.output:
                args.output.write_text(json.dumps(results) + "\n")
    print(table(results, args.target))
    if args.chart:
        chart(results, args.chart)


def learn(arm: str, model: str, seed: int, args: argparse.Namespace) -> dict[str, Any]:
    micro_batch = min(args.rows, 256)
    settings = {
        "seed": seed,
        "max_steps": args.steps,
        "learning_rate": args.learning_rate,
        "lr_scheduler_type": "constant",
        "num_generations": 8,
        "per_device_train_batch_size": micro_batch,
        "gradient_accumulation_steps": args.rows // micro_batch,
        "max_completion_length": args.max_tokens,
        **({"vllm_max_model_length": 128 + args.max_tokens} if torch.cuda.is_available() else {}),
        **_VOLLEY_WITH.get(arm, {}),
    }
    dataset = copying.prompts() if args.task == "copy" else random_words()
    reward = copying.share_copied if args.task == "copy" else begins_with_a_vowel
    steps = step_runs.train(
        arm, model, dataset, reward, settings, kv_gib=1, lora={"r": args.lora} if args.lora else None
    )
    return {
        "seed": seed,
        # Under dynamic sampling `reward` is that of the chosen groups, which says little about the policy.
        "reward": [round(step.get("dynamic_sampling/sampled_reward", step["reward"]), 4) for step in steps],
        "flat": [round(step["frac_reward_zero_std"], 3) for step in steps],
        "seconds": np.cumsum([step["seconds"] for step in steps]).round(2).tolist(),
    }


def random_words() -> Dataset:
    rng = random.Random(0)
    return Dataset.from_list([{"prompt": "".join(rng.choices(string.ascii_letters, k=8))} for _ in range(4096)])


def begins_with_a_vowel(completions: list[str], **_: Any) -> list[float]:
    return [float(text.startswith(tuple("aeiou"))) for text in completions]


def table(results: dict[str, Any], target: float) -> str:
    lines = [
        f"{results['task']} on {results['machine']}",
        "",
        f"| Arm | Seed | Flat groups in step 1 | Last reward | Steps to {target} | Seconds to {target} |",
        "|---|---|---|---|---|---|",
    ]
    for arm, runs in results["runs"].items():
        for run in runs:
            smooth = np.convolve(run["reward"], np.ones(_SMOOTHING) / _SMOOTHING)[: len(run["reward"])]
            at = next((at for at, reward in enumerate(smooth) if reward >= target), None)
            reached = "not reached | " if at is None else f"{at + 1} | {run['seconds'][at]:.1f}"
            lines.append(f"| {arm} | {run['seed']} | {run['flat'][0]:.0%} | {smooth[-1]:.2f} | {reached} |")
    return "\n".join(lines)


def chart(results: dict[str, Any], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 3.2), layout="constrained")
    by_step, by_clock = figure.subplots(1, 2, sharey=True)
    for arm, runs in results["runs"].items():
        for run in runs:
            label = arm if run is runs[0] else None
            by_step.plot(range(1, len(run["reward"]) + 1), run["reward"], color=ARMS[arm], linewidth=1, label=label)
            by_clock.plot(run["seconds"], run["reward"], color=ARMS[arm], linewidth=1)
    by_step.set(xlabel="Optimizer step", ylabel="Reward")
    by_clock.set(xlabel="Seconds of training")
    by_step.legend(frameon=False)
    figure.savefig(path, dpi=110)


if __name__ == "__main__":
    main(parse_args())
