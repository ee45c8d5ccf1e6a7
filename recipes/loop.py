"""GRPO without a trainer: `python -m recipes.loop [MODEL]`. It teaches a model to answer with a digit and stop."""

import random
import sys
from collections.abc import Sequence

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from rollout import Completion, RolloutConfig, RolloutSampler, Sampling
from trainers import PackedScorer

PROMPTS, GROUP = 2, 8


def reward(text: str, answer: int) -> float:
    """1 for the answer alone. Digits earn a part of that, so that there is something to learn from at first."""
    text = text.strip()
    return (text == str(answer)) / 2 + sum(map(str.isdigit, text)) / max(len(text), 1) / 2


def update(
    scorer: PackedScorer, optimizer: torch.optim.Optimizer, completions: Sequence[Completion], rewards: torch.Tensor
) -> None:
    """One step on DAPO's loss. `rewards` is `[prompts, completions of each]`."""
    advantages = ((rewards - rewards.mean(1, keepdim=True)) / (rewards.std(1, keepdim=True) + 1e-4)).flatten()
    tokens = sum(len(one.token_ids) for one in completions)
    for scored in scorer.passes(completions):
        loss = -(advantages[scored.rows, None] * scored.logprobs).sum() / tokens
        loss.backward()
    torch.nn.utils.clip_grad_norm_(optimizer.param_groups[0]["params"], 1.0)
    optimizer.step()
    optimizer.zero_grad()


def train(name: str = "HuggingFaceTB/SmolLM2-135M-Instruct", steps: int = 12, rate: float = 3e-5) -> list[float]:
    """Returns each step's mean reward."""
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), rate, fused=True)
    scorer = PackedScorer(model, autocast=torch.bfloat16 if device == "cuda" else None)
    rng, history = random.Random(0), []
    with RolloutSampler(model, AutoTokenizer.from_pretrained(name), RolloutConfig(max_model_len=128)) as sampler:
        for step in range(1, steps + 1):
            pairs = [(rng.randrange(5), rng.randrange(5)) for _ in range(PROMPTS)]
            prompts = [[{"role": "user", "content": f"What is {a} + {b}? Give only the number."}] for a, b in pairs]
            completions = sampler.generate(prompts, Sampling(max_tokens=12), n=GROUP)
            rewards = [reward(one.text, sum(pairs[at // GROUP])) for at, one in enumerate(completions)]
            update(scorer, optimizer, completions, torch.tensor(rewards, device=device).view(PROMPTS, GROUP))
            sampler.sync_weights()
            history.append(sum(rewards) / len(rewards))
            print(f"step {step:2}  reward {history[-1]:.3f}", flush=True)
    return history


if __name__ == "__main__":
    train(sys.argv[1]) if sys.argv[1:] else train()
