"""What differs between the configs of TRL's trainers."""

import copy
from typing import Any


def is_grpo(args: Any) -> bool:
    """RLOO has no importance ratio, and carries no sampling mask to its loss."""
    return hasattr(args, "vllm_importance_sampling_correction")


def is_distillation(args: Any) -> bool:
    """Its loss is over whole distributions, so it holds however the tokens were drawn."""
    return hasattr(args, "teacher_model_name_or_path") and not hasattr(args, "num_generations")


def with_groups(args: Any) -> Any:
    """A config that says how batches are made as GRPO's does. Distillation draws once a prompt, for one step."""
    if not is_distillation(args):
        return args
    args, steps = copy.copy(args), args.gradient_accumulation_steps
    args.num_generations, args.num_iterations, args.steps_per_generation = 1, 1, steps
    args.generation_batch_size = args.per_device_train_batch_size * args.world_size * steps
    return args


def micro_steps_per_batch(args: Any) -> int:
    """How many micro-batches are trained on between two rollouts. TRL's loader gives each batch that many times."""
    return args.steps_per_generation * args.num_iterations


def trl_default(args: Any, name: str) -> Any:
    """TRL's own, so that a default set in a user's subclass counts as a choice."""
    return getattr(next(base for base in type(args).__mro__ if base.__module__.startswith("trl.")), name)
