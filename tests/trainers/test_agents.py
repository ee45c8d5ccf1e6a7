"""`agent_func`, with the real OpenAI client."""

import asyncio
import gc
import json
import math
import threading
import weakref
from urllib.parse import urlsplit

import pytest

from tests.helpers.agents import CHATS, Chatting, agent_trainer
from tests.helpers.episodes import add
from tests.helpers.models import tiny_model
from tests.helpers.parity import worst_error
from tests.helpers.resident import allow_resident
from tests.helpers.several_rows import plain_gradient
from tests.helpers.tools import calling_tokenizer
from tests.helpers.training import GAP, RATIO, logged

FILTERED = {"top_k": 30, "vllm_importance_sampling_mode": "token_truncate", **RATIO}


@pytest.mark.parametrize("settings", [{}, FILTERED, FILTERED | {"share_prompts": "false"}], ids=str)
def test_the_gradient_of_episodes_that_rewrite_their_history_is_the_plain_one(tmp_path, settings):
    trainer = agent_trainer(tmp_path, agent := Chatting(), **settings)
    trainer.train()
    episodes, rewards = list(map(agent.as_rows, agent.episodes)), list(map(agent.rewards.get, agent.episodes))
    assert {len(rows) for rows in episodes} == {2}
    assert worst_error(trainer.gradients, plain_gradient(tiny_model(), episodes, rewards)) < 1e-4
    drawn = sum(sum(row[2]) for rows in episodes for row in rows)
    assert (
        logged(trainer, "rollout/completion_tokens") == [drawn] == [8 * logged(trainer, "completions/mean_length")[0]]
    )
    assert logged(trainer, "rewards/Chatting/mean") == pytest.approx([sum(rewards) / 8])
    assert logged(trainer, "rollout/unchecked_rows") == [0]
    assert logged(trainer, "rollout/host_gib")[0] > 0
    assert trainer.sampler._core._growth._calls == 1  # or the optimizer's state would pass for a leak
    assert logged(trainer, GAP)[0] < 1e-4


@pytest.mark.parametrize(
    "settings", [{"top_k": 2}, {"repetition_penalty": 3.0}, {"top_k": 2, "vllm_importance_sampling_correction": False}]
)
def test_the_off_policy_mask_keeps_every_episode_of_the_current_policy(tmp_path, settings):
    trainer = agent_trainer(tmp_path, agent := Chatting(), off_policy_mask_threshold=1e-3, **settings)
    trainer.train()
    episodes = [[row[:3] for row in agent.as_rows(episode)] for episode in agent.episodes]
    rewards = map(agent.rewards.get, agent.episodes)
    assert worst_error(trainer.gradients, plain_gradient(tiny_model(), episodes, rewards)) < 1e-4


def test_an_episode_is_cut_short_if_its_last_reply_is_and_not_if_a_side_call_is(tmp_path):
    agent, ending = Chatting(), {"stop": [chr(code) for code in range(32, 96)], "max_tokens": 64}

    async def with_side_call(episode, prompt):
        agent.episodes.append(episode)
        options = [{"max_tokens": 1}, ending][:: 1 if episode.stream[1] % 4 else -1]
        chat = await agent.say(episode, prompt, max_tokens=2)
        await agent.say(episode, [{"role": "user", "content": "aside"}], **options[0])
        await agent.say(episode, chat, **options[1])
        return episode.stream[1]

    trainer = agent_trainer(tmp_path, with_side_call, mask_truncated_completions=True, max_completion_length=64)
    trainer.train()
    ends = [[row.finish_reason for row in episode.rows] for episode in agent.episodes]
    assert ends == [["length", "stop"], *[["stop", "length"]] * 3] * 2
    assert logged(trainer, "completions/clipped_ratio") == [2 / 8]
    kept = [agent.as_rows(episode) * (end[0] == "stop") for episode, end in zip(agent.episodes, ends, strict=True)]
    assert worst_error(trainer.gradients, plain_gradient(tiny_model(), kept, map(float, range(8)))) < 1e-4


def test_parallel_replies_that_begin_alike_keep_their_own_supports(tmp_path):
    agent, letters = Chatting(), {"type": "json_schema", "json_schema": {"name": "any", "schema": {"type": "string"}}}

    async def parallel(episode, prompt):
        agent.episodes.append(episode)
        calls = [{"n": 2}, {"n": 2, "max_tokens": 1}, {"max_tokens": 2}, {"response_format": letters}]
        await asyncio.gather(*(agent.say(episode, prompt, **options) for options in calls))
        return episode.stream[1]

    trainer = agent_trainer(tmp_path, parallel, max_completion_length=6, **FILTERED | {"top_k": 2})
    trainer.train()
    episodes = map(agent.as_rows, agent.episodes)
    assert worst_error(trainer.gradients, plain_gradient(tiny_model(), episodes, map(float, range(8)))) < 1e-4
    assert logged(trainer, "rollout/unchecked_rows") == [0]


def test_with_evaluation_dynamic_sampling_and_other_rewards_a_seed_repeats_a_run(tmp_path, monkeypatch):
    allow_resident(monkeypatch)
    seen = []

    def cancelling(completions, agent_reward, row, **_):
        seen.append(completions)
        return [-reward / 2 if number % 2 else None for reward, number in zip(agent_reward, row, strict=True)]

    def train():
        settings = {"decoder": "resident", "engine_kwargs": {"kv_cache_memory_bytes": 1 << 24}, "reward_weights": [2]}
        settings |= {"dynamic_sampling": 1, "eval_strategy": "steps", "eval_steps": 1, "shuffle_dataset": False}
        trainer = agent_trainer(tmp_path, Chatting(), cancelling, log_completions=True, **settings)
        trainer.train()
        return trainer

    trainer = train()
    assert logged(trainer, "dynamic_sampling/extra_rounds") == [1]
    assert logged(trainer, "eval_rewards/Chatting/mean")[0] > 0
    assert [message["role"][0] for message in seen[0][0]] == list("auauaua")
    assert not [thread for thread in threading.enumerate() if thread.name == "volley-http"]
    assert worst_error(trainer.gradients, train().gradients) < 1e-4


def test_a_dropped_trainer_frees_its_endpoint_and_its_model(tmp_path):
    trainer = agent_trainer(tmp_path, Chatting())
    trainer.evaluate()
    model = weakref.ref(trainer.model)
    del trainer
    for _ in range(2):
        gc.collect()
    assert not [thread for thread in threading.enumerate() if thread.name == "volley-http"]
    assert model() is None


def test_two_thousand_episodes_are_open_at_once_on_a_few_threads(tmp_path):
    everyone, threads = asyncio.Barrier(2000), set()

    async def agent(episode):
        """The OpenAI client would take most of the time."""
        address, body = urlsplit(episode.base_url), json.dumps({"token_ids": [5]})
        reader, writer = await asyncio.open_connection(address.hostname, address.port)
        await everyone.wait()
        headers = f"Host: here\r\nAuthorization: Bearer {episode.api_key}\r\nContent-Length: {len(body)}"
        writer.write(f"POST /inference/v1/generate HTTP/1.1\r\n{headers}\r\nConnection: close\r\n\r\n{body}".encode())
        answer = json.loads((await reader.read()).partition(b"\r\n\r\n")[2])
        writer.close()
        threads.add(threading.active_count())
        return answer["choices"][0]["token_ids"][0]

    before = threading.active_count()
    settings = {"per_device_train_batch_size": 2000, "num_generations": 250, "max_completion_length": 1}
    trainer = agent_trainer(tmp_path, agent, **settings)
    trainer.train()
    assert logged(trainer, "rollout/rows") == [2000]
    assert logged(trainer, "grad_norm")[0] > 0
    assert max(threads) < before + 10


def test_an_episode_that_keeps_failing_is_left_out_and_one_that_recovers_is_played_anew(tmp_path, caplog):
    agent, attempts = Chatting(), {}

    async def failing(episode, prompt, row):
        *_, place, attempt = episode.stream
        attempts[place] = episode
        reward = await agent(episode, prompt, row)
        if place == 1 or (place == 2 and not attempt):
            raise ConnectionError("the sandbox is gone")
        return {6: "done", 2: reward if attempt > 1 else math.nan}.get(place, reward)

    trainer = agent_trainer(tmp_path, failing, lambda prompts, **_: [5.0] * len(prompts), reward_retries=2)
    trainer.train()
    episodes = [attempts[place] for place in range(8)]
    rewards = [None if place in (1, 6) else agent.rewards[episode] for place, episode in enumerate(episodes)]
    assert worst_error(trainer.gradients, plain_gradient(tiny_model(), map(agent.as_rows, episodes), rewards)) < 1e-4
    assert len(agent.episodes) == 8 + 6
    assert logged(trainer, "rewards/failing/failed_share") == [2 / 8]
    assert caplog.text.count("ConnectionError: the sandbox is gone") == 1
    assert "returned 'done', not a finite number" in caplog.text


def test_an_episode_that_hangs_is_cancelled_at_the_timeout(tmp_path):
    cancelled = []

    async def agent(episode, row):
        try:
            await asyncio.sleep(600 * (episode.stream[1] == 0))
        except asyncio.CancelledError:
            cancelled.append(row)
            raise
        return 1

    trainer = agent_trainer(tmp_path, agent, reward_timeout=0.2)
    trainer.train()
    assert len(cancelled) == 1
    assert (logged(trainer, "rewards/agent/failed_share"), logged(trainer, "reward")) == ([1 / 8], [1])


@pytest.mark.parametrize("kind", [KeyError, SystemExit])
def test_by_default_an_agents_error_ends_the_others_and_the_run(tmp_path, kind):
    ended = []

    async def agent(episode):
        try:
            await asyncio.sleep(600 * (episode.stream[1] != 7))
            raise kind("lost")
        finally:
            ended.append(episode)

    with pytest.raises(kind, match="lost"):
        agent_trainer(tmp_path, agent).train()
    assert [episode.is_open for episode in ended] == [False] * 8


def test_what_an_agent_cannot_go_with_is_refused_by_name(tmp_path):
    async def needy(episode, answer): ...

    with_tools = {"tools": [add], "processing_class": calling_tokenizer(lambda *_: [])}
    for agent, options, settings, problem in [
        (lambda episode: 0, {}, {}, "must be an `async def`"),
        (Chatting(), {"rollout_func": print}, {}, "Pass only one"),
        (Chatting(), with_tools, {}, "calls its own tools"),
        (Chatting(), {}, {"max_staleness": 1}, "`agent_func` cannot be paused"),
        (Chatting(), {}, {"generation_kwargs": {"num_beams": 2}}, "TRL's own code generates"),
        (needy, {}, {}, "`needy` does not fit the data's columns.*'answer'"),
        (Chatting(), {"train_dataset": CHATS.add_column("image", [None] * 8)}, {}, "takes only text"),
        (Chatting(), {"train_dataset": CHATS.rename_column("prompt", "task")}, {}, "no `prompt` column"),
    ]:
        with pytest.raises(ValueError, match=problem):
            agent_trainer(tmp_path, agent, options=options, **settings).train()
