"""TRL's trainers, sampling through `rollout`."""

from trainers.grpo import GRPOConfig, GRPOTrainer

__all__ = ["GRPOConfig", "GRPOTrainer"]
