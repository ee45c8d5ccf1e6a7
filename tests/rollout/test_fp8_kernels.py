"""The kernels in FP8 against their plain twins: on the GPU if there is one, else in Triton's interpreter."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from rollout.backends.resident.batch import ForwardBatch
from rollout.backends.resident.layers import Attention, ResidualNorm
from rollout.backends.resident.linear import Quantized
from rollout.backends.resident.ops import kernels, plain
from rollout.backends.resident.segments import plan_step
from rollout.model import fp8
from rollout.model.fp8_experts import quantize_stack
from rollout.model.fp8_kernels import expand
from tests.helpers.gpu import needs_fp8
from tests.helpers.kernels import DTYPE, PAGE, assert_close, ints, normal, paged_cache
from tests.helpers.linear import random_linear
from tests.helpers.models import DEVICE

pytestmark = [needs_fp8, pytest.mark.filterwarnings("ignore::RuntimeWarning", "ignore::DeprecationWarning")]


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def assert_rounded_alike(rounded, expected):
    """A value that lies between two of FP8's may fall either way."""
    steps = (rounded.view(torch.uint8).int() - expected.view(torch.uint8).int()).abs()
    assert steps.max() <= 1
    assert steps.float().mean() < 0.01


def test_rows_are_quantised_with_outliers_and_zeros():
    rows = normal(4, 720)
    rows[1, 7], rows[2], rows[3] = 9000, 0, rows[3] * 1e-4
    (rounded, scales), expected = kernels.quantize(rows), plain.quantize(rows)
    assert_rounded_alike(rounded, expected[0])
    torch.testing.assert_close(scales, expected[1], atol=0, rtol=1e-6)
    error = (fp8.dequantize(rounded, scales) - rows).abs()
    assert (error <= torch.maximum(rows.abs().float() / 16, scales[:, None] / 1024) * 1.001).all()


def test_a_norm_quantises_its_own_result():
    update, residual = normal(3, 5, 96, dtype=torch.float32), normal(5, 96, dtype=torch.float32)
    norms, twin = ResidualNorm(normal(96), 0.1, DTYPE, offset=1.0), residual.clone()
    result, expected = (
        ops.add_norm_and_quantize(update, own, norms) for ops, own in ((kernels, residual), (plain, twin))
    )
    assert_close(result.exact, expected.exact)
    assert_close(residual, twin, 1e-5)
    assert_rounded_alike(result.rounded, expected.rounded)
    torch.testing.assert_close(result.scales, expected.scales, atol=0, rtol=1e-3)


@pytest.mark.parametrize(
    ("rows", "widths", "depth", "rank"),
    [
        (16, [64], 1280, 0),
        (3, [48, 16, 16], 720, 16),
        (30, [48, 48], 256, 128),
        (64, [32, 32], 512, 0),
        (200, [32, 32], 128, 32),
        (300, [96, 32, 32], 128, 16),
        (520, [96, 32, 32], 128, 16),
    ],
)
def test_products(rows, widths, depth, rank):
    """On a GPU the twin's product is torch's, which answers in bfloat16."""
    inputs, linear = normal(rows, depth) / 2, random_linear(widths, depth, DTYPE, rank, "fp8")
    inputs[0] /= 16
    given, tolerance = Quantized(inputs, *plain.quantize(inputs)), 4e-3 if DEVICE.type == "cpu" else 2e-2
    assert_close(kernels.project(given, linear).float().sum(0), plain.project(given, linear).float().sum(0), tolerance)
    assert_close(kernels.gate(given, linear, False), plain.gate(given, linear, False), tolerance)


def test_a_product_takes_the_form_of_its_inputs_that_its_weights_need():
    inputs, in_fp8 = normal(3, 64), random_linear([32], 64, DTYPE, bits="fp8")
    given = Quantized(inputs, *kernels.quantize(inputs))
    for linear in (in_fp8, random_linear([32], 64, DTYPE)):
        assert kernels.project(given, linear).equal(kernels.project(inputs, linear))


def test_keys_and_values_are_stored_in_fp8_and_saturate():
    caches = torch.zeros(2, 6, 2, PAGE, 64, device=DEVICE).to(fp8.FP8)
    layer = Attention(None, None, caches[0], 6, 1.0, None, 0.1, query_dtype=DTYPE)
    qkv = normal(2, 4, 10 * 32, dtype=torch.float32)
    qkv[0, 0, -1] = -3000
    batch = ForwardBatch(None, ints([0, 130, -1, 64]), ints([0, 1, 0, 4]), ints([5, 0, 1, 3, 2, 4]), None)
    queries = kernels.rotate_and_store(qkv, layer, angles := normal(200, 32), batch)
    assert queries.dtype == DTYPE
    assert_close(queries, plain.rotate_and_store(qkv, replace(layer, cache=caches[1]), angles, batch))
    is_stored = caches[1].float().any(-1)
    assert caches[0].float().any(-1).equal(is_stored)
    assert_rounded_alike(*(cache.view(torch.uint8)[is_stored] for cache in caches))
    assert caches[0].float().min() == -fp8.LARGEST


@pytest.mark.parametrize(("lengths", "common", "size"), [([330, 301, 1], [0, 300, 0], 128), ([32768], [0], 32)])
def test_attention_over_a_cache_in_fp8(lengths, common, size):
    """Its sums are in float32, so a long row is as accurate as a short one."""
    cache, pages, tables = paged_cache(lengths, common, 1, size)
    tiling = kernels.tiling([(4, 1, size)], DEVICE)._replace(shared_segments=2, own_segments=4, min_piece=64)
    plan = plan_step(np.array(common), np.array(lengths) + 20, tables, tiling, PAGE)
    positions, room = ints([length - 1 for length in lengths]), tiling.capacity(len(lengths))[1]
    batch = ForwardBatch(None, positions, ints(tables), pages, *map(ints, plan), room)
    queries, rounded = normal(len(lengths), 4, size), fp8.saturated(cache)
    result = kernels.attend(queries, rounded, batch, size**-0.5, 0).float()

    def errors(cache):
        expected = plain.attend(queries, cache, batch, size**-0.5, 0).float()
        return (result - expected).norm(dim=(1, 2)) / expected.norm(dim=(1, 2))

    assert errors(rounded.to(DTYPE)).max() < 2e-3
    assert errors(cache).max() < 2**-4


def assert_quantises_its_result(fused, unfused):
    assert_close(fused.exact, unfused)
    rounded, scales = plain.quantize(fused.exact)
    assert_rounded_alike(fused.rounded, rounded)
    torch.testing.assert_close(fused.scales, scales, atol=0, rtol=1e-6)


@pytest.mark.parametrize(("heads", "has_sinks"), [(4, False), (7, True)])
def test_attention_quantises_its_own_result(heads, has_sinks):
    lengths, common = [330, 301, 1, 700], [0, 300, 0, 0]
    cache, pages, tables = paged_cache(lengths, common, 1, 32)
    tiling = kernels.tiling([(heads, 1, 32)], DEVICE)._replace(shared_segments=2, own_segments=32, min_piece=64)
    plan = plan_step(np.array(common), np.array(lengths) + 20, tables, tiling, PAGE)
    positions, room = ints([329, 300, -1, 699]), tiling.capacity(len(lengths))[1]
    batch = ForwardBatch(None, positions, ints(tables), pages, *map(ints, plan), room)
    assert batch.partials[:, 1].max() > 8  # more pieces than the merge reads at once
    arguments = normal(4, heads, 32), cache, batch, 32**-0.5, 0, normal(heads) if has_sinks else None
    assert_quantises_its_result(kernels.attend_and_quantize(*arguments), plain.attend(*arguments).flatten(1))


@pytest.mark.parametrize(("rows", "rank"), [(3, 0), (300, 0), (520, 16)])
def test_a_gate_quantises_its_own_result(rows, rank):
    inputs, linear = normal(rows, 128) / 2, random_linear([48, 48], 128, DTYPE, rank, "fp8")
    given = Quantized(inputs, *plain.quantize(inputs))
    assert_quantises_its_result(kernels.gate_and_quantize(given, linear, False), kernels.gate(given, linear, False))


@pytest.mark.parametrize("is_transposed", [False, True])
@pytest.mark.parametrize("shape", [(3, 48, 272), (2, 64, 64)])
def test_a_stack_of_experts_is_expanded_in_one_pass(shape, is_transposed):
    stack, scales = quantize_stack(normal(*shape), is_transposed)
    assert expand(stack.view(fp8.FP8), scales, DTYPE).equal(fp8.dequantize(stack, scales).to(DTYPE))
