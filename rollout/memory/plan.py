"""Turns a memory budget into a plan. It is plain arithmetic on bytes, and touches no device."""

from dataclasses import dataclass, replace
from typing import NamedTuple

from rollout.memory.needs import TrainingNeeds
from rollout.memory.sizes import GIB, gib


class Placement(NamedTuple):
    """A way for trainer and sampler to share the device."""

    description: str
    sleeps: bool = False
    moves_optimizer: bool = False
    moves_frozen: bool = False


# Cheapest first. Dropping the sampler's weights with its cache costs nothing more: a sync rewrites them anyway.
PLACEMENTS = (
    Placement("everything stays on the device"),
    Placement("the sampler frees its memory between rollouts", True),
    Placement("the sampler frees its memory between rollouts, and optimizer state waits on the host", True, True),
    Placement("the sampler frees its memory between rollouts, and frozen weights wait on the host", True, True, True),
)


@dataclass(frozen=True, kw_only=True)
class Demand:
    budget: int
    held: int  # by this process before the sampler starts
    training: TrainingNeeds
    movable_frozen: int
    weights: int  # what the sampler copies of them, or derives
    faster_weights: int = 0  # the same with adapters merged and 4 bits expanded, if that would be faster
    runtime: int  # buffers and graphs, which stay while the sampler sleeps
    scratch: int  # activations of a prefill
    kv_least: int  # one row of the greatest length
    kv_batch: int
    kv_preferred: int  # the cache that is worth having if memory is to spare


@dataclass(frozen=True)
class Plan:
    demand: Demand
    placement: Placement
    kv_bytes: int
    kept_frozen: int = 0  # bytes of unsharded frozen weights, kept so that a sync need not gather them again
    merges: bool = False  # whether the sampler has its `faster_weights`

    def lines(self) -> list[tuple[str, int, int]]:
        """Returns each item's name, its bytes during a rollout, and its bytes during an update."""
        demand, training, placement = self.demand, self.demand.training, self.placement
        held = demand.held + training.lasting
        offloaded = demand.movable_frozen if placement.moves_frozen else 0
        scoring = 0 if placement.moves_frozen else training.scoring  # the sampler then sleeps after each batch
        weights, is_awake = demand.faster_weights if self.merges else demand.weights, not placement.sleeps
        lines = [
            ("models and what is already there", held - offloaded, held),
            ("optimizer state", 0 if self.moves_optimizer else training.optimizer, training.optimizer),
            ("a batch's images", training.images, training.images),
            ("gradients", 0, training.gradients),
            ("activations", max(demand.scratch, scoring), training.activations),
            ("the sampler's weights", weights, weights * is_awake),
            ("the sampler's buffers and graphs", demand.runtime, demand.runtime),
            ("KV cache", self.kv_bytes, self.kv_bytes * is_awake),
            ("whole copy of the frozen weights", self.kept_frozen, self.kept_frozen),
        ]
        return [line for line in lines if any(line[1:])]

    @property
    def moves_optimizer(self) -> bool:
        return self.placement.moves_optimizer and self.demand.training.optimizer_state is not None

    @property
    def totals(self) -> tuple[int, int]:
        return sum(line[1] for line in self.lines()), sum(line[2] for line in self.lines())

    @property
    def peak(self) -> int:
        return max(self.totals)

    @property
    def kv_room(self) -> int:
        """The largest cache that the budget leaves. Negative if the rest does not fit."""
        rollout, update = replace(self, kv_bytes=0).totals
        if self.placement.sleeps and update <= self.demand.budget:
            return self.demand.budget - rollout
        return self.demand.budget - max(rollout, update)

    def table(self) -> str:
        rows = [*self.lines(), ("total", *self.totals)]
        body = [f"  {name:<34}{rollout / GIB:8.2f}{update / GIB:8.2f}" for name, rollout, update in rows]
        return "\n".join([f"  {'GiB':<34}{'rollout':>8}{'update':>8}", *body])

    def summary(self) -> str:
        """One line, and the table too if memory is so short that it costs time."""
        is_short = self.moves_optimizer or self.placement.moves_frozen or self.kv_bytes < self.demand.kv_batch
        if is_short or self.peak > self.demand.budget:
            return str(self)
        return f"{self._heading()} It takes {gib(self.peak)} at most."

    def __str__(self) -> str:
        return f"{self._heading()}\n{self.table()}"

    def _heading(self) -> str:
        waves = ", and large batches are decoded in waves" if self.kv_bytes < self.demand.kv_batch else ""
        return f"Memory plan for {gib(self.demand.budget)}: {self.placement.description}{waves}."


def make_plan(demand: Demand, sleeps: bool | None = None, kv_bytes: int | None = None) -> Plan:
    """Returns the fastest plan that fits. `sleeps` and `kv_bytes` are the user's own choices, and are kept if given."""
    training = demand.training
    _, update = Plan(demand, PLACEMENTS[0 if sleeps is False else 1], kv_bytes or demand.kv_least).totals
    demand = replace(demand, training=training.within(demand.budget - update + training.activations))
    plan = _with_activations(demand, sleeps, kv_bytes)
    # Each of these makes a step faster, and may take only KV cache that no batch needs.
    if demand.faster_weights:
        plan = _first_with_room(_merging(plan, demand.training, sleeps, kv_bytes), kv_bytes) or plan
    return _first_with_room([replace(plan, kept_frozen=training.sharded_frozen)], kv_bytes) or plan


def _merging(plan: Plan, least: TrainingNeeds, sleeps: bool | None, own_kv_bytes: int | None) -> list[Plan]:
    """Returns the ways to find room for the faster weights, the cheapest first."""
    merged = replace(plan, merges=True)
    if plan.placement.sleeps:
        return [merged]
    if sleeps is None and not least.keeps_cache:
        return [merged, replace(merged, placement=PLACEMENTS[1])]
    # The sampler stays awake, so the update pays. With hundreds of rows, an unmerged adapter is likely to cost more.
    lean = replace(plan.demand, training=least)
    shared = _spare_to_update(replace(merged, demand=lean, kv_bytes=own_kv_bytes or lean.kv_batch))
    return [merged, shared] if shared.demand.training.activations >= least.enough_activations else [merged]


def _spare_to_update(plan: Plan) -> Plan:
    demand = plan.demand
    return replace(plan, demand=replace(demand, training=demand.training.with_spare(demand.budget - plan.totals[1])))


def _first_with_room(plans: list[Plan], own_kv_bytes: int | None) -> Plan | None:
    fitting = (plan for plan in plans if plan.kv_room >= (own_kv_bytes or plan.demand.kv_batch))
    return next((replace(plan, kv_bytes=min(plan.kv_bytes, plan.kv_room)) for plan in fitting), None)


def _with_activations(demand: Demand, sleeps: bool | None, kv_bytes: int | None) -> Plan:
    """Returns a plan that gives the update as much of the memory that it prefers as it can."""
    training = demand.training
    if training.preferred_activations <= training.activations:
        return _place(demand, sleeps, kv_bytes)
    roomy = replace(demand, training=replace(training, activations=training.preferred_activations))
    room = Plan(roomy, PLACEMENTS[0], 0).kv_room - (kv_bytes or demand.kv_batch)
    if not sleeps and room >= 0:
        return _place(roomy, False, kv_bytes)
    # With enough memory, the update recomputes less than carried-over rows would after a sleep.
    if sleeps is None and training.keeps_cache and training.preferred_activations + room >= training.enough_activations:
        sleeps = False
    # Sleeping costs less than recomputing does. A sampler that must stay awake takes no more cache than a batch needs.
    if sleeps is False:
        plan = _place(replace(demand, kv_preferred=0), False, kv_bytes)
    else:
        plan = _place(demand, True, kv_bytes)
    return _spare_to_update(replace(plan, demand=demand))


def _place(demand: Demand, sleeps: bool | None, kv_bytes: int | None) -> Plan:
    """Returns the plan with the cheapest placement that fits."""
    options = [Plan(demand, placement, kv_bytes or 0) for placement in PLACEMENTS if sleeps in (None, placement.sleeps)]
    roomiest = max(options, key=lambda plan: plan.kv_room)  # the first, of several that are equal
    plan = next((plan for plan in options if plan.kv_room >= (kv_bytes or demand.kv_batch)), roomiest)
    if kv_bytes:
        return plan
    if plan.kv_room >= demand.kv_least:
        wanted = max(demand.kv_batch, min(demand.kv_preferred, plan.kv_room // 2))
        return replace(plan, kv_bytes=min(plan.kv_room, wanted))
    if demand.training.is_guess:
        bare = TrainingNeeds(frozen_weights=demand.training.frozen_weights, is_sharded=demand.training.is_sharded)
        return _place(replace(demand, training=bare), sleeps, None)
    raise ValueError(_refusal(min((replace(plan, kv_bytes=demand.kv_least) for plan in options), key=lambda p: p.peak)))


def _refusal(plan: Plan) -> str:
    demand, training = plan.demand, plan.demand.training
    rollout, update = plan.totals
    fixes = [f"a `memory_budget`, and a device, of at least {gib(plan.peak)}"]
    if training.images:
        fixes.append(f"smaller images, or a smaller `generation_batch_size` (images take {gib(training.images)})")
    if update > demand.budget:
        if training.activations:
            fixes.append(
                "a smaller `per_device_train_batch_size` or `max_completion_length`, or `gradient_checkpointing`"
                f" (activations take {gib(training.activations)})"
            )
        if trained := training.optimizer + training.gradients:
            fixes.append(f"LoRA, bfloat16 weights, an 8-bit optimizer, or FSDP2 (training state takes {gib(trained)})")
    if rollout > demand.budget:
        fixes.append(f"a smaller `max_model_len` (one row's KV takes {gib(demand.kv_least)})")
        if demand.weights > demand.kv_least:
            fixes.append(
                "16-bit or 4-bit weights, which the resident decoder need not copy, or a larger `tensor_parallel_size`"
                f" (the sampler's weights take {gib(demand.weights)})"
            )
    return (
        f"The job needs {gib(plan.peak)} and has {gib(demand.budget)}, even when {plan.placement.description}.\n"
        f"{plan.table()}\nWhat would help:\n" + "\n".join(f"  - {fix}" for fix in fixes)
    )
