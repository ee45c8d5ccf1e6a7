"""The launcher on two ranks, under whichever config launched them."""

import json
import os
import signal
from unittest import mock

import pytest
import torch.distributed as dist
from accelerate import Accelerator
from transformers.integrations.deepspeed import unset_hf_deepspeed_config

from benchmarks.common.launching import device_settings
from recipes.train import main
from tests.helpers.launching import save_tiny_model
from trainers.checkpoints.files import find_broken_file, find_damage, list_checkpoints

RECIPE = {
    "dataset_name": "sums", "system_prompt": "", "reward_funcs": [f"{__name__}.preempted"], "decoder": "transformers",
    "max_steps": 2, "per_device_train_batch_size": 2, "num_generations": 2, "max_completion_length": 4,
    "logging_steps": 1, "resume_from_checkpoint": "auto", "save_total_limit": 1, "optim": "adamw_torch",
}  # fmt: skip


def preempted(completion_ids, trainer_state):
    if trainer_state.global_step == 0 and dist.get_rank() == 1:
        os.kill(os.getpid(), signal.SIGTERM)
    return [ids[0] / 260 for ids in completion_ids]


def a_signal_to_one_rank_saves_on_both_and_the_run_goes_on(folder):
    unset_hf_deepspeed_config()
    run, file = folder / "run", folder / f"{dist.get_rank()}.yaml"
    recipe = RECIPE | {"model_name_or_path": save_tiny_model(folder / "model"), "output_dir": str(run)}

    def train():
        dist.barrier()
        file.write_text(json.dumps(recipe | device_settings()))
        with mock.patch.object(Accelerator, "end_training"):  # later checks need the process group
            main(["--config", str(file)])

    with pytest.raises(SystemExit) as stop:
        train()
    assert (stop.value.code, list_checkpoints(run)) == (143, [run / "checkpoint-1"])
    assert find_damage(run / "checkpoint-1", needs_optimizer=True) is None
    assert len(list(run.glob("checkpoint-1/rng_state_*"))) == 2
    train()
    dist.barrier()
    logs = map(json.loads, (run / "metrics.jsonl").read_text().splitlines())
    assert [entry["step"] for entry in logs if "reward" in entry] == [1, 2]
    assert list_checkpoints(run) == [run / "checkpoint-2"]
    assert (run / "model.safetensors").exists()
    assert find_broken_file(run) is None
