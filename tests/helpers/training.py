"""Small trainers for tests."""

import trl
from datasets import Dataset
from transformers import TrainerCallback

from tests.helpers.models import random_text, tiny_model, tiny_tokenizer
from trainers import GRPOConfig, GRPOTrainer

GAP = "sampling/sampling_logp_difference/max"
RATIO = {"vllm_importance_sampling_correction": True}  # with it, `GAP` is TRL's, over every token that is trained on


def low_ids(completion_ids, **_):
    """A reward that nearly every group disagrees on."""
    return [sum(token < 130 for token in ids) / len(ids) + ids[0] / 1000 for ids in completion_ids]


def prompts(count=16):
    return Dataset.from_list([{"prompt": random_text(5 + seed % 7, seed)} for seed in range(count)])


def arguments(folder, kind=GRPOConfig, **overrides):
    settings = {
        "use_cpu": True, "bf16": False, "gradient_checkpointing": False, "report_to": "none", "save_strategy": "no",
        "logging_steps": 1, "disable_tqdm": True, "max_steps": 3, "learning_rate": 3e-3, "max_completion_length": 8,
        "per_device_train_batch_size": 8, "per_device_eval_batch_size": 8, "num_generations": 4,
    }  # fmt: skip
    return kind(str(folder), **settings | overrides)


def build_trainer(folder, model=None, reward=low_ids, stock=False, trainer_options=None, **overrides):
    """Ours, or with `stock` TRL's own. An engine is released when the trainer is dropped."""
    trainer, config = (trl.GRPOTrainer, trl.GRPOConfig) if stock else (GRPOTrainer, GRPOConfig)
    options = {"train_dataset": prompts(), "eval_dataset": prompts(4), "processing_class": tiny_tokenizer()}
    args = arguments(folder, overrides.pop("kind", config), **overrides)
    return trainer(model or tiny_model(), reward, args, **options | (trainer_options or {}))


def logged(trainer, key):
    return [entry[key] for entry in trainer.state.log_history if key in entry]


def at(events, action):
    def act(*_, **__):
        action()

    return type("Callback", (TrainerCallback,), dict.fromkeys(events, act))()


def recorder(seen):
    def reward(completion_ids, **_):
        seen.append([list(ids) for ids in completion_ids])
        return low_ids(completion_ids)

    return reward
