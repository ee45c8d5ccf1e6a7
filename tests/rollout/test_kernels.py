"""Each Triton kernel against its plain twin: on the GPU if there is one, else in Triton's interpreter."""

import operator
import re
from dataclasses import replace

import numpy as np
import pytest
import torch
import triton

from rollout import Sampling
from rollout.backends.resident.batch import DrawInputs, ForwardBatch
from rollout.backends.resident.cache import PENDING, TAPS, State
from rollout.backends.resident.layers import Attention, DeltaNet, ResidualNorm
from rollout.backends.resident.ops import kernels, plain
from rollout.backends.resident.ops.kernels import four_bit, matmul, tiles, tuning
from rollout.backends.resident.prefill import write_pending
from rollout.backends.resident.queries import Queries, Record, Text
from rollout.backends.resident.segments import COUNT, plan_prefill, plan_step
from rollout.backends.resident.stepper import settings_of
from rollout.support import pack
from tests.helpers.families import family_model
from tests.helpers.gpu import as_an_older_gpu
from tests.helpers.kernels import DTYPE, PAGE, assert_close, ints, normal, paged_cache
from tests.helpers.launching import run_python
from tests.helpers.linear import random_linear
from tests.helpers.models import DEVICE, policy_logprobs, random_prompt
from tests.helpers.resident import decode, resident_decoder

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning", "ignore::DeprecationWarning")  # the interpreter's


@pytest.fixture(autouse=True, params=["as it is", pytest.param("as an older GPU", marks=pytest.mark.gpu)])
def _seeded(request, monkeypatch):
    if request.param == "as an older GPU":
        if "compile" in request.node.name:
            pytest.skip("it does not use this GPU")
        as_an_older_gpu(monkeypatch)
    torch.manual_seed(0)


@pytest.mark.parametrize(
    ("rows", "columns", "depth"),
    [
        (16, 64, 1280),
        (3, 208, 720),
        (32, 128, 256),
        (64, 96, 512),
        (96, 128, 640),
        (128, 64, 4096),
        (256, 64, 512),
        (600, 64, 64),
    ],
)
def test_matrix_products(rows, columns, depth):
    inputs, weight = normal(rows, depth), random_linear([columns], depth, DTYPE)
    assert_close(kernels.project(inputs, weight).sum(0), plain.project(inputs, weight).sum(0))
    for is_gelu in (False, True):
        assert_close(kernels.gate(inputs, weight, is_gelu), plain.gate(inputs, weight, is_gelu))


@pytest.mark.parametrize(("bits", "rank"), [(None, 0), (None, 16), (None, 128), ("nf4", 0), ("nf4", 32), ("fp4", 16)])
@pytest.mark.parametrize(
    ("rows", "widths", "depth"),
    [
        (16, [64], 1280),
        (3, [40, 24, 24], 192),
        (30, [48, 48], 256),
        (100, [32, 32], 128),
        (200, [96, 32, 32], 128),
        (300, [96, 32, 32], 128),
    ],
)
def test_products_of_several_pieces_in_4_bits_and_with_adapters(rows, widths, depth, bits, rank):
    inputs, linear = normal(rows, depth), random_linear(widths, depth, DTYPE, rank, bits)
    assert_close(kernels.project(inputs, linear).float().sum(0), plain.project(inputs, linear).float().sum(0))
    assert_close(kernels.gate(inputs / 2, linear, False), plain.gate(inputs / 2, linear, False))


@pytest.mark.parametrize("tile", [tiles.Tile(16, 128, 3), tiles.Tile(16, 128, 6), tiles.Tile(32, 128, 4, columns=128)])
def test_an_adapter_waits_for_its_first_product_anew_in_each_launch(tile):
    """The depth is no multiple of a leader's, and the parts are uneven."""
    linear = random_linear([64, 32, 32], 1408, DTYPE, 32)
    for rows in (16, 40, 3):
        inputs = normal(rows, 1408)
        assert_close(matmul._project(inputs, linear, tile).sum(0), plain.project(inputs, linear).float().sum(0))
        assert linear.counter.item() == 0


@pytest.mark.parametrize(("bits", "others"), [(None, tiles.OTHER_TILES), ("nf4", tiles.OTHER_FOUR_BIT_TILES)])
def test_each_tile_that_another_gpu_may_choose(bits, others):
    inputs, linear = normal(20, 384), random_linear([64, 64], 384, DTYPE, 16, bits)
    for tile in (tiles.Tile(16, *other) for other in others):
        assert_close(matmul._project(inputs, linear, tile).sum(0), plain.project(inputs, linear).float().sum(0))
        assert_close(matmul._project_and_gate(inputs / 2, linear, False, tile), plain.gate(inputs / 2, linear, False))


def test_a_choice_is_timed_once_for_a_card_and_kept(tmp_path, monkeypatch):
    def seconds(run, _):
        if (way := run()) == "too large":
            raise triton.OutOfResources(2, 1, "shared memory")
        return times.pop(way)

    def choose(card, problem=(1,)):
        monkeypatch.setattr(tuning, "_chosen", {})  # as in a new process
        monkeypatch.setattr(tuning, "_card", lambda _: card)
        return tuning.fastest(["too large", "a", "b"], str, problem, DEVICE)

    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(tuning, "_seconds", seconds)
    times = {"a": 2, "b": 1}
    assert choose("one card") == "b"
    times = {"a": 1, "b": 2}
    assert (choose("one card"), choose("another")) == ("b", "a")
    times = {"a": 1, "b": 2}
    assert choose("one card", (2,)) == "a"


@pytest.mark.parametrize("rows", [16, 300])
def test_an_adapter_below_the_bases_rounding_is_not_lost(rows):
    inputs, linear = normal(rows, 128), random_linear([128, 128], 128, DTYPE, rank=16)
    linear.adapter.up.mul_(1e-4)
    added = plain.project(inputs, linear)[1].float()
    whole, base = (kernels.project(inputs, one).float().sum(0) for one in (linear, linear._replace(adapter=None)))
    found = whole - base
    assert float((found * added).sum() / added.square().sum()) == pytest.approx(1, abs=0.1)


@pytest.mark.parametrize("ops", [kernels, plain], ids=["kernel", "plain"])
@pytest.mark.parametrize(("bits", "rank", "size"), [(None, 16, 1e-4), (None, 32, 0), ("nf4", 64, 0.1), ("nf4", 0, 0)])
def test_a_merge_rounds_to_a_neighbour_and_keeps_a_small_adapter_on_average(ops, bits, rank, size):
    linear = random_linear([200, 56], 192, DTYPE, rank, bits)
    base = torch.cat([plain.dequantised(piece) for piece in linear.pieces]).float()
    added = torch.zeros_like(base)
    if rank:
        downs, ups = linear.adapter.down.float().chunk(2), linear.adapter.up.mul_(size).float().split([200, 56])
        added = torch.cat(list(map(torch.mm, ups, downs)))
    first, again, other = (torch.empty_like(base, dtype=DTYPE) for _ in range(3))
    for out, seed in ((first, 2**32 - 1), (again, 2**32 - 1), (other, 7)):
        ops.merge(linear, out, seed)
    assert first.equal(again)
    assert first.equal(other) == (size == 0)
    torch.testing.assert_close(first.float(), base + added, rtol=2**-10, atol=4e-4 if bits else 1e-7)
    if size:
        assert float(((first - base) * added).sum() / added.square().sum()) == pytest.approx(1, abs=0.1)
    elif not bits:
        assert first.float().equal(base)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("bits", ["nf4", "fp4"])
def test_the_lookup_in_registers_gives_the_tables_values(bits, dtype):
    """Triton's interpreter cannot run PTX, so its few instructions are followed here."""
    scale, table = torch.tensor(0.0371), four_bit.table_of(bits)
    scaled = follow_ptx(four_bit.scaling_code(bits, dtype), scale.view(torch.uint32).item())
    packed = torch.cat([torch.arange(256).repeat_interleave(4), torch.randint(256, (1024,))]).to(torch.uint8)
    results = [follow_ptx(four_bit.LOOKUP.value, word, *scaled) for word in packed.view(torch.uint32).tolist()]
    expected = (table * scale).to(dtype)[torch.stack([packed >> 4, packed & 15], 1).long()]
    assert torch.tensor(results, dtype=torch.uint16).view(dtype).view(-1, 2).equal(expected)


def follow_ptx(code, *inputs):
    def prmt(low, high, picks):
        assert not picks & 0x8888, "these bits would ask for a byte's sign"
        return sum(((high << 32 | low) >> 8 * (picks >> 4 * at & 7) & 255) << 8 * at for at in range(4))

    def lop3(a, b, c, truths):
        return sum((truths >> 4 * (a >> at & 1) + 2 * (b >> at & 1) + (c >> at & 1) & 1) << at for at in range(32))

    def floats(*words):
        return torch.tensor(words, dtype=torch.uint32).view(torch.float32)

    operations = {
        "shr": operator.rshift, "and": operator.and_, "prmt": prmt, "lop3": lop3,
        "mul": lambda *words: floats(*words).prod().view(torch.uint32).item(),
        "cvt.rn.bf16x2": lambda high, low: floats(low, high).bfloat16().view(torch.uint32).item(),
        "cvt.rn.f16x2": lambda high, low: floats(low, high).half().view(torch.uint32).item(),
    }  # fmt: skip
    registers = {f"${at}": value for at, value in enumerate(inputs, 8)}
    for name, operands in re.findall(r"^([\w.]+)\.[buf]32 (.*);", code, re.MULTILINE):
        target, *sources = re.findall(r"[$\w]+", operands)
        if operands.startswith("{"):  # it splits a register, and names the low half first
            registers[sources[0]], registers[target] = divmod(registers[sources[1]], 1 << 16)
        else:
            values = (int(re.sub("^0f", "0x", one), 0) if one[0].isdigit() else registers[one] for one in sources)
            registers[target] = operations[name](*values)
    return [registers[f"${at}"] for at in range(8)]


@pytest.mark.parametrize(("scale", "cap"), [(0.125, 0), (1.0, 30.0)])
def test_logits_are_scaled_and_capped(scale, cap):
    expected = (logits := 40 * normal(3, 5000)).clone()
    kernels.squash(logits, scale, cap)
    plain.squash(expected, scale, cap)
    assert_close(logits, expected)


@pytest.mark.parametrize(
    ("parts", "weights", "numbers"),
    [(1, ["before"], {}), (5, ["before", "after"], {"offset": 1.0}), (2, ["after", "keep"], {"scale": 0.3})],
)
def test_add_norm(parts, weights, numbers):
    update, residual = normal(parts, 5, 96, dtype=torch.float32), normal(5, 96, dtype=torch.float32)
    join = ResidualNorm(None, 0.1, DTYPE, **numbers)._replace(
        **{name: normal(1 if name == "keep" else 96) for name in weights}
    )
    expected_residual = residual.clone()
    assert_close(kernels.add_norm(update, residual, join), plain.add_norm(update, expected_residual, join))
    assert_close(residual, expected_residual, 1e-5)


@pytest.mark.parametrize(
    ("parts", "rotated", "weights", "options"),
    [
        (1, 32, {"bias": 320}, {}),
        (3, 32, {"query_norm": 32, "key_norm": 32}, {}),
        (2, 8, {"query_norm": 32, "key_norm": 32}, {"is_gated": True, "norm_offset": 1.0}),
        (1, 24, {"query_norm": 32, "key_norm": 32}, {"norms_values": True}),
        (2, 0, {}, {"stores": False}),
    ],
)
def test_rotate_and_store_skips_finished_rows(parts, rotated, weights, options):
    caches = torch.zeros(2, 6, 2, PAGE, 64, dtype=DTYPE, device=DEVICE)
    weights = {name: normal(size) for name, size in weights.items()}
    layer = Attention(None, None, caches[0], 6, 1.0, None, 0.1, **weights, **options)
    qkv = normal(parts, 4, (6 + 6 * layer.is_gated + 4 * layer.stores) * 32, dtype=torch.float32)
    batch = ForwardBatch(None, ints([0, 130, -1, 64]), ints([0, 1, 0, 4]), ints([5, 0, 1, 3, 2, 4]), None)
    batch = batch._replace(shifts=ints([0, -70, -9, 0]) if options else None)
    angles = normal(200, rotated) if rotated else None
    queries = kernels.rotate_and_store(qkv, layer, angles, batch)
    assert_close(queries, plain.rotate_and_store(qkv, replace(layer, cache=caches[1]), angles, batch))
    assert_close(*caches)
    assert caches[0].any(-1).sum() == 3 * 2 * layer.stores


@pytest.mark.parametrize(("heads", "key_heads", "parts"), [(2, 2, 1), (4, 2, 3)])
def test_a_state_that_is_seldom_written_gives_the_results_of_one_that_always_is(heads, key_heads, parts):
    channels, floats = (2 * key_heads + heads) * 128, {"dtype": torch.float32}
    pending = torch.zeros(4, heads, PENDING, 260, device=DEVICE)
    state = State(normal(4, heads, 128, 128, **floats), pending, normal(4, TAPS, channels))
    weights = normal(channels, 1, TAPS), normal(heads, **floats) - 2, normal(heads), normal(128)
    layer = DeltaNet(None, None, *weights, None, state, 1e-6)
    twin, writes = replace(layer, state=State(*(part.clone() for part in state))), 0
    for step in range(2 * PENDING + parts):  # with three, one row ends as its ring is full
        batch = ForwardBatch(None, ints([8 + step, -1, 13 + step]), None, None, None, slots=ints([2, 0, 0]))
        qkvz, rates = normal(parts, 3, channels + heads * 128, **floats), 3 * normal(3, 3, 2 * heads, **floats)
        before = state.matrix[2].clone()
        assert_close(kernels.delta_step(qkvz, rates, layer, batch), plain.delta_step(qkvz, rates, twin, batch))
        writes += not state.matrix[2].equal(before)
    assert writes == 2
    assert state.matrix[1::2].equal(twin.state.matrix[1::2])
    assert_close(state.inputs, twin.state.inputs)
    assert not state.matrix.allclose(twin.state.matrix, atol=0.01)
    write_pending([state], ints([(2, 9 + step), (0, 14 + step)]))
    assert_close(state.matrix, twin.state.matrix)
    assert not state.pending.any()


def test_the_delta_rule_in_a_prefill():
    queries, keys, values = (normal(7, heads, 128) for heads in (1, 1, 2))
    decays, rates = -torch.rand(7, 2, device=DEVICE) / 2, torch.rand(7, 2, device=DEVICE)
    inputs = queries, keys, values, decays, rates, normal(2, 2, 128, 128, dtype=torch.float32), ints([0, 1, 7])
    for result, expected in zip(kernels.scan(*inputs), plain.scan(*inputs), strict=True):
        assert_close(result, expected, 1e-3)


HEAD_SHAPES = [(6, 1, 128, 0), (4, 2, 32, 0), (2, 2, 64, 0), (16, 1, 32, 0), (2, 1, 256, 150), (8, 1, 512, 9)]


@pytest.mark.parametrize(("heads", "kv_heads", "size", "window"), HEAD_SHAPES)
def test_attention_in_a_step(heads, kv_heads, size, window):
    lengths, common = [700, 330, 301, 400, 1, 90, 100, 1300], [0, 300, 300, 300, 0, 0, 70, 0]
    cache, pages, tables = paged_cache(lengths, common, kv_heads, size)
    tiling = kernels.tiling([(heads, kv_heads, size)], DEVICE)._replace(
        shared_segments=9, own_segments=40, min_piece=64
    )
    plan = plan_step(np.array(common), np.array(lengths) + 20, tables, tiling, PAGE)
    assert (plan.segments[:, COUNT] > 1).sum() > 2
    positions = ints([-1, *(length - 1 for length in lengths[1:]), -1])  # the group's first row has finished
    segments, partials = (ints(np.pad(part, ((0, 1), (0, 0)))) for part in plan)
    batch = ForwardBatch(None, positions, ints(tables), pages, segments, partials, tiling.capacity(9)[1])
    queries = 2 * normal(9, heads, size)
    result = kernels.attend(queries, cache, batch, size**-0.5, window)
    assert_close(result[1:], plain.attend(queries, cache, batch, size**-0.5, window)[1:])
    assert result.isfinite().all()


@pytest.mark.parametrize(("heads", "kv_heads", "size", "window"), [(7, 1, 128, 0), (4, 1, 256, 70)])
def test_attention_in_a_step_with_drafts(heads, kv_heads, size, window):
    lengths, common, width = [258, 130, 200, 3], [0, 100, 100, 0], 3
    cache, pages, tables = paged_cache(lengths, common, kv_heads, size)
    tiling = kernels.tiling([(heads, kv_heads, size)], DEVICE)._replace(shared_segments=2, own_segments=9, min_piece=64)
    plan = plan_step(np.array(common), np.array(lengths) + 20, tables, tiling, PAGE, width)
    assert (plan.segments[:, COUNT] > width).any()
    positions = ints([255, 256, 257, 128, 129, -1, -1, -1, -1, 0, 1, 2])  # across a page, cut short, finished, new
    batch = ForwardBatch(None, positions, None, pages, *map(ints, plan), tiling.capacity(12, width)[1])
    queries, live = 2 * normal(12, heads, size), positions >= 0
    assert_close(*(ops.attend(queries, cache, batch, size**-0.5, window)[live] for ops in (kernels, plain)))


def test_a_segment_of_as_many_rows_as_a_step_shares():
    shape = heads, kv_heads, size = 2, 1, 256  # whose steps have a tile of half the height
    tiling = kernels.tiling([shape], DEVICE)
    rows = tiling.shared_rows + 1
    lengths, common = [40] * rows, [0] + [32] * (rows - 1)
    cache, pages, tables = paged_cache(lengths, common, kv_heads, size)
    plan = plan_step(np.array(common), np.array(lengths), tables, tiling, PAGE)
    assert plan.segments[:, COUNT].max() == tiling.shared_rows == 16
    batch = ForwardBatch(None, ints([39] * rows), None, pages, *map(ints, plan), tiling.capacity(rows)[1])
    queries = 2 * normal(rows, heads, size)
    assert_close(*(ops.attend(queries, cache, batch, size**-0.5, 0) for ops in (kernels, plain)))


def test_the_best_match_is_the_plain_one():
    text = torch.randint(-1, 4, (40000,), dtype=torch.int32, device=DEVICE)
    text[:8], text[20:24], text[30000:30040] = -1, ints([1, 77, -1, 2]), text[100:140].clamp_(min=0)
    places = torch.tensor([0, 21, 23, 30020, *range(500, 508)], device=DEVICE)
    bounds = ints([(8, 8, 900), (8, 8, 900), (8, 23, 30), (8, 29000, 40000), *[(400, 420, 2500)] * 8])
    found = kernels.best_match(text, bounds, places)
    assert found.equal(plain.best_match(text, bounds, places))
    assert found[:2].tolist() == [0, 0]
    assert found.count_nonzero() > 6


@pytest.mark.parametrize(("rows", "width"), [(16, 1), (1100, 1), (5, 3), (128, 2), (32, 8), (42, 6)])
def test_rows_draft_and_move_on_as_the_plain_ones(rows, width):
    """With so few tokens, drafts are often right, and rows end by stop token and by length."""
    steps, size = 4, rows * width + 1
    source = torch.multinomial(torch.tensor([1.0, 20, 2]), 99, True).int().to(DEVICE) - 1
    draws = torch.multinomial(torch.tensor([20.0, 2, 1]), steps * size, True).view(steps, size).to(DEVICE)
    starts, logprobs = torch.randint(90, (steps, rows), device=DEVICE), torch.randn(steps, size, device=DEVICE)
    first, last = (torch.randint(*span, (rows, 1), device=DEVICE).int() for span in ((-1, 6), (6, 8 + 3 * width)))
    places, is_no_stop = (8 + 40 * torch.arange(rows, device=DEVICE)) * (first[:, 0] >= 0), ints([1, 1, 0]).bool()

    def run(ops):
        queries = Queries(*(part.repeat(1, width) for part in (0 * first, first, last)))
        text = Text(source.new_full((40 * rows + 8,), -1), places.clone()) if width > 1 else None
        with torch.device(DEVICE):
            record, seen = Record.new(steps, size), []
        for step in range(steps):
            if text:
                ops.write_drafts(source, starts[step], queries)
            seen += [part.clone() for part in queries]
            ops.advance(draws[step], logprobs[step], is_no_stop, queries, record, text)
        return record, seen, text

    found, expected = run(kernels), run(plain)
    torch.testing.assert_close(found, expected, rtol=0, atol=0)
    kept = found[0].positions[:, :-1].view(steps, rows, width) >= 0
    assert kept[..., -1].any()
    assert not kept[-1, :, 0].all()


@pytest.mark.parametrize(("heads", "kv_heads", "size", "window"), HEAD_SHAPES)
def test_attention_in_a_prefill(heads, kv_heads, size, window):
    starts, ends = np.array([0, 128, 0]), np.array([150, 200, 1])
    cache, pages, tables = paged_cache(ends.tolist(), [0] * 3, kv_heads, size)
    positions = ints(np.concatenate([np.arange(start, end) for start, end in zip(starts, ends, strict=True)]))
    batch = ForwardBatch(
        None,
        positions,
        None,
        pages,
        ints(plan_prefill(starts, ends, tables, kernels.tiling([(heads, kv_heads, size)], DEVICE))),
    )
    queries = 2 * normal(len(positions), heads, size)
    assert_close(*(ops.attend(queries, cache, batch, size**-0.5, window) for ops in (kernels, plain)))


def draw_inputs(sampling, rows, vocab):
    bias = seen = None
    if sampling.logit_bias:
        bias = torch.zeros(vocab, device=DEVICE)
        bias[list(sampling.logit_bias)] = bias.new_tensor(list(sampling.logit_bias.values()))
    if sampling.repetition_penalty != 1:
        seen = pack(torch.rand(rows, vocab) < 0.5).to(DEVICE)
    seeds, positions, slots = (
        torch.randint(1 << 62, (rows,)).to(DEVICE),
        ints(range(rows)) * 999,
        ints(range(rows)).flip(0),
    )
    return DrawInputs(sampling, settings_of(sampling).to(DEVICE), seeds, positions, slots, bias, seen)


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"temperature": 0},
        {"temperature": 0.6, "logit_bias": {3: 9.0, 5000: -100}, "repetition_penalty": 1.3},
        {"top_k": 1},
        {"top_k": 300},
        {"top_p": 0.6},
        {"min_p": 0.1},
        {"min_p": 0.05, "top_p": 0.6, "min_p_last": True},
        {"temperature": 1.3, "top_k": 40, "top_p": 0.9, "min_p": 0.01, "repetition_penalty": 1.3, "logit_bias": {9: 5}},
    ],
    ids=str,
)
@pytest.mark.parametrize("masked", [False, True])
def test_draws_are_those_of_the_plain_sampler(settings, masked):
    logits = (3 * normal(6, 9001)).bfloat16().to(DTYPE)  # coarse, so that there are ties
    inputs = draw_inputs(Sampling(**settings), *logits.shape)
    if masked:  # from a few allowed tokens, which leave whole blocks empty, to most
        inputs = inputs._replace(masks=pack(torch.rand(6, 9001) < torch.logspace(-3.2, -0.1, 6)[:, None]).to(DEVICE))
    twin = inputs._replace(seen=None if inputs.seen is None else inputs.seen.clone())
    result, expected = kernels.draw(logits, inputs), plain.draw(logits, twin)
    torch.testing.assert_close(list(result), list(expected), atol=1e-4, rtol=0)
    torch.testing.assert_close(inputs.seen, twin.seen)


@pytest.mark.parametrize("where", ["anywhere", pytest.param("compiled", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(("min_p_last", "top_p", "kept"), [(False, 0.88, 2), (True, 0.88, 3), (True, 0.99, 3)])
def test_min_p_comes_before_or_after_top_p(where, min_p_last, top_p, kept):
    shares = torch.tensor([0.5, 0.32, 0.08, *[0.1 / 9000] * 9000], device=DEVICE)
    inputs = draw_inputs(Sampling(top_p=top_p, min_p=0.05, min_p_last=min_p_last), 4, len(shares))
    for ops in (kernels, plain):
        tokens, logprobs, support = ops.draw(shares.log().repeat(4, 1), inputs)
        assert torch.equal(support, pack(shares >= shares[kept - 1]).repeat(4, 1))
        torch.testing.assert_close(logprobs.exp(), shares[tokens] / shares[:kept].sum())


@pytest.mark.parametrize("settings", [{}, {"temperature": 0}, {"top_p": 0.5, "top_k": 5}], ids=str)
def test_broken_logits_give_a_valid_token_and_a_logprob_that_is_not_finite(settings):
    logits = normal(4, 2100)
    logits[0], logits[1, 77], logits[2, 2099] = torch.nan, torch.nan, torch.inf
    tokens, logprobs, _ = kernels.draw(logits, draw_inputs(Sampling(**settings), 4, 2100))
    assert logprobs.isfinite().tolist() == [False, False, False, True]
    assert all(0 <= token < 2100 for token in tokens.tolist())


@pytest.mark.parametrize(
    ("family", "overrides"),
    [("qwen3", {"num_hidden_layers": 1}), ("qwen3_5_text", {"linear_num_key_heads": 1, "linear_num_value_heads": 2})],
)
def test_the_kernels_together_match_the_policy(family, overrides):
    """A rehearsal must leave nothing behind."""
    model = family_model(family, DTYPE, device=DEVICE, **overrides)
    prompts = [random_prompt(70)] * 2 + [[5]]
    decoder = resident_decoder(model, ops=kernels, pages=8, page_size=PAGE)
    decoder.compile_ahead(Sampling(), 69, [3])
    samples, _ = decode(decoder, prompts, Sampling(max_tokens=3))
    for prompt, sample in zip(prompts, samples, strict=True):
        assert sample.logprobs == pytest.approx(policy_logprobs(model, prompt, sample.token_ids).tolist(), abs=0.02)


@pytest.mark.parametrize(("capability", "shared_kib"), [(86, 99), (90, 227)])
def test_the_kernels_compile_and_fit_on_each_kind_of_gpu(capability, shared_kib):
    """Capability 8.6 has the least shared memory of the GPUs that qualify."""
    needs = re.findall(r"^(_\w+) (\d+)$", run_python("-m", "tests.helpers.compile_kernels", capability), re.MULTILINE)
    assert {"_attend", "_merge", "_rotate_and_store", "_add_norm", "_delta_step", "_find_cutoff", "_pick"} <= dict(
        needs
    ).keys()
    assert max(int(size) for _, size in needs) <= shared_kib * 1024
