"""Sample each prompt's group of completions from the live policy."""

from rollout.completion import Completion
from rollout.config import RolloutConfig, Sampling
from rollout.constraints.constraint import Constraint
from rollout.errors import RolloutError
from rollout.prompts import Prompt
from rollout.sampler import RolloutSampler

__all__ = ["Completion", "Constraint", "Prompt", "RolloutConfig", "RolloutError", "RolloutSampler", "Sampling"]
