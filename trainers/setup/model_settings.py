"""What the model itself adds to a job's generation settings, when TRL samples with Transformers' `generate`."""

from collections.abc import Mapping
from typing import Any

from transformers import GenerationConfig, GenerationMixin, ProcessorMixin

from rollout.batching.calls import eos_token_ids
from rollout.images import media_tokens
from rollout.model.policy import Policy
from trainers.setup.sampling import TRANSFORMERS_OPTIONS

# The steps of `generate` in which a model could bring settings or logits processors of its own.
_STEPS = ("generate", "_prepare_generation_config", "_get_logits_processor", "_get_stopping_criteria", "_sample")


class ModelSettings:
    """It reads the model's generation config anew each time, as `generate` does."""

    def __init__(self, policy: Policy, processing_class: Any) -> None:
        self.policy, self._tokenizer = policy, getattr(processing_class, "tokenizer", processing_class)
        self._takes_images = isinstance(processing_class, ProcessorMixin)
        self.banned = media_tokens(policy.config) if self._takes_images else []
        """The tokens that a trainer never lets the sampler draw."""

    def eos_token_ids(self) -> set[int]:
        return eos_token_ids(self.policy, self._tokenizer)

    def merge(self, asked: Mapping[str, Any]) -> dict[str, Any]:
        """The options that `generate` would go by: those asked for, then the model's, then Transformers' defaults."""
        known = {name: value for name, value in asked.items() if name in TRANSFORMERS_OPTIONS}
        if self._takes_images:  # TRL suppresses the image token, and that takes the place of the model's list
            known.setdefault("suppress_tokens", [])
        model = self.policy.module
        config, _ = GenerationMixin._prepare_generation_config(model, GenerationConfig(**known))
        # `generate` ignores whatever else a model's file holds, even under a name that vLLM knows.
        merged = {name: value for name, value in vars(config).items() if name in TRANSFORMERS_OPTIONS}
        if "eos_token_id" not in asked:  # the sampler adds the model's own
            del merged["eos_token_id"]
        if asked.get("max_length") is None:  # Transformers' default would end each completion after 20 tokens
            merged["max_length"] = model.generation_config.max_length
        return {**asked, **merged}

    def own_step(self) -> str | None:
        """The name of a step of `generate` that the model replaces with code from outside Transformers."""
        for name in _STEPS:
            method = getattr(self.policy.base, name, None)
            if method and not getattr(method, "__module__", "").startswith("transformers."):
                return name
        return None
