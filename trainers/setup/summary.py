"""The lines that a trainer prints when it starts."""

from typing import Any

from rollout.managed import ManagedSampler
from trainers.compat.configs import is_distillation, with_groups
from trainers.setup.choice import Choice


def summarise(sampler: ManagedSampler | None, choice: Choice | None, update: str, rotary: str | None) -> str:
    """What a job got, in the few lines that a trainer prints when it starts."""
    reason = choice.why_trl_generates if choice else "it has a vLLM server or engine of its own"
    lines: list[str | None] = [sampler.describe() if sampler else f"Sampling with TRL's own code, because {reason}."]
    lines += [*(choice.settings.notes if choice else []), rotary, update]
    if sampler and choice and choice.settings.uses_importance_ratio:
        lines.append("The loss has TRL's importance ratio for vLLM.")
    plan = sampler and sampler.plan
    lines.append(plan.summary() if plan else "The policy itself generates, so there is no memory plan.")
    return "\n".join(filter(None, lines))


def describe_job(trainer: Any) -> str:
    """Says what is trained, with which loss, and on how many prompts."""
    args, group = trainer.args, with_groups(trainer.args).num_generations
    count = sum(getattr(one, "ds_numel", one.numel()) for one in trainer.model.parameters() if one.requires_grad)
    part = " of an adapter" * hasattr(trainer.model, "peft_config")
    loss = "a distillation" if is_distillation(args) else f"the {getattr(args, 'loss_type', 'RLOO')}"
    loss = "your `token_loss_func`" if trainer.token_loss_func else f"{loss} loss"
    rows = args.per_device_train_batch_size * args.world_size * args.gradient_accumulation_steps
    return f"Training {count:,} parameters{part} with {loss}. Prompts a step: {rows / group:g}, in groups of {group}."
