"""The engine's settings that follow from the policy and the machine."""

from typing import Any

import torch

from rollout.backends.vllm import internals
from rollout.backends.vllm.estimate import BLOCK_TOKENS, state_tokens
from rollout.config import RolloutConfig
from rollout.errors import ModelNotServed
from rollout.memory.plan import Plan
from rollout.model.policy import Policy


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
    if asked != "auto":
        dtype = getattr(torch, asked, None) if isinstance(asked, str) else asked
        if not isinstance(dtype, torch.dtype):
            raise ValueError(f"`engine_kwargs` has an unknown dtype, {asked!r}.")
        return dtype
    if device.type == "cuda" and policy.dtype != torch.float16:  # float32 is the master copy of mixed precision
        return torch.bfloat16 if torch.cuda.get_device_capability(device) >= (8, 0) else torch.float16
    # VLLM has no other CPU kernel for recurrent layers.
    return torch.bfloat16 if device.type == "cpu" and policy.spec.state_bytes else policy.dtype


def fit_length(policy: Policy, config: RolloutConfig, dtype: torch.dtype, plan: Plan) -> int:
    """Returns the user's `max_model_len`, or else the most that both model and KV cache allow."""
    length = policy.context_length(config.max_model_len)
    tokens = plan.kv_bytes // policy.spec.kv_bytes(dtype, config.tensor_parallel_size)
    room = ((tokens - 2 * state_tokens(policy.spec, dtype)) // BLOCK_TOKENS - 1) * BLOCK_TOKENS
    if room < (row := config.max_model_len or min(length, max(2, plan.demand.training.row_tokens))):
        raise ValueError(
            f"The KV cache holds {max(room, 0)} tokens, too few for one row of {row}. Lower `max_model_len` or the "
            "completion length, or raise `kv_cache_memory_bytes` or `gpu_memory_utilization`, or unset them."
        )
    return min(length, room)


def default_options(device: torch.device, max_length: int, has_resident: bool, has_images: bool) -> dict[str, Any]:
    """Returns the engine options that affect only speed. `engine_kwargs` may override them."""
    rows, tokens = (256, 4096) if device.type == "cpu" else (512, 8192)
    options: dict[str, Any] = {"max_num_seqs": rows, "max_num_batched_tokens": min(tokens, rows * max_length)}
    if device.type == "cpu":  # a compiled graph would keep the packed weights from before a sync
        options["enforce_eager"] = True
    elif has_resident:  # the engine decoder will seldom run, so skip the half minute of compiling it
        graphs = {"cudagraph_mode": "FULL_DECODE_ONLY", "cudagraph_capture_sizes": [16, 64, 128, 256, 512]}
        options["compilation_config"] = {"mode": 0, **graphs}
    if has_images:  # a group is one request, so each image comes once, and a cache of them would only go stale
        options |= {"skip_mm_profiling": True, "mm_processor_cache_gb": 0}
    return options
