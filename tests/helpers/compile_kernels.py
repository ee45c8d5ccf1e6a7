"""Compile every kernel for a GPU that need not be present: `python -m tests.helpers.compile_kernels 86`.

Prints the shared memory that each needs.
"""

import os
import sys

os.environ.pop("TRITON_INTERPRET", None)

from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget

from rollout import Sampling
from rollout.backends.resident.batch import DrawInputs, ForwardBatch
from rollout.backends.resident.cache import PENDING, TAPS, State
from rollout.backends.resident.layers import Attention, DeltaNet, Experts, ResidualNorm
from rollout.backends.resident.linear import Adapter, Linear
from rollout.backends.resident.ops import kernels
from rollout.backends.resident.queries import Queries, Record, Text
from rollout.model.fp8 import FP8
from tests.helpers.linear import random_linear


def half(*shape):
    return torch.empty(shape, dtype=torch.bfloat16)


def launch_fp8():
    """The tiles that need the most shared memory."""
    norms = ResidualNorm(half(256), 1e-6, torch.bfloat16)
    hidden = kernels.add_norm_and_quantize(half(1, 128, 256), torch.zeros(128, 256), norms)
    kernels.gate(hidden, random_linear((64, 64), 256, torch.bfloat16, bits="fp8"), is_gelu=False)
    kernels.project(half(64, 320), random_linear((64, 32, 32), 320, torch.bfloat16, rank=16, bits="fp8"))
    kernels.project(half(256, 256), random_linear((64, 32, 32), 256, torch.bfloat16, rank=64, bits="fp8"))
    stack = Linear((half(8, 256, 256).to(torch.uint8),), fp8_scales=torch.empty(8, 256, 1))
    for rows, clamp in ((16, None), (64, (1.7, 7.0))):
        kernels.through_experts(half(rows, 256), half(1, rows, 8), Experts(None, stack, stack, 2, clamp=clamp))
    ints, cache = torch.zeros(16, dtype=torch.int32), half(1, 2, 64, 256).to(FP8)
    batch = ForwardBatch(ints, ints, ints, ints, ints, None, 16)
    layer = Attention(None, None, cache, 4, 1.0, None, 1e-6, query_dtype=torch.bfloat16)
    kernels.attend(kernels.rotate_and_store(half(1, 16, 1), layer, half(1, 128), batch), cache, batch, 1.0, 0)
    kernels.attend_and_quantize(half(16, 28, 128), cache, batch._replace(partials=ints), 1.0, 0, half(28))
    kernels.gate_and_quantize(half(512, 256), random_linear((96, 96), 256, torch.bfloat16, bits="fp8"), False)


def launch_experts():
    stack = Linear((half(8, 256, 256),), Adapter(half(8, 16, 256), half(8, 256, 16)))
    gpt_oss = Experts(None, stack, Linear(stack.pieces), 2, True, half(8), half(8, 256), half(8, 256), (1.7, 7.0))
    kernels.through_experts(half(64, 256), half(1, 64, 8), gpt_oss)


def launch_everything():
    ints, floats = torch.zeros(16, dtype=torch.int32), torch.zeros(16, 256)
    batch = ForwardBatch(ints, ints, ints, ints, ints, ints, 16, slots=ints, shifts=ints)
    for rows in (16, 32, 64, 128, 256):
        kernels.gate(half(rows, 256), Linear((half(128, 256),)), is_gelu=rows == 64)
        kernels.project(half(rows, 256), Linear((half(128, 256),)))
    kernels.gate(half(128, 256), random_linear((64, 64), 256, torch.bfloat16, rank=64), is_gelu=False)
    kernels.project(half(64, 256), random_linear((64, 32, 32), 256, torch.bfloat16, rank=128))
    kernels.project(half(256, 256), random_linear((2048, 64, 64), 256, torch.bfloat16, rank=128))
    kernels.gate(half(16, 256), random_linear((64, 64), 256, torch.bfloat16, rank=16, bits="nf4"), is_gelu=False)
    for rows in (64, 512):
        kernels.project(half(rows, 192), random_linear((64, 32, 32), 192, torch.bfloat16, bits="fp4"))
    kernels.merge(random_linear((64,), 256, torch.bfloat16, rank=32), half(64, 256), 2**32 - 1)
    kernels.add_norm(
        half(4, 16, 256), floats, ResidualNorm(half(256), 1e-6, torch.bfloat16, 1.0, half(256), 0.5, half(1))
    )
    for size, rotated, window in ((128, 128, 0), (256, 64, 512), (512, 512, 0)):
        cache, norms = half(1, 2, 64, 2 * size), (half(size), half(size))
        layer = Attention(None, None, cache, 4, 1.0, None, 1e-6, window, half(1), *norms, 1.0, size == 512, size == 256)
        queries = kernels.rotate_and_store(half(1, 16, 1), layer, half(1, rotated), batch)
        for partials in (ints, None):
            kernels.attend(queries, cache, batch._replace(partials=partials), 1.0, window, half(4) if window else None)
    state = State(torch.zeros(1, 16, 128, 128), torch.zeros(1, 16, PENDING, 260), half(1, TAPS, 6144))
    layer = DeltaNet(None, None, half(1), floats, half(1), half(128), None, state, 1e-6)
    kernels.delta_step(half(1, 16, 8192), floats[None].expand(8, -1, -1), layer, batch)
    kernels.scan(half(16, 16, 128), half(16, 16, 128), half(16, 16, 128), floats, floats, state.matrix, ints)
    kernels.best_match(ints, ints, ints.long())
    for width in (1, 4):
        queries, text = Queries(*[ints.view(-1, width)] * 3), Text(ints, ints.long()) if width > 1 else None
        kernels.advance(ints.long(), floats, ints.bool(), queries, Record.new(2, 16), text)
    kernels.write_drafts(ints, ints.long(), queries)
    kernels.squash(half(16, 4096), 1.0, 30.0)
    kernels.draw(half(16, 151936), DrawInputs(Sampling(top_p=0.5), floats, ints.long(), ints, ints, floats, ints, ints))


if __name__ == "__main__":
    capability, real_run = int(sys.argv[1]), triton.JITFunction.run

    def compile_only(kernel, *args, warmup, **kwargs):
        compiled = real_run(kernel, *args, warmup=True, **kwargs)
        print(compiled.name, compiled.metadata.shared)

    driver = mock.Mock(get_current_target=lambda: GPUTarget("cuda", capability, 32), get_current_device=lambda: 0)
    triton.runtime.driver.set_active(driver)
    properties = kernels.launch.Gpu(100, hopper=capability == 90, interpreted=False)
    with (
        mock.patch.object(triton.JITFunction, "run", compile_only),
        mock.patch.object(kernels.launch, "_describe", return_value=properties),
        mock.patch.object(kernels.tiles, "fastest", lambda ways, *_: ways[2]),  # which every card has room for
    ):
        launch_everything()
        launch_experts()
        if capability >= 89:
            launch_fp8()
