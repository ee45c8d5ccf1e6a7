"""The operations of `plain`, as Triton kernels."""

from rollout.backends.resident.ops.kernels.ahead import compile_ahead
from rollout.backends.resident.ops.kernels.attention import attend, attend_and_quantize, tiling
from rollout.backends.resident.ops.kernels.delta_net import delta_step
from rollout.backends.resident.ops.kernels.experts import through_experts
from rollout.backends.resident.ops.kernels.fp8 import quantize
from rollout.backends.resident.ops.kernels.layers import add_norm, add_norm_and_quantize, rotate_and_store
from rollout.backends.resident.ops.kernels.match import best_match
from rollout.backends.resident.ops.kernels.matmul import gate, gate_and_quantize, logits, project, squash
from rollout.backends.resident.ops.kernels.merge import merge
from rollout.backends.resident.ops.kernels.queries import advance, write_drafts
from rollout.backends.resident.ops.kernels.sampling import draw
from rollout.backends.resident.ops.kernels.scan import scan

__all__ = [
    "add_norm",
    "add_norm_and_quantize",
    "advance",
    "attend",
    "attend_and_quantize",
    "best_match",
    "compile_ahead",
    "delta_step",
    "draw",
    "gate",
    "gate_and_quantize",
    "logits",
    "merge",
    "project",
    "quantize",
    "rotate_and_store",
    "scan",
    "squash",
    "through_experts",
    "tiling",
    "write_drafts",
]
