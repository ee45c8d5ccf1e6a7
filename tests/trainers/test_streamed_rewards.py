"""Rewards that are called group by group give what they give on the whole batch."""

import asyncio
import threading
import time

import pytest
import trl
from datasets import Dataset

from rollout import Sampling
from tests.helpers.episodes import ROWS, WAIT, add, agent, any_calls, look
from tests.helpers.models import tiny_model, tiny_tokenizer
from tests.helpers.training import RATIO, arguments, build_trainer, logged, low_ids, prompts
from trainers import GRPOTrainer

SETTINGS = {"decoder": "transformers", "max_steps": 2, "max_completion_length": 40}


class Judge:
    def __init__(self):
        self.sizes, self.rows, self.names = [], [], set()

    def length(self, prompts, completions, completion_ids, log_extra, **others):
        self.sizes.append(len(prompts))
        self.rows += map(str, zip(prompts, completions, completion_ids, others.get("level", prompts), strict=True))
        self.names |= others.keys()
        log_extra("first", [ids[0] for ids in completion_ids])
        return [None if ids[0] % 5 == 0 else len(ids) for ids in completion_ids]

    async def last(self, completion_ids, **_):
        await asyncio.sleep(0.01)
        return [ids[-1] % 7 for ids in completion_ids]


def plain(folder, prompts, rewards, **settings):
    model = tiny_model()
    model.generation_config.eos_token_id = list(range(2, 20))
    data = Dataset.from_list([{"prompt": prompt, "level": row} for row, prompt in enumerate(prompts)])
    return build_trainer(folder, model, rewards, trainer_options={"train_dataset": data}, **SETTINGS | settings)


@pytest.mark.parametrize("kind", ["text", "chat", "tools", "dynamic sampling"])
def test_training_is_the_same_and_each_group_is_scored_once(tmp_path, kind):
    def run(streams):
        judge = Judge()
        rewards = [judge.length, judge.last]
        if kind == "tools":
            trainer = agent(tmp_path, any_calls, tools=[add, look], reward=rewards, stream_rewards=streams)
        else:
            prompts = [row["prompt"] if kind == "chat" else row["prompt"][0]["content"] for row in ROWS]
            trainer = plain(tmp_path, prompts, rewards, stream_rewards=streams, dynamic_sampling=int(" " in kind))
        trainer.train()
        assert set(judge.sizes) == {4 if streams else 8}
        logs = {name: list(values) for name, values in (trainer._logs["extra"] | trainer._logs["rewards"]).items()}
        return sorted(judge.rows), judge.names, str(logs), logged(trainer, "reward"), logged(trainer, "grad_norm")

    assert run(True) == run(False)


def test_a_group_is_scored_while_another_is_sampled_and_an_async_function_beside_a_synchronous_one(tmp_path):
    started, overlaps = threading.Event(), []

    def waits(prompts, **_):
        overlaps.append((started.wait(WAIT), not trainer.sampler._core.batch.is_idle))
        return [0.0] * len(prompts)

    async def starts(prompts, **_):
        started.set()
        return [0.0] * len(prompts)

    settings = {"max_steps": 1, "max_completion_length": 400, "generation_kwargs": {"ignore_eos": True}}
    trainer = plain(tmp_path, ["a", "b"], [waits, starts], stream_rewards=True, **settings)
    trainer.vllm_generation._limits = lambda prompts: [1] * 4 + [400] * 4
    trainer.train()
    assert overlaps[0] == (True, True)


def test_a_wrong_number_of_rewards_for_a_group_is_refused(tmp_path):
    sizes = iter([3, 5])

    def uneven(**_):
        return [0.0] * next(sizes)

    with pytest.raises(ValueError, match=r"'uneven' returned [35] rewards for a group of 4"):
        plain(tmp_path, ["a", "b"], [uneven], stream_rewards=True).train()


def test_each_row_keeps_its_reward_and_its_log_if_a_function_reuses_a_list_and_logs_for_some_groups(tmp_path):
    scores = []

    def odd(level, log_extra, **_):
        if level[0] % 2:
            log_extra("odd", level)
        scores[:] = level
        return scores

    trainer = plain(tmp_path, ["a", "b"], [odd], stream_rewards=True, max_steps=1, shuffle_dataset=False)
    trainer.train()
    assert list(trainer._logs["rewards"]["odd"]) == [0] * 4 + [1] * 4
    assert list(trainer._logs["extra"]["odd"]) == [None] * 4 + [1] * 4


def test_what_is_left_when_sampling_ends_counts_as_reward_time_and_its_async_functions_start_first(tmp_path):
    started, seen = threading.Semaphore(0), []

    def slow(prompts, **_):
        seen.append(trainer._clock._phase)
        if seen.count("reward") == 1 and seen[-1] == "reward":
            assert all(started.acquire(timeout=WAIT) for _ in range(4))
        time.sleep(0.05)
        return [0.0] * len(prompts)

    async def starts(prompts, **_):
        started.release()
        return [0.0] * len(prompts)

    settings = {"max_steps": 1, "max_completion_length": 1, "num_generations": 2}
    trainer = plain(tmp_path, list("abcd"), [slow, starts], stream_rewards=True, **settings)
    trainer.train()
    assert "reward" in seen


@pytest.mark.parametrize("streams", [False, True])
def test_a_function_may_sample_with_its_own_settings_and_nothing_is_open_in_the_update(tmp_path, streams):
    async def judge(completion_ids, **_):
        for _ in range(2):
            await asyncio.wrap_future(trainer.sampler.submit("a", Sampling(max_tokens=2, temperature=0.5)))
            await asyncio.sleep(0.05)
        trainer.sampler.submit("b", Sampling(max_tokens=16, ignore_eos=True))
        return low_ids(completion_ids)

    settings = {"max_steps": 1, "max_completion_length": 4, "stream_rewards": streams}
    trainer, is_idle = plain(tmp_path, ["a", "b"], [judge], **settings | RATIO), []
    trainer._update.after_batch = lambda _: is_idle.append(trainer.sampler._core.batch.is_idle)
    trainer.train()
    assert is_idle == [True]
    assert trainer.sampler.state_dict()["side_calls"] == (0 if streams else 3)


@pytest.mark.parametrize("base", [trl.GRPOTrainer, GRPOTrainer])
@pytest.mark.parametrize("hook", ["_generate_and_score_completions", "_calculate_rewards"])
def test_a_column_that_a_subclass_adds_reaches_the_functions(tmp_path, caplog, hook, base):
    def adding(self, inputs, *others):
        return getattr(base, hook)(self, [row | {"level": 5} for row in inputs], *others)

    Adding = type("Adding", (base,), {hook: adding})
    Fast = Adding if base is GRPOTrainer else type("Fast", (GRPOTrainer, Adding), {})

    args = arguments(tmp_path, decoder="transformers", max_steps=1, max_completion_length=2, stream_rewards=True)
    trainer = Fast(tiny_model(), lambda level, **_: level, args, prompts(), None, tiny_tokenizer())
    trainer.train()
    assert logged(trainer, "reward") == [5]
    streams = base is GRPOTrainer and hook == "_generate_and_score_completions"  # its rows are final when we see them
    assert ("`stream_rewards` is ignored" in caplog.text) != streams


def test_a_group_is_scored_again_if_its_columns_have_changed(tmp_path):
    def changing(inputs, *others):
        for row in inputs:
            row["level"] = 5
        return GRPOTrainer._calculate_rewards(trainer, inputs, *others)

    settings = {"max_steps": 1, "max_completion_length": 2, "stream_rewards": True}
    trainer = plain(tmp_path, ["a", "b"], [lambda level, **_: level], **settings)
    trainer._calculate_rewards = changing
    trainer.train()
    assert logged(trainer, "reward") == [5]
