"""What a job got, in the few lines that a trainer prints when it starts."""

from rollout.managed import ManagedSampler
from trainers.config import Settings


def summarise(
    sampler: ManagedSampler | None, settings: Settings | None, why_trl_generates: str | None, update: str
) -> str:
    lines = [sampler.describe() if sampler else f"Sampling with TRL's own code, because {why_trl_generates}."]
    lines += [*(settings.notes if settings else []), update]
    if sampler and settings and settings.uses_importance_ratio:
        lines.append("The loss has TRL's importance ratio for vLLM.")
    return "\n".join([*lines, str(sampler.plan) if sampler and sampler.plan else "No engine, so no memory plan."])
