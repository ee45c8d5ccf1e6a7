"""Running checks on two real ranks, through `accelerate launch` with a shipped config.

They run on two cards where there are two, else on one, else on the CPU. Checks share a launch, as starting is most of
their cost. One that takes the ranks down fails alone: the rest get a new launch.
"""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path
from typing import NamedTuple

import torch

from benchmarks.common.launching import ROOT, launch_environment, launch_options, reserved_port

CARDS = torch.cuda.device_count()
_CHECK_SECONDS = os.environ.get("RANKS_TIMEOUT", "600")  # after which a check prints where it is stuck, and ends


class Result(NamedTuple):
    passed: bool
    log: str
    folder: Path
    codes: list[int]  # of the launchers


def launch(config, checks, root):
    """`config` is a file's name, or `zero2`. `checks` are functions, by their dotted names. Returns their results."""
    root.mkdir(parents=True, exist_ok=True)
    results, left = {}, list(checks)
    while left:
        with open(root / "launcher.log", "w") as log, reserved_port() as port:
            options = {"cwd": ROOT, "env": _environment(), "stdout": log, "stderr": log}
            worker = ["-m", "tests.ranks.worker", str(root), *left]
            launchers = [subprocess.Popen([*command, *worker], **options) for command in _commands(config, port)]
            codes = wait_for_all(launchers)
        for check in [check for check in left if (root / check).exists()] or left[:]:
            passed = len(list((root / check).glob("*.passed"))) == 2
            logs = [*sorted((root / check).glob("*.log")), *[root / "launcher.log"] * any(codes)]
            results[check] = Result(passed, "\n".join(map(_last_lines, logs)), root / check, codes)
            left.remove(check)
    return results


def wait_for_all(launchers):
    """Their exit codes. When one fails, the others are ended, as they would wait for it until a timeout."""
    with ThreadPoolExecutor(len(launchers)) as waiting:
        for ended in as_completed([waiting.submit(launcher.wait) for launcher in launchers]):
            for launcher in launchers if ended.result() else ():
                launcher.terminate()
    return [launcher.returncode for launcher in launchers]


def _last_lines(path):
    lines = path.read_text(errors="replace").splitlines()
    return "\n".join([f"==> {path} <==", *(line[:400] for line in lines[-150:])])


def _commands(config, port):
    """One for each machine."""
    command = [sys.executable, "-m", "accelerate.commands.launch", *launch_options(config, 2, port)]
    if config != "multi_node":
        return [command]
    return [[*command, "--machine_rank", str(rank), *["--gpu_ids", str(rank)] * (CARDS > 1)] for rank in range(2)]


def _environment():
    return launch_environment() | {"RANKS_CARDS": str(CARDS), "RANKS_TIMEOUT": _CHECK_SECONDS, "OMP_NUM_THREADS": "1"}
