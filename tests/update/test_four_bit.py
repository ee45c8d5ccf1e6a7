"""The packed update of LoRA adapters on a base in NF4."""

from functools import partial

import pytest
import torch
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.partitioners import min_cut_rematerialization_partition

from rollout.model.policy import Policy
from tests.helpers.compiling import compile_with
from tests.helpers.four_bit import qlora
from tests.helpers.models import tiny_model
from tests.helpers.parity import by_row, compare, is_packed, run, worst_error
from tests.helpers.peaks import one_long_row, peak_bytes
from tests.helpers.scoring import take_gradients
from trainers import PackedScorer
from trainers.packed.budget import Lengths, PassMemory, PassSettings

pytestmark = pytest.mark.cpu
ONE_STEP = {"max_steps": 1, "gradient_accumulation_steps": 1, "gradient_checkpointing": True, "reward": by_row}
IN_FLOAT32 = {"dtype": torch.float32, "compute_dtype": torch.float32}


def saved(folder, family="qwen2", **shape):
    tiny_model(family, dtype=torch.bfloat16, **shape).save_pretrained(folder / "model")
    return folder / "model"


@pytest.mark.parametrize("room", [None, (1, 6)], ids=["kept", "chunked"])
def test_in_float32_the_gradients_are_trls(tmp_path, room):
    ours, _ = compare(tmp_path, model=partial(qlora, saved(tmp_path), **IN_FLOAT32), room=room, **ONE_STEP)
    assert is_packed(ours)
    assert ("in chunks" in ours._update.budget.describe()) == bool(room)


@pytest.mark.parametrize(
    "options",
    [{}, {"is_prepared": True, "compute_dtype": torch.float32}],
    ids=["as loaded", "prepared, computing in float32"],
)
def test_under_autocast_the_gradients_are_within_trls_own_rounding(tmp_path, options):
    def build(**options):
        model = qlora(path, **options)
        for weight in model.parameters():
            if weight.requires_grad:  # TRL rounds them under autocast
                weight.data = weight.data.bfloat16().float()
        return model

    path, train = saved(tmp_path), partial(run, tmp_path, **ONE_STEP)
    exact = train(partial(build, **IN_FLOAT32), stock=True)
    ours, stock = (train(partial(build, **options), stock=stock, bf16=True) for stock in (False, True))
    errors = [worst_error(trainer.gradients, exact.gradients) for trainer in (ours, stock)]
    assert is_packed(ours)
    assert 0 < errors[0] < 1.5 * errors[1] < 0.3


def test_a_compiled_layer_multiplies_in_16_bits_and_keeps_no_expanded_weight(tmp_path, monkeypatch):
    def note(graph, _):
        graphs.append(graph.graph)
        return graph

    def results(graph, name):
        return [node.meta["val"] for node in graph.nodes if name in str(node.target)]

    graphs, model = [], qlora(saved(tmp_path), **IN_FLOAT32)
    torch._dynamo.reset()
    compile_with(monkeypatch, aot_autograd(fw_compiler=note, partition_fn=min_cut_rematerialization_partition))
    scorer = PackedScorer(model, compile=True)
    scorer.head_compiler.is_on = False
    one_long_row(scorer, model, 20, level=0, is_mixed=True)[0]()
    compiled = take_gradients(model)
    one_long_row(PackedScorer(model), model, 20, level=0, is_mixed=True)[0]()
    assert worst_error([compiled], [take_gradients(model)]) < 1e-4

    forward, backward = graphs  # for both layers
    assert [product.dtype for product in results(forward, "gemm_4bit")] == [torch.bfloat16] * 7
    assert (len(results(forward, "dequantize_4bit")), len(results(backward, "dequantize_4bit"))) == (0, 7)
    linears = [module for module in model.modules() if type(module).__module__.startswith("bitsandbytes")]
    assert {linear.compute_dtype for linear in linears} == {torch.float32}
    assert {linear.bias.dtype for linear in linears if linear.bias is not None} == {torch.float32}


def test_the_estimate_takes_the_type_of_the_states_from_the_norms_and_not_the_adapters(tmp_path):
    def layer_input(model):
        settings = PassSettings(torch.device("cpu"), True, group_size=1, batch_rows=1)
        return PassMemory(settings, Policy(model), True, 0, Lengths(8, 8, 8)).layer_input

    path = saved(tmp_path, "qwen3")
    prepared = qlora(path, is_prepared=True)
    for weight in prepared.parameters():
        if weight.requires_grad:  # as TRL does
            weight.data = weight.data.bfloat16()
    assert (layer_input(qlora(path)), layer_input(prepared)) == (2 * 128, 4 * 128)


def test_the_estimate_of_a_short_row_covers_the_one_weight_that_is_expanded_at_a_time(tmp_path):
    model = qlora(saved(tmp_path, intermediate_size=2048), **IN_FLOAT32)
    train, estimate = one_long_row(PackedScorer(model), model, 8, level=0)
    train()  # which allocates the gradients
    weight = 4 * 128 * 2048
    assert weight < peak_bytes(train) < estimate < 3 * weight
