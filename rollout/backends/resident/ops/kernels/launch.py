"""What the kernels know about the GPU, and how each hands over to the next.

A step is some three hundred kernels of a few microseconds. From Hopper on, a kernel can start before the one
ahead of it has ended, and wait only where it first needs that one's output. Each kernel therefore calls
`wait_for_inputs` before it writes anything or reads an activation. Weights and the step's plan can be read earlier.
"""

from functools import cache
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait


class Gpu(NamedTuple):
    processors: int
    hopper: bool  # or its successor: early launches, and 227 KiB of shared memory
    interpreted: bool


def gpu(device: torch.device) -> Gpu:
    return _describe(device)


@cache
def _describe(device: torch.device) -> Gpu:
    if device.type != "cuda":
        return Gpu(4, hopper=False, interpreted=True)
    properties = torch.cuda.get_device_properties(device)
    return Gpu(properties.multi_processor_count, hopper=properties.major in (9, 10), interpreted=False)


def row_warps(block: int) -> int:
    """Returns the warps for a kernel that holds a whole row: so many that a thread has registers for all its loads."""
    return min(32, max(4, block // 128))


def overlap(device: torch.device) -> dict[str, Any]:
    """Returns the launch arguments for a kernel that calls `wait_for_inputs`."""
    return {"OVERLAP": True, "launch_pdl": True} if gpu(device).hopper else {"OVERLAP": False}


@triton.jit
def wait_for_inputs(OVERLAP: tl.constexpr, HOLDS_NEXT: tl.constexpr = False):
    """With `HOLDS_NEXT`, the next kernel starts only once the one before this has ended."""
    if OVERLAP:
        if not HOLDS_NEXT:
            gdc_launch_dependents()
        gdc_wait()
        if HOLDS_NEXT:
            gdc_launch_dependents()


@triton.jit
def prefetch(addresses):
    """Starts to bring the 128 bytes at each address into the L2 cache."""
    tl.inline_asm_elementwise("prefetch.global.L2 [$1]; // $0", "=r,l", [addresses], tl.int32, is_pure=False, pack=1)
