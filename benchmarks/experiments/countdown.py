"""A task whose lengths vary widely: count down from a number to 0. The model is first taught by a careless teacher."""

import math
import random
from itertools import pairwise
from typing import Any

import torch
from datasets import Dataset
from transformers import AutoConfig, AutoModelForCausalLM

from benchmarks.common.copying import write_tokenizer

NUMBERS = 2048  # each is the token with that id
_END, _PAD = NUMBERS, NUMBERS + 1
_SHAPE = {
    "hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 4, "vocab_size": NUMBERS + 64,
    "num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 64, "max_position_embeddings": 2 * NUMBERS,
}  # fmt: skip


def write_model(folder: str, steps: int = 600) -> None:
    """The teacher's slips skip a number or repeat one. How often follows a hint that is added to the embeddings.

    Without the hint, half of the model's steps are right. But like a pretrained model, it has the skill to be drawn
    out. Otherwise rewards would have to teach it each number apart, which takes hundreds of steps.
    """
    torch.manual_seed(0)
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        config = AutoConfig.for_model("qwen3", **_SHAPE, eos_token_id=_END, pad_token_id=_PAD)
        model = AutoModelForCausalLM.from_config(config)
        optimizer, hint = torch.optim.AdamW(model.parameters()), torch.randn(config.hidden_size) / 50
        for step in range(steps):
            ids = torch.randperm(NUMBERS).view(-1, 64)  # in any order, so that only the last number matters
            care = torch.randn(*ids.shape, 1)
            logprobs = model(inputs_embeds=model.model.embed_tokens(ids) + care * hint).logits.log_softmax(-1)
            right = (2 * care).sigmoid()
            terms = [
                (chance * logprobs.gather(2, (ids + move).clamp(min=0).masked_fill(ids == 0, _END)[..., None])).mean()
                for move, chance in {-1: right, -2: (1 - right) / 2, 0: (1 - right) / 2}.items()
            ]
            optimizer.param_groups[0]["lr"] = 1e-2 * min((step + 1) / 20, 1, 2 * (1 - step / steps))
            torch.stack(terms).sum().neg().backward()
            optimizer.step()
            optimizer.zero_grad()
    model.save_pretrained(folder)
    write_tokenizer([*map(str, range(NUMBERS)), "<end>", "<pad>"], folder)


def prompts(count: int, median: int, seed: int) -> Dataset:
    """Log-normal, with a sigma of 1. A completion is about as long as its prompt's number."""
    rng, highest = random.Random(seed), most_tokens(median) * 7 // 8
    starts = (min(math.ceil(rng.lognormvariate(math.log(median), 1)), highest) for _ in range(count))
    return Dataset.from_list([{"prompt": str(start)} for start in starts])


def most_tokens(median: int) -> int:
    return min(12 * median, NUMBERS)


def share_right(prompts: list[str], completion_ids: list[list[int]], **_: Any) -> list[float]:
    """The share of the numbers that are followed by the one below. Extra steps count as wrong."""
    rewards = []
    for start, ids in zip(map(int, prompts), completion_ids, strict=True):
        right = {number for number, after in pairwise([start, *ids]) if start >= number == after + 1}
        rewards.append(len(right) / max(start, len(ids) - 1))
    return rewards
