"""The update's attention kernels against the plain operator. Without a GPU they run in Triton's interpreter."""

import random

import numpy as np
import pytest
import torch

from tests.helpers.models import DEVICE
from trainers.packed import kernels
from trainers.packed.attention import attend
from trainers.packed.branches import fold
from trainers.packed.packing import Rows, pack
from trainers.packed.sinks import with_sinks


@pytest.mark.parametrize(
    ("seed", "heads", "kv_heads", "has_sinks"), [(0, 3, 1, False), (1, 4, 2, False), (2, 1, 1, False), (2, 1, 1, True)]
)
def test_values_and_gradients_match_the_plain_attention(seed, heads, kv_heads, has_sinks):
    """With sinks the kernels stand in for FlashAttention, whose backward pass also goes by the log-sum-exp."""
    rng = random.Random(seed)
    rows = [(rng.choice([1, 2, 65, 129, 200]), rng.choice([0, 1, 64, 128, 150])) for _ in range(4)] + [(200, 131)]
    mask = np.array([(np.arange(350) >= 200 - prompt) & (np.arange(350) < 200 + own) for prompt, own in rows])
    ids = mask.astype(int)
    ids[-1, 200:331] = fold([[1] * 200, [1] * 71], [[1] * 30, [1] * 99], False)[0]  # it continues a part of its prompt
    segments = pack(Rows(ids, mask, 150), DEVICE).segments
    assert not segments.window
    layout = segments.keys, segments.starts, segments.host_starts, 0.2
    torch.manual_seed(seed)
    dtype = torch.bfloat16 if DEVICE.type == "cuda" else torch.float16
    shapes = [
        (int(segments.host_starts[0, -1]), count, 128 >> seed % 2) for count in (heads, kv_heads, kv_heads, heads)
    ]
    *inputs, grad = (torch.randn(shape, device=DEVICE).to(dtype) for shape in shapes)

    output, log_sums = kernels.forward(*inputs, *layout)
    sinks = 3 + torch.randn(heads, device=DEVICE) if has_sinks else None
    if has_sinks:
        output, in_nats = with_sinks(output, log_sums * np.log(2), sinks)
        log_sums = in_nats / np.log(2)
    found = [output, *kernels.backward(grad, output, log_sums, *inputs, *layout)]
    leaves = [tensor.float().requires_grad_() for tensor in inputs]
    exact, _ = attend(*leaves, *layout, 0, sinks)
    for own, expected in zip(found, [exact, *torch.autograd.grad(exact, leaves, grad.float())], strict=True):
        assert (own.float() - expected).norm() / expected.norm() < 2 * torch.finfo(dtype).eps
