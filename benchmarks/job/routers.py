"""Checking that a mixture's routers spread a batch over the experts.

A decoding step reads only the experts that its rows choose. If they all chose the same few, it would look too fast.
"""

from collections import defaultdict
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor

from rollout.model.policy import Policy
from rollout.model.routes import chosen_experts, routers_of

_TOKENS, _STEPS = 256, 16  # it looks at the last `_STEPS` of each completion's first `_TOKENS`


@torch.no_grad()
def experts_read(model: Any, prompts: list[list[int]], completions: list[list[int]]) -> dict[str, float]:
    """Returns the share of a layer's experts that one step of these rows reads, and what even routers would give."""
    policy, length = Policy(model), min(_TOKENS, *map(len, completions))
    groups, chosen = defaultdict[tuple[int, ...], list[list[int]]](list), defaultdict[Any, list[Tensor]](list)
    for prompt, completion in zip(prompts, completions, strict=True):
        groups[tuple(prompt)].append([*prompt, *completion[:length]])

    def note(rows: int, router: Any, _: Any, outputs: tuple[Tensor, ...]) -> None:
        chosen[router].append(chosen_experts(outputs).unflatten(0, (rows, -1))[:, -min(_STEPS, length) :])

    for rows in groups.values():
        with ExitStack() as stack, policy.evaluating():
            for router in routers_of(policy):
                stack.enter_context(router.register_forward_hook(partial(note, len(rows))))
            policy.module(torch.tensor(rows, device=policy.device), use_cache=False, logits_to_keep=1)
    counts = [len(step.unique()) for layer in chosen.values() for step in torch.cat(layer).unbind(1)]
    text = policy.config.get_text_config()
    experts, active = getattr(text, "num_experts", None) or text.num_local_experts, text.num_experts_per_tok
    return {"share": sum(counts) / len(counts) / experts, "if_even": 1 - (1 - active / experts) ** len(prompts)}
