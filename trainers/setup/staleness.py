"""What `max_staleness` asks of a run's other settings, and how far ahead of training it lets the sampler work."""

import math
from typing import Any, NamedTuple

from rollout.config import check_whole
from trainers.compat.configs import micro_steps_per_batch
from trainers.compat.overrides import is_overridden

MAX_STALENESS = 64


class Schedule(NamedTuple):
    """Of one rank. A checkpoint's groups can only go on under the schedule that they were started in."""

    max_staleness: int
    steps_per_batch: int
    groups_per_batch: int
    num_generations: int
    world_size: int

    @classmethod
    def of(cls, args: Any) -> "Schedule":
        steps = micro_steps_per_batch(args) // args.gradient_accumulation_steps
        groups = args.per_device_train_batch_size * args.steps_per_generation // args.num_generations
        return cls(max_staleness(args), steps, groups, args.num_generations, args.world_size)

    @property
    def max_age(self) -> int:
        """How many batches may be trained on between a group's start and its own batch."""
        return self.max_staleness // self.steps_per_batch

    @property
    def open_groups(self) -> int:
        """More keep the GPU fuller. A little under the most that `max_age` allows, quick groups can overtake."""
        return self.groups_per_batch + math.ceil(5 * self.max_age * self.groups_per_batch / 6)


def max_staleness(args: Any) -> int:
    return getattr(args, "max_staleness", 0)


def refuse(reason: str | None) -> None:
    if reason:
        raise ValueError(f"`max_staleness` cannot be honoured. {reason}.")


def check_config(args: Any) -> None:
    check_whole("max_staleness", limit := max_staleness(args), 0)
    if limit > MAX_STALENESS:
        raise ValueError(f"`max_staleness` is {limit}. The limit is {MAX_STALENESS}.")
    if not limit:
        return
    rows, schedule = args.per_device_train_batch_size * args.steps_per_generation, Schedule.of(args)
    micro_steps = micro_steps_per_batch(args)
    problems = {
        "The ranks of one engine cannot carry different groups. Set `vllm_tensor_parallel_size=1`": (
            args.vllm_tensor_parallel_size > 1
        ),
        "Older tokens need the importance ratio. Leave `vllm_importance_sampling_correction` on": (
            not args.vllm_importance_sampling_correction
        ),
        "A ratio over the whole sequence would drop the long completions that are carried over. Leave "
        "`vllm_importance_sampling_mode` unset, or set it to 'token_truncate' or 'token_mask'": (
            not args.vllm_importance_sampling_mode.startswith("token_")
        ),
        f"Each rank must hold whole groups. Make `per_device_train_batch_size` times `steps_per_generation`, which is "
        f"{rows}, a multiple of `num_generations`, which is {args.num_generations}": rows % args.num_generations,
        f"Each batch must last a whole number of optimizer steps. Make `steps_per_generation` times `num_iterations`, "
        f"which is {micro_steps}, a multiple of `gradient_accumulation_steps`": (
            micro_steps % args.gradient_accumulation_steps
        ),
        f"Each batch lasts {schedule.steps_per_batch} optimizer steps, so it must be at least that": (
            limit < schedule.steps_per_batch
        ),
    }
    refuse(next(filter(problems.get, problems), None))


def check_trainer(trainer: Any, why_trl_generates: str | None) -> None:
    problems = {
        f"TRL's own code generates, because {why_trl_generates}": why_trl_generates,
        "An episode with `tools` or `environment_factory` cannot be paused": (
            trainer.tools or trainer.environment_factories
        ),
        "An `agent_func` cannot be paused": trainer.agent_func,
        "A `rollout_func` cannot be paused": trainer.rollout_func,
    }
    for hook in ("_prepare_inputs", "_generate_single_turn"):
        problems[f"A subclass overrides `{hook}`, which prompts no longer pass through on their way to the sampler"] = (
            is_overridden(trainer, hook)
        )
    refuse(next(filter(problems.get, problems), None))
