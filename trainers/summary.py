"""What a job got, in the few lines that a trainer prints when it starts."""

from rollout.managed import ManagedSampler
from trainers.config import Settings
from trainers.trl_compat import Loss


def summarise(
    sampler: ManagedSampler | None,
    settings: Settings | None,
    why_trl_generates: str | None,
    share_prompts: str,
    why_not_packed: str | None,
    loss: Loss,
) -> str:
    lines = [sampler.describe() if sampler else f"Sampling with TRL's own code, because {why_trl_generates}."]
    lines += settings.notes if settings else []
    if share_prompts == "false":
        lines.append("The update is TRL's, and not packed, because `share_prompts` is off.")
    elif why_not_packed:
        lines.append(f"The update is not packed, which is slower: {why_not_packed}.")
    else:
        lines.append("The update is packed: a pass runs each of its prompts once.")
        if loss.limited_by:
            lines.append(f"It keeps TRL's micro-batches, which is slower, because {loss.limited_by}.")
    if sampler and settings and settings.uses_importance_ratio:
        lines.append("The loss has TRL's importance ratio for vLLM.")
    return "\n".join([*lines, str(sampler.plan) if sampler and sampler.plan else "No engine, so no memory plan."])
