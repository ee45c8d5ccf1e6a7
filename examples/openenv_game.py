"""An agent in an OpenEnv environment. It needs `pip install openenv`, and `openenv_server.py` running.

python -m recipes.train --config examples/openenv_game.yaml
"""

from openai import AsyncOpenAI
from openenv.core import GenericEnvClient

from rollout import Episode

CLIENT = AsyncOpenAI(base_url="http://127.0.0.1", api_key="none")


async def play(episode: Episode, low: int, secret: int) -> float:
    client = CLIENT.with_options(base_url=episode.base_url, api_key=episode.api_key)
    async with GenericEnvClient("http://127.0.0.1:8123") as game:
        result, messages = await game.reset(low=low, secret=secret), []
        while not result.done:
            messages.append({"role": "user", "content": result.observation["text"]})
            answer = await client.chat.completions.create(model=episode.model, messages=messages)
            messages.append(answer.choices[0].message)
            result = await game.step({"text": messages[-1].content})
    return result.reward
