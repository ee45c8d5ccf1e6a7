"""Running checks on two real ranks, through `accelerate launch` with a shipped config.

They run on two cards where there are two, else on one, else on the CPU. Checks share a launch, as starting is most of
their cost. One that takes the ranks down fails alone: the rest get a new launch.
"""

import os
import socket
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import torch

ROOT = Path(__file__).parents[2]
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
        with open(root / "launcher.log", "w") as log:
            options = {"cwd": ROOT, "env": _environment(), "stdout": log, "stderr": log}
            worker = ["-m", "tests.ranks.worker", str(root), *left]
            launchers = [subprocess.Popen([*command, *worker], **options) for command in _commands(config)]
            codes = [launcher.wait() for launcher in launchers]
        for check in [check for check in left if (root / check).exists()] or left[:]:
            passed = len(list((root / check).glob("*.passed"))) == 2
            logs = [*sorted((root / check).glob("*.log")), *[root / "launcher.log"] * any(codes)]
            results[check] = Result(passed, "\n".join(map(_last_lines, logs)), root / check, codes)
            left.remove(check)
    return results


def _last_lines(path):
    lines = path.read_text(errors="replace").splitlines()
    return "\n".join([f"==> {path} <==", *(line[:400] for line in lines[-150:])])


def options_for(config):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    file = ROOT / "accelerate_configs" / f"{config.replace('zero2', 'zero3')}.yaml"
    options = ["--config_file", str(file), "--num_processes", "2"]
    options += ["--main_process_ip", "127.0.0.1", "--main_process_port", str(port)]
    return options + ["--zero_stage", "2"] * (config == "zero2") + ["--mixed_precision", "no"] * (not CARDS)


def _commands(config):
    """One for each machine."""
    command = [sys.executable, "-m", "accelerate.commands.launch", *options_for(config)]
    if config != "multi_node":
        return [command]
    return [[*command, "--machine_rank", str(rank), *["--gpu_ids", str(rank)] * (CARDS > 1)] for rank in range(2)]


def _environment():
    own = {"RANKS_DEVICE": ("cpu", "one card", "two cards")[min(CARDS, 2)], "RANKS_TIMEOUT": _CHECK_SECONDS}
    own |= {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo", "VLLM_HOST_IP": "127.0.0.1"}
    # Transformers cannot load an optimizer onto "cpu:0", which Accelerate would make of it.
    return os.environ | own | ({} if CARDS else {"DS_ACCELERATOR": "cpu", "ACCELERATE_TORCH_DEVICE": "cpu"})
