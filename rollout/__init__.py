"""Sample each prompt's group of completions from the live policy."""

from rollout.completion import Completion
from rollout.config import RolloutConfig, Sampling
from rollout.constraints.constraint import Constraint
from rollout.errors import RolloutError
from rollout.prompts import Prompt
from rollout.sampler import RolloutSampler
from rollout.serving.episode import Episode

__all__ = [
    "Completion",
    "Constraint",
    "Episode",
    "Prompt",
    "RolloutConfig",
    "RolloutError",
    "RolloutSampler",
    "Sampling",
]
