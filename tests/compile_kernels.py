"""Compile every kernel for a GPU that need not be present: `python -m tests.compile_kernels 86`.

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
from rollout.resident import kernels
from rollout.resident.batch import DrawInputs, ForwardBatch
from rollout.resident.model import Layer


def launch_everything():
    def half(*shape):
        return torch.empty(shape, dtype=torch.bfloat16)

    ints, floats, cache = torch.zeros(16, dtype=torch.int32), torch.zeros(16, 256), half(1, 2, 64, 256)
    batch = ForwardBatch(ints, ints, ints, ints, ints, ints, 16)
    for rows in (16, 32, 64, 128, 256):
        kernels.gate(half(rows, 256), half(128, 256))
        kernels.project(half(rows, 256), half(128, 256))
    kernels.add_norm(half(4, 16, 256), floats, half(256), 1e-6)
    layer = Layer(None, None, half(1024), half(128), half(128), None, None, None, None, cache)
    queries = kernels.rotate_and_store(half(1, 16, 1024), layer, half(1, 128), batch, 1e-6)
    for partials in (ints, None):
        kernels.attend(queries, cache, batch._replace(partials=partials))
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
    ):
        launch_everything()
