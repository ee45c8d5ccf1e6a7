"""TRL's generation settings as a `Sampling`. `generation_kwargs` may use Transformers' names or vLLM's."""

from collections.abc import Mapping
from dataclasses import fields
from typing import Any

import numpy as np
from transformers import GenerationConfig

from rollout import Constraint, Sampling

_ALIASES = {"max_new_tokens": "max_tokens", "stop_strings": "stop"}
_FIELDS = {own.name for own in fields(Sampling)} - {"extra", "constraint"}
# Options that leave the distribution alone, whatever their value.
_VLLM_HARMLESS = {"detokenize", "skip_special_tokens", "spaces_between_special_tokens", "include_stop_str_in_output"}
_HARMLESS = {"pad_token_id", "bos_token_id", "use_cache", "disable_compile", "structured_outputs", *_VLLM_HARMLESS}
# And those that do so at one value.
_NEUTRAL = GenerationConfig._get_default_generation_params() | {"do_sample": True, "n": 1, "min_new_tokens": 0}


def to_sampling(source: Any, generation_kwargs: Mapping[str, Any], constraint: Constraint | None) -> Sampling:
    """`source` has TRL's fields, such as `top_p`. `generation_kwargs` wins over them."""
    options: dict[str, Any] = {
        "max_tokens": source.max_completion_length or 1 << 30,  # None runs to the context limit
        "temperature": source.temperature,
        "top_p": source.top_p,
        "top_k": source.top_k or 0,
        "min_p": source.min_p or 0.0,
        "repetition_penalty": source.repetition_penalty,
    }
    extra = {}
    for key, value in generation_kwargs.items():
        name = _ALIASES.get(key, key)
        if value is None or name in _HARMLESS:
            continue
        if name == "seed":
            raise ValueError("`generation_kwargs` cannot hold 'seed', which would repeat draws. Set `seed` itself.")
        if name == "logit_bias" and isinstance(value, dict):  # JSON's keys are strings
            value = {int(token) if str(token).isdigit() else token: bias for token, bias in value.items()}
        if name == "eos_token_id":  # it takes the place of the model's own
            also = Sampling(stop_token_ids=generation_kwargs.get("stop_token_ids", ())).stop_token_ids
            options |= {"stop_token_ids": [*np.ravel(value).tolist(), *also], "ignore_eos": True}
        elif name == "stop_token_ids":
            options.setdefault(name, value)
        elif name in _FIELDS:
            options[name] = value
        elif value != _NEUTRAL.get(name) or name == "max_length":
            extra[name] = value
    return Sampling(**options, constraint=constraint, extra=extra)


def is_transformers_option(key: str) -> bool:
    return hasattr(GenerationConfig(), key)


def check_trl_can_generate(constrained: bool, generation_kwargs: Mapping[str, Any], reason: str) -> None:
    if constrained:
        raise ValueError(f"A constraint cannot be honoured, because {reason}.")
    for key in generation_kwargs:  # Transformers would take an option under vLLM's name, and ignore it
        if key not in _VLLM_HARMLESS and not is_transformers_option(key):
            raise ValueError(
                f"`generation_kwargs[{key!r}]` is not an option of Transformers, which generates because {reason}."
            )


def why_scoring_differs(
    sampling: Sampling, temperature: float, banned: Mapping[int, float] | None = None
) -> str | None:
    """A setting of `sampling` that the trainer does not apply. It scores at `temperature`, and may ban some tokens."""
    differs = {
        "temperature": sampling.temperature != temperature,
        "repetition_penalty": sampling.repetition_penalty != 1,
        "logit_bias": sampling.logit_bias not in ({}, banned),
    }
    if names := [name for name in differs if differs[name]] + list(sampling.extra):
        return f"The trainer does not apply this `{names[0]}` when it scores, so its importance ratio would be biased"
    return None
