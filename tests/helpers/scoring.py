"""One loss with terms in the logprobs and the entropies, through a `PackedScorer` and through plain forward passes."""

import random

import torch

from rollout import Completion
from tests.helpers.models import random_prompt
from tests.helpers.parity import worst_error
from trainers import PackedScorer


def ragged(seed=0, groups=3):
    """Groups of four, in no order."""
    rng, rows = random.Random(seed), []
    for prompt in (random_prompt(rng.randint(1, 40), rng.random(), 240) for _ in range(groups)):
        drawn = [random_prompt(rng.randint(1, 20), rng.random(), 240) for _ in range(4)]
        rows += [Completion(prompt, ids, [0.0] * len(ids), "length") for ids in drawn]
    return rng.sample(rows, len(rows))


def loss_of(row, logprobs, entropies):
    return ((row % 3 - 0.7) * logprobs + 0.1 * entropies).sum()


def take_gradients(model):
    grads = {name.removeprefix("module."): one.grad for name, one in model.named_parameters() if one.grad is not None}
    model.zero_grad()
    return {name: getattr(grad, "full_tensor", grad.clone)().float() for name, grad in grads.items()}


def joined(gradients):
    return torch.cat([one.flatten() for one in gradients.values()])


def plain_gradients(model, completions, temperature=1.0, tool_masks=None):
    """Also returns the logprobs that count, by row."""
    found = {}
    for row, one in enumerate(completions):
        ids = torch.tensor([[*one.prompt_token_ids, *one.token_ids]], device=model.device)
        logits = model(input_ids=ids).logits[0, len(one.prompt_token_ids) - 1 : -1].float() / temperature
        barred = torch.zeros_like(logits)
        for at, allowed in enumerate(one.support or []):
            barred[at] = -torch.inf
            barred[at, allowed] = 0
        logprobs = (logits + barred).log_softmax(-1)[range(len(logits)), one.token_ids]
        counts = torch.tensor((tool_masks and tool_masks[row]) or [True] * len(logits))
        counts = counts.to(logits.device)
        loss_of(row, logprobs[counts], torch.distributions.Categorical(logits=logits).entropy()[counts]).backward()
        found[row] = logprobs[counts].detach()
    return take_gradients(model), found


def scorer_gradients(model, scorer, completions, **options):
    found = {}
    for scored in scorer.passes(completions, **options):
        rows = torch.tensor(scored.rows, device=scored.mask.device)
        loss_of(rows[:, None], scored.logprobs, scored.entropies).backward()
        assert not found.keys() & set(scored.rows)
        found |= {row: scored.logprobs[at, scored.mask[at]].detach() for at, row in enumerate(scored.rows)}
    return take_gradients(model), found


def assert_scores_as_plain(model, completions, scorer=None, **options):
    scorer = scorer or PackedScorer(model)
    gradients, logprobs = scorer_gradients(model, scorer, completions, **options)
    expected_gradients, expected = plain_gradients(model, completions, **options)
    torch.testing.assert_close(logprobs, expected, atol=1e-4, rtol=0)
    assert worst_error([gradients], [expected_gradients]) < 1e-4
    return scorer
