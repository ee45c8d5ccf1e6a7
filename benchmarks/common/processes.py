"""Running each arm of a benchmark in a process of its own, as a process holds one vLLM engine."""

import multiprocessing
import os
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from importlib import import_module
from typing import Any

import torch

from benchmarks.common.launching import engine_environment


def in_processes(function: Callable[..., Any], calls: list[tuple[Any, ...]]) -> Iterator[Any]:
    """Makes one call at a time. Each begins with its arm's name. On a GPU the next does its imports meanwhile."""
    pools = [ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) for _ in calls]
    for at, (arm, *arguments) in enumerate(calls):
        for ahead in range(at, min(len(calls), at + 1 + torch.cuda.is_available())):
            pools[ahead].submit(_preload, calls[ahead][0])
        with pools[at] as pool:
            yield pool.submit(function, arm, *arguments).result()


def _preload(arm: str) -> None:
    os.environ.update(engine_environment(f"benchmark-{arm}"))
    import_module("vllm.entrypoints.llm")
    import_module("trl.trainer.grpo_trainer")
