"""Generated word problems: follow a count through a few purchases and sales, and ignore those of another person."""

import random
import re
from typing import Any

from datasets import DatasetDict

from recipes.tasks.common import ask, reply, split

_PEOPLE = ("Ada", "Ben", "Cleo", "Dev", "Eva", "Finn", "Gus", "Hana", "Ivo", "Jin")
_THINGS = ("apples", "books", "coins", "eggs", "hats", "pens", "shells", "stamps")
_STEPS = (1, 1, 2, 3)  # the easy half gives a small model something to start from
_ROWS, _HELD_OUT = 4096, 256


def load() -> DatasetDict:
    rng = random.Random(0)
    rows: dict[str, dict[str, Any]] = {}
    while len(rows) < _ROWS + _HELD_OUT:
        steps = rng.choice(_STEPS)
        question, answer = _problem(rng, steps)
        rows[question] = {"prompt": ask(question), "answer": str(answer), "steps": steps}
    return split(list(rows.values()), held_out=_HELD_OUT)


def _problem(rng: random.Random, steps: int) -> tuple[str, int]:
    person, other = rng.sample(_PEOPLE, 2)
    things, count = rng.choice(_THINGS), rng.randint(4, 12)
    sentences = [f"{person} has {count} {things}."]
    for _ in range(steps):
        if count > 3 and rng.random() < 0.5:
            change = -rng.randint(2, count - 2)
            sentences.append(f"{person} sells {-change} {things}.")
        else:
            change = rng.randint(2, 9)
            sentences.append(f"{person} buys {change} more {things}.")
        count += change
    if steps > 1:
        sentences.insert(rng.randint(1, steps), f"{other} buys {rng.randint(2, 9)} {things}.")
    return " ".join([*sentences, f"How many {things} does {person} have now?"]), count


def last_number_reward(completions: list[Any], answer: list[Any], **_: Any) -> list[float]:
    """Gives 1 if the last number in the completion is the answer."""
    lasts = (re.findall(r"-?\d+(?:\.\d+)?", reply(completion))[-1:] for completion in completions)
    return [float(last == [str(expected)]) for last, expected in zip(lasts, answer, strict=True)]
