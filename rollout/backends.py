"""What stands behind a sampler: a vLLM engine and its two decoders, or the policy alone."""

import logging
from importlib.util import find_spec
from typing import Any, Protocol

from rollout.config import RolloutConfig, Sampling
from rollout.groups import Decoder
from rollout.policy import Policy
from rollout.transformers_decoder import TransformersDecoder

logger = logging.getLogger(__name__)


class Backend(Protocol):
    max_model_len: int

    @property
    def has_weights(self) -> bool:
        """False before the first sync, after a failed one, and after the weights were dropped to free memory."""

    def check(self, sampling: Sampling) -> None:
        """Raise `ValueError` for a setting that this backend cannot honour."""

    def sync_weights(self) -> None: ...

    def decoder_for(self, sampling: Sampling) -> Decoder:
        """The decoder for this call, ready to run."""

    def rest(self) -> None:
        """Give the trainer whatever memory it is owed between rollouts."""

    def close(self) -> None: ...


def open_backend(policy: Policy, processing_class: Any, config: RolloutConfig) -> Backend:
    if config.decoder == "transformers":
        return PolicyBackend(policy, processing_class, config)
    if find_spec("vllm") is None:
        if config.decoder != "auto" or config.engine_kwargs:
            setting = "engine_kwargs" if config.decoder == "auto" else f'decoder="{config.decoder}"'
            raise ValueError(f"`{setting}` needs vLLM. Install this package's `cuda` or `cpu` extra.")
        logger.info("Sampling with the Transformers decoder, because vLLM is not installed.")
        return PolicyBackend(policy, processing_class, config)
    from rollout.engine.backend import EngineBackend

    return EngineBackend(policy, processing_class, config)


class PolicyBackend:
    """Decodes with the policy's own forward pass, so there is nothing to sync or free."""

    has_weights = True

    def __init__(self, policy: Policy, processing_class: Any, config: RolloutConfig) -> None:
        self.max_model_len = policy.context_length(config.max_model_len)
        self._decoder = TransformersDecoder(policy, getattr(processing_class, "tokenizer", processing_class))

    def check(self, sampling: Sampling) -> None:
        if sampling.extra:
            raise ValueError(f"`extra` ({', '.join(sampling.extra)}) needs vLLM, and this sampler uses Transformers.")

    def decoder_for(self, sampling: Sampling) -> Decoder:
        return self._decoder

    def sync_weights(self) -> None:
        pass

    def rest(self) -> None:
        pass

    def close(self) -> None:
        pass
