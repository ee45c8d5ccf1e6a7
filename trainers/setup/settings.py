"""How any TRL config translates into one `Settings`."""

from dataclasses import dataclass
from importlib.util import find_spec
from typing import Any

import torch

from rollout import RolloutConfig, Sampling
from rollout.backends.resident.eligibility import why_not_resident
from rollout.config import MIN_P_LAST_PROCESSOR, fp8_setting, reorders_filters
from rollout.errors import INSTALL_VLLM
from trainers.compat.configs import is_distillation, is_grpo, trl_default
from trainers.setup import fp8
from trainers.setup.constraints import run_constraint, why_constraints_cannot_train
from trainers.setup.model_settings import ModelSettings
from trainers.setup.sampling import Translation, asked_options, to_sampling, why_scoring_differs
from trainers.setup.staleness import check_config, max_staleness, refuse

DEFAULTS: dict[str, Any] = {
    "decoder": "auto",
    "speculation": "auto",
    "quantization": None,
    "kv_cache_dtype": "auto",
    "memory_budget": "auto",
    "stall_timeout": 600.0,
    "constraint": None,
    "constraint_column": None,
    "engine_kwargs": None,
    "overlong_prompts": "error",
    "share_prompts": "auto",
}
"""Of the fields that our configs add."""
RATIO_FIELDS = tuple(f"vllm_importance_sampling_{end}" for end in ("correction", "mode", "clip_max", "clip_min", "cap"))
_CHOICES: dict[str, bool | str] = {"auto": "auto", "true": True, "false": False}


@dataclass(frozen=True)
class Settings:
    config: RolloutConfig
    sampling: Sampling
    uses_importance_ratio: bool
    """Whether the loss weighs tokens by the ratio of the trainer's probability to the sampler's."""
    constrained: bool
    needs_trl: str | None
    """Why only TRL's own Transformers generation can serve, if so."""
    notes: list[str]
    """What the job asked for or could have had, and does not get."""
    model: ModelSettings | None
    """None until the model is loaded."""


def uses_server(args: Any) -> bool:
    return bool(args.use_vllm) and args.vllm_mode == "server"


def requires_vllm(args: Any) -> bool:
    names_decoder = added(args, "decoder") in ("resident", "engine") or _choice(args, "speculation") == "true"
    return bool(args.use_vllm) or names_decoder or args.vllm_tensor_parallel_size > 1


def added(args: Any, name: str) -> Any:
    """One of our fields. A plain TRL config has none."""
    return getattr(args, name, DEFAULTS[name])


def autocast_dtype(args: Any) -> torch.dtype | None:
    return torch.bfloat16 if args.bf16 else torch.float16 if args.fp16 else None


def sharing_choice(args: Any) -> str:
    return _choice(args, "share_prompts")


def _choice(args: Any, name: str) -> str:
    if (choice := str(added(args, name)).lower()) not in _CHOICES:
        raise ValueError(f'`{name}` must be "auto", True or False, not {getattr(args, name)!r}.')
    return choice


def translate(
    args: Any, engine_problem: str | None = None, model: ModelSettings | None = None, has_resident_failed: bool = False
) -> Settings:
    """Raises `ValueError` for a setting that cannot be honoured, or that would bias training.

    `engine_problem` is why neither vLLM nor the resident decoder can run the policy, once that is known. Until there
    is a `model`, the settings that it brings are left out.
    """
    if args.vllm_mode not in ("colocate", "server"):
        raise ValueError(f"`vllm_mode` must be 'colocate' or 'server', not {args.vllm_mode!r}.")
    check_config(args)
    decoder, notes = _decoder(args), []
    speculation = _CHOICES[_choice(args, "speculation")]
    sampling, unapplied = _sampling(args, model)
    if sampling.extra:
        fp8.refuse(fp8_setting(args), f"`generation_kwargs` ({', '.join(sampling.extra)}) needs vLLM's engine decoder")
    is_resident = decoder != "engine" and not (has_resident_failed or sampling.extra) and _may_be_resident(args, model)
    if not find_spec("vllm") and not is_resident:
        if args.use_vllm:
            raise ValueError(
                f"`use_vllm=True` needs vLLM, as the resident decoder cannot serve this job. {INSTALL_VLLM}"
            )
        engine_problem = f"It is not installed. {INSTALL_VLLM}"
    if decoder == "auto" and engine_problem and not (requires_vllm(args) or added(args, "engine_kwargs")):
        decoder = "transformers"
        notes.append(f"Going on without vLLM, which is slower. {engine_problem}")
    elif decoder == "auto" and (has_resident_failed or sampling.extra) and speculation is not True:
        decoder = "engine"

    needs_trl = _why_trl_must_generate(args, unapplied, model)
    if not needs_trl and sampling.extra and decoder in ("transformers", "resident"):
        raise ValueError(f"`generation_kwargs` ({', '.join(sampling.extra)}) needs vLLM's engine decoder.")
    constrained = bool(sampling.constraint or added(args, "constraint_column"))
    if constrained and (problem := needs_trl or why_constraints_cannot_train(args, sampling)):
        raise ValueError(f"A constraint cannot be honoured, because {problem}.")

    fp8.refuse(fp8_setting(args), needs_trl and f"TRL's own code would generate, because {needs_trl}")
    policy = model.policy if model else None
    if rounded := fp8.setting_that_needs_ratio(args, policy):
        fp8.refuse(rounded, fp8.why_no_token_ratio(args) or _why_ratio_is_biased(args, sampling))
    ratio = bool(rounded) or (asks_for_ratio(args) and not needs_trl)
    if ratio and (problem := _why_ratio_is_biased(args, sampling)):
        if max_staleness(args):
            refuse(problem)
        if args.use_vllm:
            raise ValueError(f"{problem}. Change that, or set `vllm_importance_sampling_correction=False`.")
        ratio = False
        notes.append(f"{problem}. The ratio is left out.")
    if policy:
        fp8.check_base(args, policy, ratio)
    engine_kwargs = _engine_kwargs(args, has_engine=decoder != "transformers")
    engine_decodes = decoder in ("auto", "engine") and not (is_resident or engine_problem or needs_trl)
    if model and engine_decodes and reorders_filters(sampling):
        processors = [*(engine_kwargs.get("logits_processors") or ()), MIN_P_LAST_PROCESSOR]
        engine_kwargs["logits_processors"] = list(dict.fromkeys(processors))
    config = RolloutConfig(
        decoder=decoder,
        speculation=speculation,
        quantization=added(args, "quantization"),
        kv_cache_dtype=added(args, "kv_cache_dtype"),
        seed=args.seed,
        memory_budget=added(args, "memory_budget"),
        tensor_parallel_size=args.vllm_tensor_parallel_size,
        stall_timeout=added(args, "stall_timeout"),
        max_model_len=args.vllm_max_model_length,
        chat_template_kwargs=args.chat_template_kwargs,
        engine_kwargs=engine_kwargs,
    )
    return Settings(config, sampling, ratio, constrained, needs_trl, notes, model)


def _decoder(args: Any) -> str:
    decoder = added(args, "decoder")
    # In a plain TRL config False is the default, and so says nothing.
    refuses_vllm = args.use_vllm is False and hasattr(args, "decoder")
    if (refuses_vllm and decoder in ("resident", "engine")) or (args.use_vllm and decoder == "transformers"):
        raise ValueError(f'`use_vllm={args.use_vllm}` contradicts `decoder="{decoder}"`.')
    return "transformers" if decoder == "auto" and refuses_vllm else decoder


def _may_be_resident(args: Any, model: ModelSettings | None) -> bool:
    if model is None:
        return True
    return not why_not_resident(model.policy, _engine_kwargs(args, has_engine=True), args.vllm_tensor_parallel_size)


def _sampling(args: Any, model: ModelSettings | None) -> Translation:
    if args.temperature <= 0:
        raise ValueError("`temperature` must be above 0: the trainer divides its logits by it.")
    like_vllm = bool(args.use_vllm)
    options = asked_options(args, like_vllm)
    if model and not like_vllm:
        options = model.merge(options)
    if options["temperature"] not in (None, args.temperature) and not is_distillation(args):
        raise ValueError(
            f"`generation_kwargs` would sample at temperature {options['temperature']}, while the trainer scores at "
            f"{args.temperature}. Set `temperature` itself."
        )
    if options["temperature"] is None:
        options["temperature"] = args.temperature
    return to_sampling(options, run_constraint(args), like_vllm, model.banned if model else ())


def _why_trl_must_generate(args: Any, unapplied: list[str], model: ModelSettings | None) -> str | None:
    """Raises `ValueError` if it must, and the job also asks for vLLM."""
    options = args.generation_kwargs or {}
    own = [
        name for name in ("use_transformers_continuous_batching", "cache_implementation") if getattr(args, name, None)
    ]
    own += [
        f"generation_kwargs[{key!r}]" for key in (*unapplied, "cache_implementation") if options.get(key) is not None
    ]
    if own and requires_vllm(args):
        raise ValueError(f"`{own[0]}` is for Transformers' generation, and cannot be honoured with vLLM.")
    if own:
        return f"`{own[0]}` is set. Unset it to use the sampler"
    if unapplied:
        cause = f"the model's generation config sets `{unapplied[0]}`"
    elif model and not args.use_vllm and (step := model.own_step()):
        cause = f"the model has its own `{step}`"
    else:
        return None
    reason = f"{cause}. To use the sampler, remove that, or set `use_vllm=True`, which ignores it as TRL does"
    if requires_vllm(args):
        raise ValueError(f"This job asks for vLLM, which cannot serve it, because {reason}.")
    return reason


def asks_for_ratio(args: Any) -> bool:
    """TRL applies it with `use_vllm=True`. We also do where one of its fields is set, or the sampler strays.

    It strays with stale tokens, and in FP8. Even on the policy's own FP8 base, it rounds the activations otherwise.
    """
    if not (is_grpo(args) and args.vllm_importance_sampling_correction):
        return False
    is_changed = any(getattr(args, name) != trl_default(args, name) for name in RATIO_FIELDS)
    strays = max_staleness(args) or fp8_setting(args)
    return bool(args.use_vllm or is_changed or strays or getattr(args, "request_importance_ratio", False))


def _why_ratio_is_biased(args: Any, sampling: Sampling) -> str | None:
    if args.loss_type == "vespo" and not args.vllm_importance_sampling_mode.startswith("token_"):
        return "The VESPO loss needs `vllm_importance_sampling_mode` to be 'token_truncate' or 'token_mask'"
    return why_scoring_differs(sampling, args.temperature)


def _engine_kwargs(args: Any, has_engine: bool) -> dict[str, Any]:
    options: dict[str, Any] = {}
    if has_engine:
        for name in ("gpu_memory_utilization", "enable_sleep_mode", "model_impl"):
            if (value := getattr(args, f"vllm_{name}")) != trl_default(args, f"vllm_{name}"):
                options[name] = value
        if args.trust_remote_code:
            options["trust_remote_code"] = True
        if args.fp16:
            options["dtype"] = "float16"
        elif args.bf16 and args.use_cpu:  # or the engine would see small updates that the policy's casts round away
            options["dtype"] = "bfloat16"
    own = added(args, "engine_kwargs") or {}
    if not isinstance(own, dict):
        raise ValueError(f"`engine_kwargs` must be a dict, not {own!r}.")
    options |= own
    if has_engine and getattr(args, "cast_lm_head_to_fp32", False):
        options["hf_overrides"] = {"head_dtype": "float32", **options.get("hf_overrides", {})}
    return options
