"""Compiling kernels side by side, ahead of their first launch.

Left to itself, Triton compiles one at a time, and then builds a launcher for it with the C compiler.
"""

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar
from typing import Any

import torch
import triton

_MOST_THREADS = 16
_wanted: ContextVar[set[Any] | None] = ContextVar("kernels that are being compiled ahead", default=None)


class Kernel:
    """Decorates a Triton kernel, so that `compile_ahead` can take its launches."""

    def __init__(self, function: Any) -> None:
        self._function = function

    def __getitem__(self, grid: tuple[int, ...]) -> Callable[..., Any]:
        if (wanted := _wanted.get()) is None:
            return self._function[grid]
        return lambda *arguments, **options: wanted.add(self._function.warmup(*arguments, grid=grid, **options))


def is_rehearsing() -> bool:
    return _wanted.get() is not None


def compile_ahead(rehearse: Callable[[], None], device: torch.device) -> None:
    """Compiles each kernel that `rehearse` launches, and runs none. So their outputs hold anything.

    A kernel that fails here fails again at its launch, which reports it.
    """
    threads, wanted = min(_MOST_THREADS, len(os.sched_getaffinity(0))), set[Any]()
    with ThreadPoolExecutor(threads) as pool, triton.AsyncCompileMode(pool, ignore_errors=True):
        token = _wanted.set(wanted)
        try:
            rehearse()
        finally:
            _wanted.reset(token)
        for kernel in wanted:
            if isinstance(kernel, triton.FutureKernel):
                pool.submit(_build_launcher, kernel, device)


def _build_launcher(kernel: Any, device: torch.device) -> Any:
    with torch.cuda.device(device):
        return kernel.result().run
