"""Resuming, and saving after an error, on two ranks."""

import os
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from accelerate.utils import gather_object
from transformers.integrations.deepspeed import unset_hf_deepspeed_config

from benchmarks.common.launching import device_settings
from tests.helpers.launching import save_tiny_model
from tests.helpers.runs import NOT_DUE, SAVING, SMALL, UNEVEN, Crash, Run, assert_goes_on_as, noisy, table
from trainers.checkpoints.files import find_damage, list_checkpoints

# Transformers cannot load an optimizer's state on CPU ranks, and this one has none.
STATELESS = {"optim": "sgd", "learning_rate": 0.1}
BUSY = {"dynamic_sampling": 2, "max_staleness": 4, "num_iterations": 2} | UNEVEN


def build(folder, data, **settings):
    unset_hf_deepspeed_config()
    return Run(folder, data, **device_settings() | STATELESS | settings)


def resume(run, checkpoint):
    dist.barrier()
    Path(checkpoint, "optimizer.pt").unlink(missing_ok=True)
    return run.train(checkpoint)


def raising_on(ranks, step):
    def reward(prompts, trainer_state, **columns):
        if trainer_state.global_step == step and dist.get_rank() in ranks:
            raise Crash("reward")
        return noisy(prompts, **columns)

    return reward


def a_run_resumes_in_its_second_epoch_and_inside_a_batch(folder):
    for name, settings in {"plain": {}, "busy": BUSY | {"max_steps": 10, "top_k": 20}}.items():
        whole = build(folder / name, table(12), **SAVING, **settings).train()
        step = 7 if settings else 4
        resumed = resume(build(folder, table(12), **settings), folder / name / f"checkpoint-{step}")
        assert_goes_on_as(resumed, whole, step)


def a_stream_of_several_shards_gives_each_prompt_once(folder):
    stream, settings = table(24).to_iterable_dataset(4), {"gradient_accumulation_steps": 2, "max_steps": 3}
    whole = build(folder, stream, **settings, **SAVING).train()
    assert sorted(gather_object(whole.numbers)) == list(range(24))
    assert_goes_on_as(resume(build(folder, stream, **settings), folder / "checkpoint-1"), whole, 1)


def ranks_that_all_raise_save_together(folder):
    settings = NOT_DUE | {"beta": 0.1, "sync_ref_model": True, "ref_model_sync_steps": 2, "optim": "adamw_torch"}
    settings |= {"cache_implementation": "dynamic", "decoder": "auto", "max_steps": 5}
    unset_hf_deepspeed_config()
    settings["model"] = save_tiny_model(folder / "model", **SMALL)  # which only rank 0 writes
    dist.barrier()
    whole = build(folder / "whole", table(12), **settings).train()
    with pytest.raises(Crash):
        build(folder, table(12), reward=raising_on((0, 1), 3), **settings).train()
    assert list_checkpoints(folder) == [folder / "checkpoint-3"]
    resumed = build(folder, table(12), **settings).train(True)
    assert resumed.tasks == [one for one in whole.tasks if one[0] >= 3]
    kls = [[entry["kl"] for entry in run.trainer.state.log_history if "kl" in entry] for run in (resumed, whole)]
    torch.testing.assert_close(*kls, rtol=1e-3, atol=0)


def one_rank_raises_while_the_other_waits_in_a_collective(folder):
    """The job then ends, as it would under any launcher."""
    with pytest.raises(Crash):
        build(folder / "run", table(12), reward=raising_on((1,), 4), **NOT_DUE, **BUSY).train()
    (folder / "raised").touch()
    os._exit(1)


def the_step_that_one_rank_saved_resumes_unbroken(folder):
    run = next(folder.parent.glob("*one_rank_raises*")) / "run"
    assert (run.parent / "raised").exists()
    assert list_checkpoints(run) == [run / "checkpoint-4"]
    assert find_damage(run / "checkpoint-4", needs_optimizer=True) is None
    whole = build(folder, table(12), **BUSY).train()
    assert_goes_on_as(resume(build(folder, table(12), **BUSY), run / "checkpoint-4"), whole, 4)
