"""Naming the machine that a result comes from."""

from importlib import import_module

import torch


def machine() -> str:
    device = torch.cuda.get_device_name() if torch.cuda.is_available() else "CPU"
    return ", ".join([device, *(f"{name} {import_module(name).__version__}" for name in ("vllm", "trl", "torch"))])
