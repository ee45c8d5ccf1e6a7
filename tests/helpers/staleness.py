"""Trainers that carry groups over."""

from pathlib import Path

import torch.distributed as dist
from accelerate.utils import gather_object
from datasets import Dataset

from tests.helpers.models import tiny_model
from tests.helpers.training import build_trainer, logged, low_ids, prompts

STOPS = list(range(4, 260, 12))  # so lengths are geometric, around 12


SMALL = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "head_dim": 4}


class Run:
    """A trainer, and the groups that its reward function has seen in training: (step, prompt, completions)."""

    def __init__(self, folder, data=None, reward=low_ids, model=None, options=None, **overrides):
        self.groups = []

        def noting(prompts, completion_ids, trainer_state, **columns):
            size = self.trainer.num_generations
            for at in range(0, len(prompts), size) if self.trainer.model.training else ():
                assert prompts[at : at + size] == [prompts[at]] * size == columns["copy"][at : at + size]
                self.groups.append((trainer_state.global_step, prompts[at], completion_ids[at : at + size]))
            return reward(completion_ids, prompts=prompts)

        settings = {
            "decoder": "transformers", "max_staleness": 3, "max_steps": 6, "num_generations": 2,
            "per_device_train_batch_size": 6, "max_completion_length": 40,
            "generation_kwargs": {"stop_token_ids": STOPS},
        }  # fmt: skip
        data = {"train_dataset": data or rows(30), "eval_dataset": rows(4)} | (options or {})
        self.trainer = build_trainer(folder, model or tiny_model(**SMALL), noting, False, data, **settings | overrides)

    def train(self, checkpoint=None):
        self.trainer.train(checkpoint and str(checkpoint))
        return self

    def prompts(self):
        return [prompt for _, prompt, _ in self.groups]


def rows(count):
    return Dataset.from_list([row | {"copy": row["prompt"]} for row in prompts(count)])


def on_policy_prompts(trainer, batches):
    """What the trainer's own data loader gives, as it is read in an unbroken run."""
    args, loader, found = trainer.args, trainer.get_train_dataloader(), []
    for epoch in range(batches):
        loader.set_epoch(epoch)
        found += list(loader)[:: args.steps_per_generation * args.num_iterations]
    return [[row["prompt"] for row in batch[:: args.num_generations]] for batch in found[:batches]]


def ranks_carry_groups_over(folder):
    """For the two ranks of `test_update_ranks`. Rank 0's rows are short, so it would spend its time waiting."""

    def run(checkpoint=None):
        stops = list(range(4, 260, 24 if dist.get_rank() else 6))
        settings = {"save_strategy": "steps", "save_steps": 2, "generation_kwargs": {"stop_token_ids": stops}}
        return Run(folder, rows(36), optim="sgd", lr_scheduler_type="constant", **settings).train(checkpoint)

    whole = run()
    Path(folder, "checkpoint-2/optimizer.pt").unlink(missing_ok=True)  # Transformers cannot load it on CPU ranks
    resumed = run(f"{folder}/checkpoint-2")
    assert sorted(gather_object(whole.prompts())) == sorted(rows(36)["prompt"])
    assert resumed.groups == [group for group in whole.groups if group[0] >= 2]
    assert max(logged(whole.trainer, "staleness/max")) <= 3
    in_order = whole.prompts() == [one for batch in on_policy_prompts(whole.trainer, 6) for one in batch]
    assert gather_object([in_order]) == [True, False]  # rank 0 finishes all of its groups while rank 1 decodes
