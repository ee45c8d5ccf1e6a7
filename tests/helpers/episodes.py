"""Tools, and trainers whose rows call them."""

import asyncio
import random

from datasets import Dataset

from tests.helpers.models import tiny_model
from tests.helpers.tools import calling_tokenizer
from tests.helpers.training import build_trainer

WAIT = 60


ROWS = [{"prompt": [{"role": "user", "content": f"row {row}"}]} for row in range(8)]


def agent(folder, calls, **settings):
    options = {key: settings.pop(key) for key in ("tools", "environment_factory") if key in settings}
    options |= {"processing_class": calling_tokenizer(calls), "train_dataset": Dataset.from_list(ROWS)}
    model = tiny_model(max_position_embeddings=4096)
    model.generation_config.eos_token_id = list(range(2, 80))  # so that turns are short
    settings = {"decoder": "transformers", "max_completion_length": 400, "max_steps": 1} | settings
    return build_trainer(folder, model, trainer_options=options, **settings)


def add(first: int, second: int) -> int:
    """Add.

    Args:
        first: A number.
        second: Another.
    """
    return first + second


async def look(up: int) -> str:
    """Look up.

    Args:
        up: A number.
    """
    await asyncio.sleep(random.random() / 50)
    return "x" * (200 // up)


def any_calls(ids, _):
    """Good ones, failing ones, and ones whose result is too long."""
    calls = [("add", {"first": 1, "second": ids[0]}), ("add", {"first": 1}), ("add", 7), ("gone", {})]
    calls += [("look", {"up": up}) for up in (0, 1, 50)]
    return random.Random(ids[0]).sample(calls, random.Random(ids[0]).choice([0, 1, 1, 1, 2, 3]))
