"""A row that recomputation alone cannot fit: layers' inputs wait on the host, and the MLP runs in chunks."""

from functools import partial

import numpy as np
import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from rollout.model.policy import Policy
from tests.helpers.compiling import compile_with
from tests.helpers.families import family_model
from tests.helpers.models import tiny_model
from tests.helpers.parity import assert_same_training, in_training, is_packed, run, with_lora, worst_error
from tests.helpers.peaks import offload_to_numpy, one_long_row, peak_bytes
from tests.helpers.scoring import assert_scores_as_plain, plain_gradients, ragged, scorer_gradients, take_gradients
from trainers import PackedScorer
from trainers.packed import attention, chunks
from trainers.packed.attention import Segments, attend
from trainers.packed.budget import Budget, Lengths, Load, PassSettings
from trainers.packed.compiler import Compiler

pytestmark = pytest.mark.cpu
GIB = 2**30


def with_no_room(trainer):
    trainer._update.budget.size = 0


def budget_of(model, row, is_compiled=True, layout="split", **settings):
    passes = PassSettings(torch.device("cpu"), True, group_size=8, batch_rows=8, **settings)
    return Budget(passes, Policy(model), Lengths(row // 2, row // 2, row // 2), layout, Compiler("", is_compiled))


@pytest.mark.parametrize(
    "settings",
    [
        {"beta": 0.1},
        {"model": lambda: with_lora(tiny_model("qwen3")), "gradient_checkpointing_kwargs": {"use_reentrant": True}},
    ],
    ids=["reference", "reentrant-lora"],
)
def test_the_trainers_gradients_stay_trls(tmp_path, monkeypatch, settings):
    def watch(trainer):
        with_no_room(trainer)
        mlp = Policy(trainer.model).base.model.layers[0].mlp
        mlp.register_forward_pre_hook(in_training(lambda _: calls.append("mlp")))
        mlp.up_proj.register_forward_pre_hook(in_training(lambda _: calls.append("chunk")))

    calls, offloaded = [], offload_to_numpy(monkeypatch)
    train = partial(run, tmp_path, gradient_checkpointing=True, max_steps=1, **settings)
    ours = train(prepare=watch)
    assert_same_training(ours, train(stock=True))
    assert is_packed(ours)
    assert len(offloaded) == 2 * len(ours.tokens)
    assert calls.count("chunk") > 4 * calls.count("mlp")


@pytest.mark.parametrize("family", ["gemma4_text", "olmo2", "phi3", "qwen3_5_text", "qwen3_moe"])
def test_a_scorers_gradients_stay_the_models(monkeypatch, family):
    monkeypatch.setattr(Budget, "savings", lambda budget, _: budget._savings(budget._levels[-1]))
    offloaded = offload_to_numpy(monkeypatch)
    scorer = assert_scores_as_plain(family_model(family).train(), ragged(groups=1))
    assert scorer.why_not_packed is None
    assert offloaded
    assert scorer.budget.savings(Load(1000)).chunks_mlp == (family != "qwen3_moe")


def test_chunks_are_compiled_once_for_all_lengths(monkeypatch):
    def backend(graph, _):
        graphs.append(graph)
        return graph

    graphs, model = [], with_lora(tiny_model(intermediate_size=512)).train()
    torch._dynamo.reset()
    compile_with(monkeypatch, backend)
    offload_to_numpy(monkeypatch)
    scorer = PackedScorer(model, compile=True)
    for tokens in (40, 27, 6):
        train, _ = one_long_row(scorer, model, tokens, level=6)
        train()
        compiled = take_gradients(model)
        one_long_row(PackedScorer(model), model, tokens, level=0)[0]()
        assert worst_error([compiled], [take_gradients(model)]) < 1e-4
    assert scorer.layer_compiler.is_on
    assert len(graphs) == 3  # an MLP, and the output layer's two directions


def test_under_autocast_chunks_round_no_more_than_the_models_own_pass():
    model, completions = tiny_model().train(), ragged(groups=1)
    exact = plain_gradients(model, completions)[0]
    with torch.autocast("cpu", torch.bfloat16):
        rounding = worst_error([plain_gradients(model, completions)[0]], [exact])
    scorer = PackedScorer(model, autocast=torch.bfloat16, memory_budget="1MiB")
    found = scorer_gradients(model, scorer, completions)[0]
    assert "Each MLP runs in chunks." in scorer.budget.describe()
    assert rounding / 10 < worst_error([found], [exact]) < 1.5 * rounding


def test_recomputed_chunks_draw_the_same_dropout_masks_again(monkeypatch):
    def gradients():
        torch.manual_seed(0)
        one_long_row(PackedScorer(model), model, 40, level=6)[0]()
        return take_gradients(model)

    model = with_lora(tiny_model(), lora_dropout=0.3).train()
    recomputed = gradients()
    for name in ("chunks", "forward"):
        monkeypatch.setattr(f"trainers.packed.{name}.checkpoint", lambda call, states, **_: call(states))
    assert worst_error([recomputed], [gradients()]) < 1e-4


def test_each_measure_lowers_the_real_peak_and_the_estimate_covers_it(monkeypatch):
    offload_to_numpy(monkeypatch)
    monkeypatch.setattr(attention, "_MASK_ELEMENTS", 1 << 14)  # as small a part of this row's as of a long one's
    model = with_lora(tiny_model("qwen3", intermediate_size=512, num_hidden_layers=5)).train()
    scorer, peaks = PackedScorer(model), []
    for level in (5, 11, 12):  # all is recomputed, then offloaded, then chunked
        train, estimate = one_long_row(scorer, model, 512, level)
        peaks.append(peak_bytes(train))
        assert estimate / 2 < peaks[-1] < estimate
        model.zero_grad()
    layer_input, mlp_tensor = 4 * 511 * 128, 4 * 511 * 512
    assert peaks[0] - peaks[1] >= 2 * layer_input
    assert peaks[1] - peaks[2] >= 4 * mlp_tensor * (1 - 1 / chunks.MLP_CHUNKS)


@pytest.mark.parametrize("level", [0, 3])
def test_kept_logits_are_gone_before_a_layer_needs_their_room(monkeypatch, level):
    monkeypatch.setattr(attention, "_MASK_ELEMENTS", 1 << 14)
    for module in ("head", "budget"):
        monkeypatch.setattr(f"trainers.packed.{module}.EAGER_CHUNK_LOGITS", 1 << 15)  # a small part, as in a real pass
    model = with_lora(tiny_model("qwen3", intermediate_size=512, num_hidden_layers=3, vocab_size=4096)).train()
    train, estimate = one_long_row(PackedScorer(model), model, 512, level)
    assert estimate / 2 < peak_bytes(train) < estimate


@pytest.mark.parametrize("window", [0, 37])
def test_the_plain_attention_never_makes_a_long_rows_whole_mask(monkeypatch, window):
    def attend_and_go_back():
        output, _ = attend(*inputs, segments.keys, segments.starts, segments.host_starts, 0.3, window, None)
        results.append([output, *torch.autograd.grad(output.square().sum(), inputs)])

    segments = Segments([300, 700, 50], [np.r_[:300], np.r_[:1000], np.r_[:300, 1000:1050]], torch.device("cpu"))
    torch.manual_seed(0)
    inputs, results = [torch.randn(1050, heads, 8, requires_grad=True) for heads in (2, 1, 1)], []
    whole = peak_bytes(attend_and_go_back)
    monkeypatch.setattr(attention, "_MASK_ELEMENTS", 1 << 15)
    assert peak_bytes(attend_and_go_back) < 4 * 700 * 1000 < whole
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("is_compiled", [True, False])
def test_an_8b_models_row_of_32k_tokens_takes_only_the_measures_that_it_needs(monkeypatch, is_compiled):
    offload_to_numpy(monkeypatch)
    shape = {"hidden_size": 4096, "intermediate_size": 12288, "num_hidden_layers": 36, "vocab_size": 151936}
    shape |= {"num_attention_heads": 32, "num_key_value_heads": 8, "head_dim": 128}
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model("qwen3", **shape), dtype=torch.bfloat16)
    budget = budget_of(model.requires_grad_(False), 32768, is_compiled)

    def choice(size):
        budget.size = size
        load, level = budget.best_pass()
        assert budget._peak(load, level) <= size + 1
        assert budget._savings(level) == budget.savings(Load(32768, 32768))
        return budget._savings(level)[2:]

    assert budget.least < 9 * GIB < 17 * GIB < budget.least_by_recomputing
    assert choice(budget.least_by_recomputing) == (0, False)
    assert choice(budget.least_by_recomputing - GIB) == (6, False)
    assert "The inputs of 6 layers wait on the host, in 1.5 GiB." in budget.describe()
    assert choice(budget.least) == (36, True)


@pytest.mark.parametrize("settings", [{"is_sharded": True}, {"may_recompute": False}, {"layout": "padded"}])
def test_a_pass_that_cannot_choose_what_to_recompute_takes_neither_measure(monkeypatch, settings):
    offload_to_numpy(monkeypatch)
    budget = budget_of(tiny_model(), 400, False, **settings)
    assert budget.least == budget.least_by_recomputing
    assert budget.savings(Load(10_000))[2:] == (0, False)
