"""GRPO without a trainer: `python -m recipes.loop [MODEL]`. It teaches a model to answer with a digit and stop."""

import random
import sys
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from rollout import Completion, RolloutConfig, RolloutSampler, Sampling

PROMPTS, GROUP = 2, 8


def reward(text: str, answer: int) -> float:
    """1 for the answer alone. Digits earn a part of that, so that there is something to learn from at first."""
    text = text.strip()
    return (text == str(answer)) / 2 + sum(map(str.isdigit, text)) / max(len(text), 1) / 2


def logprobs(model: Any, completions: list[Completion]) -> torch.Tensor:
    """The sum over each completion's tokens. Padding goes on the right, where no real token attends to it."""
    rows = [torch.tensor(one.prompt_token_ids + one.token_ids) for one in completions]
    ids = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True).to(model.device)
    sums = []
    for logits, row, one in zip(model(input_ids=ids, use_cache=False).logits, ids, completions, strict=True):
        start, end = len(one.prompt_token_ids), len(one.prompt_token_ids) + len(one.token_ids)
        sums.append(-torch.nn.functional.cross_entropy(logits[start - 1 : end - 1], row[start:end], reduction="sum"))
    return torch.stack(sums)


def train(name: str = "HuggingFaceTB/SmolLM2-135M-Instruct", steps: int = 12, rate: float = 3e-5) -> list[float]:
    """Returns each step's mean reward."""
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), rate)
    rng, history = random.Random(0), []
    with RolloutSampler(model, AutoTokenizer.from_pretrained(name), RolloutConfig(max_model_len=128)) as sampler:
        for step in range(1, steps + 1):
            pairs = [(rng.randrange(5), rng.randrange(5)) for _ in range(PROMPTS)]
            prompts = [[{"role": "user", "content": f"What is {a} + {b}? Give only the number."}] for a, b in pairs]
            completions = sampler.generate(prompts, Sampling(max_tokens=12), n=GROUP)

            scores = [reward(one.text, sum(pairs[at // GROUP])) for at, one in enumerate(completions)]
            rewards = torch.tensor(scores, device=device).view(PROMPTS, GROUP)
            advantages = (rewards - rewards.mean(1, keepdim=True)) / (rewards.std(1, keepdim=True) + 1e-4)
            tokens = sum(len(one.token_ids) for one in completions)
            loss = -(advantages.flatten() * logprobs(model, completions)).sum() / tokens

            loss.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
            sampler.sync_weights()
            history.append(rewards.mean().item())
            print(f"step {step:2}  reward {history[-1]:.3f}", flush=True)
    return history


if __name__ == "__main__":
    train(sys.argv[1]) if sys.argv[1:] else train()
