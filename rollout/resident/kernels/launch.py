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

T = dict(overlap=True, early=1, rot_heads=8, rot_warps=2, norm_warps=8, merge_parts=8, merge_warps=1)

class Gpu(NamedTuple):
    processors: int
    hopper: bool  # or later, with its early launches and its 227 KiB of shared memory


@cache
def gpu(device: torch.device) -> Gpu:
    if device.type != "cuda":  # Triton's interpreter
        return Gpu(4, False)
    properties = torch.cuda.get_device_properties(device)
    return Gpu(properties.multi_processor_count, properties.major in (9, 10))


def overlap(device: torch.device, small=False) -> dict[str, Any]:
    """Launch arguments for a kernel that calls `wait_for_inputs`."""
    return {"OVERLAP": T["early"] if small else 1, "launch_pdl": True} if gpu(device).hopper and T["overlap"] else {"OVERLAP": 0}


@triton.jit
def wait_for_inputs(OVERLAP: tl.constexpr):
    if OVERLAP == 1:
        gdc_wait()
        gdc_launch_dependents()
    if OVERLAP == 2:
        gdc_launch_dependents()
        gdc_wait()
