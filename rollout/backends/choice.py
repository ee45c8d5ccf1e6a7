"""Choosing what stands behind a sampler."""

import logging
from collections.abc import Callable
from importlib.util import find_spec
from typing import Any
from weakref import WeakKeyDictionary

from rollout.backends.base import Backend
from rollout.backends.transformers import PolicyBackend
from rollout.config import RolloutConfig, needs_engine
from rollout.errors import INSTALL_VLLM
from rollout.model.policy import Policy
from rollout.ranks.agreement import failing_together

logger = logging.getLogger(__name__)
before_an_engine_starts: WeakKeyDictionary[Any, Callable[[Any], None]] = WeakKeyDictionary()
"""Samplers that give up their engine for a new one, and the function that makes each do so."""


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

    for sampler, lend_engine in list(before_an_engine_starts.items()):
        lend_engine(sampler)
    with failing_together():
        return EngineBackend(policy, processing_class, config)
