"""`token_loss_func` takes the place of TRL's terms for each token, and the update stays packed."""

import re
from pathlib import Path

import pytest
import torch
import trl

from tests.helpers.families import family_model
from tests.helpers.models import tiny_model, tiny_tokenizer
from tests.helpers.parity import (
    LONG_PROMPTS,
    LOSSES,
    assert_same_training,
    by_row,
    half_flat,
    is_packed,
    run,
    scripted,
)
from tests.helpers.training import RATIO, arguments, build_trainer, logged, low_ids, prompts
from trainers import GRPOTrainer


def dapo(x):
    ratio = (x.logprobs - x.old_logprobs).exp()
    return -torch.min(ratio * x.advantages, ratio.clamp(0.8, 1.28) * x.advantages)


def train(folder, function, trainer_options=None, **settings):
    return run(folder, trainer_options={"token_loss_func": function} | (trainer_options or {}), **settings)


def compare(folder, function=dapo, **settings):
    ours, stock = train(folder, function, **settings), run(folder, stock=True, epsilon_high=0.28, **settings)
    assert_same_training(ours, stock)
    return ours, stock


@pytest.mark.parametrize(
    "settings", [{}, {"num_iterations": 2, "learning_rate": 0.3}, {"steps_per_generation": 1}], ids=str
)
def test_dapo_written_out_has_trls_gradients_and_runs_each_prompt_once(tmp_path, settings):
    settings = settings | {"trainer_options": LONG_PROMPTS, "reward": by_row}
    ours, stock = compare(tmp_path, **settings)
    assert is_packed(ours)
    saved = logged(ours, "step/prompt_tokens_saved")
    assert saved == logged(run(tmp_path, **settings), "step/prompt_tokens_saved")
    assert min(saved) > 0.73  # in groups of four. Each row runs its prompt's last token itself.
    assert logged(ours, "entropy") == pytest.approx(logged(stock, "entropy"), rel=1e-2)


@pytest.mark.parametrize("loss_type", [kind for kind in LOSSES if kind not in ("cispo", "sapo", "vespo")])
def test_the_result_is_normalised_as_the_loss_type_says(tmp_path, loss_type):
    compare(tmp_path, loss_type=loss_type, reward=half_flat, max_steps=1)


def test_it_gets_the_reference_and_leaves_out_a_tools_tokens(tmp_path):
    def with_kl(x):
        return dapo(x) + 0.1 * ((x.ref_logprobs - x.logprobs).exp() - (x.ref_logprobs - x.logprobs) - 1)

    settings = {"beta": 0.1, "use_bias_correction_kl": False, "rollout": scripted(tools=True)}
    ours, stock = compare(tmp_path, with_kl, gradient_accumulation_steps=1, **settings)
    assert logged(ours, "kl") == pytest.approx(logged(stock, "kl"), rel=1e-4)


def test_a_routers_auxiliary_loss_is_still_added(tmp_path):
    compare(tmp_path, model=lambda: family_model("qwen3_moe"), router_aux_loss_coef=0.1, max_steps=1)


@pytest.mark.parametrize("mode", ["token_truncate", "token_mask", "sequence_truncate", "sequence_mask"])
def test_the_importance_ratio_still_weighs_the_result(tmp_path, mode):
    settings = {"vllm_importance_sampling_mode": mode, "vllm_importance_sampling_clip_max": 1.5, "max_steps": 1}
    ours, builtin = train(tmp_path, dapo, **settings), run(tmp_path, **settings)
    assert_same_training(ours, builtin)
    for name in ("importance_sampling_ratio/max", "raw_importance_sampling_ratio/max", "sampling_logp_difference/mean"):
        assert logged(ours, f"sampling/{name}") == pytest.approx(logged(builtin, f"sampling/{name}"), rel=1e-3)
    assert logged(ours, "sampling/frac_modified_importance_sampling_ratio")[0] > 0


def test_with_an_entropy_term_flat_groups_get_their_gradient(tmp_path):
    settings = {"reward": lambda prompts, **_: [1.0] * len(prompts), "gradient_accumulation_steps": 1}
    ours = train(tmp_path, lambda x: dapo(x) - 0.1 * x.entropies, **settings)
    assert_same_training(ours, run(tmp_path, stock=True, entropy_coef=0.1, **settings))
    assert logged(ours, "step/rows_skipped") == [0, 0]
    assert is_packed(ours)


@pytest.mark.parametrize(
    ("settings", "has_them"),
    [({}, True), ({"top_k": 5}, False), ({"top_k": 5} | RATIO, True), ({"repetition_penalty": 1.5}, False)],
    ids=str,
)
def test_the_samplers_logprobs_are_given_only_if_they_are_of_the_same_distribution(tmp_path, settings, has_them):
    def watching(x):
        assert (x.sampling_logprobs is not None) == has_them
        seen.append(((x.logprobs - x.sampling_logprobs) * x.mask).abs().max() if has_them else 0)
        return dapo(x)

    seen = []
    train(tmp_path, watching, {"rollout_func": None}, max_steps=1, **settings)
    assert max(seen) < 1e-3


def test_an_unknown_logprob_makes_no_gradient_nan(tmp_path):
    def rollout(prompts, trainer):
        rows = scripted(tools=True)(prompts, trainer)
        return rows | {"logprobs": [[-6.0 if counts else torch.nan for counts in mask] for mask in rows["env_mask"]]}

    ours = train(tmp_path, lambda x: -(x.logprobs - x.sampling_logprobs).exp() * x.advantages, rollout=rollout)
    assert all(gradient.isfinite().all() for step in ours.gradients for gradient in step.values())


def test_a_base_class_that_wraps_the_loss_still_has_its_say(tmp_path):
    class Doubling(trl.GRPOTrainer):
        def compute_loss(self, model, inputs, num_items_in_batch=None):
            return 2 * super().compute_loss(model, inputs)

    class Both(GRPOTrainer, Doubling):
        pass

    def norm(kind):
        args = arguments(tmp_path, decoder="transformers", max_steps=1)
        (trainer := kind(tiny_model(), low_ids, args, prompts(), None, tiny_tokenizer(), token_loss_func=dapo)).train()
        return logged(trainer, "grad_norm")[0]

    assert norm(Both) == pytest.approx(2 * norm(GRPOTrainer), rel=1e-4)


def test_the_objective_in_the_docs_trains_and_evaluates_on_sampled_rows(tmp_path):
    text, names = (Path(__file__).parents[2] / "docs/own-losses.md").read_text(), {"torch": torch}
    exec(re.search(r"^def dppo.*?\n\n", text, re.DOTALL | re.MULTILINE)[0], names)
    options = {"token_loss_func": names["dppo"]}
    trainer = build_trainer(
        tmp_path,
        trainer_options=options,
        decoder="transformers",
        num_iterations=2,
        max_steps=2,
        top_p=0.8,
        vllm_importance_sampling_mode="token_truncate",
    )
    trainer.train()
    assert min(logged(trainer, "grad_norm")) > 0
    assert torch.tensor(trainer.evaluate()["eval_loss"]).isfinite()


@pytest.mark.parametrize(
    ("function", "settings", "message"),
    [
        ("dapo", {}, "must be a function, not str"),
        (dapo, {"entropy_coef": 0.1}, "takes the place of the entropy bonus"),
        (dapo, {"top_entropy_quantile": 0.2}, "takes the place of `top_entropy_quantile`"),
        (dapo, {"importance_sampling_level": "sequence"}, "takes the place of `importance_sampling_level`"),
        (dapo, {"delta": 2.0}, "takes the place of `delta`"),
        (lambda x: dapo(x).sum(1), {}, r"must return \[rows, tokens\], here .* of shape \[\d+\]"),
        (lambda x: None, {}, "It gave .*NoneType"),
        (lambda x: dapo(x).detach(), {}, "has no gradient"),
    ],
)
def test_what_cannot_be_honoured_is_refused(tmp_path, function, settings, message):
    with pytest.raises(ValueError, match=message):
        train(tmp_path, function, **settings)
