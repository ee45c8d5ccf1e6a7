"""The update's speed: compiled layers, recomputation by the budget, and weights cast once a step."""

import random
from functools import partial

import pytest
import torch
from datasets import Dataset
from safetensors.torch import load_file
from torch._dynamo.utils import counters

from benchmarks.common.shapes import random_model
from rollout import Completion
from rollout.model.policy import Policy
from tests.helpers.compiling import CountsGraphs, compile_with
from tests.helpers.families import family_model
from tests.helpers.models import random_text, tiny_model
from tests.helpers.parity import (
    assert_same_training,
    by_row,
    half_flat,
    in_training,
    is_packed,
    run,
    scripted,
    with_lora,
    worst_error,
)
from tests.helpers.training import arguments, build_trainer
from trainers import PackedScorer
from trainers.packed import budget as budgets
from trainers.packed import compiler
from trainers.packed.budget import Load
from trainers.setup.memory import pass_settings

pytestmark = pytest.mark.cpu
RAGGED = {"train_dataset": Dataset.from_dict({"prompt": [random_text(n) for n in range(1, 49, 3)]})}


def assert_compiles_once_and_matches_trl(folder, graphs, **settings):
    torch._dynamo.reset()
    before, counting = counters["stats"]["unique_graphs"], CountsGraphs()
    settings |= {"max_steps": 3, "gradient_checkpointing": True, "trainer_options": RAGGED, "reward": by_row}
    settings |= {"rollout": scripted(tools=True, longest=20), "eval_strategy": "steps", "eval_steps": 2}
    ours = run(folder, torch_compile=True, room=(90, 1), prepare=lambda t: t.add_callback(counting), **settings)
    assert_same_training(ours, run(folder, stock=True, **settings))
    assert is_packed(ours)
    assert len(set(ours.tokens)) > 5
    assert [count - before for count in counting.counts] == [graphs] * 3
    return ours


def test_inductor_compiles_once_for_all_lengths_and_checkpoints_keep_their_names(tmp_path):
    ours = assert_compiles_once_and_matches_trl(tmp_path, graphs=3)  # a layer, and the output layer's two directions
    ours.save_model(tmp_path / "saved")
    assert load_file(tmp_path / "saved/model.safetensors").keys() == dict(tiny_model().named_parameters()).keys()


@pytest.mark.parametrize(
    ("settings", "graphs"),
    [
        ({"model": lambda: with_lora(tiny_model("qwen3")), "beta": 0.1, "num_iterations": 2}, 5),
        (
            {
                "model": partial(
                    tiny_model, "gemma3_text", layer_types=["sliding_attention", "full_attention"], sliding_window=5
                )
            },
            4,
        ),
        # At the usual rate this model magnifies rounding: by step 3, TRL's own float32 is 1.4e-4 from its float64.
        ({"model": partial(family_model, "gemma4_text"), "learning_rate": 1e-3}, 6),
    ],
    ids=["reference and old policy", "two kinds of layer", "shared keys"],
)
def test_every_graph_is_made_in_the_first_step(tmp_path, monkeypatch, settings, graphs):
    compile_with(monkeypatch, "aot_eager")
    assert_compiles_once_and_matches_trl(tmp_path, graphs, **settings)


def test_layers_share_one_graph_under_the_routers_loss_and_with_an_adapter_on_the_routers(tmp_path, monkeypatch):
    def model():
        mixture = family_model("qwen3_moe", experts_implementation="batched_mm")  # the default compiles only in bf16
        return with_lora(mixture, target_modules=["q_proj"], target_parameters=["gate.weight"])

    compile_with(monkeypatch, "aot_eager")
    assert_compiles_once_and_matches_trl(tmp_path, 3, model=model, router_aux_loss_coef=1.0)


def test_inductor_gives_trained_experts_their_gradient_at_any_length(tmp_path):
    """Left to itself, it lays their inputs out along the tokens, which a grouped product takes only in eights."""

    def train(dtype, **settings):
        every = {"num_local_experts": 3, "num_experts_per_tok": 3}  # so that rounding changes no choice
        model = family_model("gpt_oss", torch.bfloat16, num_hidden_layers=1, layer_types=["full_attention"], **every)
        trainer = run(tmp_path, model.to(dtype).requires_grad_, reward=by_row, max_steps=1, **settings)
        return trainer, [{name: one for name, one in trainer.gradients[0].items() if ".experts." in name}]

    ours, gradients = train(torch.bfloat16, torch_compile=True, room=(90, 0))
    (_, stock), (_, exact) = (train(dtype, stock=True) for dtype in (torch.bfloat16, torch.float32))
    assert ours._update.scorer.layer_compiler.is_on
    assert any(shape.numel() % 8 for shape in ours.tokens)
    assert 0 < worst_error(gradients, exact) < 1.5 * worst_error(stock, exact) < 0.3


def test_experts_that_cannot_be_compiled_are_named_with_the_cure(tmp_path):
    trainer = build_trainer(tmp_path, family_model("mixtral"), torch_compile=True, decoder="transformers")
    assert not trainer._update.scorer.layer_compiler.is_on
    assert 'dtype="bfloat16"' in trainer._update.describe()


def test_without_a_working_compiler_the_eager_path_runs_and_says_so(tmp_path, monkeypatch, caplog):
    def missing(*_):
        raise FileNotFoundError("no C compiler")

    compile_with(monkeypatch, missing)
    settings = {"gradient_checkpointing": True, "reward": half_flat}
    ours = run(tmp_path, torch_compile=True, room=(60, 2), **settings)
    assert_same_training(ours, run(tmp_path, stock=True, **settings))
    assert is_packed(ours)
    assert caplog.text.count("runs its layers eagerly") == caplog.text.count("runs its output layer eagerly") == 1


@pytest.mark.parametrize("allowed", [True, False])
@pytest.mark.parametrize("level", range(5))
def test_only_as_many_layers_are_recomputed_as_the_budget_requires(tmp_path, level, allowed):
    def note(index, _):
        calls.append(index)

    def watch(trainer):
        for index, layer in enumerate(trainer.model.model.layers):
            layer.mlp.register_forward_pre_hook(in_training(partial(note, index)))
        if hasattr(trainer, "sampler"):  # the entropy bonus keeps the micro-batch whole: 2 prompts, 8 completions
            budget = trainer._update.budget
            budget.size = budget._peak(Load(2 * 40 + 8, 2 * 40 + 8 * 41), level)

    calls, data = [], Dataset.from_dict({"prompt": [random_text(40, seed) for seed in range(2)]})
    settings = {"model": partial(tiny_model, num_hidden_layers=3), "entropy_coef": 0.1, "max_steps": 1}
    settings |= {"rollout": scripted(longest=1), "gradient_accumulation_steps": 1, "gradient_checkpointing": allowed}
    settings |= {"trainer_options": {"train_dataset": data}}
    assert_same_training(run(tmp_path, prepare=watch, **settings), run(tmp_path, stock=True, **settings))
    assert calls == [0, 1, 2, *reversed(range(min(level, 3) * allowed))]


@pytest.mark.parametrize(
    ("family", "lora"),
    [("qwen2", True), ("qwen3", False), ("gemma3_text", False), ("olmo3", False), ("qwen3_moe", False)],
)
def test_a_compiled_layer_keeps_about_as_much_of_a_token_as_the_budget_counts(monkeypatch, family, lora):
    def kept_by_layers(tokens):
        def note(tensor):
            if tensor.ndim and not any(size == model.config.vocab_size for size in tensor.shape):
                storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
            return tensor

        storages = {}
        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            held = list(scorer.passes([Completion([5] * 8, [6] * tokens, [0.0] * tokens, "length", None)]))
        return sum(storages.values()) * len(held)

    compile_with(monkeypatch, "aot_eager_decomp_partition")
    shape = {"hidden_size": 128, "intermediate_size": 512, "head_dim": 32, "num_attention_heads": 4}
    shape |= {"num_hidden_layers": 8, "layer_types": ["full_attention"] * 8}
    model = family_model(family, torch.bfloat16, **shape).train()
    scorer = PackedScorer(with_lora(model) if lora else model, autocast=torch.bfloat16, compile=True)
    kept_by_layers(20)  # which also compares the packed pass with the model's own
    found = (kept_by_layers(120) - kept_by_layers(20)) / 100 / 8
    memory = scorer.budget._memory[True]
    assert scorer.layer_compiler.is_on
    assert 0.7 < found / memory.kept_layer < 1.1


@pytest.mark.parametrize("seed", range(10))
def test_the_chosen_pass_fits_every_budget_from_the_least_on(tmp_path, seed):
    rng = random.Random(seed)
    settings = {"max_completion_length": rng.randint(1, 400), "gradient_checkpointing": rng.random() < 0.7}
    settings |= {"loss_type": rng.choice(["dapo", "bnpo"]), "entropy_coef": rng.choice([0.0, 0.1])}
    budget = build_trainer(tmp_path, tiny_model(num_hidden_layers=6), decoder="transformers", **settings)._update.budget
    for share in (0, 0.01, 0.1, 0.5, 1):
        budget.size = int(budget.least + share * (budget.preferred_bytes - budget.least))
        load, level = budget.best_pass()
        assert budget._peak(load, level) <= budget.size + 1
    assert level == 0


@pytest.mark.parametrize(
    ("shape", "lora", "gib", "groups", "recomputes"),
    [
        ("qwen2.5-1.5b", False, 9.3, 1, True),
        ("qwen2.5-1.5b", False, 60, 1, False),
        ("qwen2.5-7b", True, 6.6, 1, True),
        ("qwen3-0.6b", False, 60, 2, False),
        ("qwen3.5-2b", False, 21, 2, True),
        ("qwen3-4b", True, 2.8, 1, True),  # only by offloading
    ],
)
def test_on_a_fast_gpu_a_pass_lasts_as_long_as_its_launch(tmp_path, monkeypatch, shape, lora, gib, groups, recomputes):
    """Smaller passes that recompute nothing would leave it waiting for the host."""
    monkeypatch.setattr(budgets, "_flops", lambda _: 5e14)
    monkeypatch.setattr(budgets, "_CPU_TOKENS", budgets._GPU_TOKENS)
    monkeypatch.setattr(budgets, "_OFFLOADING_DEVICES", ("cpu",))
    model = random_model(shape, "meta")
    settings = {"bf16": True, "num_generations": 16, "gradient_accumulation_steps": 32, "gradient_checkpointing": True}
    policy, lengths = Policy(with_lora(model) if lora else model), budgets.Lengths(192, 192, 512)
    passes = pass_settings(arguments(tmp_path, **settings), None)
    budget = budgets.Budget(passes, policy, lengths, "split", compiler.Compiler("", True))
    budget.size = min(gib * 2**30, budget.preferred_bytes)
    load, level = budget.best_pass()
    assert (load.tokens // (192 + 16 * 512), level > 0) == (groups, recomputes)


def test_float32_weights_are_cast_once_a_step_and_round_as_trls_do(tmp_path):
    def watch(trainer):
        linear = trainer.model.model.layers[0].mlp.up_proj
        linear.register_forward_pre_hook(in_training(lambda module: weights.append(module.weight)))

    weights, train = [], partial(run, tmp_path, reward=by_row, learning_rate=0.1)
    ours = train(bf16=True, room=(50, 0), prepare=watch)
    assert {weight.dtype for weight in weights} == {torch.bfloat16}
    assert len({weight.data_ptr() for weight in weights}) == 2 < len(weights) / 2
    exact = train(stock=True).gradients
    assert worst_error(ours.gradients, exact) < 1.5 * worst_error(train(stock=True, bf16=True).gradients, exact)


def test_lora_dropout_is_packed_and_its_mean_gradient_is_trls(tmp_path):
    def mean_gradient(dropout=0.3, **options):
        def same_rows(prompts, trainer):
            return rows.setdefault("all", scripted()(prompts, trainer))

        data = {"train_dataset": Dataset.from_dict({"prompt": ["one prompt", "and another"]})}
        settings = {"max_steps": 150, "learning_rate": 0.0, "gradient_accumulation_steps": 1, "shuffle_dataset": False}
        model = partial(with_lora, tiny_model(num_hidden_layers=1), lora_dropout=dropout)
        trainer = run(
            tmp_path, model, rollout=same_rows, trainer_options=data, logging_steps=150, **settings, **options
        )
        assert is_packed(trainer) != bool(options)
        steps = torch.stack([torch.cat([one.flatten() for one in step.values()]) for step in trainer.gradients])
        return steps.mean(0), steps.var(0).sum() / len(steps)

    rows = {}
    (ours, own_noise), (stock, noise) = mean_gradient(), mean_gradient(stock=True)
    assert (ours - stock).square().sum() < 2 * (own_noise + noise) < 0.2 * stock.square().sum()


def test_recomputed_layers_draw_the_same_dropout_masks_again(tmp_path):
    settings = {"model": lambda: with_lora(tiny_model(), lora_dropout=0.3), "entropy_coef": 0.1, "room": (1, 3)}
    runs = [run(tmp_path, gradient_checkpointing=allowed, **settings) for allowed in (True, False)]
    assert_same_training(*runs)
