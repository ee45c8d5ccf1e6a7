"""The operations of `plain`, as Triton kernels."""

from rollout.resident.kernels.attention import attend, tiling
from rollout.resident.kernels.delta_net import delta_step
from rollout.resident.kernels.layers import add_norm, rotate_and_store
from rollout.resident.kernels.match import best_match
from rollout.resident.kernels.matmul import gate, logits, project, squash
from rollout.resident.kernels.sampling import draw

__all__ = [
    "add_norm",
    "attend",
    "best_match",
    "delta_step",
    "draw",
    "gate",
    "logits",
    "project",
    "rotate_and_store",
    "squash",
    "tiling",
]
