"""A training rollout comes from the current policy, whatever a callback did, and that is checked at every step."""

import copy
from functools import partial

import pytest
from datasets import Dataset
from transformers import TrainerCallback

from rollout import RolloutConfig, RolloutError, RolloutSampler, Sampling
from rollout.model.check import LogprobCheck
from tests.helpers.families import family_model
from tests.helpers.images import with_images
from tests.helpers.models import EOS, gaps, random_text, randomise, tiny_model, tiny_tokenizer
from tests.helpers.parity import with_lora
from tests.helpers.resident import allow_resident
from tests.helpers.rloo import build as build_rloo
from tests.helpers.tools import ToolUser
from tests.helpers.training import RATIO, at, build_trainer, logged, low_ids, recorder

pytestmark = pytest.mark.cpu
EVENTS = ("on_train_begin", "on_step_begin", "on_substep_end", "on_step_end", "on_evaluate", "on_prediction_step")


def test_callbacks_that_sample_from_the_base_model_change_nothing(tmp_path):
    def meddle():
        with trainer.model.disable_adapter():
            assert gaps(trainer.model, trainer.sampler.generate(["hi"], Sampling(max_tokens=4))).max() < 1e-4

    runs = [[], []]
    for seen, events in zip(runs, [(), EVENTS], strict=True):
        settings = {"eval_strategy": "steps", "eval_steps": 1, "gradient_accumulation_steps": 2}
        trainer = build_trainer(tmp_path, with_lora(tiny_model()), recorder(seen), **settings)
        trainer.add_callback(at(events, meddle))
        trainer.train()
        assert max(logged(trainer, "rollout/logprob_gap") + logged(trainer, "eval_rollout/logprob_gap")) < 1e-4
    trainer.sampler.close()
    plain, meddled = ([batch for batch in seen if len(batch) == 16] for seen in runs)
    assert len(plain) == 3
    assert plain == meddled


@pytest.mark.parametrize("build", [build_trainer, build_rloo])
def test_changed_weights_are_followed_and_a_lost_sync_of_a_small_step_stops_training(tmp_path, monkeypatch, build):
    trainer = build(tmp_path, steps_per_generation=1, gradient_accumulation_steps=2, learning_rate=1e-4)
    seeds = iter(range(100))
    trainer.add_callback(callback := at(["on_substep_end"], lambda: randomise(trainer.model, next(seeds))))
    trainer.train()
    assert max(logged(trainer, "rollout/logprob_gap")) < 1e-4
    trainer.remove_callback(callback)
    trainer.sampler.sync_weights()
    monkeypatch.setattr(
        trainer.sampler._core.backend, "load_weights", partial(setattr, trainer.sampler._core.backend, "version")
    )
    with pytest.raises(RolloutError, match=r"by 0\.0\d+ on average.* at most 0\.001\. The decoder has other weights"):
        trainer.train()
    trainer.sampler.close()
    assert trainer.state.global_step == 1


def flat(completion_ids, **_):
    return [0.0] * len(completion_ids)


def emptying(completion_ids, **_):
    scores = low_ids(completion_ids)
    for ids in completion_ids:
        ids.clear()
    return scores


def own_rollout(prompts, trainer):
    completions = trainer.sampler.generate(prompts)
    columns = {"prompt_ids": "prompt_token_ids", "completion_ids": "token_ids", "logprobs": "logprobs"}
    return {name: [getattr(one, field) for one in completions] for name, field in columns.items()}


EMPTIED = {"reward": emptying, "trainer_options": {"rollout_func": own_rollout}}
CHECKED_ANEW = {  # with the number of three rollouts that need a pass of their own
    "plain": ({}, 1),
    "accumulating": ({"gradient_accumulation_steps": 2, "top_p": 0.8} | RATIO, 1),
    "dynamic sampling": ({"dynamic_sampling": 1}, 1),
    "a reward that empties its rows": (EMPTIED, 1),
    "every row masked": ({"mask_truncated_completions": True, "generation_kwargs": {"ignore_eos": True}}, 3),
    "flat groups": ({"reward": flat}, 1),
    "a penalty": ({"repetition_penalty": 1.01}, 3),
    "a filter that the loss ignores": ({"top_p": 0.99}, 3),
    "dropout": ({"model": lambda: with_lora(tiny_model(), lora_dropout=0.01)}, 3),
    "TRL's passes": ({"share_prompts": False}, 3),
}


@pytest.mark.parametrize(("settings", "passes"), CHECKED_ANEW.values(), ids=CHECKED_ANEW)
def test_the_updates_logprobs_check_later_rollouts_where_they_can(tmp_path, monkeypatch, settings, passes):
    runs, run = [], LogprobCheck.run
    monkeypatch.setattr(LogprobCheck, "run", lambda *args, **named: runs.append(1) or run(*args, **named))
    settings = settings | {"model": settings.get("model", tiny_model)(), "decoder": "transformers"}
    trainer = build_trainer(tmp_path, **settings)
    runs.clear()
    trainer.train()
    assert len(runs) == passes
    assert len(found := logged(trainer, "rollout/logprob_gap")) == 3
    assert max(found) < 1e-4


@pytest.mark.parametrize("case", ["plain", "accumulating", "every row masked", "a reward that empties its rows"])
def test_no_weight_changes_on_a_later_rollout_that_is_not_the_policys(tmp_path, monkeypatch, case):
    def go_wrong():
        before.update(copy.deepcopy(trainer.model.state_dict()))
        monkeypatch.setattr(trainer.sampler, "generate", shifted)

    def shifted(*args, **named):
        completions = type(trainer.sampler).generate(trainer.sampler, *args, **named)
        for one in completions:
            one.logprobs[:] = [value - 0.01 for value in one.logprobs]
        return completions

    before, trainer = {}, build_trainer(tmp_path, decoder="transformers", weight_decay=0.1, **CHECKED_ANEW[case][0])
    trainer.add_callback(at(["on_step_end"], go_wrong))
    with pytest.raises(RolloutError, match=r"by 0\.01"):
        trainer.train()
    assert trainer.state.global_step == 1
    assert all(weight.equal(before[name]) for name, weight in trainer.model.state_dict().items())


def test_later_turns_are_checked_though_some_rows_have_only_one(tmp_path, monkeypatch):
    def shifted(draws, stats):
        for completion in (draw.completion for draw in draws):
            if trainer.state.global_step and "pong" in trainer.processing_class.decode(completion.prompt_token_ids):
                completion.logprobs[:] = [value - 1 for value in completion.logprobs]
        record(draws, stats)

    trainer = ToolUser(1).trainer(tmp_path, decoder="transformers")
    record = trainer.vllm_generation._record
    monkeypatch.setattr(trainer.vllm_generation, "_record", shifted)
    with pytest.raises(RolloutError, match="logprobs differ"):
        trainer.train()
    assert trainer.state.global_step == 1


def test_a_rollout_that_training_has_stopped_on_is_not_checked_against_later_weights(tmp_path):
    def stop():
        trainer.control.should_training_stop = trainer.state.global_step == 1

    trainer = build_trainer(tmp_path, decoder="transformers", gradient_accumulation_steps=2)
    trainer.add_callback(callback := at(["on_step_begin"], stop))
    trainer.train()
    trainer.remove_callback(callback)
    randomise(trainer.model, 1)
    trainer.generation_config.repetition_penalty = 1.01  # so that the next rollout is checked on its own
    trainer.train()
    assert max(logged(trainer, "rollout/logprob_gap")) < 1e-4


def test_equal_answers_about_different_images_are_not_mistaken_for_each_other(tmp_path, monkeypatch):
    allow_resident(monkeypatch)
    settings = {"decoder": "resident", "engine_kwargs": {"kv_cache_memory_bytes": 1 << 24}}
    settings |= {"per_device_train_batch_size": 16, "vllm_structured_outputs_regex": "[ab]{2}", "temperature": 10.0}
    trainer = build_trainer(tmp_path, family_model("qwen2_5_vl"), trainer_options=with_images(), **settings)
    pairs, check = [], trainer.sampler.check_against_policy
    trainer.sampler.check_against_policy = lambda *args: pairs.extend(args[2]) or check(*args)
    trainer.train()
    assert pairs
    assert max((found - found.new_tensor(draw.completion.logprobs)).abs().max() for draw, found in pairs) < 1e-4


@pytest.mark.parametrize(
    "settings",
    [
        {"repetition_penalty": 1.5, "temperature": 0.3, "top_k": 7, "generation_kwargs": {"logit_bias": {9: 4}}},
        {"generation_kwargs": {"presence_penalty": 1.0}},
        {"neftune_noise_alpha": 20.0, "max_completion_length": 150, "generation_kwargs": {"ignore_eos": True}},
    ],
    ids=["penalties", "only vLLM's", "noise"],
)
def test_settings_and_training_noise_do_not_set_the_check_off(tmp_path, settings):
    trainer = build_trainer(tmp_path, with_lora(tiny_model(), lora_dropout=0.5), max_steps=2, **settings)
    trainer.train()
    trainer.sampler.close()
    assert trainer.sampler.stats.decoder == "engine"
    assert logged(trainer, "rollout/rows") == [8, 8]
    assert 0 < max(logged(trainer, "rollout/logprob_gap")) < 1e-4


@pytest.mark.parametrize("place", ["generation_config", "vllm_generation", None])
def test_a_callback_changes_the_completion_length_where_trl_keeps_it(tmp_path, caplog, place):
    def lengthen():
        trainer.max_completion_length = 16
        if place:
            name = "max_new_tokens" if place == "generation_config" else "max_completion_length"
            setattr(getattr(trainer, place), name, 16)

    trainer = build_trainer(tmp_path, max_completion_length=4, max_steps=2, decoder="transformers")
    trainer.add_callback(at(["on_step_end"], lengthen))
    trainer.train()
    assert logged(trainer, "completions/max_length") == [4, 16 if place else 4]
    assert ("max_new_tokens" in caplog.text) == (not place)


@pytest.mark.usefixtures("real_freezing")
def test_a_new_engine_takes_a_trainers_place_and_the_trainer_starts_again(tmp_path):
    first = build_trainer(tmp_path, max_steps=1)
    first.train()
    second = build_trainer(tmp_path, first.model, max_steps=1, temperature=0.5)
    second.train()
    with RolloutSampler(tiny_model(), tiny_tokenizer(), RolloutConfig()), pytest.raises(RolloutError, match="live"):
        first.evaluate()
    first.train()
    assert first.sampler.stats.decoder == second.sampler.stats.decoder == "engine"
    assert max(logged(first, "rollout/logprob_gap") + logged(second, "rollout/logprob_gap")) < 1e-4
    first.sampler.close()
    second.sampler.close()
    with pytest.raises(RolloutError, match="closed"):
        second.sampler.generate(["hi"])


def test_prompts_longer_together_than_one_prefill_step(tmp_path):
    data = Dataset.from_dict({"prompt": [random_text(300, seed) for seed in range(24)]})
    settings = {"num_generations": 2, "gradient_accumulation_steps": 6, "max_steps": 1, "max_completion_length": 2}
    trainer = build_trainer(tmp_path, trainer_options={"train_dataset": data}, **settings)
    trainer.train()
    trainer.sampler.close()
    assert logged(trainer, "rollout/prefill_tokens")[0] > 4096


def test_harmless_generation_kwargs_change_nothing_and_eos_token_id_can_replace_the_stop_set(tmp_path):
    def sample(**options):
        model, seen = tiny_model(), []
        model.generation_config.eos_token_id = list(range(EOS, 100))
        settings = {"decoder": "transformers", "max_steps": 1, "generation_kwargs": {"top_k": 5} | options}
        trainer = build_trainer(tmp_path, model, recorder(seen), **settings)
        trainer.train()
        assert trainer.sampler.stats.rows == 8
        return seen[0]

    assert sample() == sample(do_sample=True, pad_token_id=0, use_cache=True, num_beams=1, bad_words_ids=None)
    ended = sample(eos_token_id=list(range(200, 260)), ignore_eos=True)
    assert all(max(ids[:-1], default=0) < 200 and (ids[-1] >= 200 or len(ids) == 8) for ids in ended)
    assert any(min(ids[:-1], default=100) < 100 for ids in ended)
    assert sample(eos_token_id=list(range(200, 259)), stop_token_ids=259, ignore_eos=True) == ended


def test_a_request_that_is_open_across_an_optimizer_step_leaves_later_calls_the_new_weights(tmp_path):
    class Sampler(TrainerCallback):
        def on_pre_optimizer_step(self, *_, **__):
            self.open = trainer.sampler.submit("ab", Sampling(max_tokens=400, ignore_eos=True))

        def on_step_end(self, *_, **__):
            self.gap = gaps(trainer.model, trainer.sampler.generate(["ab"])).max()

    trainer = build_trainer(tmp_path, max_steps=1, learning_rate=1e-2, optim="adamw_torch_fused")
    trainer.add_callback(callback := Sampler())
    trainer.train()
    assert len(callback.open.result()[0].token_ids) == 400
    assert callback.gap < 1e-3
