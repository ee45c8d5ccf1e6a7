"""The fields that our configs add to TRL's."""
# ruff: noqa: RUF009

from dataclasses import dataclass, field
from typing import Any, Self

from rollout.config import fp8_settings
from trainers.checkpoints.hub_token import without_inner_tokens
from trainers.compat.configs import is_grpo, trl_default
from trainers.setup.constraints import as_arguments, as_constraint
from trainers.setup.overlong import POLICIES
from trainers.setup.settings import DEFAULTS, RATIO_FIELDS, sharing_choice, translate, uses_server
from trainers.setup.staleness import max_staleness, refuse

_SAMPLER_FIELDS = (
    "decoder", "speculation", "memory_budget", "stall_timeout", "constraint", "constraint_column", "engine_kwargs",
    "quantization", "kv_cache_dtype",
)  # fmt: skip


def option(default: Any, text: str, **metadata: Any) -> Any:
    return field(default=default, metadata={"help": text, **metadata})


@dataclass
class SamplerArguments:
    """For every trainer."""

    use_vllm: bool | None = option(None, "By default, the resident decoder or vLLM is used where it can serve.")
    decoder: str = option(DEFAULTS["decoder"], "auto, resident, engine or transformers.")
    memory_budget: str = option(
        DEFAULTS["memory_budget"], "For trainer and sampler together: auto, a fraction, or a size such as 40GiB."
    )
    stall_timeout: float = option(
        DEFAULTS["stall_timeout"], "Seconds without progress in generation or sync that end a job of many ranks."
    )
    constraint: dict | str | None = option(None, "A `Constraint`, a dict of its arguments, or a JSON schema.")
    constraint_column: str | None = option(None, "The column with each row's own constraint, as JSON text.")
    engine_kwargs: dict | str | None = option(None, "Further arguments for `vllm.LLM`.")
    overlong_prompts: str = option(
        DEFAULTS["overlong_prompts"], "What to do with a prompt too long for a completion.", choices=POLICIES
    )
    # Typed as a string, because Transformers' parser reads `bool | str` as a flag.
    speculation: str = option(
        DEFAULTS["speculation"], "Check guessed tokens beside each draw: auto (while that pays), true or false."
    )
    quantization: str | None = option(
        DEFAULTS["quantization"], "fp8 runs the layers' matrix products in FP8.", choices=["fp8"]
    )
    kv_cache_dtype: str = option(DEFAULTS["kv_cache_dtype"], "auto, or fp8 to halve the sampler's KV cache.")

    def __post_init__(self) -> None:
        if self.overlong_prompts not in POLICIES:
            raise ValueError(f"`overlong_prompts` must be one of {', '.join(POLICIES)}, not {self.overlong_prompts!r}.")
        if constraint := as_constraint(self.constraint):
            self.constraint = as_arguments(constraint)
        if self.use_vllm is None and getattr(self, "vllm_mode", None) == "server":
            self.use_vllm = True
        # Under vLLM, TRL refuses sampling settings that we can score correctly. Our own checks follow.
        use_vllm, self.use_vllm = self.use_vllm, uses_server(self)
        super().__post_init__()  # type: ignore[misc]
        self.use_vllm = use_vllm
        if not uses_server(self):
            translate(self)
        elif max_staleness(self):
            refuse('`vllm_mode="server"` leaves generation to TRL')
        elif changed := [name for name in _SAMPLER_FIELDS if getattr(self, name) != DEFAULTS[name]]:
            raise ValueError(f'`{changed[0]}` cannot be honoured with `vllm_mode="server"`, which stays TRL\'s.')

    def to_dict(self) -> dict[str, Any]:
        """What trackers are sent. Transformers hides only `hub_token`."""
        return without_inner_tokens(super().to_dict())  # type: ignore[misc]


@dataclass
class Arguments(SamplerArguments):
    """For those that train on groups."""

    share_prompts: str = option(
        DEFAULTS["share_prompts"], "Run each prompt once in the update: auto (where that is exact), true or false."
    )

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        self = super().__new__(cls)
        # Only here can a field set to its default be told from an unset one. A copy or a parser names them all.
        if 0 < len(kwargs.keys() & RATIO_FIELDS) < len(RATIO_FIELDS):
            vars(self)["_named_ratio_fields"] = kwargs.keys() & RATIO_FIELDS
        return self

    def __post_init__(self) -> None:
        if named := vars(self).pop("_named_ratio_fields", ()):
            self.request_importance_ratio = True
        mode = "vllm_importance_sampling_mode"
        prefers_tokens = max_staleness(self) or (is_grpo(self) and fp8_settings(self))
        if prefers_tokens and mode not in named and getattr(self, mode) == trl_default(self, mode):
            setattr(self, mode, "token_truncate")
        names_metric = any(vars(self)[name] is not None for name in ("metric_for_best_model", "greater_is_better"))
        sharing_choice(self)
        super().__post_init__()
        if vars(self)["metric_for_best_model"]:
            _judge_by_reward(self, names_metric)


def _judge_by_reward(args: Any, names_metric: bool) -> None:
    """Transformers picks the best checkpoint by the loss, which is near 0 for any model. Its schedulers want less."""
    if not names_metric:
        args.metric_for_best_model, args.greater_is_better = "reward", True
    if args.greater_is_better and args.lr_scheduler_type in ("reduce_lr_on_plateau", "greedy"):
        given = args.lr_scheduler_kwargs or {}
        args.lr_scheduler_kwargs = {"mode": "max"} | given if names_metric else given | {"mode": "max"}
