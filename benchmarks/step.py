"""Time whole training steps of stock TRL and of Volley: `python -m benchmarks.step --model qwen2.5-1.5b`."""

import argparse
import json
import random
import tempfile
from pathlib import Path
from statistics import median
from typing import Any

import torch
from datasets import Dataset

from benchmarks import step_runs
from benchmarks.rollout import machine
from benchmarks.shapes import SHAPES, write_random_model
from benchmarks.workloads import GROUP_SIZE, WORDS, WORKLOADS

_KEPT = ("seconds", "peak", "resting", "step/")


def parse_args() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    add = parser.add_argument
    add("--model", default="qwen2.5-1.5b", help=f"a checkpoint, or a shape for random weights: {', '.join(SHAPES)}")
    add("--tokenizer", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="for a shape")
    add("--workloads", nargs="+", default=["short", "long"], choices=["short", "long", "document", "smoke"])
    add("--arms", nargs="+", default=["volley", "trl"], choices=["volley", "trl"])
    add("--micro-batches", nargs="+", type=int, default=[16, 4], help="each takes a new process for each arm")
    add("--steps", type=int, default=3, help="timed steps of each workload, after a warm-up step")
    add("--half-flat", action="store_true", help="also time Volley with equal rewards in half of the groups")
    add("--lora", type=int, default=0, help="the rank of a LoRA on every linear layer")
    add("--kv-gib", type=float, default=6, help="TRL's KV cache. Volley plans its own")
    add("--output", type=Path, help="write the results here as JSON")
    args = parser.parse_args()
    if len({WORKLOADS[name].completion_tokens for name in args.workloads}) > 1:
        parser.error("the workloads of one run must have completions of one length")
    return args


def main(args: argparse.Namespace) -> None:
    runs = [(arm, size) for size in args.micro_batches for arm in args.arms]
    results: dict[str, Any] = {"model": args.model, "lora": args.lora, "machine": machine(), "cases": {}}
    with tempfile.TemporaryDirectory() as folder:
        if args.model in SHAPES:
            write_random_model(args.model, args.tokenizer, folder)
        model = folder if args.model in SHAPES else args.model
        timed = step_runs.in_processes(measure, [(arm, model, size, args) for arm, size in runs])
        for (arm, size), cases in zip(runs, timed, strict=True):
            for case, steps in cases.items():
                results["cases"].setdefault(f"{case}, micro-batch {size}", {})[arm] = steps
            print(table(results), flush=True)
            if args.output:
                args.output.write_text(json.dumps(results, indent=1) + "\n")


def measure(arm: str, model: str, micro_batch: int, args: argparse.Namespace) -> dict[str, list[dict[str, float]]]:
    """One trainer goes through all the cases, a few steps of each."""
    shares = [False, True] if args.half_flat and arm == "volley" else [False]
    plan = [(name, flat) for name in args.workloads for flat in shares for _ in range(args.steps)]
    plan, warm_ups = [(name, False) for name in args.workloads] + plan, len(args.workloads)
    workload = WORKLOADS[args.workloads[0]]
    length = workload.completion_tokens
    has_engine = arm == "volley" or torch.cuda.is_available()
    settings = {
        "max_steps": len(plan),
        "shuffle_dataset": False,
        "num_generations": GROUP_SIZE,
        "per_device_train_batch_size": micro_batch,
        "gradient_accumulation_steps": workload.groups * GROUP_SIZE // micro_batch,
        "max_completion_length": length,
        "generation_kwargs": {"ignore_eos": True, "stop_token_ids": []} if has_engine else {"min_new_tokens": length},
        "model_init_kwargs": {"dtype": "auto"},
    }
    if torch.cuda.is_available():
        settings["vllm_max_model_length"] = max(WORKLOADS[name].max_length for name in args.workloads)
    dataset = Dataset.from_list([row for seed, case in enumerate(plan) for row in prompts(*case, seed)])
    steps = step_runs.train(arm, model, dataset, reward, settings, args.kv_gib, args.lora, warm_ups)
    assert {step["completions/min_length"] for step in steps} == {length}
    cases: dict[str, list[dict[str, float]]] = {}
    for (name, flat), step in zip(plan[warm_ups:], steps[warm_ups:], strict=True):
        kept = {key: round(value, 3) for key, value in step.items() if key.startswith(_KEPT)}
        cases.setdefault(name + ", half flat" * flat, []).append(kept)
    return cases


def prompts(name: str, half_flat: bool, seed: int) -> list[dict[str, Any]]:
    rng, rows = random.Random(seed), WORKLOADS[name].batch(0, 100).prompts[::GROUP_SIZE]
    return [
        {"prompt": " ".join(rng.choices(WORDS, k=len(ids))), "flat": half_flat and group % 2 == 0}
        for group, ids in enumerate(rows)
    ]


def reward(flat: list[bool], **_: Any) -> list[float]:
    """Outside a flat group no reward is the group's mean, and so no advantage is zero."""
    return [0.0 if is_flat else float(row % 2) for row, is_flat in enumerate(flat)]


def table(results: dict[str, Any]) -> str:
    lines = [
        f"{results['model']}{' with LoRA' * bool(results['lora'])} on {results['machine']}",
        "",
        "| Case | Arm | Seconds | Steps | Of which update | Peak GiB | Above rest | Faster than TRL by |",
        "|---|---|---|---|---|---|---|---|",
    ]
    for case, arms in results["cases"].items():
        stock = results["cases"][case.replace(", half flat", "")].get("trl")  # TRL does the same work either way
        for arm, steps in arms.items():
            seconds = median(step["seconds"] for step in steps)
            update = f"{median(step['step/update_seconds'] for step in steps):.2f}" if arm == "volley" else ""
            ratio = f"{median(step['seconds'] for step in stock) / seconds:.2f}x" if stock and arm == "volley" else ""
            top = max(steps, key=lambda step: step.get("peak_gib", 0))
            peak = f"{top['peak_gib']:.1f} | {top['peak_gib'] - top['resting_gib']:.1f}" if "peak_gib" in top else " | "
            lines.append(f"| {case} | {arm} | {seconds:.2f} | {len(steps)} | {update} | {peak} | {ratio} |")
    return "\n".join(lines)


if __name__ == "__main__":
    main(parse_args())
