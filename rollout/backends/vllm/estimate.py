"""Measuring the device and sizing the engine, to give the planner its numbers."""

import logging
from dataclasses import replace
from typing import Any

import torch
import torch.distributed as dist

from rollout.backends.resident.decoder import MAX_RUNNING_ROWS, PREFILL_TOKENS
from rollout.backends.resident.speculation.drafter import most_queries
from rollout.config import RolloutConfig
from rollout.memory import sizes
from rollout.memory.needs import TrainingNeeds, custom_loop_needs
from rollout.memory.plan import Demand, Plan, make_plan
from rollout.model.policy import Policy
from rollout.model.spec import ModelSpec

logger = logging.getLogger(__name__)

BLOCK_TOKENS = 128  # the largest KV block that vLLM uses by default. It keeps one for itself.
_SHORTEST_CONTEXT = 2048  # where the user sets no length, a cache that holds less is of no use
_RECOVERED = 0.95  # the share of offloaded weights that is freed. Tensors that stay pin some of their blocks.


def plan_memory(
    policy: Policy, config: RolloutConfig, device: torch.device, dtype: torch.dtype, numel: int, asleep: int
) -> Plan:
    """Plans the memory.

    It is collective: all ranks get the plan of the one with least room, since waking may itself be collective.
    """
    demand = _demand(policy, config, device, dtype, numel, sizes.held_bytes(device) - asleep)
    if dist.is_initialized() and dist.get_world_size() > 1:
        demands: list[Any] = [None] * dist.get_world_size()
        bare = replace(demand.training, optimizer_state=None, frozen_weights=None)
        dist.all_gather_object(demands, replace(demand, training=bare))
        tightest = min(demands, key=lambda other: other.budget - other.held - other.training.lasting)
        movable = {name: getattr(demand.training, name) for name in ("optimizer_state", "frozen_weights")}
        demand = replace(tightest, training=replace(tightest.training, **movable))
    chosen = config.engine_kwargs
    sleeps, kv_bytes = chosen.get("enable_sleep_mode"), chosen.get("kv_cache_memory_bytes")
    fraction = chosen.get("gpu_memory_utilization")
    if device.type == "cpu":
        if sleeps:
            logger.warning("Sleep mode is ignored: there is no GPU.")
        if fraction:
            logger.warning("`gpu_memory_utilization` is ignored: there is no GPU.")
        sleeps = False
    elif fraction and not kv_bytes:
        engine = demand.engine_weights + demand.engine_runtime + demand.engine_scratch
        kv_bytes = max(int(fraction * sizes.total_bytes(device)) - engine, 1)
    plan = keeping_frozen(make_plan(demand, sleeps, kv_bytes), kv_bytes)
    logger.log(logging.INFO if plan.peak <= demand.budget else logging.WARNING, "%s", plan)
    return plan


def keeping_frozen(plan: Plan, own_kv_bytes: int | None) -> Plan:
    """Adds an unsharded copy of the frozen weights to the plan, if that takes only KV cache that no batch needs."""
    keeping = replace(plan, kept_frozen=plan.demand.training.sharded_frozen)
    if not keeping.kept_frozen or keeping.kv_room < (own_kv_bytes or plan.demand.kv_batch):
        return plan
    return replace(keeping, kv_bytes=min(plan.kv_bytes, keeping.kv_room))


def training_needs(policy: Policy, config: RolloutConfig) -> TrainingNeeds:
    if isinstance(config.reserve, TrainingNeeds):
        return config.reserve
    return custom_loop_needs(policy.module, config.reserve, policy.is_sharded)


def step_rows(needs: TrainingNeeds) -> int:
    """Returns the most rows that are decoded at a time."""
    return min(needs.rows or MAX_RUNNING_ROWS, MAX_RUNNING_ROWS)


def state_tokens(spec: ModelSpec, dtype: torch.dtype) -> int:
    """Returns the cache that a row's recurrent state takes, in tokens. vLLM makes its KV blocks as large as that."""
    return 2 * spec.state_bytes // spec.kv_bytes(dtype)


def _demand(
    policy: Policy, config: RolloutConfig, device: torch.device, dtype: torch.dtype, numel: int, held: int
) -> Demand:
    spec, needs = policy.spec, training_needs(policy, config)
    length = policy.context_length(config.max_model_len)
    token_bytes = spec.kv_bytes(dtype, config.tensor_parallel_size)
    least = (config.max_model_len or min(length, max(_SHORTEST_CONTEXT, needs.row_tokens))) + 2 * BLOCK_TOKENS
    batch = needs.kv_tokens or 256 * min(length, 1024)
    preferred = min(length, 32768) + 2 * BLOCK_TOKENS if needs.kv_tokens else MAX_RUNNING_ROWS * min(length, 4096)
    state = state_tokens(spec, dtype)
    least += 2 * state
    batch += (needs.rows or 256) * state
    preferred += 2 * state
    if device.type == "cpu":  # two cores gain nothing from a larger batch, and the cache is zeroed at start-up
        batch, preferred = (min(tokens, sizes.GIB // token_bytes) for tokens in (batch, preferred))
    frozen = needs.frozen_weights() if needs.frozen_weights else []
    prefill = PREFILL_TOKENS * (3 * spec.mlp_width + 8 * spec.hidden_size) * dtype.itemsize
    return Demand(
        budget=sizes.budget_bytes(config.memory_budget, device, held),
        held=held,
        training=needs,
        movable_frozen=int(_RECOVERED * sizes.bytes_of(weight for weight in frozen if weight.device == device)),
        engine_weights=numel * dtype.itemsize // config.tensor_parallel_size,
        engine_runtime=sizes.GIB // 2 + most_queries(step_rows(needs)) * spec.vocab_size * 4,
        engine_scratch=prefill // config.tensor_parallel_size,
        kv_least=least * token_bytes,
        kv_batch=max(least, batch) * token_bytes,
        kv_preferred=preferred * token_bytes,
    )
