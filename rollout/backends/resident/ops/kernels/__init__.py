"""The operations of `plain`, as Triton kernels."""

from rollout.backends.resident.ops.kernels.ahead import compile_ahead
from rollout.backends.resident.ops.kernels.attention import attend, tiling
from rollout.backends.resident.ops.kernels.delta_net import delta_step
from rollout.backends.resident.ops.kernels.layers import add_norm, rotate_and_store
from rollout.backends.resident.ops.kernels.match import best_match
from rollout.backends.resident.ops.kernels.matmul import gate, logits, project, squash
from rollout.backends.resident.ops.kernels.merge import merge
from rollout.backends.resident.ops.kernels.sampling import draw
from rollout.backends.resident.ops.kernels.scan import scan

__all__ = [
    "add_norm",
    "attend",
    "best_match",
    "compile_ahead",
    "delta_step",
    "draw",
    "gate",
    "logits",
    "merge",
    "project",
    "rotate_and_store",
    "scan",
    "squash",
    "tiling",
]
