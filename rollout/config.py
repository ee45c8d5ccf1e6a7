"""The settings of a sampler and of one call, checked when they are made."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from numbers import Integral, Real
from typing import Any

from rollout.constraints.constraint import Constraint
from rollout.memory.needs import TrainingNeeds
from rollout.memory.sizes import parse_budget

DECODERS = ("auto", "resident", "engine", "transformers")

# These bounds are vLLM's. Every decoder keeps to them, so that a setting means one thing everywhere.
MIN_TEMPERATURE = 0.01
MAX_BIAS = 100
MAX_BIASED_TOKENS = 1024
MAX_TOP_LOGPROBS = 128

# What vLLM's engine needs among its `logits_processors` to honour `min_p_last`.
MIN_P_LAST_PROCESSOR = "rollout.backends.vllm.filters:MinPLast"

# vLLM sampling options that would change the number, order or form of what a call returns.
_SAMPLER_OWNED = {"n", "seed", "logprobs", "flat_logprobs", "logprob_token_ids", "prompt_logprobs", "output_kind"}


def is_whole(value: object) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool)


def check_whole(name: str, value: Any, least: int) -> None:
    if not is_whole(value) or value < least:
        raise ValueError(f"`{name}` must be a whole number of at least {least}, not {value!r}.")


def check_number(name: str, value: Any, low: float, high: float = math.inf, *, above_low: bool = False) -> None:
    real = isinstance(value, Real) and not isinstance(value, bool) and math.isfinite(value)
    if not real or not low <= value <= high or (above_low and value == low):
        bounds = f"above {low}" if above_low else f"of at least {low}"
        if high < math.inf:
            bounds += f" and at most {high}"
        raise ValueError(f"`{name}` must be a number {bounds}, not {value!r}.")


def check_constraint(value: object) -> None:
    if value is not None and not isinstance(value, Constraint):
        raise ValueError(f"`constraint` must be a `Constraint`, such as `Constraint(json=...)`, not {value!r:.60}.")


def _as_dict(name: str, value: object) -> dict[Any, Any]:
    if value is not None and not isinstance(value, Mapping):
        raise ValueError(f"`{name}` must be a dict, not {value!r}.")
    return dict(value or {})


def _as_tuple(value: Any) -> tuple[Any, ...]:
    if value is None:
        return ()
    return tuple(value) if isinstance(value, list | tuple | set | frozenset | range) else (value,)


@dataclass(frozen=True, kw_only=True)
class Sampling:
    """How one call draws its tokens. Applied in order: bias, penalty, temperature, min-p, top-k, top-p."""

    max_tokens: int = 256
    temperature: float = 1.0
    """0 is greedy, and reports logprobs at temperature 1."""
    top_p: float = 1.0
    top_k: int = 0
    """0 or -1 turns top-k off."""
    min_p: float = 0.0
    # A checkpoint identifies its open groups by the `repr` of their settings, so no new field may appear in it.
    min_p_last: bool = field(default=False, repr=False)
    """Apply min-p after top-k and top-p, as Transformers does. That differs only where `top_p` is set too."""
    repetition_penalty: float = 1.0
    """Applies to every token that is in the prompt or the completion so far."""
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    stop: Sequence[str] = ()
    """A completion ends with the token that completes one of these strings."""
    stop_token_ids: Sequence[int] = ()
    """Tokens that end a completion, in addition to the model's own end-of-sequence ids."""
    ignore_eos: bool = False
    """Go on past the model's own end-of-sequence ids. `stop` and `stop_token_ids` still hold."""
    constraint: Constraint | None = None
    """The constraint for every row that has none of its own. It is applied before all the other settings."""
    top_logprobs: int = field(default=0, repr=False)
    """How many of each draw's likeliest tokens to return, with their logprobs."""
    extra: Mapping[str, Any] = field(default_factory=dict)
    """Any other vLLM sampling options. A call that has one runs on the engine decoder."""

    def __post_init__(self) -> None:
        for name in ("stop", "stop_token_ids"):
            object.__setattr__(self, name, _as_tuple(getattr(self, name)))
        for name in ("logit_bias", "extra"):
            object.__setattr__(self, name, _as_dict(name, getattr(self, name)))
        check_whole("max_tokens", self.max_tokens, 1)
        check_number("temperature", self.temperature, 0)
        if 0 < self.temperature < MIN_TEMPERATURE:
            raise ValueError(f"`temperature` must be 0 (greedy) or at least {MIN_TEMPERATURE}, not {self.temperature}.")
        check_number("top_p", self.top_p, 0, 1, above_low=True)
        check_whole("top_k", self.top_k, -1)
        check_number("min_p", self.min_p, 0, 1)
        check_number("repetition_penalty", self.repetition_penalty, 0, above_low=True)
        check_whole("top_logprobs", self.top_logprobs, 0)
        if self.top_logprobs > MAX_TOP_LOGPROBS:
            raise ValueError(f"`top_logprobs` is {self.top_logprobs}. The limit is {MAX_TOP_LOGPROBS}.")
        if len(self.logit_bias) > MAX_BIASED_TOKENS:
            raise ValueError(f"`logit_bias` holds {len(self.logit_bias)} tokens. The limit is {MAX_BIASED_TOKENS}.")
        for token, bias in self.logit_bias.items():
            check_whole("logit_bias (token id)", token, 0)
            check_number(f"logit_bias[{token}]", bias, -MAX_BIAS, MAX_BIAS)
        for token in self.stop_token_ids:
            check_whole("stop_token_ids", token, 0)
        if not all(isinstance(text, str) and text for text in self.stop):
            raise ValueError(f"`stop` must hold non-empty strings, not {self.stop!r}.")
        for name in ("min_p_last", "ignore_eos"):
            if not isinstance(getattr(self, name), bool):
                raise ValueError(f"`{name}` must be True or False, not {getattr(self, name)!r}.")
        check_constraint(self.constraint)
        own_fields = {own.name for own in fields(self)}
        for key in self.extra:
            if key in own_fields:
                raise ValueError(f"`extra` cannot hold {key!r}: pass it as `Sampling({key}=...)`.")
            if key == "structured_outputs":
                raise ValueError("`extra` cannot hold 'structured_outputs': pass a `constraint`.")
            if key in _SAMPLER_OWNED:
                raise ValueError(f"`extra` cannot hold {key!r}: the sampler sets it.")


def is_filtered(sampling: Sampling) -> bool:
    """Whether draws come from a part of the vocabulary only, and so carry their support."""
    return sampling.temperature > 0 and (sampling.top_k > 0 or sampling.top_p < 1 or sampling.min_p > 0)


def reorders_filters(sampling: Sampling) -> bool:
    """Whether the filters keep other tokens than they would in vLLM's order."""
    return sampling.temperature > 0 and sampling.min_p_last and sampling.min_p > 0 and sampling.top_p < 1


@dataclass(frozen=True, kw_only=True)
class RolloutConfig:
    """What stays fixed for a sampler's life."""

    decoder: str = "auto"
    """"resident", "engine", "transformers", or "auto" for the first of these that can serve."""
    speculation: bool | str = "auto"
    """Whether the resident decoder checks guessed tokens beside each draw. "auto" does so while that pays."""
    quantization: str | None = None
    """"fp8" runs the layers' products in FP8. With LoRA it quantises the model's frozen base, in place."""
    kv_cache_dtype: str = "auto"
    """"fp8" halves the KV cache."""
    seed: int = 0
    max_model_len: int | None = None
    """The most tokens in a prompt and its completion together. By default, what model and KV cache allow."""
    memory_budget: str | float = "auto"
    """The memory of trainer and sampler together on one device: "auto", a fraction of it, or a size such as "40GiB"."""
    reserve: int | TrainingNeeds | None = None
    """Bytes that training will need beyond what is allocated now. By default, four times the trained weights."""
    tensor_parallel_size: int = 1
    stall_timeout: float = 600.0
    """Seconds without progress in generation or sync after which a job of several ranks is ended."""
    chat_template_kwargs: Mapping[str, Any] = field(default_factory=dict)
    engine_kwargs: Mapping[str, Any] = field(default_factory=dict)
    """Arguments for `vllm.LLM`, which override the sampler's own. The resident decoder honours some."""

    def __post_init__(self) -> None:
        for name in ("chat_template_kwargs", "engine_kwargs"):
            object.__setattr__(self, name, _as_dict(name, getattr(self, name)))
        if self.decoder not in DECODERS:
            raise ValueError(f"`decoder` must be one of {', '.join(DECODERS)}, not {self.decoder!r}.")
        if not isinstance(self.speculation, bool) and self.speculation != "auto":
            raise ValueError(f'`speculation` must be "auto", True or False, not {self.speculation!r}.')
        if self.quantization not in (None, "fp8"):
            raise ValueError(f'`quantization` must be "fp8" or None, not {self.quantization!r}.')
        if self.kv_cache_dtype not in ("auto", "fp8"):
            raise ValueError(f'`kv_cache_dtype` must be "auto" or "fp8", not {self.kv_cache_dtype!r}.')
        if self.decoder in ("engine", "transformers") and (setting := needs_resident(self)):
            raise ValueError(f'`{setting}` needs the resident decoder, not `decoder="{self.decoder}"`.')
        check_whole("seed", self.seed, 0)
        if self.max_model_len is not None:
            check_whole("max_model_len", self.max_model_len, 2)
        parse_budget(self.memory_budget)
        if self.reserve is not None and not isinstance(self.reserve, TrainingNeeds):
            check_whole("reserve", self.reserve, 0)
        check_whole("tensor_parallel_size", self.tensor_parallel_size, 1)
        check_number("stall_timeout", self.stall_timeout, 0, above_low=True)
        if self.decoder == "transformers" and (setting := needs_engine(self)):
            raise ValueError(f'`{setting}` cannot be honoured with `decoder="transformers"`, which has no engine.')


def fp8_settings(config: Any) -> dict[str, str]:
    """Returns the settings that ask for FP8, of a sampler's or a trainer's config."""
    return {name: "fp8" for name in ("quantization", "kv_cache_dtype") if getattr(config, name, None) == "fp8"}


def fp8_setting(config: Any) -> str | None:
    """Returns the first of those, as a message names it."""
    return next((f'{name}="fp8"' for name in fp8_settings(config)), None)


def needs_engine(config: RolloutConfig) -> str | None:
    """Returns the name of a setting that the Transformers decoder cannot honour, if one is set."""
    settings = {"engine_kwargs": config.engine_kwargs, "tensor_parallel_size": config.tensor_parallel_size > 1}
    settings["speculation=True"] = config.speculation is True
    return next((name for name, is_set in settings.items() if is_set), None)


def needs_resident(config: RolloutConfig) -> str | None:
    """Returns a setting that only the resident decoder can honour, if one is set."""
    if setting := fp8_setting(config):
        return setting
    if config.decoder == "resident":
        return 'decoder="resident"'
    return "speculation=True" if config.speculation is True else None
