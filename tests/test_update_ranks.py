"""The update and dynamic sampling on two real ranks over gloo. The checks share one launch of this file."""

import copy
import sys
import tempfile
from contextlib import nullcontext
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from accelerate import DistributedType, FullyShardedDataParallelPlugin, PartialState
from accelerate.utils import gather_object
from torch.distributed.tensor import DTensor
from transformers import TrainerCallback

from rollout.errors import ModelNotServed, RolloutError
from rollout.ranks import agreement
from rollout.referee import Referee
from tests.launching import run_on_two_ranks
from tests.models import tiny_model
from tests.parity import (
    assert_same_training,
    compare,
    half_flat,
    is_packed,
    largest_pass,
    run,
    scripted,
    with_lora,
    worst_error,
)
from tests.test_dynamic_sampling import assert_trains_as_trl_does_on_the_chosen_rows, every_fourth
from tests.test_planner import LONG_PROMPTS
from tests.test_staleness import ranks_carry_groups_over
from tests.training import GAP, RATIO, build_trainer, logged, low_ids, prompts

pytestmark = pytest.mark.cpu
SPLIT_GROUPS = {"per_device_train_batch_size": 3, "gradient_accumulation_steps": 2}  # six rows a rank, in fours


def flat_on_rank_one(completion_ids, **_):
    return [0.0] * len(completion_ids) if dist.get_rank() else low_ids(completion_ids)


def ddp(folder):
    for settings in (
        SPLIT_GROUPS,
        {"loss_type": "grpo", "per_device_train_batch_size": 2, "gradient_accumulation_steps": 8},
    ):
        ours, _ = compare(folder, reward=half_flat, gradient_checkpointing=True, **settings)
        assert isinstance(ours.model_wrapped, torch.nn.parallel.DistributedDataParallel)
        assert is_packed(ours)
    assert max(logged(ours, "step/rows_skipped")) > 0


def ddp_with_passes_that_fill_sooner_on_one_rank(folder):
    def rollout(prompts, trainer):
        return scripted(longest=16 if dist.get_rank() else 2)(prompts, trainer)

    settings = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 8, "loss_type": "grpo"}
    ours, stock = compare(folder, rollout=rollout, room=(60, 0), **settings)
    assert 1 < len(ours.tokens) / 2 < len(stock.tokens) / 2
    assert largest_pass(ours) <= 60


def ddp_with_several_passes_in_a_micro_batch(folder):
    ours, stock = compare(folder, room=(20, 0), loss_type="grpo")
    assert len(ours.tokens) > len(stock.tokens)


def ddp_with_a_static_graph_and_sampling_masks(folder):
    settings = {"ddp_static_graph": True, "gradient_accumulation_steps": 1, "top_k": 20, **RATIO}
    own, other = gather_object([run(folder, trainer_options={"rollout_func": None}, **settings).gradients])
    assert worst_error(own, other) == 0


class StopsMidStep(TrainerCallback):
    def on_substep_end(self, args, state, control, **_):
        control.should_training_stop = not hasattr(self, "has_stopped")
        self.has_stopped = True


def ddp_trains_again_after_a_step_was_cut_short(folder):
    settings = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 4, "trainer_options": LONG_PROMPTS}
    trainer = run(folder, prepare=lambda trainer: trainer.add_callback(StopsMidStep()), **settings)
    assert not trainer.gradients
    trainer.train()
    own, other = gather_object([trainer.gradients])
    assert worst_error(own, other) == 0


def ddp_with_an_idle_rank(folder):
    compare(folder, reward=flat_on_rank_one)


def dynamic_sampling(folder):
    assert_trains_as_trl_does_on_the_chosen_rows(folder, **SPLIT_GROUPS)


def dynamic_sampling_resumes(folder):
    settings = {"dynamic_sampling": 30, "top_p": 0.8, "save_strategy": "steps", "save_steps": 1, "max_steps": 2} | RATIO
    options = {"train_dataset": prompts(200)}
    build = partial(build_trainer, folder, reward=every_fourth, trainer_options=options, decoder="transformers")
    whole, resumed = build(**settings, **SPLIT_GROUPS), build(**settings, **SPLIT_GROUPS)
    whole.train()
    assert max(logged(whole, GAP)) < 1e-3
    assert logged(whole, "frac_reward_zero_std") == [0, 0]
    # Transformers cannot load it on CPU ranks, and the next rollout does not depend on it.
    Path(folder, "checkpoint-1/optimizer.pt").unlink(missing_ok=True)
    resumed.train(resume_from_checkpoint=f"{folder}/checkpoint-1")
    assert resumed._logs["completion"] == whole._logs["completion"]


def ranks_fall_back_together_or_not_at_all(folder):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Referee, "objection", lambda *_: "it is wrong here" if dist.get_rank() == 1 else None)
        trainer = build_trainer(folder, decoder="transformers", max_steps=1)
        trainer.train()
        assert trainer.sampler is None

        patch.setattr(agreement, "WAIT_SECONDS", 5)
        with pytest.raises(ModelNotServed), agreement.failing_together():
            raise ModelNotServed("everywhere")
        alone = pytest.raises(RolloutError, match="rank 1, but not on all") if dist.get_rank() else nullcontext()
        with alone, agreement.failing_together():
            if dist.get_rank():
                raise ModelNotServed("here")


def keep_batches(drawn, trainer):
    generate = trainer._generate

    def keeping(prompts):
        drawn.append((generate(prompts), copy.deepcopy(trainer._update.masks)))
        return drawn[-1][0]

    trainer._generate = keeping


def replay_batches(drawn, trainer):
    def replaying(_):
        generated, trainer._update.masks = drawn.pop(0)
        return generated

    trainer._generate = replaying


def fsdp2(folder):
    def shard(trainer):
        """Accelerate ignores FSDP on a CPU, unless its state says otherwise."""
        state = trainer.accelerator.state
        state.distributed_type, trainer.is_fsdp_enabled = DistributedType.FSDP, True
        state.fsdp_plugin = FullyShardedDataParallelPlugin(
            fsdp_version=2, auto_wrap_policy="transformer_based_wrap", activation_checkpointing=True
        )

    # With `cache_implementation` there is no sampler, which would need an engine to serve a sharded model.
    settings = {"reward": half_flat, "cache_implementation": "dynamic", "per_device_train_batch_size": 2}
    settings |= {"gradient_accumulation_steps": 8, "num_iterations": 2}
    models = (tiny_model, lambda: with_lora(tiny_model()))
    filtered = {"top_p": 0.8, "vllm_importance_sampling_correction": True, "trainer_options": {"rollout_func": None}}
    drawn = []
    unsharded = run(folder, prepare=partial(keep_batches, drawn), **filtered)
    for model, stock in [(model, run(folder, model, stock=True, **settings)) for model in models]:
        ours = run(folder, model, prepare=shard, **settings)
        assert all(isinstance(parameter, DTensor) for parameter in ours.model.parameters())
        assert is_packed(ours)
        assert max(logged(ours, "step/rows_skipped")) > 0
        assert_same_training(ours, stock)
    ours = run(folder, prepare=lambda trainer: (shard(trainer), replay_batches(drawn, trainer)), **filtered)
    assert all(isinstance(parameter, DTensor) for parameter in ours.model.parameters())
    assert_same_training(ours, unsharded)


CHECKS = [
    ddp, ddp_with_passes_that_fill_sooner_on_one_rank, ddp_trains_again_after_a_step_was_cut_short,
    ddp_with_several_passes_in_a_micro_batch, ddp_with_a_static_graph_and_sampling_masks,
    ddp_with_an_idle_rank, dynamic_sampling, dynamic_sampling_resumes, ranks_fall_back_together_or_not_at_all, fsdp2,
    ranks_carry_groups_over,
]  # fmt: skip


@pytest.fixture(scope="module")
def launch():
    return run_on_two_ranks("tests.test_update_ranks", timeout=600)


@pytest.mark.parametrize("check", [check.__name__ for check in CHECKS])
def test_two_ranks(launch, check):
    assert f"passed: {check}." in launch.stdout, launch.stderr[-8000:]


if __name__ == "__main__":
    PartialState(cpu=True)
    assert dist.get_world_size() == 2
    for check in [check for check in CHECKS if check.__name__ in sys.argv[1:] or not sys.argv[1:]]:
        with tempfile.TemporaryDirectory() as own:
            check(gather_object([own])[0])
            dist.barrier()
        if dist.get_rank() == 0:
            print(f"passed: {check.__name__}.", flush=True)
