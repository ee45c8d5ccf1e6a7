"""Launching the decoder's kernels: on its device, and with other threads out of the way.

Each launch lets go of the GIL, and getting it back from a busy thread takes up to 5 ms. A prefill is hundreds of
launches, so a few busy threads would leave the GPU idle for most of the time.
"""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

import torch

_not_launching, _one_at_a_time = threading.Event(), threading.Lock()
_not_launching.set()


@contextmanager
def on_device(device: torch.device) -> Iterator[None]:
    """Triton launches on the current device, and the caller may be under autocast."""
    with torch.autocast(device.type, enabled=False), torch.accelerator.device_index(device.index):
        yield


@contextmanager
def launching() -> Iterator[None]:
    """Marks the decoder as launching kernels, which holds back `between_launches`. It never waits itself."""
    _not_launching.clear()
    try:
        yield
    finally:
        _not_launching.set()


@contextmanager
def between_launches() -> Iterator[None]:
    """Runs a short piece of Python in one thread at a time, once the decoder is not launching kernels."""
    with _one_at_a_time:
        _not_launching.wait()
        yield
