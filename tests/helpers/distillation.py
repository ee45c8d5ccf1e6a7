"""Small distillation trainers."""

from tests.helpers.models import tiny_model, tiny_tokenizer
from tests.helpers.training import prompts
from trainers import DistillationConfig, DistillationTrainer

SETTINGS = {
    "use_cpu": True, "bf16": False, "gradient_checkpointing": False, "report_to": "none", "save_strategy": "no",
    "logging_steps": 1, "disable_tqdm": True, "max_steps": 2, "learning_rate": 3e-3, "max_completion_length": 6,
    "per_device_train_batch_size": 2, "gradient_accumulation_steps": 2, "per_device_eval_batch_size": 4,
}  # fmt: skip


def build(folder, base=DistillationTrainer, kind=DistillationConfig, options=None, **settings):
    given = {
        "model": tiny_model(), "teacher_model": tiny_model(seed=1, hidden_size=64), "train_dataset": prompts(),
        "eval_dataset": prompts(4), "processing_class": tiny_tokenizer(),
    }  # fmt: skip
    return base(args=kind(str(folder), **SETTINGS | settings), **given | (options or {}))
