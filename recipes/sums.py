"""The quickstart's task, which needs no download: add two digits, and say only the answer."""

import random
import re
from typing import Any

from datasets import Dataset, DatasetDict

_HELD_OUT = 20


def load() -> DatasetDict:
    pairs = [(a, b) for a in range(10) for b in range(10)]
    random.Random(0).shuffle(pairs)
    rows = [
        {
            "prompt": [{"role": "user", "content": f"What is {a} + {b}? Reply with only the number."}],
            "answer": str(a + b),
        }
        for a, b in pairs
    ]
    return DatasetDict(train=Dataset.from_list(rows[_HELD_OUT:]), test=Dataset.from_list(rows[:_HELD_OUT]))


def sums_reward(completions: list[list[dict[str, str]]], answer: list[str], **_: Any) -> list[float]:
    """Half for giving the sum as the last number, and up to half for being brief."""
    rewards = []
    for (message,), expected in zip(completions, answer, strict=True):
        text = message["content"].strip()
        correct = re.findall(r"\d+", text)[-1:] == [expected]
        brevity = max(0, 1 - max(0, len(text) - len(expected)) / 16) if text else 0
        rewards.append((correct + brevity) / 2)
    return rewards
