"""Rewards that are called group by group give what they give on the whole batch."""

import asyncio
import threading

import pytest
from datasets import Dataset

from tests.models import tiny_model
from tests.test_episodes import ROWS, WAIT, add, agent, any_calls, look
from tests.training import build_trainer, logged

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
        overlaps.append((started.wait(WAIT), not trainer.sampler._batch.is_idle))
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
