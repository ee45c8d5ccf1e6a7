"""The policy judges each decoder before it serves: the decoder draws a few completions, and the policy scores them."""

from array import array
from collections.abc import Mapping
from typing import Any

import torch

from rollout.batching.groups import Decoder, Group, Member
from rollout.config import Sampling
from rollout.errors import LogprobsDiffer, PolicyFails
from rollout.images import media_bans
from rollout.model.check import Draw, PolicyCheck
from rollout.model.policy import Policy
from rollout.prompts import EncodedRow

# Repeating it makes a trained model lean on attention, where a fault is likeliest.
TRIAL_TEXT = "When the rain had stopped, the children went down to the river to see how high the water had risen. "
_PROMPT_TOKENS, _GROUP, _DRAWN = (150, 37), 2, 16


class Referee:
    def __init__(self, policy: Policy, processing_class: Any, engine_kwargs: Mapping[str, Any]) -> None:
        self._policy, self._processing_class, self._engine_kwargs = policy, processing_class, engine_kwargs
        ids = getattr(processing_class, "tokenizer", processing_class)(TRIAL_TEXT, add_special_tokens=False)[
            "input_ids"
        ]
        self._ids = [token % policy.spec.vocab_size for token in ids or [0]]

    @torch.no_grad()
    def can_judge(self) -> bool:
        """False while the policy's logits are not finite. A draw then gives that error. Raises if it cannot run."""
        policy = self._policy
        try:
            with policy.evaluating():
                ids = torch.tensor([self._ids[:2]], device=policy.device)
                return bool(policy.module(input_ids=ids, use_cache=False).logits.isfinite().any(-1).all())
        except Exception as error:
            raise PolicyFails(error) from error

    def draw(self, decoder: Decoder, max_length: int) -> list[Draw]:
        drawn = max(1, min(_DRAWN, max_length // 2))
        sampling, groups = Sampling(max_tokens=drawn, logit_bias=media_bans(self._policy.config)), []
        for index, length in enumerate(_PROMPT_TOKENS):
            members = [Member(row, drawn, row) for row in range(_GROUP * index, _GROUP * (index + 1))]
            groups.append(Group(array("i", (self._ids * length)[: min(length, max_length - drawn)]), members))
        samples = decoder.decode(groups, sampling).samples
        return [
            Draw(samples[member.row].completion(group.prompt.tolist()), EncodedRow(group.prompt, drawn), sampling)
            for group in groups
            for member in group.members
        ]

    def objection(self, draws: list[Draw], dtype: torch.dtype) -> str | None:
        """Collective under sharding. `dtype` is what the decoder computes in."""
        policy = self._policy
        dtypes = [dtype, policy.dtype, policy.autocast_dtype]
        try:
            PolicyCheck(policy, self._processing_class, dtypes, self._engine_kwargs).run(draws, policy.is_sharded)
        except LogprobsDiffer as error:
            return "its logprobs are {:.3g} a token from the policy's, and rounding explains {:.3g}".format(*error.args)
        return None
