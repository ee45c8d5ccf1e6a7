"""What a sampler asks of its backend, which is a vLLM engine with its two decoders, or the policy alone."""

from array import array
from collections.abc import Sequence
from typing import Protocol

import torch

from rollout.batching.groups import Decoder, Group, Member
from rollout.config import Sampling
from rollout.images import media_bans
from rollout.memory.plan import Plan
from rollout.model.check import Draw, LogprobCheck
from rollout.prompts import EncodedRow

_TRIAL_PROMPTS, _TRIAL_GROUP, _TRIAL_TOKENS = (150, 37), 2, 16


class Backend(Protocol):
    max_model_len: int
    device: torch.device
    dtype: torch.dtype
    version: int | None
    """That of the policy whose weights it holds. None before a load, after a failed one, and while it sleeps."""
    sleeps: bool
    """Whether `sleep` drops the weights."""
    moves_policy: bool
    """Whether part of the policy is on the host from `load_weights` until `sleep`."""
    has_paused_rows: bool
    """Set by the sampler. An engine that stays awake then keeps its cache through a load, with a new `cache_salt`."""
    cache_salt: bytes
    """For the jobs that start under the current weights."""

    @property
    def plan(self) -> Plan | None:
        """None without an engine."""

    def check(self, sampling: Sampling, requests: Sequence[EncodedRow]) -> None:
        """Raise `ValueError` for what this backend cannot honour."""

    def describe(self) -> str:
        """Which decoder serves, and what keeps the fastest one from it."""

    def why_not_served(self) -> str | None:
        """What the user has changed in the policy that this backend would bypass, as a sentence with the cure."""

    def compare(self, check: LogprobCheck) -> None:
        """Compares each decoder with the policy, and raises `ModelNotServed` if none matches. Collective."""

    def load_weights(self, version: int) -> None: ...

    def check_can_pause(self, sampling: Sampling, requests: Sequence[EncodedRow]) -> None:
        """Raise `ValueError` if the decoder of this call could not go on with it after a pause."""

    def decoder_key(self, sampling: Sampling, requests: Sequence[EncodedRow]) -> object:
        """Equal for calls that can be in one decoder together."""

    def decoder_for(self, sampling: Sampling, requests: Sequence[EncodedRow]) -> Decoder:
        """The decoder for this call, ready to run. No other may have work."""

    def sleep(self) -> None:
        """Give the trainer whatever memory it is owed between rollouts."""

    def close(self) -> None: ...


def trial_draws(decoder: Decoder, check: LogprobCheck, max_length: int) -> list[Draw]:
    """Has a decoder draw a few completions, for the policy to score before that decoder serves."""
    drawn = max(1, min(_TRIAL_TOKENS, max_length // 2))
    sampling, groups = Sampling(max_tokens=drawn, logit_bias=media_bans(check.policy.config)), []
    for index, length in enumerate(_TRIAL_PROMPTS):
        members = [Member(row, drawn, row) for row in range(_TRIAL_GROUP * index, _TRIAL_GROUP * (index + 1))]
        groups.append(Group(array("i", (check.trial_tokens * length)[: min(length, max_length - drawn)]), members))
    samples = decoder.decode(groups, sampling).samples
    return [
        Draw(samples[member.row].completion(group.prompt.tolist()), EncodedRow(group.prompt, drawn), sampling)
        for group in groups
        for member in group.members
    ]
