"""`DistillationTrainer`, against TRL's own."""

import inspect
from dataclasses import fields
from functools import partial

import pytest
import torch
import trl
from datasets import Dataset
from trl.chat_template_utils import qwen3_chat_template

from rollout.errors import RolloutError
from rollout.memory.sizes import bytes_of
from tests.helpers.distillation import build
from tests.helpers.models import gaps, random_text, tiny_model, tiny_tokenizer
from tests.helpers.parity import Gradients, with_lora, worst_error
from tests.helpers.training import logged, prompts
from trainers import DistillationConfig, DistillationTrainer


class Recording(DistillationTrainer):
    """Keeps each turn's completions, and how far their logprobs are from the student's at that moment."""

    drawn = gaps = ()

    def _generate_single_turn(self, *args, **kwargs):
        completion_ids = super()._generate_single_turn(*args, **kwargs)
        completions = [draw.completion for draw in self.vllm_generation.rollout.calls[-1][0]]
        self.drawn += ([ids[:] for ids in completion_ids],)
        self.gaps += (gaps(self.model, completions, self.sampler.default_sampling.temperature).max(),)
        return completion_ids


def assert_trains_as_trl(folder, options=dict, ours=None, **settings):
    """TRL's trainer gets the completions that ours drew. Returns ours."""
    settings |= {"optim": "sgd", "learning_rate": 0.05, "max_grad_norm": 0}

    def train(trainer):
        trainer.add_callback(gradients := Gradients())
        trainer.train()
        return gradients.steps, [*logged(trainer, "loss"), trainer.evaluate()["eval_loss"]]

    class Replaying(trl.DistillationTrainer):
        def _generate_single_turn(self, *_, **__):
            return next(drawn)

    trainer = build(folder, Recording, options=options(), **settings, **ours or {})
    with trainer.sampler:
        gradients, losses = train(trainer)
    drawn = iter(trainer.drawn)
    expected_gradients, expected_losses = train(build(folder, Replaying, trl.DistillationConfig, options(), **settings))
    assert next(drawn, None) is None
    assert worst_error(gradients, expected_gradients) < 1e-5
    assert losses == pytest.approx(expected_losses, rel=1e-5)
    assert max(trainer.gaps) < 1e-3
    return trainer


def test_the_signature_is_trls_and_the_config_adds_only_the_samplers_fields():
    assert inspect.signature(DistillationTrainer) == inspect.signature(trl.DistillationTrainer)
    added = {one.name for one in fields(DistillationConfig)} - {one.name for one in fields(trl.DistillationConfig)}
    assert added == {
        "decoder", "memory_budget", "stall_timeout", "constraint", "constraint_column", "engine_kwargs",
        "overlong_prompts", "speculation", "quantization", "kv_cache_dtype",
    }  # fmt: skip


@pytest.mark.cpu
def test_vllm_follows_the_student_and_the_loss_is_trls(tmp_path):
    trainer = assert_trains_as_trl(tmp_path, beta=0.5, temperature=0.8)
    assert trainer.sampler.stats.decoder == "engine"
    assert logged(trainer, "rollout/rows") == [4, 4]
    assert 0 < max(logged(trainer, "rollout/logprob_gap")) < 1e-4
    # The check above would have seen old weights.
    assert gaps(tiny_model(), [draw.completion for draw in trainer.vllm_generation.rollout.draws], 0.8).max() > 0.1


def test_an_adapter_learns_from_two_teachers_at_another_temperature_than_it_samples_at(tmp_path):
    def options():
        data = {name: prompts(4).add_column("teacher_id", list("abab")) for name in ("train_dataset", "eval_dataset")}
        teachers = {"a": tiny_model(seed=1), "b": tiny_model("qwen2", seed=2)}
        return {"model": with_lora(tiny_model()), "teacher_model": teachers, **data}

    settings = {"temperature": 2.0, "generation_kwargs": {"temperature": 0.5}}
    trainer = assert_trains_as_trl(tmp_path, options, {"decoder": "transformers"}, **settings)
    assert {draw.sampling.temperature for draw in trainer.vllm_generation.rollout.draws} == {0.5}


def test_tool_turns_are_masked_as_in_trl(tmp_path):
    def ping() -> str:
        """Answer a call."""
        return "pong"

    class Tokenizer(type(tiny_tokenizer())):
        def parse_response(self, ids, *_, prefix=(), **__):
            calls = [{"type": "function", "function": {"name": "ping", "arguments": {}}}]
            return {"role": "assistant", "content": ""} | (
                {} if "pong" in self.decode(prefix) else {"tool_calls": calls}
            )

    def options():
        tokenizer, model = tiny_tokenizer(), tiny_model(max_position_embeddings=2048)
        tokenizer.__class__, tokenizer.chat_template = Tokenizer, qwen3_chat_template
        model.generation_config.eos_token_id = list(range(2, 60))  # so that turns are short
        data = Dataset.from_list([{"prompt": [{"role": "user", "content": str(row)}]} for row in range(2)])
        return {
            "model": model,
            "processing_class": tokenizer,
            "tools": [ping],
            "train_dataset": data,
            "eval_dataset": data,
        }

    settings = {"max_completion_length": 200, "max_steps": 1, "gradient_accumulation_steps": 1}
    trainer = assert_trains_as_trl(tmp_path, options, {"decoder": "transformers"}, **settings)
    assert (logged(trainer, "tools/call_frequency"), logged(trainer, "rollout/rows")) == ([1], [4])


@pytest.mark.cpu
def test_a_resumed_run_goes_on_as_the_whole_one_did_and_a_lost_sync_stops_it(tmp_path, monkeypatch):
    whole = build(tmp_path, Recording, max_steps=3, save_strategy="steps", save_steps=1)
    with whole.sampler:
        whole.train()
    assert (tmp_path / "checkpoint-1/sampler_state_0.json").exists()
    assert isinstance(torch.load(tmp_path / "checkpoint-1/training_args.bin", weights_only=False), DistillationConfig)

    resumed = build(tmp_path, Recording, max_steps=3)
    with resumed.sampler:
        resumed.train(resume_from_checkpoint=str(tmp_path / "checkpoint-1"))
        assert resumed.drawn == whole.drawn[1:]
        assert logged(resumed, "loss") == pytest.approx(logged(whole, "loss"), rel=1e-5)
        monkeypatch.setattr(
            resumed.sampler._core.backend, "load_weights", partial(setattr, resumed.sampler._core.backend, "version")
        )
        with pytest.raises(RolloutError, match="logprobs"):
            resumed.train()


def test_the_plan_counts_the_teachers_pass_and_may_move_its_weights(tmp_path):
    def needs(teacher, **settings):
        return build(tmp_path, options={"teacher_model": teacher}, use_vllm=False, **settings)._training_needs()

    teacher = tiny_model(intermediate_size=2048)
    none, small, large = needs(None), needs(tiny_model()), needs(teacher)
    assert none.activations < small.activations < large.activations
    assert none.scoring < small.scoring < large.scoring
    assert (large.optimizer, large.rows) == (none.optimizer, 4)
    assert bytes_of(large.frozen_weights()) == bytes_of(teacher.parameters())
    casts = needs(teacher, bf16=True).activations - needs(teacher.requires_grad_(False), bf16=True).activations
    assert casts == bytes_of(teacher.parameters()) // 2


@pytest.mark.parametrize("source", ["vllm_structured_outputs_regex", "constraint_column"])
def test_a_constraint_is_honoured(tmp_path, source):
    data = prompts().add_column("form", ['{"regex": "[xy]{3}"}'] * 16)
    setting = {source: "form" if source == "constraint_column" else "[xy]{3}"}
    trainer = build(tmp_path, options={"train_dataset": data, "eval_dataset": None}, use_vllm=False, **setting)
    trainer.train()
    texts = [draw.completion.text for draw in trainer.vllm_generation.rollout.draws]
    assert [(len(text), text.strip("xy")) for text in texts] == [(3, "")] * 4


def test_with_a_plain_config_trl_generates_where_the_sampler_cannot(tmp_path, capsys):
    trainer = build(tmp_path, kind=trl.DistillationConfig, cache_implementation="dynamic", max_steps=1)
    assert "TRL's own code, because `cache_implementation` is set" in capsys.readouterr().out
    assert (trainer.sampler, trainer.train().training_loss > 0) == (None, True)


@pytest.mark.cpu
def test_a_student_that_vllm_cannot_run_falls_back(tmp_path, caplog):
    student = tiny_model(
        "opt", word_embed_proj_dim=128, num_attention_heads=64
    )  # it has no kernel for such small heads
    trainer = build(tmp_path, options={"model": student}, max_steps=1)
    trainer.train()
    assert trainer.sampler.stats.decoder == "transformers"
    assert "Going on without vLLM" in caplog.text


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"use_vllm": False, "decoder": "engine"}, "contradicts"),
        ({"vllm_mode": "server", "memory_budget": "8GiB"}, "`memory_budget` cannot be honoured"),
        ({"use_vllm": True, "cache_implementation": "static"}, "`cache_implementation` is for Transformers"),
        ({"options": {"train_dataset": Dataset.from_dict({"prompt": [random_text(600)]})}}, "leave no room"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(tmp_path, settings, message):
    with pytest.raises(ValueError, match=message):
        build(tmp_path, **settings)
