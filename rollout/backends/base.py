"""What a sampler asks of its backend, which is the resident decoder, a vLLM engine, or the policy alone."""

from array import array
from collections.abc import Sequence
from itertools import count
from typing import Protocol

import torch

from rollout.batching.groups import Decoder, Group, Member
from rollout.config import Sampling
from rollout.errors import ModelNotServed
from rollout.images import media_bans
from rollout.memory.plan import Plan
from rollout.model.check import Draw, LogprobCheck
from rollout.model.policy import Policy
from rollout.model.structure import FORWARD_HOOKS, fill_constants, find_hook, find_other_module, find_own_code
from rollout.model.weights import WeightStream
from rollout.prompts import EncodedRow

TRIAL_PROMPTS = 230, 37  # so long that their prefill needs no kernels but those of any other
_TRIAL_GROUP, _TRIAL_TOKENS = 2, 16
_salts = count(1)


class Backend(Protocol):
    max_model_len: int
    device: torch.device
    dtype: torch.dtype
    version: int | None
    """That of the policy whose weights it holds. None before a load, after a failed one, and while it sleeps."""
    moves_policy: bool
    """Whether part of the policy is on the host from `load_weights` until `sleep`."""
    has_paused_rows: bool
    """Set by the sampler. A backend that stays awake then keeps its cache through a load, with a new `cache_salt`."""
    cache_salt: bytes
    """For the jobs that start under the current weights."""

    @property
    def plan(self) -> Plan | None:
        """None for the policy alone."""

    @property
    def sleeps(self) -> bool:
        """Whether `sleep` frees anything. A load must then follow it."""

    def check(self, sampling: Sampling, requests: Sequence[EncodedRow]) -> None:
        """Raise `ValueError` for what this backend cannot honour."""

    def describe(self) -> str:
        """Which decoder serves, and what keeps the fastest one from it."""

    def why_not_served(self) -> str | None:
        """What the user has changed in the policy that this backend would bypass, as a sentence with the cure."""

    def compare(self, check: LogprobCheck) -> None:
        """Compares the decoder with the policy, and raises `ModelNotServed` if they differ. Collective."""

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
    for index, length in enumerate(TRIAL_PROMPTS):
        members = [Member(row, drawn, row) for row in range(_TRIAL_GROUP * index, _TRIAL_GROUP * (index + 1))]
        groups.append(Group(array("i", (check.trial_tokens * length)[: min(length, max_length - drawn)]), members))
    samples = decoder.decode(groups, sampling).samples
    return [
        Draw(samples[member.row].completion(group.prompt.tolist()), EncodedRow(group.prompt, drawn), sampling)
        for group in groups
        for member in group.members
    ]


def decoder_dtype(policy: Policy, device: torch.device, asked: str | torch.dtype) -> torch.dtype:
    if asked != "auto":
        dtype = getattr(torch, asked, None) if isinstance(asked, str) else asked
        if not isinstance(dtype, torch.dtype):
            raise ValueError(f"`engine_kwargs` has an unknown dtype, {asked!r}.")
        return dtype
    if device.type == "cuda" and policy.dtype != torch.float16:  # float32 is the master copy of mixed precision
        return torch.bfloat16 if torch.cuda.get_device_capability(device) >= (8, 0) else torch.float16
    return policy.dtype


def stock_weights(policy: Policy) -> WeightStream:
    """Returns the policy's weights, or raises `ModelNotServed` if it is not the stock model that they describe."""
    weights = WeightStream(policy)
    fill_constants(weights.meta_model)
    if reason := why_not_stock(policy, weights):
        raise ModelNotServed(reason)
    return weights


def why_not_stock(policy: Policy, weights: WeightStream) -> str | None:
    if reason := weights.why_outdated():
        return reason
    change = find_hook(policy, FORWARD_HOOKS) or find_own_code(policy) or find_other_module(policy, weights.meta_model)
    return change and f"vLLM and the resident decoder run the stock model, but {change}. Undo that to use them."


def new_cache_salt() -> bytes:
    """Older salts sort first, so the resident decoder lets their rows in first. A row may outlive its backend."""
    return next(_salts).to_bytes(8)


def engine_key(sampling: Sampling) -> bool:
    """Returns an engine's `decoder_key`. Beside a greedy row, vLLM would not draw the others from their seeds alone."""
    return sampling.temperature == 0


def check_engine_can_pause(sampling: Sampling, requests: Sequence[EncodedRow]) -> None:
    is_constrained = any(request.constraint for request in requests)
    if is_constrained or sampling.extra:
        raise ValueError(
            f"`max_staleness` cannot be honoured with {'a constraint' if is_constrained else '`extra`'} on vLLM's "
            "engine decoder, which cannot go on with such a row after a pause."
        )
