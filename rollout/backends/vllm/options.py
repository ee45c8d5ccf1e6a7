"""The engine's settings that follow from the policy and the machine."""

import logging
from dataclasses import replace
from typing import Any

import torch

from rollout.backends.base import decoder_dtype
from rollout.backends.planning import BLOCK_TOKENS, state_tokens
from rollout.backends.vllm import internals
from rollout.config import RolloutConfig
from rollout.errors import ModelNotServed
from rollout.memory.plan import Plan
from rollout.model.policy import Policy

logger = logging.getLogger(__name__)
PREFILL_TOKENS = 8192


def engine_device(policy: Policy) -> torch.device:
    kind = internals.device_type()
    if policy.device.type == kind:
        return policy.device
    if kind == "cuda":  # a policy that its trainer has not placed yet, or keeps on the host
        return torch.device("cuda", torch.cuda.current_device())
    raise ModelNotServed(
        f"The policy is on {policy.device}, but the installed vLLM runs on {kind or 'no device that is present'}. "
        "In a clone, `make install` sets up the build for this machine."
    )


def engine_dtype(policy: Policy, device: torch.device, asked: str | torch.dtype) -> torch.dtype:
    if asked == "auto" and device.type == "cpu" and policy.spec.state_bytes:
        return torch.bfloat16  # vLLM has no other CPU kernel for recurrent layers
    return decoder_dtype(policy, device, asked)


def for_device(config: RolloutConfig, device: torch.device) -> RolloutConfig:
    """Returns `config` without the settings of memory that need a GPU, if `device` is none."""
    if device.type != "cpu":
        return config
    options = dict(config.engine_kwargs)
    if options.get("enable_sleep_mode"):
        logger.warning("Sleep mode is ignored: there is no GPU.")
    if options.pop("gpu_memory_utilization", None):
        logger.warning("`gpu_memory_utilization` is ignored: there is no GPU.")
    return replace(config, engine_kwargs=options | {"enable_sleep_mode": False})


def cache_room(policy: Policy, config: RolloutConfig, dtype: torch.dtype, plan: Plan) -> int:
    """Returns the tokens of the longest row that the engine's cache holds."""
    tokens = plan.kv_bytes // policy.spec.kv_bytes(dtype, config.tensor_parallel_size)
    return ((tokens - 2 * state_tokens(policy.spec, dtype)) // BLOCK_TOKENS - 1) * BLOCK_TOKENS


def default_options(device: torch.device, max_length: int, is_spare: bool, has_images: bool) -> dict[str, Any]:
    """Returns the engine options that affect only speed. `engine_kwargs` may override them."""
    rows, tokens = (256, 4096) if device.type == "cpu" else (512, PREFILL_TOKENS)
    options: dict[str, Any] = {"max_num_seqs": rows, "max_num_batched_tokens": min(tokens, rows * max_length)}
    if device.type == "cpu":  # a compiled graph would keep the packed weights from before a sync
        options["enforce_eager"] = True
    elif is_spare:  # it stands beside the resident decoder and will seldom run, so skip the half minute of compiling
        graphs = {"cudagraph_mode": "FULL_DECODE_ONLY", "cudagraph_capture_sizes": [16, 64, 128, 256, 512]}
        options["compilation_config"] = {"mode": 0, **graphs}
    if has_images:  # a group is one request, so each image comes once, and a cache of them would only go stale
        options |= {"skip_mm_profiling": True, "mm_processor_cache_gb": 0}
    return options
