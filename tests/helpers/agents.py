"""Agents that use the real OpenAI client, and trainers for them."""

from datasets import Dataset
from openai import AsyncOpenAI

from tests.helpers.parity import Gradients
from tests.helpers.training import build_trainer

CHATS = Dataset.from_list([{"prompt": [{"role": "user", "content": f"row {row}"}], "row": row} for row in range(8)])


class Chatting:
    """It takes two turns, and two more after shortening its history. It keeps its episodes and its rewards."""

    def __init__(self):
        self.episodes, self.rewards = [], {}
        self._client = AsyncOpenAI(api_key="none", base_url="http://127.0.0.1")

    async def say(self, episode, messages, **options):
        client = self._client.with_options(base_url=episode.base_url, api_key=episode.api_key)
        answer = await client.chat.completions.create(model=episode.model, messages=messages, **options)
        return [*messages, answer.choices[0].message, {"role": "user", "content": "more"}]

    async def __call__(self, episode, prompt, row):
        self.episodes.append(episode)
        chat = await self.say(episode, await self.say(episode, prompt))
        await self.say(episode, await self.say(episode, [*chat[:2], {"role": "user", "content": f"again, {row}"}]))
        self.rewards[episode] = episode.rows[0].token_ids[0] / 100
        return self.rewards[episode]

    def as_rows(self, episode):
        return [(row.prompt_token_ids, row.token_ids, row.tool_mask, row.support) for row in episode.rows]


def agent_trainer(folder, agent, reward=None, options=None, **settings):
    """Its `gradients` are those of each step."""
    gradients = Gradients()
    given = {"agent_func": agent, "train_dataset": CHATS, "eval_dataset": CHATS.take(2), "callbacks": [gradients]}
    defaults = {"decoder": "transformers", "max_steps": 1, "max_completion_length": 3, "max_grad_norm": 0}
    trainer = build_trainer(folder, reward=reward, trainer_options=given | (options or {}), **defaults | settings)
    trainer.gradients = gradients.steps
    return trainer
