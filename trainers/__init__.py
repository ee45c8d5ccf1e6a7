"""TRL's trainers, sampling through `rollout`, and their packed update for loops of your own."""

from trainers.compat.token_loss import TokenLossInputs
from trainers.distillation import DistillationConfig, DistillationTrainer
from trainers.generation.failures import RowsFailed
from trainers.grpo import GRPOConfig, GRPOTrainer
from trainers.judge import Judge
from trainers.packed.scorer import PackedScorer
from trainers.rloo import RLOOConfig, RLOOTrainer

__all__ = [
    "DistillationConfig",
    "DistillationTrainer",
    "GRPOConfig",
    "GRPOTrainer",
    "Judge",
    "PackedScorer",
    "RLOOConfig",
    "RLOOTrainer",
    "RowsFailed",
    "TokenLossInputs",
]
