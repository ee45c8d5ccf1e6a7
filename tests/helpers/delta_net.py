"""Comparing the Gated DeltaNet's kernels with the plain scan."""

from contextlib import contextmanager

import numpy as np
import pytest
import torch
from trl.kernels import tree_gated_delta_rule

from tests.helpers.models import DEVICE
from trainers.packed import delta_tree
from trainers.packed.delta_net import Buckets
from trainers.packed.delta_tree import Tree
from trainers.packed.packing import Rows, pack

TREES = {
    "groups": [(71, 1), (71, 65), (71, 2), (2, 64), (2, 3), (1, 5)],  # each row's prompt and completion
    "roots": [(1, 3)],
}


class LoopIndex(int):
    def to(self, _):
        return int(self)


@pytest.fixture
def interpreted(monkeypatch):
    """The kernels cast their loops' indices, which the interpreter leaves as Python's integers."""
    monkeypatch.setitem(vars(tree_gated_delta_rule), "range", lambda *bounds: map(LoopIndex, range(*bounds)))
    monkeypatch.setattr(delta_tree, "why_no_kernels", lambda *_: None)


@contextmanager
def never_waiting():
    """Inside, it is an error for the host to wait for the GPU."""
    set_mode = torch.cuda.set_sync_debug_mode if DEVICE.type == "cuda" else str
    set_mode("error")
    try:
        yield
    finally:
        set_mode("default")


def errors_from_the_plain_scan(rows, dtype, key_heads, heads, size):
    mask = np.array([(np.arange(1000) >= 500 - prompt) & (np.arange(1000) < 500 + own) for prompt, own in rows])
    segments = pack(Rows(mask.astype(int), mask, 500), DEVICE).segments
    tokens, widths = int(segments.host_starts[0, -1]), [key_heads * size, key_heads * size, heads * size]
    torch.manual_seed(0)
    shapes = (1, tokens, sum(widths)), (sum(widths), 1, 4), (1, tokens, heads), (1, tokens, heads, size)
    mixed, weight, beta, grad = (torch.randn(shape, device=DEVICE).to(dtype) for shape in shapes)
    # From heads that remember a whole prompt to ones that forget within a chunk.
    decay = -torch.rand(1, tokens, heads, device=DEVICE) * torch.logspace(-2, 0.5, heads, device=DEVICE)

    def results(row, dtype):
        leaves = [one.to(dtype, copy=True).requires_grad_() for one in (mixed, weight, beta.sigmoid())]
        leaves.append(decay.clone().requires_grad_())
        states = (one.unflatten(2, (-1, size)) for one in row.convolve(*leaves[:2]).split(widths, 2))
        output = row.scan(*states, leaves[3], leaves[2])
        return output, *torch.autograd.grad(output, leaves, grad.to(dtype))

    with never_waiting():
        found = results(Tree(segments.host_starts[0], segments.parents(), 4, DEVICE), dtype)
    pairs = zip(found, results(Buckets(segments, 4), torch.float32), strict=True)
    return [((own.float() - expected).norm() / expected.norm()).item() for own, expected in pairs]
