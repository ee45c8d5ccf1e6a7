"""Simulate how evenly the update's tokens are spread over many ranks.

Run `python -m benchmarks.experiments.balance`. It needs no GPU.

Each rank is a thread that runs the real planner on a batch of its own. No model runs: the passes' tokens are counted.
"""

import argparse
import json
import random
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from itertools import product
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from trl.trainer.utils import pad, shuffle_sequence_dict, split_tensor_dict

from benchmarks.common.workloads import GROUP_SIZE, WORKLOADS, Workload
from trainers.compat.batches import MicroBatch
from trainers.compat.loss import Loss
from trainers.generation.sampling_masks import DenseMasks
from trainers.packed.budget import Load
from trainers.update.planner import Planner

_DDP = Loss("dapo", False, False, True, True, True, True, True, None)
LOSSES = {"ddp": _DDP, "sharded": _DDP._replace(may_split=False)}  # FSDP2 and ZeRO run one pass a micro-batch at most


class ThreadRank:
    """Stands in for one rank's `Link` and accelerator."""

    device = torch.device("cpu")

    def __init__(self, rank: int, board: list[Any], barrier: threading.Barrier) -> None:
        self.rank, self.size, self._board, self._barrier = rank, len(board), board, barrier
        self.num_processes = self.size

    def all_gather(self, own: Any) -> list[Any]:
        self._board[self.rank] = own
        self._barrier.wait()
        gathered = self._board.copy()
        self._barrier.wait()
        return gathered

    def all_to_all(self, outgoing: list[Any]) -> list[Any]:
        return [theirs[self.rank] for theirs in self.all_gather(outgoing)]

    def gather(self, own: torch.Tensor) -> torch.Tensor:
        return torch.cat(self.all_gather(torch.atleast_1d(own)))


def batches_of(workload: Workload, ranks: int, seed: int) -> list[MicroBatch]:
    """One for each rank, with `workload.groups` groups. Half of all groups are flat, wherever they fall."""
    groups, rng = workload.groups * ranks, random.Random(seed)
    drawn = replace(workload, groups=groups).batch(seed, 40000)
    lengths, has_gradient = rng.sample(drawn.lengths, len(drawn.lengths)), rng.sample(range(groups), groups)
    advantages = (torch.tensor(has_gradient) % 2).float().repeat_interleave(GROUP_SIZE)
    batches = []
    for rows in np.split(np.arange(len(lengths)), ranks):
        prompts = pad([torch.tensor(drawn.prompts[row], dtype=torch.int32) for row in rows], padding_side="left")
        completions = pad([torch.ones(lengths[row], dtype=torch.int32) for row in rows])
        batch = {"prompt_ids": prompts, "prompt_mask": prompts > 0, "advantages": advantages[rows]}
        batches.append(batch | {"completion_ids": completions, "completion_mask": completions > 0})
    return batches


def needed_tokens(batch: MicroBatch) -> int:
    """With each prompt once, and flat groups not at all."""
    live = batch["advantages"] != 0
    return int(batch["prompt_mask"][live].sum()) // GROUP_SIZE + int(batch["completion_mask"][live].sum())


def planned_tokens(batches: list[MicroBatch], loss: Loss, balances: bool, micro_batch: int, room: int) -> np.ndarray:
    """`[ranks, passes]`. A pass has `room` for so many tokens."""
    board, barrier = [None] * len(batches), threading.Barrier(len(batches))
    budget: Any = SimpleNamespace(shares=lambda: Load(1 / room))
    steps = len(batches[0]["advantages"]) // micro_batch
    runs = [split_tensor_dict(shuffle_sequence_dict(batch), steps) for batch in batches]

    def plan(rank: int) -> list[int]:
        link: Any = ThreadRank(rank, board, barrier)
        planner = Planner(link, budget, True, True, False, None, link if balances else None)
        planner.plan_rollout(runs[rank], loss, steps, DenseMasks(0))
        passes = [one for batch in runs[rank] for one in planner.passes(batch, loss, needs_one=False)]
        return [one.packed.ids.numel() for one in passes if one.packed]

    with ThreadPoolExecutor(len(batches)) as pool:
        futures = [pool.submit(plan, rank) for rank in range(len(batches))]
        for future in futures:
            future.add_done_callback(lambda done: barrier.abort() if done.exception() else None)
    return np.array([future.result() for future in futures])


def measure(batches: list[MicroBatch], loss: Loss, micro_batch: int, room: int) -> dict[str, float]:
    """Each figure is over the mean of the tokens that the ranks need to run, so tokens that are run twice count too."""
    mean, found = np.mean([needed_tokens(batch) for batch in batches]), {}
    for name, balances in {"unbalanced": False, "balanced": True}.items():
        tokens = planned_tokens(batches, loss, balances, micro_batch, room)
        found[f"{name}_busiest"] = round(tokens.sum(1).max() / mean, 3)
        found[f"{name}_lockstep"] = round(tokens.max(0).sum() / mean, 3)  # each pass lasts as long as its largest part
    return found


def table(cases: list[dict[str, Any]]) -> str:
    lines = [
        "| Workload | Ranks | Groups a rank | Set-up | Busiest rank, unbalanced | Balanced "
        "| Largest part of each pass, unbalanced | Balanced |",
        "|---" * 8 + "|",
    ]
    for case in cases:
        worst = [
            max(step[f"{name}_{figure}"] for step in case["steps"])
            for figure, name in product(("busiest", "lockstep"), ("unbalanced", "balanced"))
        ]
        cells = [case["workload"], case["ranks"], case["groups"], case["setup"], *(f"{one:.2f}" for one in worst)]
        lines.append(f"| {' | '.join(map(str, cells))} |")
    return "\n".join(lines)


def parse_args() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    add = parser.add_argument
    add("--workloads", nargs="+", default=["reasoning", "tail"], choices=WORKLOADS)
    add("--ranks", nargs="+", type=int, default=[8, 64])
    add("--setups", nargs="+", default=list(LOSSES), choices=LOSSES)
    add("--groups", nargs="+", type=int, default=[0, 2], help="on each rank. 0 is as many as the workload has")
    add("--micro-batch", type=int, default=4)
    add("--pass-tokens", type=int, default=20480, help="that the memory budget has room for")
    add("--steps", type=int, default=3, help="each has a batch of its own. The table shows the worst")
    add("--output", type=Path, help="write the results here as JSON")
    return parser.parse_args()


def main(args: argparse.Namespace) -> None:
    torch.manual_seed(0)
    cases = []
    for name, groups, ranks, setup in product(args.workloads, args.groups, args.ranks, args.setups):
        workload = replace(WORKLOADS[name], groups=groups or WORKLOADS[name].groups)
        batches = (batches_of(workload, ranks, seed) for seed in range(args.steps))
        steps = [measure(one, LOSSES[setup], args.micro_batch, args.pass_tokens) for one in batches]
        cases.append({"workload": name, "ranks": ranks, "groups": workload.groups, "setup": setup, "steps": steps})
    print(table(cases))
    if args.output:
        results = {"micro_batch": args.micro_batch, "pass_tokens": args.pass_tokens, "cases": cases}
        args.output.write_text(json.dumps(results, indent=1) + "\n")


if __name__ == "__main__":
    main(parse_args())
