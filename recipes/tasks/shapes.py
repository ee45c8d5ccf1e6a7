"""Pictures of two coloured shapes, and a question about one of them."""

import random
import re
from typing import Any

from datasets import DatasetDict
from PIL import Image, ImageDraw

from recipes.tasks.common import ask, reply, split

COLOURS = ("red", "green", "blue", "yellow", "purple", "orange")


def load() -> DatasetDict:
    rng, rows = random.Random(0), []
    for _ in range(272):
        image = Image.new("RGB", (128, 128), "white")
        draw = ImageDraw.Draw(image)
        colours = dict(zip(rng.sample(["circle", "square"], 2), rng.sample(COLOURS, 2), strict=True))
        for left, (shape, colour) in zip((8, 72), colours.items(), strict=True):
            top = rng.randrange(8, 72)
            (draw.ellipse if shape == "circle" else draw.rectangle)((left, top, left + 48, top + 48), fill=colour)
        shape = rng.choice(list(colours))
        rows.append({"prompt": ask(f"What colour is the {shape}?"), "image": image, "answer": colours[shape]})
    return split(rows, held_out=16)


def colour_reward(completions: list[Any], answer: list[str], **_: Any) -> list[float]:
    """Gives half for naming the right colour and no other, and up to half for using few words."""
    rewards = []
    for completion, expected in zip(completions, answer, strict=True):
        words = re.findall(r"[a-z]+", reply(completion).lower())
        rewards.append(((set(words) & set(COLOURS) == {expected}) + (1 / len(words) if words else 0)) / 2)
    return rewards
