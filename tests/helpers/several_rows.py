"""Episodes of several rows, and their gradient from one plain forward pass for each row."""

import random

import torch

from tests.helpers.models import EOS, random_prompt


def episode_rows(prompt, seed):
    """Rows as (prompt, completion, mask), which continue the prompt, a part of it, other rows' middles, or nothing."""
    rng, rows = random.Random(seed), []
    for _ in range(rng.choice([1, 2, 4, 5])):
        context = prompt
        if rows:
            earlier = [token for part in rng.choice(rows)[:2] for token in part]
            context = earlier[: rng.choice([0, 2, len(prompt) - 1, len(prompt) + 1, len(earlier) - 1, len(earlier)])]
            context += random_prompt(rng.choice([0, 3]) if context else 2, rng.random())
        ids = [*random_prompt(rng.randint(0, 7), rng.random()), rng.choice([EOS, 77])]
        rows.append((context, ids, [int(at == 0 or rng.random() < 0.7) for at in range(len(ids))]))
    return rows


def rewriting(seen):
    """A `rollout_func` that notes its episodes in `seen`. One of a single row is given as TRL takes it."""

    def rollout(prompts, trainer):
        ids = trainer.processing_class(prompts)["input_ids"]
        seen[:] = [episode_rows(prompt, f"{at},{trainer.args.process_index}") for at, prompt in enumerate(ids)]
        columns = [[[row[part] for row in rows] if rows[1:] else rows[0][part] for rows in seen] for part in range(3)]
        return dict(zip(("prompt_ids", "completion_ids", "env_mask"), columns, strict=True)) | {"logprobs": None}

    return rollout


def logprobs_of(model, prompt, ids, support=None):
    tokens = torch.tensor([[*prompt, *ids]], device=model.device)
    logits = model(input_ids=tokens).logits[0, len(prompt) - 1 : -1].float().cpu()
    if support:
        allowed = torch.zeros_like(logits, dtype=torch.bool)
        for at, tokens in enumerate(support):
            allowed[at, [token for token in tokens if token < logits.size(1)]] = True
        logits = logits.masked_fill(~allowed, -torch.inf)
    return logits.log_softmax(-1)[range(len(ids)), ids]


def plain_gradient(model, episodes, rewards, loss_type="dapo", reference=None, beta=0.0, group_size=4):
    """Of the first step. A row is (prompt, completion, mask) and maybe its support. A reward of None is a failure."""
    scores = torch.tensor([torch.nan if reward is None else reward for reward in rewards]).view(-1, group_size)
    advantages = torch.cat([(own - own.nanmean()) / (own[~own.isnan()].std() + 1e-4) for own in scores])
    losses = []
    for rows, advantage in zip(episodes, advantages, strict=True):
        losses.append([torch.zeros(0)])
        for prompt, ids, mask, *support in rows if not advantage.isnan() else ():
            logprobs = logprobs_of(model, prompt, ids, *support)
            ratio = (logprobs - logprobs.detach()).exp()
            loss = -advantage * ratio
            if beta:
                gap = logprobs_of(reference, prompt, ids, *support).detach() - logprobs
                loss = loss + beta * (gap.exp() - gap - 1) * ratio
            losses[-1].append(loss[torch.tensor(mask).bool()])
    losses = list(map(torch.cat, losses))
    total = torch.cat(losses).mean() if loss_type == "dapo" else torch.stack([one.mean() for one in losses]).mean()
    total.backward()
    return [{name: parameter.grad for name, parameter in model.named_parameters()}]
