"""An agent with a tool, on the OpenAI Agents SDK. It needs `pip install openai-agents`.

python -m recipes.train --config examples/openai_agents.yaml
"""

from contextlib import suppress

from agents import (
    Agent,
    MaxTurnsExceeded,
    ModelBehaviorError,
    OpenAIChatCompletionsModel,
    Runner,
    function_tool,
    set_tracing_disabled,
)
from openai import AsyncOpenAI

from recipes.tasks.calculator import multiply
from rollout import Episode

set_tracing_disabled(True)  # or it would send every episode to OpenAI
CLIENT = AsyncOpenAI(base_url="http://127.0.0.1", api_key="none")
TOOLS = [function_tool(multiply)]


async def calculate(episode: Episode, prompt: list[dict]) -> None:
    """The recipe's reward function scores the episode's messages."""
    client = CLIENT.with_options(base_url=episode.base_url, api_key=episode.api_key)
    agent = Agent("calculator", tools=TOOLS, model=OpenAIChatCompletionsModel(episode.model, client))
    with suppress(MaxTurnsExceeded, ModelBehaviorError):  # the policy's own mistakes, which it should learn from
        await Runner.run(agent, prompt, max_turns=4)
