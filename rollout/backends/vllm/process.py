"""Keeping vLLM's start-up from changing the trainer's process."""

import logging
import os
import random
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from typing import Any

import numpy as np
import psutil
import torch
import torch.distributed as dist

# Warnings that our own settings bring about on every start, and that a user can do nothing about.
_EXPECTED_WARNINGS = (
    "Enforce eager set",
    "JIT compilation during inference",  # it fires for the trainer's kernels and ours too
    "Model Runner V2 requires Triton",  # on a CPU
    "The global random seed is set to",  # `starting_engine` restores it
    "Unknown vLLM environment variable detected: VLLM_DIST_IDENT",  # left by an earlier engine
    "Inductor compilation was disabled by user settings",
    "is not found in LD_PRELOAD",
    "CPU backend doesn't allow to use",
    ": Failed to load weights",  # of a tied head, or a module with only buffers. `loading` checks coverage itself.
    "Mamba cache mode is set to 'align'",
)


def prepare_environment() -> None:
    os.environ.setdefault("VLLM_NO_USAGE_STATS", "1")
    os.environ.setdefault("VLLM_CPU_OMP_THREADS_BIND", "nobind")  # the cores are the trainer's too
    # Importing TRL sets the level to ERROR, which would hide vLLM's warnings about weights and caches.
    level = os.environ.get("VLLM_LOGGING_LEVEL")
    set_by_trl = level == "ERROR" and "trl" in sys.modules and "VLLM_LOGGING_LEVEL" not in psutil.Process().environ()
    if level is None or set_by_trl:
        os.environ["VLLM_LOGGING_LEVEL"] = "WARNING"


def quiet_logs() -> None:
    """Apply the level, even if vLLM was imported before it was chosen."""
    level = os.environ.get("VLLM_LOGGING_LEVEL", "WARNING").upper()
    logger = logging.getLogger("vllm")
    if os.environ.get("VLLM_LOGGING_CONFIG_PATH") or not logger.handlers:
        return
    logger.setLevel(level)
    for handler in logger.handlers:
        handler.setLevel(level)
        if level == "WARNING":
            handler.addFilter(_is_worth_showing)


def _is_worth_showing(record: logging.LogRecord) -> bool:
    return not any(text in record.getMessage() for text in _EXPECTED_WARNINGS)


@contextmanager
def _caller_random_state(device: torch.device) -> Iterator[None]:
    python_state, numpy_state = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng(devices=[device] if device.type == "cuda" else []):
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)


@contextmanager
def _caller_precision() -> Iterator[None]:
    """Restores the caller's float32 matmul precision. Transformers sets TF32 by torch's newer API, vLLM by the older.

    Torch refuses to read the older setting while the two disagree, so the newer ones are saved and cleared first.
    """
    backends: Any = torch.backends
    switches = {}
    for backend in (backends, backends.cuda.matmul, backends.mkldnn.matmul):  # the last two inherit from the first
        switches[backend], backend.fp32_precision = backend.fp32_precision, "none"
    older = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("highest")
    try:
        yield
    finally:
        torch.set_float32_matmul_precision(older)
        for backend, precision in switches.items():
            backend.fp32_precision = precision


@contextmanager
def starting_engine(device: torch.device) -> Iterator[None]:
    """Give vLLM the launcher's variables and a process group, then undo what its start-up does to the process."""
    environment = dict(os.environ)
    threads, set_threads = torch.get_num_threads(), torch.set_num_threads
    try:
        # A lone process has no reason to listen on the network.
        if not dist.is_initialized() or dist.get_world_size() == 1:
            os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
            os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
            os.environ.setdefault("VLLM_HOST_IP", "127.0.0.1")
        if not dist.is_initialized():
            dist.init_process_group(
                "nccl" if device.type == "cuda" else "gloo", store=dist.HashStore(), rank=0, world_size=1
            )
        # Expandable segments defeat sleep. vLLM turns them off for its pool, but 0.26 looks only under the older name.
        if "PYTORCH_ALLOC_CONF" in os.environ:
            os.environ.setdefault("PYTORCH_CUDA_ALLOC_CONF", os.environ["PYTORCH_ALLOC_CONF"])
        os.environ.update(RANK=str(dist.get_rank()), WORLD_SIZE=str(dist.get_world_size()))
        os.environ["LOCAL_RANK"] = os.environ.get("LOCAL_RANK", "0") if device.index is None else str(device.index)
        # vLLM wants a file descriptor, which a notebook's or a captured `stdout` may lack.
        with _caller_random_state(device), _caller_precision(), redirect_stdout(sys.__stdout__):
            yield
    finally:
        # Left set, RANK would make a later `Accelerator` think that it was launched, and LD_PRELOAD would reach
        # every subprocess of a reward function. vLLM's own variables stay, as it reads some of them later.
        for name in set(os.environ) - set(environment):
            if not name.startswith("VLLM_"):
                del os.environ[name]
        os.environ.update({name: value for name, value in environment.items() if not name.startswith("VLLM_")})
        torch.set_num_threads = set_threads  # the CPU worker puts a no-op in its place
        torch.set_num_threads(threads)
