"""Check this machine's GPUs together, and measure how training scales over them: `python -m benchmarks.scaling`.

Each rank gets a whole workload, so a step should take as long on eight GPUs as on one. Half of the groups are flat.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from itertools import product
from pathlib import Path
from statistics import median
from typing import Any

import torch

from benchmarks.common.launching import ON_GPU, ROOT, launch_environment, launch_options, reserved_port
from benchmarks.common.machine import machine
from benchmarks.common.shapes import SHAPES, write_random_model
from benchmarks.common.workloads import WORKLOADS

Case = dict[str, Any]
_CONFIGS = ("ddp", "fsdp2", "zero2", "zero3")
_COLUMNS = {
    "Seconds": "seconds", "Sync": "step/sync_seconds", "Rollout": "step/rollout_seconds",
    "Waiting and rewards": "step/reward_seconds", "Update": "step/update_seconds",
    "Busiest rank": "step/busiest_rank", "Logprob gap": "rollout/logprob_gap", "Collectives a step": "collectives",
}  # fmt: skip


def parse_args() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    add, most = parser.add_argument, torch.cuda.device_count() or 2
    add("--model", default="qwen2.5-1.5b", help=f"a checkpoint, or a shape for random weights: {', '.join(SHAPES)}")
    add("--tokenizer", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="for a shape")
    add("--workload", default="tail", choices=["short", "long", "tail", "reasoning", "smoke-tail"])
    add("--ranks", nargs="+", type=int, default=sorted({1, min(2, most), most}))
    add("--configs", nargs="+", default=["ddp", "fsdp2"], choices=_CONFIGS)
    add("--lora", nargs="+", type=int, default=[0], help="ranks of a LoRA on every linear layer. 0 trains all weights")
    add("--micro-batch", type=int, default=4)
    add("--steps", type=int, default=3, help="timed steps, after a warm-up step")
    add("--output", type=Path, help="write the results here as JSON")
    args = parser.parse_args()
    if min(args.ranks) < 1 or (ON_GPU and max(args.ranks) > most):
        parser.error(f"each rank needs a GPU, and this machine has {most}")
    return args


def main(args: argparse.Namespace) -> None:
    launches = [("single_gpu" if ON_GPU else "cpu", 1)] * (1 in args.ranks)
    launches += [(config, ranks) for config, ranks in product(args.configs, args.ranks) if ranks > 1]
    job = {name: getattr(args, name) for name in ("model", "workload", "lora", "micro_batch", "steps")}
    results: dict[str, Any] = job | {"machine": machine(), "cases": [], "failed": []}
    with tempfile.TemporaryDirectory() as folder:
        if args.model in SHAPES:
            write_random_model(args.model, args.tokenizer, folder)
            job["model"] = folder
        for config, ranks in launches:
            if cases := launch(config, ranks, job):
                results["cases"] += [{"config": config, "ranks": ranks} | case for case in cases]
            else:
                results["failed"].append(f"{config} on {ranks}")
            print(table(results), flush=True)
            if args.output:
                args.output.write_text(json.dumps(results, indent=1) + "\n")
    if results["failed"]:
        sys.exit(f"Failed: {', '.join(results['failed'])}. The causes are printed above.")
    print("Every launch trained, with equal weights on its ranks and in their engines.")


def launch(config: str, ranks: int, job: dict[str, Any]) -> list[Case] | None:
    with tempfile.TemporaryDirectory() as folder, reserved_port() as port:
        command = [sys.executable, "-m", "accelerate.commands.launch", *launch_options(config, ranks, port)]
        command += ["-m", "benchmarks.common.scaling_rank", folder, json.dumps(job)]
        code = subprocess.run(command, cwd=ROOT, env=launch_environment()).returncode
        return None if code else json.loads(Path(folder, "cases.json").read_text())


def table(results: dict[str, Any]) -> str:
    def speed(case: Case) -> float:
        return case["tokens"] / median(step["seconds"] for step in case["steps"]) / case["ranks"]

    alone = {case["lora"]: speed(case) for case in results["cases"] if case["ranks"] == 1}
    heads = ["Config", "Ranks", "LoRA", "Tokens a second and rank", "Of one rank's", *_COLUMNS, "Collectives a sync"]
    lines = [f"{results['model']}, {WORKLOADS[results['workload']]}, on {results['machine']}", ""]
    lines += [f"| {' | '.join(heads)} |", "|---" * len(heads) + "|"]
    for case in results["cases"]:
        share = f"{speed(case) / alone[case['lora']]:.0%}" if case["lora"] in alone else ""
        found = ([step[key] for step in case["steps"] if key in step] for key in _COLUMNS.values())
        cells = [case["config"], case["ranks"], case["lora"] or "", f"{speed(case):.0f}", share]
        cells += [*(f"{round(median(values), 3):g}" if values else "" for values in found), case["sync_collectives"]]
        lines.append(f"| {' | '.join(map(str, cells))} |")
    return "\n".join(lines)


if __name__ == "__main__":
    main(parse_args())
