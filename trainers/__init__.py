"""TRL's trainers, sampling through `rollout`."""

from trainers.distillation import DistillationConfig, DistillationTrainer
from trainers.grpo import GRPOConfig, GRPOTrainer
from trainers.rloo import RLOOConfig, RLOOTrainer

__all__ = ["DistillationConfig", "DistillationTrainer", "GRPOConfig", "GRPOTrainer", "RLOOConfig", "RLOOTrainer"]
