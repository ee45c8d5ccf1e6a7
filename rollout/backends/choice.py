"""Choosing what stands behind a sampler."""

import logging
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from rollout.backends.base import Backend
from rollout.backends.resident import eligibility
from rollout.backends.transformers import PolicyBackend
from rollout.backends.turns import ResidentFirst
from rollout.config import RolloutConfig, needs_engine, needs_resident
from rollout.errors import INSTALL_VLLM
from rollout.model.policy import Policy
from rollout.ranks.agreement import failing_together, of_ranks

logger = logging.getLogger(__name__)
before_a_backend_starts: WeakKeyDictionary[Any, Callable[[Any], None]] = WeakKeyDictionary()
"""Samplers that give up their memory for a new one, and the function that makes each do so."""


class Choice(NamedTuple):
    decoder: str
    why_not_resident: str | None = None


def choose_decoder(policy: Policy, config: RolloutConfig, resident_failure: str | None = None) -> Choice:
    """Returns the first decoder that `config` allows and that may serve. All ranks get the same one."""
    if policy.has_virtual_tokens:
        raise ValueError("No decoder can sample under prompt or prefix tuning. Use another adapter, such as LoRA.")
    if config.speculation is True and policy.spec.state_bytes:
        raise ValueError("`speculation=True` cannot be honoured: a recurrent state cannot take a wrong draft back.")
    eligibility.check_fp8(policy, config)
    if config.decoder == "transformers":
        return Choice("transformers")
    has_vllm, reason = bool(find_spec("vllm")), None
    if config.decoder != "engine":
        reason = resident_failure or eligibility.why_not_resident(
            policy, config.engine_kwargs, config.tensor_parallel_size
        )
        is_collective = has_vllm or eligibility.resident_device(policy) is not None
        reason = next(filter(None, of_ranks(reason, is_collective)), None)
        if not reason:
            return Choice("resident")
        if setting := needs_resident(config):
            raise ValueError(f"`{setting}` cannot be honoured: {reason}.")
    if has_vllm:
        return Choice("engine", reason)
    if setting := needs_engine(config) if config.decoder == "auto" else 'decoder="engine"':
        raise ValueError(f"`{setting}` needs vLLM. {INSTALL_VLLM}")
    logger.info(
        "Sampling with the Transformers decoder. vLLM is not installed, and the resident one cannot serve: %s.", reason
    )
    return Choice("transformers", reason)


def open_backend(
    choice: Choice, policy: Policy, processing_class: Any, config: RolloutConfig, drain: Callable[[], None]
) -> Backend:
    """`drain` lets the sampler's open requests end."""
    if choice.decoder == "transformers":
        return PolicyBackend(policy, processing_class, config)
    if choice.decoder == "engine":
        return _open_engine(policy, processing_class, config, choice.why_not_resident)
    _make_others_give_way()
    device = eligibility.resident_device(policy)
    assert device is not None
    with failing_together():
        return ResidentFirst(policy, processing_class, config, device, partial(_open_engine, is_spare=True), drain)


def _open_engine(
    policy: Policy,
    processing_class: Any,
    config: RolloutConfig,
    why_not_resident: str | None = None,
    is_spare: bool = False,
) -> Backend:
    from rollout.backends.vllm.backend import EngineBackend

    _make_others_give_way()
    with failing_together():
        return EngineBackend(policy, processing_class, config, why_not_resident, is_spare)


def _make_others_give_way() -> None:
    for sampler, give_way in list(before_a_backend_starts.items()):
        give_way(sampler)
