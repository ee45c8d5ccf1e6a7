"""TRL's generation settings as a `Sampling`. A setting is known to be applied or harmless, or else it is named."""

from collections.abc import Collection, Mapping
from dataclasses import fields, replace
from typing import Any, NamedTuple

import numpy as np
from transformers import GenerationConfig

from rollout import Constraint, Sampling
from rollout.errors import ModelNotServed

TRANSFORMERS_OPTIONS = frozenset(vars(GenerationConfig()))
CONFIG_FIELDS = ("max_completion_length", "temperature", "top_p", "top_k", "min_p", "repetition_penalty")
_FROM_VLLM = {"max_tokens": "max_new_tokens", "stop": "stop_strings"}
_TO_SAMPLING = {option: name for name, option in _FROM_VLLM.items()}
_SAMPLING_FIELDS = {own.name for own in fields(Sampling)} - {"extra", "constraint", "top_logprobs"}

# Options that leave the distribution alone, whatever their value.
_VLLM_HARMLESS = {"detokenize", "skip_special_tokens", "spaces_between_special_tokens", "include_stop_str_in_output"}
_HARMLESS = {
    *_VLLM_HARMLESS,
    "structured_outputs",  # which is read as the constraint
    "pad_token_id", "bos_token_id", "decoder_start_token_id", "renormalize_logits",
    "transformers_version", "_commit_hash", "_from_model_config",
    "use_cache", "cache_config", "max_cache_len", "prefill_chunk_size", "disable_compile", "compile_config",
    "output_attentions", "output_hidden_states", "output_logits", "output_scores", "return_dict_in_generate",
    "early_stopping", "length_penalty",  # only beam search reads them
}  # fmt: skip
# Those that do so at one value. Transformers' defaults are such values, but for the options that are applied here.
_NEUTRAL = GenerationConfig._get_default_generation_params() | {
    "n": 1, "min_new_tokens": 0, "guidance_scale": 1, "penalty_alpha": 0, "begin_suppress_tokens": [],
    "token_healing": False, "use_mtp": False, "low_memory": False, "is_assistant": False,
}  # fmt: skip
_EXACT_CACHES = (
    "dynamic", "offloaded", "static", "offloaded_static", "sliding_window",
    "hybrid", "hybrid_chunked", "offloaded_hybrid", "offloaded_hybrid_chunked",
)  # fmt: skip


class Translation(NamedTuple):
    sampling: Sampling
    unapplied: list[str]
    """The options that change the distribution, and that only Transformers' `generate` can apply."""


def config_options(source: Any) -> dict[str, Any]:
    """TRL's config fields, as it gives them to Transformers."""
    options = {name: getattr(source, name) for name in CONFIG_FIELDS}
    options["max_new_tokens"] = options.pop("max_completion_length")
    return options | {"do_sample": True}


def asked_options(source: Any, like_vllm: bool) -> dict[str, Any]:
    """TRL's config fields, and `generation_kwargs` over them. What both libraries have takes Transformers' name."""
    options = config_options(source)
    for key, value in (source.generation_kwargs or {}).items():
        # To Transformers, None asks for the model's own value.
        if value is not None or (key in TRANSFORMERS_OPTIONS and not like_vllm):
            options[_FROM_VLLM.get(key, key)] = value
    return options


def to_sampling(
    options: Mapping[str, Any], constraint: Constraint | None, like_vllm: bool, banned: Collection[int] = ()
) -> Translation:
    """With `like_vllm` the filters come in vLLM's order. The caller keeps the `banned` tokens from being drawn."""
    given = {name: value for name, value in options.items() if value is not None}
    if "seed" in given:
        raise ValueError("`generation_kwargs` cannot hold 'seed', which would repeat draws. Set `seed` itself.")
    if "max_new_tokens" in given:  # it overrides the limit on prompt and completion together
        given.pop("max_length", None)
    if "min_new_tokens" in given:
        given.pop("min_length", None)
    is_greedy, eos_token_ids = not given.pop("do_sample", True), token_ids(given.pop("eos_token_id", None))

    applied: dict[str, Any] = {"max_tokens": 1 << 30, "min_p_last": not like_vllm}  # None runs to the context limit
    extra, unapplied = {}, []
    for name, value in given.items():
        if _TO_SAMPLING.get(name, name) in _SAMPLING_FIELDS:
            applied[_TO_SAMPLING.get(name, name)] = value
        elif _is_neutral(name, value, banned):
            continue
        elif name in TRANSFORMERS_OPTIONS:
            unapplied.append(name)
        else:
            extra[name] = value
    applied["min_p"] = applied.get("min_p") or 0.0
    if isinstance(bias := applied.get("logit_bias"), dict):  # JSON's keys are strings
        applied["logit_bias"] = {int(token) if str(token).isdigit() else token: bias[token] for token in bias}
    if is_greedy:
        applied["temperature"] = 0
    sampling = Sampling(**applied, constraint=constraint, extra=extra)
    # These add to the model's own ids, as TRL cuts a completion at those whatever `generate` was told.
    return Translation(replace(sampling, stop_token_ids=[*eos_token_ids, *sampling.stop_token_ids]), unapplied)


def token_ids(value: Any) -> list[int]:
    """Transformers takes one id, several, or None."""
    return [] if value is None else np.ravel(value).tolist()


def _is_neutral(name: str, value: Any, banned: Collection[int]) -> bool:
    if name == "cache_implementation":
        return value in _EXACT_CACHES
    if name == "suppress_tokens":
        return all(token in banned for token in token_ids(value))
    if name == "max_length":  # its default is a limit like any other
        return False
    return name in _HARMLESS or (name in _NEUTRAL and np.array_equal(value, _NEUTRAL[name]))


def check_trl_can_generate(constrained: bool, generation_kwargs: Mapping[str, Any], reason: str) -> None:
    if constrained:
        raise ValueError(f"A constraint cannot be honoured, because {reason}.")
    for key in generation_kwargs:  # Transformers would take an option under vLLM's name, and ignore it
        if key not in _VLLM_HARMLESS and key not in TRANSFORMERS_OPTIONS:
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


class SettingNotServed(ModelNotServed):
    """A generation config has come to hold something that only Transformers' `generate` can apply."""
