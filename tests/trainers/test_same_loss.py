"""The loss is stock TRL's for the same arguments: we sample and train, and TRL trains on the same completions."""

import copy
import logging
import random
from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import pytest
import torch
import trl
from peft import IA3Config, LoraConfig
from transformers import AutoModelForCausalLM, GPT2Config, TrainerCallback

from tests.helpers.models import randomise, tiny_model
from tests.helpers.parity import Gradients, assert_same_training, worst_error
from tests.helpers.same_loss import PLAIN_STEPS, train_both
from tests.helpers.training import RATIO, arguments, build_trainer, logged, low_ids
from trainers import RLOOConfig, RLOOTrainer
from trainers.setup.settings import translate

# Gradients are compared, so the optimizer must not magnify rounding. All else that a case leaves out is TRL's default.
CHOICES = {
    "loss_type": ["grpo", "bnpo", "dr_grpo", "cispo", "sapo", "luspo", "vespo"],
    "beta": [0.1],
    "temperature": [0.7, 1.3],
    "top_k": [20],
    "top_p": [0.8],
    "min_p": [0.05],
    "repetition_penalty": [1.1],
    "off_policy_mask_threshold": [0.0001, 0.5],
    "importance_sampling_level": ["sequence"],
    "scale_rewards": ["batch", "none"],
    "num_iterations": [2],
    "gradient_accumulation_steps": [2, 3],
    "steps_per_generation": [2],
    "entropy_coef": [0.1],
    "cast_lm_head_to_fp32": [True],
    "generation_kwargs": [{"do_sample": True, "use_cache": True, "top_k": 30}],
}
ADAPTERS = [
    None,
    partial(LoraConfig, r=4, target_modules="all-linear", init_lora_weights=False),
    partial(LoraConfig, r=4, target_modules=["v_proj"], init_lora_weights=False, use_dora=True),
    partial(IA3Config, task_type="CAUSAL_LM"),
]


class ScalesTheLoss:
    def _compute_loss(self, model, inputs):
        return super()._compute_loss(model, inputs) * inputs["completion_mask"][0].sum()


class ShapesRewards:
    def _calculate_rewards(self, inputs, prompts, completions, ids):
        return super()._calculate_rewards(inputs, prompts, completions, ids) + torch.tensor(ids[0][0] % 3).sqrt()


class ShiftsAdvantages:
    def _generate_and_score_completions(self, inputs):
        batch = super()._generate_and_score_completions(inputs)
        return batch | {"advantages": batch["advantages"] + 0.5}


class MasksTokens:
    def _prepare_inputs(self, generation_batch):
        batch = super()._prepare_inputs(generation_batch)
        return batch | {"completion_mask": batch["completion_mask"] * (batch["completion_ids"] % 5 > 0)}


class ScoresTwice:
    def _get_per_token_logps_and_entropies(self, model, ids, mask, *args, **kwargs):
        logps, *others = super()._get_per_token_logps_and_entropies(model, ids.flip(0), mask.flip(0), *args, **kwargs)
        return logps.flip(0) + 0.1 * model(input_ids=ids[:, -1:]).logits.mean(), *others


class ShrinksWeights(TrainerCallback):
    @torch.no_grad()
    def on_step_begin(self, args, state, control, model, **_):
        for parameter in model.parameters():
            parameter.mul_(0.98)


class Evaluates(TrainerCallback):
    def on_step_end(self, args, state, control, **_):
        control.should_evaluate = True


@pytest.mark.parametrize("seed", range(40))
def test_random_jobs_train_as_trl_does(tmp_path, seed):
    rng = random.Random(seed)
    settings = {name: rng.choice(CHOICES[name]) for name in rng.sample(sorted(CHOICES), rng.randint(0, 6))}
    mixin = rng.choice([None, None, ScalesTheLoss, ShapesRewards, ShiftsAdvantages, MasksTokens, ScoresTwice])
    job = {"subclass": mixin and (mixin, rng.random() < 0.5), "adapter": rng.choice(ADAPTERS)}
    job |= {"callback": rng.choice([None, ShrinksWeights, Evaluates])}
    job |= {"model": partial(tiny_model, tie_word_embeddings=not job["adapter"])}
    if seed % 5 == 0:
        settings = {name: value for name, value in settings.items() if hasattr(trl.RLOOConfig, name)}
        job["kinds"] = [(RLOOTrainer, RLOOConfig), (trl.RLOOTrainer, trl.RLOOConfig)]
    print(settings, job)
    assert_same_training(*train_both(tmp_path, **job, **settings))


def test_the_off_policy_mask_does_not_compare_filtered_logprobs_with_whole_ones(tmp_path):
    settings = {"top_k": 20, "off_policy_mask_threshold": 0.5, "repetition_penalty": 1.1, "use_vllm": False}
    assert_same_training(*train_both(tmp_path, **settings))


def gpt2(dropout=0.1):
    config = GPT2Config(vocab_size=260, n_embd=64, n_layer=2, n_head=2, resid_pdrop=dropout)
    return randomise(AutoModelForCausalLM.from_config(config), 0)


@pytest.mark.parametrize("model", [gpt2, partial(tiny_model, attention_dropout=0.1)], ids=["gpt2", "attention"])
@pytest.mark.parametrize("decoder", ["transformers", pytest.param("engine", marks=pytest.mark.cpu)])
def test_dropout_trains_with_trls_gradient(tmp_path, model, decoder):
    """With a KL term no row is skipped, so both draw the same dropout masks."""
    ours, stock = train_both(tmp_path, model, ours={"decoder": decoder}, beta=0.01)
    ours.sampler.close()
    assert_same_training(ours, stock)
    assert max(logged(ours, "rollout/logprob_gap")) < 1e-4
    assert set(logged(ours, "sampling/importance_sampling_ratio/min")) == {1}


@pytest.mark.parametrize(
    ("settings", "applies"),
    [
        ({}, False),
        ({"use_vllm": False}, False),
        ({"kind": trl.GRPOConfig}, False),
        ({"use_vllm": True, "vllm_importance_sampling_correction": False}, False),
        ({"use_vllm": True}, True),
        ({"kind": trl.GRPOConfig, "vllm_importance_sampling_clip_max": 2.0}, True),
        ({"use_vllm": False, **RATIO}, True),
        ({"vllm_importance_sampling_mode": "sequence_mask"}, True),
        ({"repetition_penalty": 1.1, **RATIO}, False),
    ],
    ids=str,
)
def test_the_ratio_applies_with_vllm_or_one_of_its_fields_and_a_copy_agrees(tmp_path, settings, applies):
    args = arguments(tmp_path, **settings)
    for config in (args, copy.deepcopy(args), replace(args, seed=1, generation_batch_size=None)):
        assert translate(config).uses_importance_ratio == applies


@pytest.mark.parametrize("mode", ["sequence_mask", "token_truncate"])
def test_the_ratio_is_trls_and_warns_once_where_it_shrinks_rows(tmp_path, caplog, mode):
    def record_another_sampler(drawn, generate, *args):
        ids, logprobs, masks = generate(*args)
        drawn.append((ids, [[value + 0.1 * (row % 4 - 1) for value in own] for row, own in enumerate(logprobs)], masks))
        return drawn[-1]

    def train(**options):
        options["trainer_options"] = {"callbacks": [gradients := Gradients()]}
        trainer = build_trainer(
            tmp_path, tiny_model(), low_ids, vllm_importance_sampling_mode=mode, **PLAIN_STEPS, **options
        )
        generate = record_another_sampler if trainer.use_vllm else lambda *_, **__: drawn.pop(0)
        if not trainer.use_vllm:
            trainer.vllm_generation = SimpleNamespace(sleep=lambda: None)
        trainer._generate_single_turn = partial(generate, drawn, trainer._generate_single_turn)
        trainer.use_vllm = True
        trainer.train()
        return gradients.steps

    drawn = []
    with caplog.at_level(logging.WARNING):
        assert worst_error(train(decoder="transformers"), train(stock=True)) < 1e-4
    assert caplog.text.count("token_truncate") == (mode == "sequence_mask")
