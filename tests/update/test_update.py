"""Shared prompts and skipped rows, against stock TRL on the same completions in float32."""

import time
from functools import partial

import pytest
import trl
from datasets import Dataset
from transformers import HfArgumentParser

from rollout.model.families import PACKED
from tests.helpers.families import WINDOWS, family_model
from tests.helpers.models import random_text, tiny_model, tiny_tokenizer
from tests.helpers.parity import (
    LOSSES,
    by_row,
    compare,
    half_flat,
    is_packed,
    run,
    scripted,
    with_lora,
    worst_error,
)
from tests.helpers.training import arguments, build_trainer, logged, low_ids, prompts
from trainers import GRPOConfig, GRPOTrainer

ONE_ROW = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 8}


@pytest.mark.parametrize("beta", [0, 0.1])
@pytest.mark.parametrize("loss_type", LOSSES)
def test_each_loss_matches_trl(tmp_path, loss_type, beta):
    ours, _ = compare(tmp_path, loss_type=loss_type, beta=beta, reward=half_flat, rollout=scripted(tools=True))
    assert is_packed(ours)
    assert min(logged(ours, "step/prompt_tokens_saved")) > 0.3
    assert (max(logged(ours, "step/rows_skipped")) > 0) == (beta == 0)


@pytest.mark.parametrize(
    "settings",
    [
        {"gradient_checkpointing": True},
        {"gradient_checkpointing": True, "gradient_checkpointing_kwargs": {"use_reentrant": True}},
        {"model": lambda: with_lora(tiny_model()), "beta": 0.1, "gradient_checkpointing": True},
        {"model": partial(tiny_model, attn_implementation="eager"), "gradient_checkpointing": True},
        {"num_iterations": 2, "max_steps": 3, "importance_sampling_level": "sequence", "loss_type": "grpo"},
        {"steps_per_generation": 4, "max_steps": 3},
        {"steps_per_generation": 3, "num_iterations": 2, "max_steps": 4},
        {"gradient_accumulation_steps": 4, "steps_per_generation": 2, "per_device_train_batch_size": 6},
        ONE_ROW | {"mask_truncated_completions": True, "gradient_accumulation_steps": 16},
        ONE_ROW | {"mask_truncated_completions": True, "beta": 0.1},
        {"pad_to_multiple_of": "auto", "temperature": 0.7, "scale_rewards": "batch", "off_policy_mask_threshold": 0.5},
        {"multi_objective_aggregation": "normalize_then_sum"},
        {"entropy_coef": 0.1},
        {"top_entropy_quantile": 0.5},
    ],
    ids=lambda settings: ",".join(settings),
)  # fmt: skip
def test_settings_match_trl(tmp_path, settings):
    ours, stock = compare(tmp_path, reward=half_flat, room=(60, 3), **settings)
    assert is_packed(ours)
    assert ours.model.config._attn_implementation == stock.model.config._attn_implementation


@pytest.mark.parametrize("family", PACKED)
def test_each_family_matches_trl(tmp_path, family):
    shape = {"sliding_window": 5, "use_sliding_window": True} if family in ("mistral", "phi3", "qwen3_moe") else {}
    shape |= WINDOWS if family in ("qwen2", "qwen3", "smollm3") else {}
    settings = {"max_steps": 1, "gradient_checkpointing": True, "router_aux_loss_coef": 0.0, "room": (100, 1)}
    ours, _ = compare(tmp_path, model=partial(family_model, family, **shape), **settings)
    assert is_packed(ours), ours._update.scorer.why_not_packed


@pytest.mark.parametrize("lora", [False, True])
@pytest.mark.parametrize("family", ["qwen3_5_moe_text", "gemma4_text", "mixtral", "granitemoe"])
def test_recurrent_state_shared_keys_and_the_routers_loss_match_trl_on_ragged_rows(tmp_path, family, lora):
    def model():
        return with_lora(family_model(family)) if lora else family_model(family)

    data = Dataset.from_dict({"prompt": [random_text(length) for length in (0, 2, 70, 140)]})
    settings = {"rollout": scripted(longest=140), "trainer_options": {"train_dataset": data}, "reward": by_row}
    settings |= {"gradient_checkpointing": True, "mask_truncated_completions": True, "max_steps": 1}
    settings |= {"router_aux_loss_coef": 1.0} if family != "gemma4_text" else {}
    ours, stock = compare(tmp_path, model=model, room=(3000, 4), **settings)
    assert is_packed(ours)
    assert logged(ours, "step/prompt_tokens_saved")[0] > 0.2
    assert logged(ours, "aux_loss") == pytest.approx(logged(stock, "aux_loss"))


def test_the_routers_loss_counts_only_the_copy_of_a_router_that_peft_trains(tmp_path):
    def model():
        return with_lora(family_model("qwen3_moe"), target_modules=["q_proj"], modules_to_save=["gate"])

    ours, _ = compare(tmp_path, model=model, router_aux_loss_coef=1.0, max_steps=1)
    assert is_packed(ours)


def test_each_prompt_runs_once_and_nothing_is_padding(tmp_path):
    dataset = Dataset.from_dict({"prompt": ["", "abc", "abcdefgh", "abcdefXh"]})  # BOS is added to each
    options = {"train_dataset": dataset}
    ours, _ = compare(tmp_path, max_steps=1, rollout=scripted(longest=1), trainer_options=options, reward=by_row)
    assert ours.tokens == [(1, (0 + 3 + 8 + 8) + 16)]
    assert logged(ours, "step/prompt_tokens_saved") == [pytest.approx(1 - (19 + 16) / (4 * 23))]


def test_evaluation_matches_trl(tmp_path):
    ours, stock = (trainer.evaluate() for trainer in compare(tmp_path, max_steps=1, beta=0.1, reward=half_flat))
    for key in ("eval_loss", "eval_kl", "eval_entropy"):
        assert ours[key] == pytest.approx(stock[key], rel=1e-4)


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"model": partial(tiny_model, "gemma2")}, "Gemma2ForCausalLM"),
        ({"model": partial(tiny_model, attention_dropout=0.1)}, "attention_dropout"),
        ({"model": partial(tiny_model, rope_parameters={"rope_type": "dynamic", "factor": 2.0})}, "rotary"),
        ({"neftune_noise_alpha": 1.0}, "neftune_noise_alpha"),
    ],
)
def test_what_cannot_be_packed_takes_trls_path(tmp_path, capsys, settings, reason):
    ours, _ = compare(tmp_path, max_steps=1, reward=by_row, **settings)
    assert not is_packed(ours)
    assert [reason in line for line in capsys.readouterr().out.splitlines() if "not packed" in line] == [True]
    with pytest.raises(ValueError, match=f"share_prompts=True.*{reason}"):
        run(tmp_path, share_prompts=True, **settings)


def test_share_prompts_can_be_turned_off(tmp_path):
    ours, stock = run(tmp_path, share_prompts=False, reward=half_flat), run(tmp_path, stock=True, reward=half_flat)
    assert ours.tokens == stock.tokens
    assert worst_error(ours.gradients, stock.gradients) == 0
    assert logged(ours, "step/prompt_tokens_saved") == logged(ours, "step/rows_skipped") == [0, 0]


def test_share_prompts_is_parsed_and_checked(tmp_path):
    line = ["--output_dir", str(tmp_path), "--use_cpu", "--bf16", "false"]
    parse = HfArgumentParser(GRPOConfig).parse_args_into_dataclasses
    assert parse(line)[0].share_prompts == "auto"
    with pytest.raises(ValueError, match="share_prompts"):
        parse([*line, "--share_prompts", "maybe"])


def test_flat_groups_are_skipped_on_trls_path_too(tmp_path):
    ours, _ = compare(tmp_path, model=partial(tiny_model, "gemma2"), reward=half_flat)
    assert max(logged(ours, "step/rows_skipped")) > 0


def test_a_step_of_only_flat_groups_still_steps_the_optimizer(tmp_path):
    def flat_after_one_step(completion_ids, trainer_state, **_):
        return [0.7] * len(completion_ids) if trainer_state.global_step else low_ids(completion_ids)

    settings = {"reward": flat_after_one_step, "optim": "adamw_torch", "num_generations": 8}
    ours = run(tmp_path, **settings)
    assert logged(ours, "step/rows_skipped") == [0, 15 / 16]
    assert not any(gradient.any() for gradient in ours.gradients[1].values())
    assert {int(state["step"]) for state in ours.optimizer.state.values()} == {2}
    assert logged(ours, "entropy")[1] > 1  # skipped micro-batches add no zeros to the mean


def test_a_subclasss_own_loss_sees_trls_micro_batches(tmp_path):
    def train(base, config):
        class Custom(base):
            def _compute_loss(self, model, inputs):
                seen.append(inputs["completion_ids"].tolist())
                return super()._compute_loss(model, inputs)

        seen = []
        options = {"train_dataset": prompts(), "processing_class": tiny_tokenizer(), "rollout_func": scripted()}
        args = arguments(tmp_path, config, gradient_accumulation_steps=2, max_steps=1)
        args.decoder = "transformers"
        Custom(tiny_model(), half_flat, args, **options).train()
        return seen

    assert train(GRPOTrainer, GRPOConfig) == train(trl.GRPOTrainer, trl.GRPOConfig)


def test_each_phase_of_a_step_is_timed(tmp_path):
    def slow(completion_ids, **_):
        time.sleep(0.05)
        return low_ids(completion_ids)

    trainer = build_trainer(
        tmp_path, reward=slow, decoder="transformers", max_steps=2, eval_strategy="steps", eval_steps=1
    )
    runtime = trainer.train().metrics["train_runtime"]
    phases = {phase: logged(trainer, f"step/{phase}_seconds") for phase in ("sync", "rollout", "reward", "update")}
    assert all(len(seconds) == 2 and min(seconds) >= 0 for seconds in phases.values())
    assert min(phases["reward"]) >= 0.05
    assert sum(map(sum, phases.values())) < runtime - sum(logged(trainer, "eval_runtime"))


def test_training_leaves_the_model_as_trl_does(tmp_path):
    ours, stock = compare(tmp_path, max_steps=1, gradient_checkpointing=True)
    for own, expected in zip(ours.model.modules(), stock.model.modules(), strict=True):
        assert vars(own).keys() == vars(expected).keys()
        assert len(own._forward_pre_hooks) == len(expected._forward_pre_hooks)


def test_the_check_for_packing_can_fail(tmp_path):
    assert not is_packed(run(tmp_path, stock=True, max_steps=1, **ONE_ROW))


@pytest.mark.parametrize("chat", [False, True])
def test_equal_prompts_are_tokenized_once_and_as_trl_would(tmp_path, monkeypatch, chat):
    trainer = build_trainer(tmp_path, tiny_model(), decoder="transformers")
    prompts = [[{"role": "user", "content": text}] if chat else text for text in ["ab", "ab", "ab", "c", "ab", "ab"]]
    real, sizes = trl.GRPOTrainer._tokenize_prompts, []
    monkeypatch.setattr(trl.GRPOTrainer, "_tokenize_prompts", lambda *call: sizes.append(len(call[1])) or real(*call))
    assert trainer._tokenize_prompts(prompts) == real(trainer, prompts)
    assert sizes == [3]
