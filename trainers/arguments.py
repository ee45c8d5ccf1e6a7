"""The fields that our configs add, and how any TRL config translates into the sampler's settings."""

from dataclasses import dataclass, field, fields
from importlib.util import find_spec
from typing import Any

from rollout import RolloutConfig, Sampling
from trainers.constraints import as_arguments, as_constraint, run_constraint

# Transformers' names for options that `generation_kwargs` may also give under vLLM's.
_ALIASES = {"max_new_tokens": "max_tokens", "stop_strings": "stop", "eos_token_id": "stop_token_ids"}
# vLLM options that leave the distribution alone.
_HARMLESS = {"detokenize", "skip_special_tokens", "spaces_between_special_tokens", "include_stop_str_in_output"}


@dataclass
class RolloutArguments:
    use_vllm: bool | None = field(
        default=None, metadata={"help": "By default, vLLM is used where it is installed and can serve the settings."}
    )
    decoder: str = field(default="auto", metadata={"help": "auto, resident, engine or transformers."})
    memory_budget: str = field(
        default="auto", metadata={"help": "For trainer and engine together: auto, a fraction, or a size such as 40GiB."}
    )
    stall_timeout: float = field(
        default=600.0, metadata={"help": "Seconds without progress in generation or sync that end a job of many ranks."}
    )
    constraint: dict | str | None = field(
        default=None, metadata={"help": "A `Constraint`, a dict of its arguments, or a JSON schema, for every row."}
    )
    constraint_column: str | None = field(
        default=None, metadata={"help": "The column with each row's own constraint, as JSON text."}
    )
    engine_kwargs: dict | str | None = field(default=None, metadata={"help": "Further arguments for `vllm.LLM`."})

    def __post_init__(self) -> None:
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
        elif changed := [own.name for own in fields(RolloutArguments)[1:] if getattr(self, own.name) != own.default]:
            raise ValueError(f'`{changed[0]}` cannot be honoured with `vllm_mode="server"`, which stays TRL\'s.')


@dataclass(frozen=True)
class Settings:
    config: RolloutConfig
    sampling: Sampling
    corrects: bool
    """Whether the loss weighs tokens by the ratio of the trainer's probability to the sampler's."""
    constrained: bool
    needs_trl: str | None
    """Why only TRL's own Transformers generation can serve, if so."""


def uses_server(args: Any) -> bool:
    return bool(args.use_vllm) and args.vllm_mode == "server"


def translate(args: Any, engine_can_load: bool = True) -> Settings:
    """Raises `ValueError` for a setting that cannot be honoured, or that would bias training."""
    if args.vllm_mode not in ("colocate", "server"):
        raise ValueError(f"`vllm_mode` must be 'colocate' or 'server', not {args.vllm_mode!r}.")
    decoder = _decoder(args)
    insists = bool(args.use_vllm) or decoder in ("resident", "engine") or args.vllm_tensor_parallel_size > 1
    if not (engine_can_load or insists or getattr(args, "engine_kwargs", None)):
        decoder = "transformers"

    sampling = _sampling(args)
    only_trl = [
        name for name in ("use_transformers_continuous_batching", "cache_implementation") if getattr(args, name)
    ]
    only_trl += [f"generation_kwargs[{key!r}]" for key in sampling.extra if _is_transformers_option(key)]
    if only_trl and insists:
        raise ValueError(f"`{only_trl[0]}` is for Transformers' generation, and cannot be honoured with vLLM.")
    if not only_trl and sampling.extra and decoder in ("transformers", "resident"):
        raise ValueError(f"`generation_kwargs` ({', '.join(sampling.extra)}) needs vLLM's engine decoder.")
    needs_trl = f"`{only_trl[0]}` is set" if only_trl else None
    constrained = bool(sampling.constraint or getattr(args, "constraint_column", None))
    if constrained and (problem := needs_trl or _why_constraints_cannot_train(args, sampling)):
        raise ValueError(f"A constraint cannot be honoured, because {problem}.")
    corrects = getattr(args, "vllm_importance_sampling_correction", False) and not needs_trl
    if corrects and (problem := _why_ratio_is_biased(args, sampling)):
        if insists or sampling.extra:
            raise ValueError(f"{problem}. Change that, or set `vllm_importance_sampling_correction=False`.")
        decoder, corrects = "transformers", False  # as TRL runs by default: no engine, and so no ratio
    config = RolloutConfig(
        decoder=decoder,
        seed=args.seed,
        memory_budget=getattr(args, "memory_budget", "auto"),
        tensor_parallel_size=args.vllm_tensor_parallel_size,
        stall_timeout=getattr(args, "stall_timeout", RolloutConfig.stall_timeout),
        max_model_len=args.vllm_max_model_length,
        chat_template_kwargs=args.chat_template_kwargs,
        engine_kwargs=_engine_kwargs(args, has_engine=decoder != "transformers"),
    )
    return Settings(config, sampling, corrects, constrained, needs_trl)


def _decoder(args: Any) -> str:
    decoder = getattr(args, "decoder", "auto")
    # In a plain TRL config False is the default, and so says nothing.
    refuses_vllm = args.use_vllm is False and isinstance(args, RolloutArguments)
    if (refuses_vllm and decoder in ("resident", "engine")) or (args.use_vllm and decoder == "transformers"):
        raise ValueError(f'`use_vllm={args.use_vllm}` contradicts `decoder="{decoder}"`.')
    if args.use_vllm and not find_spec("vllm"):
        raise ValueError("`use_vllm=True` needs vLLM. Install this package's `cuda` or `cpu` extra.")
    return "transformers" if decoder == "auto" and (refuses_vllm or not find_spec("vllm")) else decoder


def _sampling(args: Any) -> Sampling:
    if args.temperature <= 0:
        raise ValueError("`temperature` must be above 0: the trainer divides its logits by it.")
    options = {
        "max_tokens": args.max_completion_length or 1 << 30,  # None runs to the context limit
        "temperature": args.temperature,
        "top_p": args.top_p,
        "top_k": args.top_k or 0,
        "min_p": args.min_p or 0.0,
        "repetition_penalty": args.repetition_penalty,
        "constraint": run_constraint(args),
    }
    extra, names = {}, {own.name for own in fields(Sampling)} - {"extra", "constraint"}
    for key, value in (args.generation_kwargs or {}).items():
        name = _ALIASES.get(key, key)
        if name == "temperature" and value != args.temperature:
            raise ValueError(
                f"`generation_kwargs` would sample at temperature {value}, while the trainer scores at "
                f"{args.temperature}. Set `temperature` itself."
            )
        if name == "seed":
            raise ValueError("`generation_kwargs` cannot hold 'seed', which would repeat draws. Set `seed` itself.")
        if name == "logit_bias" and isinstance(value, dict):  # JSON's keys are strings
            value = {int(token) if str(token).isdigit() else token: bias for token, bias in value.items()}
        if name in names and value is not None:
            options[name] = value
        elif name not in names | _HARMLESS | {"structured_outputs"} and (name, value) not in (
            ("do_sample", True),
            ("n", 1),
        ):
            extra[name] = value
    return Sampling(**options, extra=extra)


def _is_transformers_option(key: str) -> bool:
    from transformers import GenerationConfig

    return hasattr(GenerationConfig(), key)


def check_trl_can_generate(args: Any, reason: str) -> None:
    """Transformers would take an option under vLLM's name, and ignore it."""
    for key in args.generation_kwargs or {}:
        if key not in _HARMLESS and not _is_transformers_option(key):
            raise ValueError(
                f"`generation_kwargs[{key!r}]` is not an option of Transformers, which generates: {reason}."
            )


def why_scoring_differs(sampling: Sampling, scored: Sampling) -> str | None:
    """A setting of `sampling` that the trainer, which scores as `scored` draws, does not apply."""
    names = [
        name
        for name in ("temperature", "repetition_penalty", "logit_bias")
        if getattr(sampling, name) != getattr(scored, name)
    ]
    if names := names + list(sampling.extra):
        return f"The trainer does not apply this `{names[0]}` when it scores, so its importance ratio would be biased"
    return None


def _why_constraints_cannot_train(args: Any, sampling: Sampling) -> str | None:
    if not hasattr(args, "vllm_importance_sampling_correction"):
        return "this trainer cannot score tokens over the allowed set. Use `GRPOTrainer`"
    if sampling.stop or sampling.stop_token_ids or sampling.ignore_eos:
        return "`generation_kwargs` also says where a completion ends"
    if getattr(args, "constraint_column", None) and args.remove_unused_columns:
        return "`remove_unused_columns` would drop `constraint_column`"
    return None


def _why_ratio_is_biased(args: Any, sampling: Sampling) -> str | None:
    if problem := why_scoring_differs(sampling, Sampling(temperature=args.temperature)):
        return problem
    if args.loss_type == "vespo" and not args.vllm_importance_sampling_mode.startswith("token_"):
        return "The VESPO loss needs `vllm_importance_sampling_mode` to be 'token_truncate' or 'token_mask'"
    return None


def _engine_kwargs(args: Any, has_engine: bool) -> dict[str, Any]:
    options: dict[str, Any] = {}
    if has_engine:
        for name in ("gpu_memory_utilization", "enable_sleep_mode", "model_impl"):
            if (value := getattr(args, f"vllm_{name}")) != _trl_default(args, f"vllm_{name}"):
                options[name] = value
        if args.trust_remote_code:
            options["trust_remote_code"] = True
        if args.fp16:
            options["dtype"] = "float16"
    own = getattr(args, "engine_kwargs", None) or {}
    if not isinstance(own, dict):
        raise ValueError(f"`engine_kwargs` must be a dict, not {own!r}.")
    options |= own
    if has_engine and getattr(args, "cast_lm_head_to_fp32", False):
        options["hf_overrides"] = {"head_dtype": "float32", **options.get("hf_overrides", {})}
    return options


def _trl_default(args: Any, name: str) -> Any:
    """TRL's own, so that a default set in a user's subclass counts as a choice."""
    return getattr(next(base for base in type(args).__mro__ if base.__module__.startswith("trl.")), name)
