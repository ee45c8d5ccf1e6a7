"""What runs inside an arm's process."""

import gc
import importlib
import os
import time
from typing import Any, NamedTuple

from benchmarks.common import arms
from benchmarks.common.workloads import Requests

PROCESSES = {
    "volley": arms.volley_arms,
    "trl": arms.trl_arms,
    "lean": lambda setup: arms.lean_arms(setup, two_processes=False),
    "lean-2proc": lambda setup: arms.lean_arms(setup, two_processes=True),
}
SCORED_ROWS = 16
_arms: dict[str, arms.Arm] = {}


class Run(NamedTuple):
    seconds: float
    scored: list[tuple[list[int], list[int], list[float], Any]]  # prompt, tokens, logprobs and image of a few rows


def preload(process: str) -> None:
    """The imports, which need no GPU memory, so that all processes can do them at once."""
    defaults = {"VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1", "VLLM_LOGGING_LEVEL": "ERROR"}
    defaults |= {"GLOO_SOCKET_IFNAME": "lo", "VLLM_CPU_OMP_THREADS_BIND": "nobind"}
    defaults["VLLM_CACHE_ROOT"] = os.path.expanduser(f"~/.cache/vllm/benchmark-{process}")  # they compile side by side
    os.environ.update(defaults | dict(os.environ))
    importlib.import_module("vllm.entrypoints.llm")


def start(process: str, setup: arms.Setup, architecture: str) -> list[str]:
    from rollout.backends.vllm.internals import import_model_class

    import_model_class(architecture)
    _arms.update(PROCESSES[process](setup))
    return list(_arms)


def run(arm: str, batch: Requests) -> Run:
    """From lists of token ids to lists of tokens and logprobs, as a trainer sees it."""
    gc.collect()  # or what starting up has left would cost half a second, in whichever call it fell
    prompts, began = batch.prompts, time.perf_counter()
    output = _arms[arm](prompts, batch.lengths, batch.images)
    for tools in batch.tool_outputs:
        prompts = [prompt + tokens + tool for prompt, (tokens, _), tool in zip(prompts, output, tools, strict=True)]
        output = _arms[arm](prompts, batch.lengths, batch.images)
    seconds = time.perf_counter() - began
    assert [len(tokens) for tokens, _ in output] == [len(logprobs) for _, logprobs in output] == batch.lengths
    step = max(1, len(prompts) // SCORED_ROWS)
    return Run(seconds, [(prompts[row], *output[row], batch.images[row]) for row in range(0, len(prompts), step)])


def stop() -> None:
    _arms.clear()
