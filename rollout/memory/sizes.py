"""Reading sizes: from a setting and from the device."""

import re
from collections.abc import Iterable
from numbers import Real
from typing import Any

import psutil
import torch

GIB = 1 << 30
_UNITS = {"mb": 10**6, "gb": 10**9, "tb": 10**12, "mib": 1 << 20, "gib": GIB, "tib": 1 << 40}
_MARGIN = 0.03  # of what is free, for fragmentation
_CUDA_CONTEXT = 3 * GIB // 4  # the driver's and NCCL's share, which torch does not count
_HEADROOM = GIB // 2  # for new graphs and kernels, which the driver allocates
_written_off: list[int] = []
mapped: dict[int, int] = {}
"""The size of each `Block` that is awake and that torch does not count, by its address."""


def parse_budget(value: Any) -> int | float | None:
    """Returns bytes as an int, a fraction of the device as a float, or None for "auto"."""
    if isinstance(value, str):
        if value == "auto":
            return None
        if found := re.fullmatch(r"\s*(\d{0,15}\.?\d{1,15})\s*([mgt]i?b)?\s*", value.lower()):
            value = float(found[1]) * _UNITS.get(found[2], 1)
    if isinstance(value, Real) and not isinstance(value, bool):
        if 0 < float(value) <= 1:
            return float(value)
        if 1 << 20 <= float(value) < 1 << 60:
            return int(float(value))
    raise ValueError(f'`memory_budget` must be "auto", a fraction up to 1, or a size such as "40GiB", not {value!r}.')


def gib(size: float) -> str:
    return f"{size / GIB:.2f} GiB"


def bytes_of(tensors: Iterable[torch.Tensor]) -> int:
    return sum(tensor.numel() * tensor.element_size() for tensor in tensors)


def total_bytes(device: torch.device) -> int:
    return torch.cuda.mem_get_info(device)[1] if device.type == "cuda" else psutil.virtual_memory().total


def write_off(size: int) -> None:
    """Records bytes that torch will count as cached from now on, though no memory is behind them."""
    _written_off.append(size)


def free_bytes(device: torch.device) -> int:
    """Returns the bytes that this process could still allocate, counting what torch has cached."""
    if device.type != "cuda":
        return psutil.virtual_memory().available
    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0] + max(0, cached - sum(_written_off))


def held_bytes(device: torch.device) -> int:
    """Returns the bytes that this process uses now."""
    if device.type != "cuda":
        return psutil.Process().memory_info().rss
    return torch.cuda.memory_allocated(device) + sum(mapped.values()) + _CUDA_CONTEXT


def fits_beside_cache(size: int, device: torch.device, budget: int) -> bool:
    """Whether so many more bytes fit on a GPU and in `budget`, without any that torch has cached."""
    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return size + _HEADROOM <= min(torch.cuda.mem_get_info(device)[0], budget - held_bytes(device) - cached)


def budget_bytes(setting: Any, device: torch.device, held: int) -> int:
    """Returns a `memory_budget` in bytes, capped at what other processes leave."""
    available = held + int(free_bytes(device) * (1 - _MARGIN))
    asked = parse_budget(setting) or available
    return min(available, int(asked * total_bytes(device)) if isinstance(asked, float) else asked)
