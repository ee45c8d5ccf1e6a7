"""Launching the decoder's kernels: on its device, and ahead of other threads."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager

import torch

_TURN_SECONDS = 1e-4


@contextmanager
def on_device(device: torch.device) -> Iterator[None]:
    """Triton launches on the current device, and the caller may be under autocast."""
    with torch.autocast(device.type, enabled=False), torch.accelerator.device_index(device.index):
        yield


@contextmanager
def short_turns() -> Iterator[None]:
    """Inside, a busy thread soon hands the GIL back.

    Each of torch's calls lets go of it, and would otherwise wait 5 ms for it. A burst is some seventy calls, so a
    thread of agents or rewards would leave the GPU idle for most of the time.
    """
    before = sys.getswitchinterval()
    if is_long := before > 2 * _TURN_SECONDS:  # or else another decoder has shortened it, and will put it back
        sys.setswitchinterval(_TURN_SECONDS)
    try:
        yield
    finally:
        if is_long:
            sys.setswitchinterval(before + 1e-7)  # Python rounds it down to microseconds


def wait_for(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.current_stream(device).synchronize()
