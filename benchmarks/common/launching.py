"""Starting ranks on this machine with a shipped config. Without a GPU they run on the CPU, over gloo."""

import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from accelerate import DistributedType, PartialState
from accelerate.state import AcceleratorState

ROOT = Path(__file__).parents[2]
ON_GPU = torch.cuda.is_available()
_LOOPBACK = {
    "MASTER_ADDR": "127.0.0.1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
}


@contextmanager
def reserved_port() -> Iterator[int]:
    """While this socket is bound, the system gives the port to nobody else. Rank 0 may still listen on it."""
    with socket.socket() as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("127.0.0.1", 0))
        yield holder.getsockname()[1]


def launch_options(config: str, ranks: int, port: int) -> list[str]:
    """For `accelerate launch`. `config` is the name of a file in `accelerate_configs`, or `zero2`."""
    file = ROOT / "accelerate_configs" / f"{config.replace('zero2', 'zero3')}.yaml"
    options = ["--config_file", str(file), "--num_processes", str(ranks)]
    options += ["--main_process_ip", "127.0.0.1", "--main_process_port", str(port)]
    return options + ["--zero_stage", "2"] * (config == "zero2") + ["--mixed_precision", "no"] * (not ON_GPU)


def launch_environment() -> dict[str, str]:
    # Transformers cannot load an optimizer onto "cpu:0", which Accelerate would make of it.
    on_cpu = {"DS_ACCELERATOR": "cpu", "ACCELERATE_TORCH_DEVICE": "cpu", "OMP_NUM_THREADS": "1"}
    return os.environ | _LOOPBACK | ({} if ON_GPU else on_cpu)


def engine_environment(kind: str) -> dict[str, str]:
    """For a quiet process that may start vLLM. Engines that compile side by side each need a cache, named by `kind`."""
    defaults = {
        "VLLM_CACHE_ROOT": os.path.expanduser(f"~/.cache/vllm/{kind}"),
        "VLLM_CPU_OMP_THREADS_BIND": "nobind",
        "VLLM_LOGGING_LEVEL": "ERROR",
        "VLLM_NO_USAGE_STATS": "1",
        "HF_HUB_DISABLE_TELEMETRY": "1",
        "UNSLOTH_DISABLE_STATISTICS": "1",
        "HF_HUB_DISABLE_PROGRESS_BARS": "1",
        "TRL_EXPERIMENTAL_SILENCE": "1",
    }
    return defaults | os.environ | _LOOPBACK


def join_ranks() -> None:
    """Each rank calls it first."""
    if not ON_GPU:
        import deepspeed

        deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # which takes a minute to compile
    PartialState(cpu=not ON_GPU)


def device_settings() -> dict[str, Any]:
    """For a trainer's config: bf16 on a GPU, and float32 on a CPU. Call it before building each trainer."""
    if ON_GPU:
        return {"use_cpu": False, "bf16": True}
    if "true" not in (os.environ.get("ACCELERATE_USE_FSDP"), os.environ.get("ACCELERATE_USE_DEEPSPEED")):
        return {"use_cpu": True, "bf16": False}
    # Accelerate sets FSDP and DeepSpeed aside on a CPU, so it is told that the ranks are GPUs.
    AcceleratorState._reset_state()
    PartialState().distributed_type = DistributedType.MULTI_GPU
    posing = {"use_cpu": False, "accelerator_config": {"use_configured_state": True}, "dataloader_pin_memory": False}
    return posing | {"bf16": False}
