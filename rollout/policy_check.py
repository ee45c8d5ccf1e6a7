"""Checking that a rollout came from the current policy, by scoring a few of its rows again."""

import inspect
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist

from rollout.completion import Completion
from rollout.config import Sampling
from rollout.draw import adjust_logits
from rollout.errors import LogprobsDiffer
from rollout.policy import Policy
from rollout.prompts import Request
from rollout.support import Support

# How many rows are scored. The second round runs only if the first is over the limit, as a few tokens can be by chance.
_ROUNDS = (2, 16)
_LAST_TOKENS = 128
# Mean gap in nats. Rounding gives about 1e-5 in float32, under 0.01 in float16, and 0.01 to 0.06 in bfloat16.
_LIMITS = {torch.float16: 0.05, torch.bfloat16: 0.25}
_FLOAT32_LIMIT, _APPROXIMATE_LIMIT = 1e-3, 0.5


class Draw(NamedTuple):
    """A completion, with all that it was drawn under."""

    completion: Completion
    request: Request
    sampling: Sampling


class PolicyCheck:
    def __init__(
        self, policy: Policy, processing_class: Any, dtypes: Sequence[Any], engine_kwargs: Mapping[str, Any]
    ) -> None:
        """`dtypes` are those that sampler and policy compute in. The coarsest sets the limit."""
        self._policy, self._processor = policy, processing_class
        is_quantized = (
            getattr(policy.base, "is_quantized", False)
            or engine_kwargs.get("quantization")
            or engine_kwargs.get("kv_cache_dtype", "auto") != "auto"
        )
        # On a GPU, float32 attention and products may round as float16 does.
        dtypes = [*dtypes, torch.float16 if policy.device.type != "cpu" else None]
        self.limit = max(_LIMITS.get(dtype, _FLOAT32_LIMIT) for dtype in dtypes)
        if is_quantized:
            self.limit = _APPROXIMATE_LIMIT

    def run(self, draws: list[Draw], is_collective: bool = True) -> torch.Tensor:
        """Returns, for the tokens of all ranks, how far the sampler's logprob is from the policy's.

        Raises `RolloutError` on every rank if any is over the limit. Dropout is off, and no random number is drawn.
        """
        longest = max((len(one.request.tokens) + one.request.max_tokens for one in draws), default=0)
        limit = _APPROXIMATE_LIMIT if self._policy.changes_rotary_within(longest) else self.limit
        for count in _ROUNDS:
            chosen = [draws[at] for at in sorted({*np.linspace(0, len(draws) - 1, count, dtype=int)})] if draws else []
            gaps = [self._gaps(draw) for draw in chosen]
            for _ in range(count - len(chosen) if self._policy.is_sharded else 0):  # each pass is a collective
                self._logits([0], 1, ())
            coldest = min([1, *(draw.sampling.temperature or 1 for draw in chosen)])  # it magnifies rounding
            ranks = [(torch.cat([torch.zeros(0), *gaps]), limit / coldest)]
            if is_collective and dist.is_initialized():
                own, ranks = ranks[0], ranks * dist.get_world_size()
                dist.all_gather_object(ranks, own)
            over = [(float(gap.mean()), most) for gap, most in ranks if len(gap) and not gap.mean() <= most]
            if not over:
                return torch.cat([gap for gap, _ in ranks])
        raise LogprobsDiffer(*over[0])

    def _gaps(self, draw: Draw) -> torch.Tensor:
        completion, sampling = draw.completion, draw.sampling
        count = min(len(completion.token_ids), _LAST_TOKENS)
        ids = [*completion.prompt_token_ids, *completion.token_ids]
        logits = self._logits(ids[:-1], count, draw.request.pictures.images if draw.request.pictures else ())
        tokens, masks, seen = torch.tensor(ids, device=logits.device), None, None
        if isinstance(completion.support, Support):
            masks = completion.support.bitmasks(np.arange(-count, 0), logits.size(1), logits.device)
        if sampling.repetition_penalty != 1:
            places = torch.arange(len(ids), device=logits.device)
            first_seen = places.new_full(logits.shape[1:], len(ids)).scatter_reduce(0, tokens, places, "amin")
            seen = first_seen < places[-count:, None]
        logprobs = adjust_logits(logits, sampling, seen, masks).log_softmax(-1).gather(1, tokens[-count:, None])
        return (logprobs[:, 0].cpu() - torch.tensor(completion.logprobs[-count:])).abs()

    @torch.no_grad()
    def _logits(self, ids: list[int], count: int, images: Sequence[Any]) -> torch.Tensor:
        """Of the last `count` positions."""
        policy = self._policy
        inputs: dict[str, Any] = {"input_ids": torch.tensor([ids], device=policy.device), "use_cache": False}
        if images:
            text = self._processor.image_token * len(images)
            made = self._processor(text=[text], images=[list(images)], return_tensors="pt")
            # Gemma 3's processor has the token before an image as its `image_token`.
            is_image = inputs["input_ids"] == getattr(policy.config, "image_token_id", -1)
            for name, value in made.to(policy.device, dtype=policy.dtype).items():
                if name not in ("input_ids", "attention_mask"):
                    inputs[name] = is_image.long() if name.endswith("token_type_ids") else value
        if "logits_to_keep" in inspect.signature(type(policy.base).forward).parameters:
            inputs["logits_to_keep"] = count
        with policy.evaluating():
            return policy.module(**inputs).logits[0, -count:]
