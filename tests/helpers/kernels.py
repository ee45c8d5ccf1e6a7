"""Inputs for the kernels and their plain twins."""

import numpy as np
import torch

from tests.helpers.models import DEVICE

DTYPE = torch.float16  # the interpreter has no bfloat16; the GPU tests of whole models do
PAGE = 64


def normal(*shape, dtype=DTYPE):
    return torch.randn(shape).to(DEVICE, dtype)


def ints(values):
    return torch.as_tensor(np.asarray(values), dtype=torch.int32, device=DEVICE)


def assert_close(result, expected, tolerance=4e-3):
    torch.testing.assert_close(result.float(), expected.float(), atol=tolerance, rtol=tolerance)


def paged_cache(lengths, common, kv_heads, size):
    """Shuffled pages, NaN wherever nothing is stored, and each row's common prefix copied from the row before."""
    counts = -(-np.array(lengths) // PAGE)
    pages, tables = ints(torch.randperm(counts.sum())), counts.cumsum() - counts
    cache = torch.full((len(pages), kv_heads, PAGE, 2 * size), torch.nan, dtype=DTYPE, device=DEVICE)
    previous = normal(0, kv_heads, 2 * size)
    for length, shared, table in zip(lengths, common, tables, strict=True):
        previous = torch.cat([previous[:shared], normal(length - shared, kv_heads, 2 * size)])
        keys = torch.arange(length, device=DEVICE)
        cache[pages[table + keys // PAGE], :, keys % PAGE] = previous
    return cache, pages, tables
