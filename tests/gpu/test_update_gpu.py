"""The packed update in bf16, where attention and a Gated DeltaNet's scan run in kernels."""

from functools import partial
from itertools import pairwise

import numpy as np
import pytest
import torch
from datasets import Dataset
from torch._dynamo.utils import counters
from transformers import AutoModelForCausalLM

from tests.helpers.compiling import CountsGraphs
from tests.helpers.delta_net import TREES, errors_from_the_plain_scan
from tests.helpers.families import FAMILIES, family_model
from tests.helpers.four_bit import qlora
from tests.helpers.images import rollout as image_rollout
from tests.helpers.images import with_images
from tests.helpers.models import DEVICE, random_text, tiny_model
from tests.helpers.parity import MOE, by_row, half_flat, is_packed, largest_pass, run, scripted, with_lora, worst_error
from tests.helpers.peaks import one_long_row
from tests.helpers.scoring import plain_gradients, ragged, scorer_gradients, take_gradients
from tests.helpers.several_rows import plain_gradient, rewriting
from tests.helpers.training import GAP, logged
from trainers import PackedScorer
from trainers.packed import attention
from trainers.packed.attention import Segments, attend, has_flash

pytestmark = pytest.mark.gpu
SHAPE = {"hidden_size": 256, "head_dim": 128, "max_position_embeddings": 1024}
ON_GPU = {"use_cpu": False, "max_steps": 1, "gradient_checkpointing": True}
ROTARY = {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.25, "mrope_section": [11, 11, 10]}
DELTA_NET = FAMILIES["qwen3_5_text"] | {"head_dim": 256, "rope_parameters": ROTARY}
DELTA_NET |= {"linear_num_key_heads": 8, "linear_num_value_heads": 16}
REAL_HEADS = {
    "qwen3_5_text": DELTA_NET,
    "qwen3_5": DELTA_NET,
    "gemma3_text": {"head_dim": 256, "sliding_window": 100},
    "gemma4_text": {"head_dim": 256, "global_head_dim": 512, "num_key_value_heads": 1, "sliding_window": 100},
    # A token takes all experts, so that rounding changes no choice. With only four, or four heads, the error of a
    # router's bias or of the sinks varies threefold by chance, in TRL too.
    "gpt_oss": {"sliding_window": 100, "num_local_experts": 32, "num_experts_per_tok": 32, "num_attention_heads": 32},
}


@pytest.mark.parametrize(("size", "has_sinks"), [(64, True), (128, False), (256, False), (512, False)])
@pytest.mark.parametrize("window", [0, 50])
@pytest.mark.parametrize("query_counts", [[300, 1, 129, 64, 1], [1] * 5])
def test_flash_attention_matches_the_plain_one(monkeypatch, window, query_counts, size, has_sinks):
    """It has no heads of 512, so there the plain one runs in both types."""
    monkeypatch.setattr(attention, "triton_works", lambda: False)
    starts = np.cumsum([0, *query_counts])
    keys = [np.r_[: query_counts[0] * (0 < at < 3), start:end] for at, (start, end) in enumerate(pairwise(starts))]
    segments = Segments(query_counts, keys, DEVICE)  # the second and third see the first
    torch.manual_seed(0)
    *inputs, weights = (torch.randn(starts[-1], heads, size, device=DEVICE).bfloat16() for heads in (6, 2, 2, 6))
    inputs += [2 + torch.randn(6, device=DEVICE).bfloat16()] if has_sinks else []
    results = []
    for dtype in (torch.bfloat16, torch.float32):
        leaves = [tensor.to(dtype, copy=True).requires_grad_() for tensor in inputs]
        assert has_flash(leaves[0]) == (dtype == torch.bfloat16 and size <= 256)
        layout = segments.keys, segments.starts, segments.host_starts, size**-0.5, window
        output, _ = attend(*leaves[:3], *layout, leaves[3] if has_sinks else None)
        results.append([output, *torch.autograd.grad(output, leaves, weights.to(dtype))])
    for found, expected in zip(*results, strict=True):
        assert (found.float() - expected).norm() / expected.norm() < 0.01


@pytest.mark.parametrize("tree", [*TREES, "long"])
def test_the_delta_nets_kernels_match_the_plain_scan(tree):
    rows = TREES.get(tree, [(500, 500), (500, 129), (193, 400), (193, 64)])
    errors = errors_from_the_plain_scan(rows, torch.bfloat16, 8, 16, 128)
    print(f"errors of the output, and of the gradients of the input, the taps, beta and the decay: {errors}")
    assert max(errors) < 2 * torch.finfo(torch.bfloat16).eps


def assert_within_trls_own_rounding(folder, build, compiles, dtype=torch.bfloat16, adapt=None, **settings):
    """Both are measured from TRL's result in float32, on the same weights."""
    dataset = Dataset.from_dict({"prompt": [random_text(length) for length in (1, 64, 131, 301)]})
    text = {"rollout": scripted(tools=True, longest=150), "trainer_options": {"train_dataset": dataset}}
    train = partial(run, folder, **text | {"reward": half_flat} | settings, **ON_GPU)

    def model(dtype):
        return lambda: (adapt or torch.nn.Module.train)(build().bfloat16().to(dtype))

    exact = train(model=model(torch.float32), stock=True)
    stock = train(model=model(dtype), stock=True, bf16=True)
    ours = train(model=model(dtype), bf16=True, torch_compile=compiles, room=(700, 1))
    assert ours._update.budget.compiler.is_on == ours._update.scorer.head_compiler.is_on == compiles
    assert is_packed(ours)
    assert not ours._update._why_slow
    errors = [worst_error(trainer.gradients, exact.gradients) for trainer in (ours, stock)]
    losses = [logged(trainer, "loss")[0] for trainer in (ours, stock, exact)]
    print(f"gradient error, ours and TRL's: {errors}; loss, ours, TRL's and exact: {losses}")
    assert 0 < errors[0] < 1.5 * errors[1] < 0.3
    assert losses[0] == pytest.approx(losses[2], rel=0.02, abs=1e-3)


@pytest.mark.parametrize("compiles", [False, True], ids=["eager", "compiled"])
@pytest.mark.parametrize(
    ("dtype", "beta", "adapt"),
    [(torch.bfloat16, 0, None), (torch.float32, 0.1, None), (torch.bfloat16, 0, with_lora)],
    ids=["bf16", "autocast-kl", "lora"],
)
def test_loss_and_gradients_are_within_trls_own_rounding(tmp_path, dtype, beta, adapt, compiles):
    assert_within_trls_own_rounding(tmp_path, partial(tiny_model, "qwen2", **SHAPE), compiles, dtype, adapt, beta=beta)


@pytest.mark.parametrize("compiles", [False, True], ids=["eager", "compiled"])
@pytest.mark.parametrize("family", REAL_HEADS)
def test_newer_families_are_within_trls_own_rounding(tmp_path, family, compiles):
    """`qwen3_5` is given images, and trains its encoder."""

    def build():
        model = family_model(family, **REAL_HEADS[family]).requires_grad_()
        for name, weight in model.named_parameters():
            if family == "gemma4_text" and "q_norm" in name:  # it does not scale its scores, so rounding would rule
                weight.data *= len(weight) ** -0.5
        return model

    shown = {"trainer_options": with_images(), "rollout": image_rollout, "reward": by_row}
    assert_within_trls_own_rounding(tmp_path, build, compiles, **shown if family == "qwen3_5" else {})


@pytest.mark.parametrize("compiles", [False, True], ids=["eager", "compiled"])
@pytest.mark.parametrize(("family", "shape"), [("qwen2", SHAPE), ("qwen3_5_text", DELTA_NET)], ids=["dense", "qwen3.5"])
def test_episodes_of_several_rows_are_within_the_models_own_rounding(tmp_path, family, shape, compiles):
    """TRL cannot train on them, so both are measured from a plain pass for each row in float32."""
    model, episodes = partial(family_model, family, torch.bfloat16, **shape), []
    dataset = Dataset.from_dict({"prompt": [random_text(length) for length in (1, 64, 131, 301)]})
    given = {"rollout": rewriting(episodes), "reward": by_row, "trainer_options": {"train_dataset": dataset}}
    ours = run(tmp_path, model, bf16=True, torch_compile=compiles, **given, **ON_GPU)
    exact, own = (plain_gradient(one.to(DEVICE), episodes, by_row(episodes)) for one in (model().float(), model()))
    errors = [worst_error(one, exact) for one in (ours.gradients, own)]
    print(f"gradient error, ours and the model's own: {errors}")
    assert ours._update.has_folded_rows
    assert ours._update.budget.compiler.is_on == compiles
    assert is_packed(ours)
    assert not ours._update._why_slow
    assert 0 < errors[0] < 1.5 * errors[1] < 0.3


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=["bf16", "autocast"])
def test_a_compiled_scorer_is_within_the_models_own_rounding(dtype):
    model, completions = tiny_model("qwen2", dtype=torch.bfloat16, device=DEVICE, **SHAPE).train(), ragged(groups=6)
    exact = plain_gradients(model.float(), completions)[0]
    with torch.autocast("cuda", torch.bfloat16):
        own = plain_gradients(model.to(dtype), completions)[0]
    scorer = PackedScorer(model, autocast=torch.bfloat16, compile=True)
    errors = [worst_error([one], [exact]) for one in (scorer_gradients(model, scorer, completions)[0], own)]
    print(f"gradient error, the scorer's and the model's own: {errors}")
    assert scorer.why_not_packed is None
    assert scorer.layer_compiler.is_on == scorer.head_compiler.is_on is True
    assert 0 < errors[0] < 1.5 * errors[1] < 0.3


@pytest.mark.parametrize("compiles", [False, True], ids=["eager", "compiled"])
@pytest.mark.parametrize("base", ["bf16", "nf4", "prepared nf4"])
def test_a_long_row_takes_less_memory_on_the_host_and_in_chunks(tmp_path, base, compiles):
    shape = {"hidden_size": 1024, "intermediate_size": 4096, "num_hidden_layers": 8, "head_dim": 128}
    shape |= {"num_attention_heads": 8, "max_position_embeddings": 16384}
    tiny_model("qwen3", dtype=torch.bfloat16, **shape).save_pretrained(tmp_path)
    if base == "bf16":
        model = with_lora(AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.bfloat16).to(DEVICE)).train()
    else:
        model = qlora(tmp_path, is_prepared=base != "nf4", device=DEVICE)
    scorer, peaks, gradients = PackedScorer(model, compile=compiles), [], []
    for level in (8, 17, 18):  # all is recomputed, then offloaded, then chunked
        train, estimate = one_long_row(scorer, model, 16384, level, is_mixed=True)
        train()  # which compiles
        gradients.append(take_gradients(model))
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        train()
        peaks.append(torch.cuda.max_memory_allocated() - before)
        model.zero_grad()
        print(f"level {level}: {peaks[-1] / 2**20:.0f} MiB, and {estimate / 2**20:.0f} MiB were estimated")
        assert peaks[-1] < estimate
    assert scorer.layer_compiler.is_on == compiles
    assert peaks[0] - 5 * 16384 * 1024 * 2 > peaks[1] > peaks[2]
    # Attention's backward pass adds in any order, so even two equal passes differ.
    errors = [worst_error([one], gradients[:1]) for one in gradients[1:]]
    print(f"gradient error, offloaded and chunked: {errors}")
    assert max(errors) < 0.1


def test_top_p_is_scored_over_its_support_in_a_packed_row(tmp_path):
    model = partial(tiny_model, "qwen2", dtype=torch.bfloat16, **SHAPE)
    settings = {"top_p": 0.7, "bf16": True, "vllm_importance_sampling_correction": True, "torch_compile": True}
    trainer = run(tmp_path, model, trainer_options={"rollout_func": None}, **settings, **ON_GPU)
    assert logged(trainer, "step/prompt_tokens_saved")[0] > 0.3
    assert logged(trainer, GAP.replace("max", "mean"))[0] < 0.1  # over the whole vocabulary it is -log(0.7) = 0.36


@pytest.mark.parametrize(("family", "shape"), [("qwen3", {}), ("qwen3_moe", MOE), ("qwen3_5_text", DELTA_NET)])
def test_nothing_compiles_again_from_short_passes_to_long_ones(tmp_path, family, shape):
    def rollout(prompts, trainer):
        return scripted(longest=[100, 1, 900, 7][trainer.state.global_step])(prompts, trainer)

    before, counting = counters["stats"]["unique_graphs"], CountsGraphs()
    settings = ON_GPU | {"max_steps": 4, "max_completion_length": 900, "per_device_train_batch_size": 16, "bf16": True}
    trainer = run(
        tmp_path, partial(tiny_model, family, dtype=torch.bfloat16, **SHAPE | shape), rollout=rollout, reward=by_row,
        torch_compile=True, router_aux_loss_coef=0.0, prepare=lambda t: t.add_callback(counting), **settings,
    )  # fmt: skip
    assert trainer._update.budget.compiler.is_on
    assert largest_pass(trainer) > 5000
    assert before < counting.counts[0] == counting.counts[-1]
