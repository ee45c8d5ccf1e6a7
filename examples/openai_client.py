"""An agent of two turns on the plain OpenAI client: `python -m recipes.train --config examples/openai_client.yaml`."""

import re

from openai import AsyncOpenAI

from rollout import Episode

# A client takes long to make, so the episodes share one. Each gives it its own address and key.
CLIENT = AsyncOpenAI(base_url="http://127.0.0.1", api_key="none")


async def two_sums(episode: Episode, prompt: list[dict], answer: str) -> float:
    """Asks for a sum, and then for one more than that."""
    client = CLIENT.with_options(base_url=episode.base_url, api_key=episode.api_key)
    first = (await client.chat.completions.create(model=episode.model, messages=prompt)).choices[0].message
    messages = [*prompt, first, {"role": "user", "content": "Now add 1."}]
    second = (await client.chat.completions.create(model=episode.model, messages=messages)).choices[0].message
    return (score(first.content, int(answer)) + score(second.content, int(answer) + 1)) / 2


def score(text: str, expected: int) -> float:
    """Gives half if the last number is right, and up to half for being brief."""
    is_right = re.findall(r"\d+", text)[-1:] == [str(expected)]
    brevity = max(0, 1 - abs(len(text.strip()) - len(str(expected))) / 32) if text.strip() else 0
    return (is_right + brevity) / 2
