"""Comparing the packed pass with the model's own forward pass, on a few trial rows in TRL's padded layout."""

from collections.abc import Callable, Mapping
from functools import partial
from itertools import cycle, islice
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from rollout.errors import PolicyFails
from rollout.images import media_tokens
from rollout.model import rounding
from rollout.model.policy import Policy
from trainers.packed.hooks import without_users_hooks
from trainers.packed.images import ImageReader, Pixels
from trainers.packed.packing import Rows

_PROMPT_TOKENS, _COMPLETION_TOKENS = (70, 19), (24, 9)  # each prompt gets each completion
_IMAGE_SHAPE = (64, 96, 3)


class Trial(NamedTuple):
    ids: Tensor
    mask: Tensor
    width: int  # of the completions, which are the last columns
    pixels: list[Pixels | None] | None = None  # by row, for the packed pass
    image_inputs: Mapping[str, Tensor] = {}  # for the model's own


def text_trial(policy: Policy, tokens: list[int], first_prompt: list[int] | None = None) -> Trial:
    """Returns two prompts, each with two completions, all cut from `tokens` over and over."""
    media = media_tokens(policy.config)
    text = list(islice(cycle([token for token in tokens if token not in media] or [0]), max(_PROMPT_TOKENS)))
    prompts = [first_prompt or text[: _PROMPT_TOKENS[0]], text[: _PROMPT_TOKENS[1]]]
    pairs = [(prompt, text[length : 2 * length]) for prompt in prompts for length in _COMPLETION_TOKENS]
    rows = Rows.padding(*zip(*pairs, strict=True))
    ids = torch.from_numpy(np.where(rows.mask, rows.ids, text[0])).to(policy.device)
    return Trial(ids, torch.from_numpy(rows.mask).long().to(policy.device), rows.width)


def image_trial(policy: Policy, tokens: list[int], processor: Any, reader: ImageReader) -> Trial:
    """The same, with an image in the first prompt."""
    image = Image.fromarray(np.random.default_rng(0).integers(0, 256, _IMAGE_SHAPE, dtype=np.uint8))
    start = processor.apply_chat_template([{"role": "user", "content": [{"type": "image"}]}], tokenize=False)
    trial = text_trial(
        policy, tokens, [*map(int, processor(text=[start], images=[[image]])["input_ids"][0]), *tokens[:8]]
    )
    images = [own for own in ([image], []) for _ in _COMPLETION_TOKENS]
    if not reader.can_read(images, trial.ids, trial.width):  # such images are never packed
        return text_trial(policy, tokens)
    return trial._replace(pixels=reader.read(images, trial.ids), image_inputs=reader.image_inputs(images, trial.ids))


@torch.no_grad()
def compare(policy: Policy, make_trial: Callable[[], Trial], packed_logprobs: Callable[[Trial], Tensor]) -> str | None:
    """Collective under sharding. Returns how the two passes differ, if by more than rounding explains.

    `packed_logprobs` scores the completions at temperature 1. Raises `PolicyFails` if the model cannot run.
    """
    kind = policy.device.type
    autocast = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else policy.autocast_dtype
    quantised = rounding.four_bit_dtypes(policy)
    if policy.has_fp8_base:  # the least change can tip a rounding to FP8, so it is measured even in float32
        quantised.add(torch.bfloat16)
    dtype = rounding.coarsest([policy.dtype, autocast, *quantised], policy.device)
    with policy.evaluating():
        try:
            trial = make_trial()
            logits = _own_logits(policy, trial)
        except Exception as error:
            raise PolicyFails(error) from error
        is_scored = trial.mask[:, -trial.width :].bool()
        try:
            packed = packed_logprobs(trial)[is_scored].cpu()
        except Exception as error:  # after a change in Transformers, say
            return f"a packed pass fails on this model ({type(error).__name__}: {error})"
        moved = 0.0
        if dtype in rounding.CEILINGS:
            moved = float(rounding.measure(policy, dtype, partial(_own_logits, policy, trial)).mean())
    targets = trial.ids[:, -trial.width :][is_scored]
    own = logits.float().log_softmax(-1).gather(1, targets[:, None].to(logits.device))[:, 0].cpu()
    gap, limit = float((packed - own).abs().mean()), rounding.limit(dtype, moved, own, policy.has_fp8_base)
    if gap <= limit or not own.isfinite().all():  # the sampler reports a policy that has diverged
        return None
    return f"its logprobs are {gap:.3g} a token from the model's own, and rounding explains {limit:.3g}"


def _own_logits(policy: Policy, trial: Trial) -> Tensor:
    inputs = {"input_ids": trial.ids, "attention_mask": trial.mask, "use_cache": False, **trial.image_inputs}
    with without_users_hooks(policy.base.get_output_embeddings()):  # TRL's loss does not call that layer
        logits = policy.module(**inputs, logits_to_keep=trial.width + 1).logits[:, :-1]
    return logits[trial.mask[:, -trial.width :].bool().to(logits.device)]
