"""Watching how much of the GPU this process holds."""

import os
import threading
import time
from typing import Self

import torch


def taken() -> int:
    """As the driver counts it: the CUDA context and torch's cache too."""
    import pynvml

    pynvml.nvmlInit()
    uuid = f"GPU-{torch.cuda.get_device_properties(torch.cuda.current_device()).uuid}"
    for process in pynvml.nvmlDeviceGetComputeRunningProcesses(pynvml.nvmlDeviceGetHandleByUUID(uuid)):
        if process.pid == os.getpid() and process.usedGpuMemory:
            return process.usedGpuMemory
    free, total = torch.cuda.mem_get_info()  # a container can hide the process's id
    return total - free


def cached() -> int:
    """What torch holds without using it, and gives back when memory runs short."""
    stats = torch.cuda.memory_stats_as_nested_dict()
    return stats["reserved_bytes"]["all"]["current"] - stats["allocated_bytes"]["all"]["current"]


class Peaks:
    """Sampled every few milliseconds, because torch's own peak counts an engine that is asleep.

    Never sample while an engine that can sleep starts or closes. vLLM's allocator then needs the GIL while it holds
    torch's allocator lock, and `cached` needs that lock while it holds the GIL.
    """

    with_cache = in_use = 0

    def __enter__(self) -> Self:
        self._running = True
        self._thread = threading.Thread(target=self._sample)
        self._thread.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self._running = False
        self._thread.join()

    def _sample(self) -> None:
        while self._running:
            before, total, after = cached(), taken(), cached()
            self.with_cache, self.in_use = max(self.with_cache, total), max(self.in_use, total - max(before, after))
            time.sleep(0.004)
