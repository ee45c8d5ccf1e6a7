"""What stands behind a sampler: a vLLM engine and its two decoders, or the policy alone."""

import logging
from collections.abc import Callable, Sequence
from importlib.util import find_spec
from typing import Any, Protocol
from weakref import WeakKeyDictionary

import torch

from rollout.backends.referee import Referee
from rollout.backends.transformers import TransformersDecoder
from rollout.batching.groups import Decoder
from rollout.config import RolloutConfig, Sampling, needs_engine
from rollout.errors import INSTALL_VLLM, ModelNotServed
from rollout.memory.plan import Plan
from rollout.model.policy import Policy
from rollout.prompts import EncodedRow
from rollout.ranks.agreement import failing_together

logger = logging.getLogger(__name__)
before_an_engine_starts: WeakKeyDictionary[Any, Callable[[Any], None]] = WeakKeyDictionary()
"""Samplers that give up their engine for a new one, and the function that makes each do so."""


class Backend(Protocol):
    max_model_len: int
    device: torch.device
    dtype: torch.dtype
    has_weights: bool
    """False before the first load, after a failed one, and after the weights were dropped to free memory."""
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

    def verify(self, referee: Referee) -> None:
        """Have each decoder judged, and raise `ModelNotServed` if none is left. Collective, as a load is."""

    def load_weights(self) -> None: ...

    def check_can_pause(self, sampling: Sampling, requests: Sequence[EncodedRow]) -> None:
        """Raise `ValueError` if the decoder of this call could not go on with it after a pause."""

    def decoder_key(self, sampling: Sampling, requests: Sequence[EncodedRow]) -> object:
        """Equal for calls that can be in one decoder together."""

    def decoder_for(self, sampling: Sampling, requests: Sequence[EncodedRow]) -> Decoder:
        """The decoder for this call, ready to run. No other may have work."""

    def sleep(self) -> None:
        """Give the trainer whatever memory it is owed between rollouts."""

    def close(self) -> None: ...


def open_backend(policy: Policy, processing_class: Any, config: RolloutConfig) -> Backend:
    if policy.has_virtual_tokens:
        raise ValueError("No decoder can sample under prompt or prefix tuning. Use another adapter, such as LoRA.")
    if config.decoder == "transformers":
        return PolicyBackend(policy, processing_class, config)
    if find_spec("vllm") is None:
        if setting := needs_engine(config) if config.decoder == "auto" else f'decoder="{config.decoder}"':
            raise ValueError(f"`{setting}` needs vLLM. {INSTALL_VLLM}")
        logger.info("Sampling with the Transformers decoder, because vLLM is not installed.")
        return PolicyBackend(policy, processing_class, config)
    from rollout.backends.vllm.backend import EngineBackend

    for sampler, give_way in list(before_an_engine_starts.items()):
        give_way(sampler)
    with failing_together():
        return EngineBackend(policy, processing_class, config)


class PolicyBackend:
    """Decodes with the policy's own forward pass, so there is nothing to sync or free."""

    has_weights, sleeps, moves_policy = True, False, False
    has_paused_rows, cache_salt = False, b""
    plan: Plan | None = None

    def __init__(self, policy: Policy, processing_class: Any, config: RolloutConfig) -> None:
        if policy.is_sharded:  # each token would be a collective, and ranks draw different numbers of them
            raise ValueError("The Transformers decoder cannot run a model that FSDP or ZeRO-3 has sharded. Use vLLM.")
        adapters = getattr(policy.module, "peft_config", {}).values()
        if any(getattr(adapter, "alora_invocation_tokens", None) for adapter in adapters):
            raise ModelNotServed("The Transformers decoder cannot follow where an activated LoRA begins.")
        self.max_model_len, self.dtype = policy.context_length(config.max_model_len), policy.dtype
        self.device = policy.device
        tokenizer = getattr(processing_class, "tokenizer", processing_class)
        self._decoder = TransformersDecoder(policy, tokenizer, config.memory_budget)

    def check(self, sampling: Sampling, requests: Sequence[EncodedRow]) -> None:
        if sampling.extra:
            raise ValueError(f"`extra` ({', '.join(sampling.extra)}) needs vLLM, and this sampler uses Transformers.")
        for row, request in enumerate(requests):
            if request.images:
                raise ValueError(f"Row {row}: images need vLLM, and this sampler uses Transformers.")

    def describe(self) -> str:
        return "Sampling with the Transformers decoder, without vLLM."

    def why_not_served(self) -> str | None:
        return None

    def verify(self, referee: Referee) -> None:
        try:
            reason = referee.objection(referee.draw(self._decoder, self.max_model_len), self.dtype)
        except Exception as error:  # a model may keep its cache in a form of its own
            reason = f"{type(error).__name__}: {error}"
        if reason:
            raise ModelNotServed(f"The Transformers decoder cannot run this model: {reason}.")

    def decoder_key(self, sampling: Sampling, requests: Sequence[EncodedRow]) -> object:
        return None

    def decoder_for(self, sampling: Sampling, requests: Sequence[EncodedRow]) -> Decoder:
        return self._decoder

    def load_weights(self) -> None:
        pass

    def check_can_pause(self, sampling: Sampling, requests: Sequence[EncodedRow]) -> None:
        pass

    def sleep(self) -> None:
        pass

    def close(self) -> None:
        pass
