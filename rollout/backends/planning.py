"""Measuring the device and sizing a backend, to give the planner its numbers."""

import logging
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

import torch

from rollout.config import RolloutConfig
from rollout.memory import sizes
from rollout.memory.needs import Tensors, TrainingNeeds, custom_loop_needs
from rollout.memory.offload import HostOffload, repack_small
from rollout.memory.plan import Demand, Plan, make_plan
from rollout.model.fp8 import FP8
from rollout.model.fp8_experts import expanded_stack_bytes
from rollout.model.modules import modules_of
from rollout.model.policy import Policy
from rollout.model.spec import ModelSpec
from rollout.ranks.agreement import of_ranks

logger = logging.getLogger(__name__)

MAX_RUNNING_ROWS = 1024  # a larger step is no cheaper for each row, so further rows wait
BLOCK_TOKENS = 128  # the largest KV block that vLLM uses by default. It keeps one for itself.
_SHORTEST_CONTEXT = 2048  # where the user sets no length, a cache that holds less is of no use
_USUAL_ROW = 4096  # tokens, where no trainer says
_RECOVERED = 0.95  # the share of offloaded weights that is freed. Tensors that stay pin some of their blocks.


class Footprint(NamedTuple):
    """What sets one backend's memory apart from another's."""

    weights: int
    """The bytes that it holds of the weights, or derives from them."""
    logit_rows: int
    prefill_tokens: int
    graph_tokens: int = 0
    """Of a prefill that runs as a CUDA graph, which keeps its activations' memory."""
    faster_weights: int = 0
    window_share: float = 1.0
    asleep: int = 0
    """Bytes that torch counts as allocated, though no memory is behind them."""


def plan_memory(
    policy: Policy,
    config: RolloutConfig,
    needs: TrainingNeeds,
    device: torch.device,
    dtype: torch.dtype,
    footprint: Footprint,
) -> Plan:
    """It is collective: all ranks get the plan of the one with least room, since waking may itself be collective."""
    demand = _demand(policy, config, needs, device, dtype, footprint)
    bare = replace(demand.training, optimizer_state=None, frozen_weights=None)
    if len(demands := of_ranks(replace(demand, training=bare))) > 1:
        tightest = min(demands, key=lambda other: other.budget - other.held - other.training.lasting)
        movable = {name: getattr(demand.training, name) for name in ("optimizer_state", "frozen_weights")}
        demand = replace(tightest, training=replace(tightest.training, **movable))
    chosen = config.engine_kwargs
    sleeps, kv_bytes = chosen.get("enable_sleep_mode"), chosen.get("kv_cache_memory_bytes")
    if (fraction := chosen.get("gpu_memory_utilization")) and not kv_bytes:
        own = demand.weights + demand.runtime + demand.scratch
        kv_bytes = max(int(fraction * sizes.total_bytes(device)) - own, 1)
    plan = make_plan(demand, sleeps, kv_bytes)
    logger.log(logging.INFO if plan.peak <= demand.budget else logging.WARNING, "%s", plan)
    return plan


def make_room(plan: Plan, may_move: Tensors, device: torch.device, offload: HostOffload) -> None:
    """Moves to the host what the plan has there during a rollout.

    `may_move` returns those of the policy's parameters whose addresses the decoder does not depend on.
    """
    needs = plan.demand.training
    with suppress(ReferenceError):  # the sampler has outlived its trainer
        if plan.moves_optimizer and needs.optimizer_state:
            offload.park(needs.optimizer_state())
        if plan.placement.moves_frozen and needs.frozen_weights:
            offload.park(needs.frozen_weights())
            if any(parameter.device != device for parameter in may_move()):
                repack_small(may_move(), device)


def training_needs(policy: Policy, config: RolloutConfig) -> TrainingNeeds:
    if isinstance(config.reserve, TrainingNeeds):
        return config.reserve
    return custom_loop_needs(policy.module, config.reserve, policy.is_sharded)


def step_rows(needs: TrainingNeeds) -> int:
    """Returns the most rows that are decoded at a time."""
    return min(needs.rows or MAX_RUNNING_ROWS, MAX_RUNNING_ROWS)


def kv_dtype(config: RolloutConfig, dtype: torch.dtype) -> torch.dtype:
    """Returns the type of the cache's keys and values, for a decoder that computes in `dtype`."""
    return FP8 if config.kv_cache_dtype == "fp8" else dtype


def state_tokens(spec: ModelSpec, dtype: torch.dtype) -> int:
    """Returns the cache that a row's recurrent state takes, in tokens. vLLM makes its KV blocks as large as that."""
    return 2 * spec.state_bytes // spec.kv_bytes(dtype)


def prefill_tokens(spec: ModelSpec, dtype: torch.dtype) -> int:
    """Returns a chunk of a prefill whose activations stay under a GiB. A wide model needs fewer to fill a GPU."""
    return next((tokens for tokens in (8192, 4096) if tokens * _prefill_bytes(spec, dtype) < sizes.GIB), 2048)


def longest_row(policy: Policy, config: RolloutConfig, needs: TrainingNeeds) -> int:
    """Returns the tokens of the longest row that is known to come."""
    return config.max_model_len or min(policy.context_length(None), max(2, needs.row_tokens))


def fit_length(policy: Policy, config: RolloutConfig, needs: TrainingNeeds, room: int) -> int:
    """Returns the user's `max_model_len`, or else the most that both the model and a cache of `room` tokens allow."""
    if room < (row := longest_row(policy, config, needs)):
        raise ValueError(
            f"The KV cache holds {max(room, 0)} tokens, too few for one row of {row}. Lower `max_model_len` or the "
            "completion length, or raise `kv_cache_memory_bytes` or `gpu_memory_utilization`, or unset them."
        )
    return min(policy.context_length(config.max_model_len), room)


def window_share(policy: Policy, config: RolloutConfig, needs: TrainingNeeds) -> float:
    """Returns the share of a batch's tokens that layers with a sliding window hold at a time."""
    if not policy.spec.window:
        return 1.0
    in_window = policy.spec.window + 2 * BLOCK_TOKENS  # a row has pages for a burst ahead, and part-filled ones
    if needs.kv_tokens and needs.rows:  # and one prompt is in its prefill
        return min(1.0, (needs.rows * in_window + needs.row_tokens) / needs.kv_tokens)
    return min(1.0, in_window / min(policy.context_length(config.max_model_len), _USUAL_ROW))


def _prefill_bytes(spec: ModelSpec, dtype: torch.dtype) -> int:
    states = 8 + max(layer.experts for layer in spec.layers)  # each chosen expert has a result of its own
    return (5 * spec.mlp_width + states * spec.hidden_size) * dtype.itemsize  # an adapter has its own gates and ups


def _demand(
    policy: Policy,
    config: RolloutConfig,
    needs: TrainingNeeds,
    device: torch.device,
    dtype: torch.dtype,
    footprint: Footprint,
) -> Demand:
    spec, held = policy.spec, sizes.held_bytes(device) - footprint.asleep
    length = policy.context_length(config.max_model_len)
    cached = kv_dtype(config, dtype)
    token_bytes = spec.kv_bytes(cached, config.tensor_parallel_size)
    least = (config.max_model_len or min(length, max(_SHORTEST_CONTEXT, needs.row_tokens))) + 2 * BLOCK_TOKENS
    batch = needs.kv_tokens or 256 * min(length, 1024)
    preferred = min(length, 32768) + 2 * BLOCK_TOKENS if needs.kv_tokens else MAX_RUNNING_ROWS * min(length, _USUAL_ROW)
    state = state_tokens(spec, cached)
    least += 2 * state
    batch += (needs.rows or 256) * state
    preferred += 2 * state
    if device.type == "cpu":  # two cores gain nothing from a larger batch, and the cache is zeroed at start-up
        batch, preferred = (min(tokens, sizes.GIB // token_bytes) for tokens in (batch, preferred))
    frozen = needs.frozen_weights() if needs.frozen_weights else []
    freed = (1 - footprint.window_share) * sum(one.kv_size for one in spec.layers if one.window) * cached.itemsize
    prefill = footprint.prefill_tokens * _prefill_bytes(spec, dtype) // config.tensor_parallel_size
    in_graphs = footprint.graph_tokens * _prefill_bytes(spec, dtype)
    expanded = expanded_stack_bytes(modules_of(policy.module), dtype.itemsize)  # in the check against the policy
    return Demand(
        budget=sizes.budget_bytes(config.memory_budget, device, held),
        held=held,
        training=needs,
        movable_frozen=int(_RECOVERED * sizes.bytes_of(weight for weight in frozen if weight.device == device)),
        weights=footprint.weights,
        faster_weights=footprint.faster_weights,
        runtime=sizes.GIB // 2 + footprint.logit_rows * spec.vocab_size * 4 + in_graphs,
        scratch=max(prefill, expanded),
        kv_least=least * token_bytes,
        kv_batch=max(least * token_bytes, int(batch * (token_bytes - freed))),
        kv_preferred=preferred * token_bytes,
    )
