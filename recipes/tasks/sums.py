"""The quickstart's task, which needs no download: add two digits, and say only the answer."""

import random
import re
from typing import Any

from datasets import DatasetDict

from recipes.tasks.common import ask, reply, split


def load() -> DatasetDict:
    pairs = [(a, b) for a in range(10) for b in range(10)]
    random.Random(0).shuffle(pairs)
    rows = [{"prompt": ask(f"What is {a} + {b}? Reply with only the number."), "answer": str(a + b)} for a, b in pairs]
    return split(rows, held_out=20)


def sums_reward(completions: list[Any], answer: list[Any], **_: Any) -> list[float]:
    """Gives half if the last number is the sum, and up to half for being brief."""
    rewards = []
    for completion, expected in zip(completions, map(str, answer), strict=True):
        text = reply(completion).strip()
        correct = re.findall(r"\d+", text)[-1:] == [expected]
        brevity = max(0, 1 - max(0, len(text) - len(expected)) / 16) if text else 0
        rewards.append((correct + brevity) / 2)
    return rewards
