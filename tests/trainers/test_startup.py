"""Building a trainer: its signature, what it says that the job got, and runs that cannot learn."""

import inspect
import time

import pytest
import trl
from datasets import Dataset
from trl.chat_template_utils import qwen3_chat_template

import trainers
from tests.helpers.models import random_text, tiny_model, tiny_tokenizer
from tests.helpers.training import arguments, build_trainer, logged, low_ids, prompts


@pytest.mark.parametrize("name", ["GRPOTrainer", "RLOOTrainer"])
def test_the_signature_is_trls(name):
    ours, trls = (dict(inspect.signature(getattr(package, name)).parameters) for package in (trainers, trl))
    for added in ("token_loss_func", "agent_func"):
        assert bool(ours.pop(added, None)) == (name == "GRPOTrainer")
    assert list(ours.values()) == list(trls.values())


@pytest.mark.parametrize("ours_first", [True, False])
def test_a_subclass_may_have_a_constructor_of_its_own(tmp_path, ours_first):
    class Theirs(trl.GRPOTrainer):
        def __init__(self, tau=1.0, **kwargs):
            super().__init__(**kwargs)
            self.tau = tau

    mine = type("Mine", (trainers.GRPOTrainer, Theirs)[:: 1 if ours_first else -1], {})
    options = {"reward_funcs": low_ids, "train_dataset": prompts(), "processing_class": tiny_tokenizer()}
    trainer = mine(2.0, model=tiny_model(), args=arguments(tmp_path, use_vllm=False, max_steps=1), **options)
    trainer.train()
    assert (trainer.tau, trainer.sampler.stats.rows) == (2.0, 8)


@pytest.mark.cpu
def test_a_script_is_told_what_its_job_got_and_memory_is_planned_without_dropped_prompts(tmp_path, capsys):
    def plan(*more):
        options = {"train_dataset": Dataset.from_dict({"prompt": [*prompts()["prompt"], *more]})}
        model = tiny_model(max_position_embeddings=4096)
        trainer = build_trainer(tmp_path, model, trainer_options=options, overlong_prompts="drop")
        with trainer.sampler as sampler:
            return sampler.plan.demand.training

    with_overlong = plan(random_text(5000))
    said = capsys.readouterr().out.splitlines()
    assert said[0] == (
        "Sampling with vLLM's engine decoder, not the resident one: "
        "it needs an NVIDIA GPU of compute capability 8.0 or later, and Triton."
    )
    assert said[1] == "Training 279,680 parameters with the dapo loss. Prompts a step: 2, in groups of 4."
    assert said[2].startswith("The update is packed")
    assert any(line.startswith("Memory plan for") for line in said)
    assert (with_overlong.activations, with_overlong.row_tokens) == ((needs := plan()).activations, needs.row_tokens)


@pytest.mark.parametrize(
    ("settings", "line"),
    [
        ({"cache_implementation": "dynamic"}, "TRL's own code, because `cache_implementation` is set. Unset it"),
        ({"loss_type": "bnpo"}, "keeps TRL's micro-batches, which is slower, because the BNPO loss"),
        ({"neftune_noise_alpha": 1.0}, "not packed, which is slower: `neftune_noise_alpha` is set. Unset it"),
        ({"vllm_importance_sampling_clip_max": 2, "repetition_penalty": 2}, "The ratio is left out"),
        ({"vllm_importance_sampling_clip_max": 2}, "The loss has TRL's importance ratio"),
    ],
    ids=lambda value: ",".join(value) if isinstance(value, dict) else "",
)
def test_each_lost_fast_path_gets_one_line(tmp_path, capsys, settings, line):
    build_trainer(tmp_path, decoder="transformers", **settings)
    assert capsys.readouterr().out.count(line) == 1


@pytest.mark.parametrize(
    ("settings", "warning"),
    [
        ({}, None),
        ({"learning_rate": 0.0}, "`learning_rate` is 0"),
        ({"reward_weights": [0.0]}, "every reward weight is 0"),
        ({"top_k": 1}, "sampling is greedy"),
        ({"trainer_options": {"train_dataset": prompts(1)}}, "fewer than the 2 prompts of one batch"),
        ({"reward": lambda prompts, **_: [1.0] * len(prompts), "max_steps": 12}, "the rewards were all equal"),
        ({"reward": lambda prompts, **_: [0.7] * len(prompts)}, "the rewards were all equal"),
        ({"mask_truncated_completions": True, "max_completion_length": 1}, "masked every row"),
    ],
    ids=lambda value: ",".join(value) if isinstance(value, dict) else "",
)
def test_a_run_that_cannot_learn_is_warned_once(tmp_path, caplog, settings, warning):
    build_trainer(tmp_path, **{"decoder": "transformers", "max_steps": 1} | settings).train()
    said = [record.message for record in caplog.records if record.name == "trainers.setup.guards"]
    assert sum(warning in text for text in said) == 1 if warning else not said


def test_a_frozen_model_is_refused_but_can_be_evaluated(tmp_path):
    trainer = build_trainer(tmp_path, tiny_model().requires_grad_(False), decoder="transformers")
    assert "eval_reward" in trainer.evaluate()
    with pytest.raises(ValueError, match="is_trainable"):
        trainer.train()


def test_resetting_environments_counts_as_rollout(tmp_path):
    class Slow:
        def reset(self, **_):
            time.sleep(0.25)

        def ping(self) -> str:
            """Answer a call."""
            return "pong"

    tokenizer = tiny_tokenizer()
    tokenizer.chat_template = qwen3_chat_template
    data = Dataset.from_list([{"prompt": [{"role": "user", "content": str(row)}]} for row in range(4)])
    options = {"processing_class": tokenizer, "train_dataset": data, "environment_factory": Slow}
    model = tiny_model(max_position_embeddings=2048)
    trainer = build_trainer(tmp_path, model, trainer_options=options, decoder="transformers", max_steps=1)
    trainer.train()
    assert logged(trainer, "step/rollout_seconds")[0] >= 8 * 0.25
