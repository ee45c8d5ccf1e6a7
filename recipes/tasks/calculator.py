"""Products of three large numbers. The tool takes two at a time, so an answer needs two turns with it."""

import random
import re
from typing import Any

from datasets import DatasetDict

from recipes.tasks.common import ask, reply, split


def multiply(a: int, b: int) -> int:
    """Multiply two whole numbers.

    Args:
        a: The first number.
        b: The second number.
    """
    return int(a) * int(b)  # a model may pass text, which `*` would repeat


def load() -> DatasetDict:
    rng = random.Random(0)
    factors = [rng.sample(range(1000, 10000), 3) for _ in range(2064)]
    rows = [{"prompt": ask(f"What is {a} * {b} * {c}?"), "answer": str(a * b * c)} for a, b, c in factors]
    return split(rows, held_out=64)


def product_reward(completions: list[Any], answer: list[str], **_: Any) -> list[float]:
    """Gives half for a tool call that returned the product, and half for ending the reply with it."""
    rewards = []
    for turns, expected in zip(completions, answer, strict=True):
        computed = any(turn["role"] == "tool" and turn["content"] == expected for turn in turns)
        said = re.findall(r"\d+", reply(turns).replace(",", ""))[-1:] == [expected]
        rewards.append((computed + said) / 2)
    return rewards
