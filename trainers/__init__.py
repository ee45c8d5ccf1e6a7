"""TRL's trainers, sampling through `rollout`."""

from trainers.grpo import GRPOConfig, GRPOTrainer
from trainers.rloo import RLOOConfig, RLOOTrainer

__all__ = ["GRPOConfig", "GRPOTrainer", "RLOOConfig", "RLOOTrainer"]
