"""Comparing the packed pass with the model's own forward pass, on a few trial rows in TRL's padded layout."""

from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from trl.trainer.utils import pad

from rollout.backends.referee import TRIAL_TEXT
from rollout.errors import PolicyFails
from rollout.images import media_tokens
from rollout.model import rounding
from rollout.model.policy import Policy
from trainers.packed.hooks import without_users_hooks
from trainers.packed.images import ImageInputs

_PROMPT_TOKENS, _COMPLETION_TOKENS = (70, 19), (24, 9)  # each prompt gets each completion
_IMAGE_SHAPE = (64, 96, 3)


class Trial(NamedTuple):
    ids: Tensor
    mask: Tensor
    width: int  # of the completions, which are the last columns
    images: list[list[Any]] | None
    image_inputs: dict[str, Tensor]


@torch.no_grad()
def compare(
    policy: Policy,
    processor: Any,
    image_inputs: ImageInputs | None,
    autocast: torch.dtype | None,
    packed_logprobs: Callable[[Trial], Tensor],
) -> str | None:
    """Collective under sharding. Returns how the two passes differ, if by more than rounding explains.

    `packed_logprobs` scores the completions' tokens at temperature 1. Raises `PolicyFails` if the model cannot run.
    """
    dtype = rounding.coarsest([policy.dtype, policy.autocast_dtype, autocast], policy.device)
    with torch.autocast(policy.device.type, autocast) if autocast else nullcontext(), policy.evaluating():
        try:
            trial = _make_trial(policy, processor, image_inputs)
            logits = _own_logits(policy, trial)
        except Exception as error:
            raise PolicyFails(error) from error
        try:
            packed = packed_logprobs(trial)
        except Exception as error:  # after a change in Transformers, say
            return f"a packed pass fails on this model ({type(error).__name__}: {error})"
        moved = 0.0
        if dtype in rounding.CEILINGS:
            moved = float(rounding.measure(policy, dtype, partial(_own_logits, policy, trial)).mean())
    targets = trial.ids[:, -trial.width :][trial.mask[:, -trial.width :].bool()]
    own = logits.float().log_softmax(-1).gather(1, targets[:, None].to(logits.device))[:, 0].cpu()
    gap, limit = float((packed - own).abs().mean()), rounding.limit(dtype, moved, own)
    if gap <= limit or not own.isfinite().all():  # the sampler reports a policy that has diverged
        return None
    return f"its logprobs are {gap:.3g} a token from the model's own, and rounding explains {limit:.3g}"


def _make_trial(policy: Policy, processor: Any, image_inputs: ImageInputs | None) -> Trial:
    """With `image_inputs`, the first prompt shows an image."""
    tokenizer, media = getattr(processor, "tokenizer", processor), media_tokens(policy.config)
    text = [token % policy.spec.vocab_size for token in tokenizer(TRIAL_TEXT, add_special_tokens=False)["input_ids"]]
    text = ([token for token in text if token not in media] or [0]) * sum(_PROMPT_TOKENS + _COMPLETION_TOKENS)
    prompts, shown = [text[:length] for length in _PROMPT_TOKENS], list[list[Any]]([[], []])
    if image_inputs:
        shown[0] = [Image.fromarray(np.random.default_rng(0).integers(0, 256, _IMAGE_SHAPE, dtype=np.uint8))]
        message = {"role": "user", "content": [{"type": "image"}]}
        start = processor.apply_chat_template([message], tokenize=False)
        prompts[0] = [*map(int, processor(text=[start], images=[shown[0]])["input_ids"][0]), *prompts[1]]
    rows = [(prompt, text[length : 2 * length]) for prompt in prompts for length in _COMPLETION_TOKENS]

    def padded(make: Callable[[list[int]], list[int]], filler: int) -> Tensor:
        left = pad([torch.tensor(make(prompt)) for prompt, _ in rows], filler, "left")
        right = pad([torch.tensor(make(completion)) for _, completion in rows], filler, "right")
        return torch.cat([left, right], 1).to(policy.device)

    ids, mask = padded(list, text[0]), padded(lambda tokens: [1] * len(tokens), 0)
    if not image_inputs:
        return Trial(ids, mask, max(_COMPLETION_TOKENS), None, {})
    images = [own for own in shown for _ in _COMPLETION_TOKENS]
    return Trial(ids, mask, max(_COMPLETION_TOKENS), images, image_inputs(images, ids))


def _own_logits(policy: Policy, trial: Trial) -> Tensor:
    inputs = {"input_ids": trial.ids, "attention_mask": trial.mask, "use_cache": False, **trial.image_inputs}
    with without_users_hooks(policy.base.get_output_embeddings()):  # TRL's loss does not call that layer
        logits = policy.module(**inputs, logits_to_keep=trial.width + 1).logits[:, :-1]
    return logits[trial.mask[:, -trial.width :].bool().to(logits.device)]
