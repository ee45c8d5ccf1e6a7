"""Extraction: a sentence about an order, and its fields as JSON."""

import json
import random
from typing import Any

from datasets import DatasetDict

from recipes.tasks.common import ask, reply, split

_ITEMS = ("lamps", "chairs", "kettles", "pencils", "mirrors", "blankets", "plates", "ladders")
_CITIES = ("Oslo", "Lima", "Cairo", "Perth", "Kyoto", "Porto", "Quebec", "Nairobi")
_SENTENCES = (
    "Please send {quantity} {item} to {city}.",
    "Our shop in {city} has run out of {item} and needs {quantity} more.",
    "We are moving from {other} to {city}, and want {quantity} {item} there.",
    "Deliver {quantity} {item} to {city}, not to {other}.",
)


def load() -> DatasetDict:
    rng = random.Random(0)
    orders: dict[str, dict[str, Any]] = {}
    while len(orders) < 532:
        city, other = rng.sample(_CITIES, 2)
        order = {"item": rng.choice(_ITEMS), "quantity": rng.randrange(2, 100), "city": city}
        orders[rng.choice(_SENTENCES).format(other=other, **order)] = order
    rows = [
        {"prompt": ask(f"{text}\nGive the order's item, quantity and city as JSON."), "answer": json.dumps(order)}
        for text, order in orders.items()
    ]
    return split(rows, held_out=32)


def fields_reward(completions: list[Any], answer: list[Any], **_: Any) -> list[float]:
    """Gives the share of the answer's fields that the completion has right.

    An answer is an object, or its JSON text.
    """
    rewards = []
    for completion, expected in zip(completions, answer, strict=True):
        fields = json.loads(expected) if isinstance(expected, str) else expected
        try:
            given = json.loads(reply(completion))
        except (ValueError, RecursionError):  # cut off by the length limit
            given = None
        right = [isinstance(given, dict) and key in given and given[key] == value for key, value in fields.items()]
        rewards.append(sum(right) / len(right) if right else float(given == {}))
    return rewards
