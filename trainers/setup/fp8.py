"""FP8 in a trainer: when the frozen base is quantised, when the loss needs a ratio, and what an adapter records."""

import json
import logging
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

from transformers.utils import cached_file, has_file

from rollout.backends.resident.eligibility import check_fp8, why_no_fp8_on
from rollout.config import RolloutConfig, fp8_setting, fp8_settings
from rollout.model.fp8_base import quantize_base
from rollout.model.modules import parameters_of
from rollout.model.policy import Policy
from trainers.compat.configs import is_grpo
from trainers.replacing import replaced

logger = logging.getLogger(__name__)
RECORD = "volley_quantization.json"
_USE_TOKENS = "Leave `vllm_importance_sampling_mode` unset, or set it to 'token_truncate' or 'token_mask'"


def refuse(setting: str | None, reason: str | None) -> None:
    if setting and reason:
        raise ValueError(f"`{setting}` cannot be honoured: {reason}.")


def setting_that_needs_ratio(args: Any, policy: Policy | None) -> str | None:
    """Returns the setting under which the sampler is no longer the policy. With LoRA, both have the base in FP8."""
    settings = fp8_settings(args)
    if "kv_cache_dtype" in settings:
        return 'kv_cache_dtype="fp8"'
    return 'quantization="fp8"' if settings and policy and _trains(policy) and not policy.has_lora else None


def why_no_token_ratio(args: Any) -> str | None:
    need = "the sampler would round more than the policy does, so the loss needs an importance ratio for each token"
    if not is_grpo(args):
        return f'{need}, which only GRPO has. This trainer takes only `quantization="fp8"` with LoRA'
    if not args.vllm_importance_sampling_correction:
        return f"{need}. Leave `vllm_importance_sampling_correction` on"
    if not args.vllm_importance_sampling_mode.startswith("token_"):
        return f"{need}. {_USE_TOKENS}"
    return None


def check_base(args: Any, policy: Policy, has_ratio: bool) -> None:
    """Raises `ValueError` where a frozen base in FP8 would train under settings that are meant for an exact one."""
    is_asked = "quantization" in fp8_settings(args)
    if policy.has_fp8_base and not is_asked:
        raise ValueError(
            'An earlier trainer or sampler has put this model\'s base in FP8. Set `quantization="fp8"` again, or load '
            "the model anew."
        )
    if is_asked and has_ratio and _trains(policy) and not args.vllm_importance_sampling_mode.startswith("token_"):
        reason = "FP8's noise adds up in the importance ratio of a whole row, so a long row would get no gradient"
        refuse('quantization="fp8"', f"{reason}. {_USE_TOKENS}")


def loads_on_host(args: Any) -> bool:
    """Whether to load a base on the host, so that the GPU never holds it in 16 bits.

    If one process sees several GPUs, Transformers would wrap such a model in `DataParallel`.
    """
    return "quantization" in fp8_settings(args) and args.n_gpu <= 1


def loading(args: Any, model: Any, peft_config: Any) -> AbstractContextManager[None]:
    """Around TRL's constructor. It first refuses a GPU without FP8, and then says where to load the model."""
    if setting := fp8_setting(args):
        refuse(setting, why_no_fp8_on(args.device))
    if peft_config is None or not isinstance(model, str) or not loads_on_host(args):
        return nullcontext()
    return replaced(vars(args), model_init_kwargs={"device_map": None, **(args.model_init_kwargs or {})})


def check_job(policy: Policy, config: RolloutConfig, state: Any) -> None:
    """`state` is the accelerator's, which has yet to shard the model."""
    check_fp8(policy, config)
    is_sharded = getattr(state, "fsdp_plugin", None) or getattr(state, "deepspeed_plugin", None)
    if config.quantization and is_sharded and policy.has_lora:
        refuse(fp8_setting(config), "FSDP and DeepSpeed cannot hold a frozen base in FP8. Use DDP")


def quantize_if_asked(policy: Policy, args: Any) -> None:
    if "quantization" in fp8_settings(args) and policy.has_lora:
        quantize_base(policy, args.device)


def save_record(policy: Policy, folder: str) -> None:
    """Notes beside an adapter that its base was in FP8, or removes an earlier adapter's note."""
    if policy.has_fp8_base:
        Path(folder, RECORD).write_text(json.dumps({"quantization": "fp8"}) + "\n")
    else:
        Path(folder, RECORD).unlink(missing_ok=True)


def warn_of_other_base(policy: Policy, checkpoint: str) -> None:
    """It does not raise, as a run may have to go on where there is no FP8."""
    if Path(checkpoint, RECORD).exists() == policy.has_fp8_base:
        return
    was, cure = ("that was not in FP8", "Unset") if policy.has_fp8_base else ("in FP8", "Set")
    logger.warning('%s was trained on a base %s. %s `quantization="fp8"` to go on as before.', checkpoint, was, cure)


def recorded_quantization(adapter: str) -> str | None:
    """`adapter` is a folder, or a name on the hub."""
    if not has_file(adapter, RECORD):
        return None
    return json.loads(Path(str(cached_file(adapter, RECORD))).read_text())["quantization"]


def _trains(policy: Policy) -> bool:
    """False in `volley eval`, which has no loss."""
    return any(parameter.requires_grad for parameter in parameters_of(policy.module))
