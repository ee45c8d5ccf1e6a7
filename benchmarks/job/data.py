"""A job's prompts and rewards."""

import math
import random
from collections.abc import Callable
from typing import Any

from datasets import Dataset
from PIL import Image

from benchmarks.common.workloads import WORDS
from benchmarks.job.jobs import Job


def dataset(job: Job, processor: Any, steps: int) -> Dataset:
    """Returns different prompts for every step, so that no cache helps."""
    rng, tokenizer = random.Random(0), getattr(processor, "tokenizer", processor)
    rows: list[dict[str, Any]] = []
    for _ in range(job.prompts * steps):
        text = tokenizer.decode(_words(tokenizer, job.prompt_tokens, rng))
        if job.image_tokens:
            rows.append({"prompt": [{"role": "user", "content": text}], "image": _image(job.image_tokens, rng)})
        else:
            rows.append({"prompt": text})
    return Dataset.from_list(rows)


def rewards(rows: int) -> list[float]:
    """No reward is its group's mean, so no trainer can skip a row."""
    return [float(row % 2) for row in range(rows)]


def reward(prompts: list[Any], **_: Any) -> list[float]:
    return rewards(len(prompts))


def with_made_up_starts(job: Job) -> Callable[[list[str], Any], dict[str, Any]]:
    """Returns a `rollout_func` for Volley that samples only the last `job.drawn` tokens of each completion."""
    from rollout import Prompt

    rng = random.Random(1)

    def rollout(prompts: list[str], trainer: Any) -> dict[str, Any]:
        tokenizer = getattr(trainer.processing_class, "tokenizer", trainer.processing_class)
        prompt_ids = tokenizer(prompts)["input_ids"]
        starts = [_words(tokenizer, job.tokens - job.drawn, rng) for _ in prompts]
        rows = zip(prompt_ids, starts, strict=True)
        ends = trainer.sampler.generate([Prompt(ids + start, max_tokens=job.drawn) for ids, start in rows])
        return {
            "prompt_ids": prompt_ids,
            "completion_ids": [start + end.token_ids for start, end in zip(starts, ends, strict=True)],
            "logprobs": [[0.0] * len(start) + end.logprobs for start, end in zip(starts, ends, strict=True)],
        }

    return rollout


def _image(tokens: int, rng: random.Random) -> Image.Image:
    """A blur of one random colour for each token, which is 32 pixels wide in Qwen3.5."""
    side = math.isqrt(tokens)
    image = Image.frombytes("RGB", (side, side), rng.randbytes(3 * side * side)).resize((32 * side, 32 * side))
    image.format = "JPEG"  # in which a dataset will store it, as it does a photograph
    return image


def _words(tokenizer: Any, tokens: int, rng: random.Random) -> list[int]:
    text = " ".join(rng.choices(WORDS, k=tokens))
    return tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"][:tokens]
