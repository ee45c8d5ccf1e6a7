"""Comparing the engine with the policy, where no checksum can: vLLM repacks weights, and can get that wrong."""

from collections.abc import Callable
from typing import Any

import torch

from rollout.errors import RolloutError
from rollout.policy import Policy

_TEXT = "When the rain had stopped, the children went down to the river to see how high the water had risen."
_MAX_GAP = 0.5  # a token, on average. Rounding to 16 bits gives under 0.1.


@torch.no_grad()
def check_agreement(
    policy: Policy, score: Callable[[list[list[int]]], list[list[float]]], tokenizer: Any, max_length: int
) -> None:
    vocab_size = policy.config.get_text_config().vocab_size
    ids = [token % vocab_size for token in tokenizer(_TEXT)["input_ids"][: max_length - 1]]
    if len(ids) < 2:
        return
    with policy.evaluating():
        logits = policy.module(input_ids=torch.tensor([ids], device=policy.device), use_cache=False).logits[0, :-1]
    expected = logits.float().log_softmax(-1)[range(len(logits)), ids[1:]].cpu()
    if (gap := (torch.tensor(score([ids])[0]) - expected).abs().mean()) > _MAX_GAP:
        raise RolloutError(
            f"After a sync, vLLM's logprobs are {gap:.2f} a token from the policy's, so it does not run this model "
            'as Transformers does. Try another release of vLLM, or use `decoder="transformers"`.'
        )
