"""Small runs of each trainer that record what they sample, for comparing a broken run with an unbroken one."""

import random
from functools import cache
from tempfile import TemporaryDirectory

import torch
from datasets import Dataset
from transformers import TrainerCallback

from tests.helpers.models import tiny_model, tiny_tokenizer
from tests.helpers.training import arguments, low_ids
from trainers import DistillationConfig, DistillationTrainer, GRPOConfig, GRPOTrainer, RLOOConfig, RLOOTrainer

SMALL = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "head_dim": 4}
KINDS = {
    "grpo": (GRPOTrainer, GRPOConfig),
    "rloo": (RLOOTrainer, RLOOConfig),
    "distillation": (DistillationTrainer, DistillationConfig),
}
UNEVEN = {"max_completion_length": 20, "generation_kwargs": {"stop_token_ids": list(range(4, 260, 10))}}
SAVING = {"save_strategy": "steps", "save_steps": 1}
NOT_DUE = {"save_strategy": "steps", "save_steps": 500}


class Crash(Exception):
    """A fault in the user's code."""


def task(number):
    return {"prompt": f"Task {number}"}


def table(count):
    return Dataset.from_list([task(number) for number in range(count)])


def noisy(prompts, completion_ids, **_):
    """It draws from Python's generator, and is flat for one task in three."""
    pairs = zip(prompts, low_ids(completion_ids), strict=True)
    return [(low + random.random()) * (int(prompt.split()[1]) % 3 > 0) for prompt, low in pairs]


class RaisesIn(TrainerCallback):
    """Raises in one event, once `global_step` is `step`."""

    def __init__(self, event, step):
        def raising(args, state, control, **_):
            if state.global_step == step:
                raise Crash(event)

        setattr(self, event, raising)


class Run:
    """A trainer with two prompts a batch on each rank, and the number and step of each task that it has scored."""

    def __init__(self, folder, data, kind="grpo", reward=noisy, options=None, model=None, **overrides):
        self.tasks = tasks = []
        trainer_class, config_class = KINDS[kind]
        settings = {
            "decoder": "transformers", "max_steps": 6, "per_device_train_batch_size": 4, "num_generations": 2,
            "per_device_eval_batch_size": 4, "max_completion_length": 4, "lr_scheduler_type": "constant",
        } | overrides  # fmt: skip

        def note(prompts):
            if self.trainer.model.training:
                tasks.extend((self.trainer.state.global_step, int(prompt.split()[1])) for prompt in prompts)

        def noting(prompts, **columns):
            note(prompts[:: settings["num_generations"]])
            return reward(prompts, **columns)

        class Distilling(DistillationTrainer):
            def _generate(self, prompts):
                note(prompts)
                return super()._generate(prompts)

        if kind == "distillation":
            trainer_class, second = Distilling, tiny_model(seed=1, **SMALL)
            args = arguments(folder, _without_groups, **settings | {"per_device_train_batch_size": 2})
        else:
            args, second = arguments(folder, config_class, **settings), noting
        options = {"eval_dataset": table(2), "processing_class": tiny_tokenizer()} | (options or {})
        has_reference = kind != "distillation" and args.beta
        model = model or (_saved_model().name if has_reference else tiny_model(**SMALL))
        self.trainer = trainer_class(model, second, args, data, **options)

    def train(self, checkpoint=None):
        self.trainer.train(resume_from_checkpoint=checkpoint)
        return self

    @property
    def numbers(self):
        return [number for _, number in self.tasks]


@cache
def _saved_model():
    """TRL loads a reference model from the policy's folder."""
    folder = TemporaryDirectory()
    tiny_model(**SMALL).save_pretrained(folder.name)
    return folder


def _without_groups(folder, num_generations, **settings):
    return DistillationConfig(folder, **settings)


def assert_goes_on_as(resumed, whole, step):
    assert resumed.tasks == [one for one in whole.tasks if one[0] >= step]
    assert resumed.trainer.state.global_step == whole.trainer.state.global_step
    torch.testing.assert_close(resumed.trainer.model.state_dict(), whole.trainer.model.state_dict())
