"""The update and dynamic sampling on two real ranks over gloo, launched as two machines."""

import copy
from collections import Counter
from contextlib import contextmanager, nullcontext
from functools import partial
from itertools import product

import pytest
import torch
import torch.distributed as dist
import trl
from accelerate import DistributedType, FullyShardedDataParallelPlugin, PartialState
from accelerate.state import AcceleratorState
from accelerate.utils import gather_object
from datasets import Dataset
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel
from transformers import TrainerCallback

import trainers
from rollout.errors import ModelNotServed, RolloutError
from rollout.model.check import LogprobCheck
from rollout.ranks import agreement
from tests.helpers.agents import Chatting, agent_trainer
from tests.helpers.distillation import build as build_distillation
from tests.helpers.dynamic_sampling import assert_trains_as_trl_does_on_the_chosen_rows, every_fourth
from tests.helpers.families import family_model
from tests.helpers.images import rollout as image_rollout
from tests.helpers.images import with_images
from tests.helpers.models import random_prompt, random_text, tiny_model, tiny_tokenizer
from tests.helpers.parity import (
    LONG_PROMPTS,
    Gradients,
    assert_same_training,
    by_row,
    compare,
    half_flat,
    is_packed,
    largest_pass,
    leave_room,
    run,
    scripted,
    with_lora,
    worst_error,
)
from tests.helpers.peaks import offload_to_numpy
from tests.helpers.scoring import plain_gradients, ragged, scorer_gradients
from tests.helpers.several_rows import plain_gradient
from tests.helpers.staleness import ranks_carry_groups_over
from tests.helpers.training import GAP, RATIO, arguments, build_trainer, logged, low_ids, prompts
from tests.ranks.launch import launch
from tests.ranks.verdicts import assert_passed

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
    ours, _ = compare(folder, reward=flat_on_rank_one)
    assert max(logged(ours, "step/busiest_rank")) < 1.15
    assert logged(ours, "step/rows_skipped") == [0.5, 0.5]
    nothing = run(folder, reward=lambda prompts, **_: [1.0] * len(prompts))
    assert not any(gradient.any() for step in nothing.gradients for gradient in step.values())


def moved_rows_keep_their_logprobs_and_masks(folder):
    """Those of the reference and the old policy, a tool's tokens, and the tokens that top-p allowed."""

    def rollout(prompts, trainer):
        return scripted(tools=True, longest=3 if dist.get_rank() else 24)(prompts, trainer)

    settings = {"beta": 0.1, "num_iterations": 2, "loss_type": "dr_grpo", "trainer_options": LONG_PROMPTS}
    ours, _ = compare(folder, rollout=rollout, per_device_train_batch_size=4, **settings)
    assert max(logged(ours, "step/busiest_rank")) < 1.25
    sampled = run(folder, reward=flat_on_rank_one, trainer_options={"rollout_func": None}, top_p=0.7, **RATIO)
    assert max(logged(sampled, "step/busiest_rank")) < 1.15
    assert max(logged(sampled, GAP)) < 1e-3


def moved_rows_are_logged_once(folder):
    """In RLOO, whose metrics are means over the gathered rows. One pass has them all, as TRL's micro-batch does."""
    runs = []
    for module, own in ((trainers, {"decoder": "transformers"}), (trl, {})):
        settings = {"num_iterations": 2, "max_steps": 2, "optim": "sgd", "learning_rate": 0.05, "beta": 0} | own
        data = Dataset.from_dict({"prompt": [random_text(length) for length in (4, 5, 60, 70)]})
        args, gradients = arguments(folder, module.RLOOConfig, shuffle_dataset=False, **settings), Gradients()
        trainer = module.RLOOTrainer(tiny_model(), low_ids, args, data, None, tiny_tokenizer(), callbacks=[gradients])
        trainer._generate_single_turn = lambda ids, *_, **__: [random_prompt(6, row) for row in range(len(ids))]
        trainer.train()
        trainer.gradients = gradients.steps
        runs.append(trainer)
    ours, stock = runs
    assert_same_training(ours, stock)
    assert len(set(ours._update.planner._planned[0][1][0].sizes)) == 2
    assert 0 < logged(ours, "clip_ratio/region_mean")[1] == logged(stock, "clip_ratio/region_mean")[1]


def rows_stay_where_ranks_weigh_them_differently(folder):
    def with_own_normaliser(trainer):
        def make(inputs):
            return make_batch(inputs) | {"num_items_in_batch": torch.tensor(40 + 30 * dist.get_rank())}

        make_batch, trainer._generate_and_score_completions = trainer._generate_and_score_completions, make

    compare(folder, reward=half_flat, prepare=with_own_normaliser)


def groups_are_whole_wherever_the_shape_allows(folder):
    def reward(**rows):
        sizes.update(Counter(rows["prompts"]).values())
        return every_fourth(**rows)

    whole = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 4, "dynamic_sampling": 1}
    for data, settings in (prompts(64), whole), (prompts(64).to_iterable_dataset(), whole), (prompts(), SPLIT_GROUPS):
        sizes, options = set(), {"train_dataset": data}
        trainer = build_trainer(folder, None, reward, False, options, decoder="transformers", max_steps=1, **settings)
        trainer.train()
        assert (sizes == {4}) == (settings is whole) == ("split over" not in trainer._describe_update())


def a_model_that_ddp_has_not_wrapped_is_refused(folder):
    trainer = build_trainer(folder, decoder="transformers")
    trainer.accelerator.prepare_model = partial(trainer.accelerator.prepare_model, evaluation_mode=True)
    with pytest.raises(ValueError, match="not wrapped in DDP"):
        trainer.train()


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
    resumed.train(resume_from_checkpoint=f"{folder}/checkpoint-1")
    assert resumed._logs["completion"] == whole._logs["completion"]


def ranks_fall_back_together_or_not_at_all(folder):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(LogprobCheck, "why_they_differ", lambda *_: "it is wrong here" if dist.get_rank() == 1 else None)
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
        drawn.append((generate(prompts), copy.deepcopy(vars(trainer._rollouts.masks))))
        return drawn[-1][0]

    trainer._generate = keeping


def replay_batches(drawn, trainer):
    def replaying(_):
        generated, masks = drawn.pop(0)
        vars(trainer._rollouts.masks).update(masks)
        return generated

    trainer._generate = replaying


class WatchesGradients(TrainerCallback):
    def __init__(self):
        self.has_shards = []

    def on_substep_end(self, args, state, control, model, **_):
        self.has_shards.append(all(isinstance(one.grad, DTensor) for one in model.parameters() if one.requires_grad))


def shard(trainer):
    """Accelerate ignores FSDP on a CPU, unless its state says otherwise."""
    state = trainer.accelerator.state
    state.distributed_type = PartialState().distributed_type = DistributedType.FSDP
    trainer.is_fsdp_enabled = True
    state.fsdp_plugin = FullyShardedDataParallelPlugin(
        fsdp_version=2, auto_wrap_policy="transformer_based_wrap", activation_checkpointing=True
    )


@contextmanager
def then_unsharded():
    try:
        yield
    finally:
        AcceleratorState._reset_state()
        PartialState().distributed_type = DistributedType.MULTI_CPU


def images_on_one_rank_alone(folder):
    settings = {"model": partial(family_model, "qwen3_vl"), "rollout": image_rollout, "reward": by_row, "max_steps": 1}
    settings |= {
        "trainer_options": with_images(but=(2, 3)),
        "shuffle_dataset": False,
        "cache_implementation": "dynamic",
    }
    settings |= {"per_device_train_batch_size": 4, "gradient_accumulation_steps": 2}
    assert_same_training(run(folder, **settings), run(folder, stock=True, log_multimodal=False, **settings))
    with then_unsharded(), pytest.raises(ValueError, match="images on some ranks and none on others"):
        run(folder, prepare=shard, **settings)


def fsdp2_with_an_output_layer_that_is_a_unit_of_its_own(folder):
    """There stock TRL leaves each shard of it with one rank's gradient, so the reference is under DDP."""

    def model():
        return with_lora(tiny_model(tie_word_embeddings=False), modules_to_save=["lm_head"])

    def distil(prepare):
        options = {"model": model(), "callbacks": [gradients := Gradients()]}
        trainer = build_distillation(folder, options=options, cache_implementation="dynamic", max_steps=1)
        trainer._generate_single_turn = lambda ids, *_, **__: [random_prompt(5, sum(one)) for one in ids]
        prepare(trainer)
        trainer.train()
        return gradients.steps

    settings = {"reward": half_flat, "cache_implementation": "dynamic"}
    stock, distilled = run(folder, model, stock=True, **settings), distil(lambda _: None)
    for share_prompts in (True, False):
        with then_unsharded():
            assert_same_training(run(folder, model, prepare=shard, share_prompts=share_prompts, **settings), stock)
    with then_unsharded():
        assert worst_error(distil(shard), distilled) < 1e-4


def fsdp2(folder):
    def shard_with_small_passes(trainer):
        shard(trainer)
        leave_room(trainer, 30, 3)
        trainer.add_callback(watch := WatchesGradients())
        trainer.has_shards = watch.has_shards

    # With `cache_implementation` there is no sampler, which would need an engine to serve a sharded model.
    settings = {"reward": half_flat, "cache_implementation": "dynamic", "per_device_train_batch_size": 2}
    settings |= {"gradient_accumulation_steps": 8, "num_iterations": 2}
    models = (tiny_model, lambda: with_lora(tiny_model()))
    filtered = {"top_p": 0.8, "vllm_importance_sampling_correction": True, "trainer_options": {"rollout_func": None}}
    drawn = []
    unsharded = run(folder, prepare=partial(keep_batches, drawn), **filtered)
    for model, stock in [(model, run(folder, model, stock=True, **settings)) for model in models]:
        ours = run(folder, model, prepare=shard_with_small_passes, **settings)
        assert any(ours.has_shards)  # in the middle of a step, where whole gradients would be waiting to be reduced
        assert all(isinstance(parameter, DTensor) for parameter in ours.model.parameters())
        assert is_packed(ours)
        assert max(logged(ours, "step/rows_skipped")) > 0
        assert_same_training(ours, stock)
    ours = run(folder, prepare=lambda trainer: (shard(trainer), replay_batches(drawn, trainer)), **filtered)
    assert all(isinstance(parameter, DTensor) for parameter in ours.model.parameters())
    assert_same_training(ours, unsharded)


def an_own_loop_gets_the_mean_gradient(folder):
    """Rank 1 has fewer passes than rank 0, and then no rows at all."""
    for groups, wrap, build in product([(3, 1), (2, 0)], [DistributedDataParallel, fully_sharded], MODELS):
        shares = [ragged(rank, count) for rank, count in enumerate(groups)]
        first, second = (plain_gradients(build(), rows)[0] for rows in shares)
        expected = {name: (gradient + second.get(name, 0)) / 2 for name, gradient in first.items()}
        scorer = trainers.PackedScorer(model := wrap(build().train()), memory_budget="1MiB")
        for _ in range(2):
            assert worst_error([scorer_gradients(model, scorer, shares[dist.get_rank()])[0]], [expected]) < 1e-4
        assert (scorer.why_not_packed is None) == (build is not MODELS[-1])


def ddp_with_long_rows(folder):
    """Only rank 0 offloads and runs its MLP in chunks."""
    settings = {"gradient_checkpointing": True, "max_steps": 1}
    with pytest.MonkeyPatch.context() as patch:
        offloaded = offload_to_numpy(patch)
        ours = run(folder, room=(200, 0) if dist.get_rank() else (1, 6), **settings)
    assert bool(offloaded) == ("in chunks" in ours._update.budget.describe()) == (dist.get_rank() == 0)
    assert_same_training(ours, run(folder, stock=True, **settings))


def ddp_refuses_an_order_that_would_leave_gradients_unaveraged(folder):
    def passes():
        return trainers.PackedScorer(DistributedDataParallel(tiny_model()), memory_budget="1MiB").passes(ragged())

    first = [*passes()][0]  # noqa: RUF015
    with pytest.raises(RuntimeError, match="on each pass before you take the next"):
        first.logprobs.sum().backward()
    next(rest := passes()).logprobs.sum().backward()
    with pytest.raises(RuntimeError, match="on the last pass too"):
        list(rest)


def fully_sharded(model):
    mesh = init_device_mesh("cpu", (2,))
    for layer in model.get_decoder().layers:
        fully_shard(layer, mesh=mesh)
    return fully_shard(model, mesh=mesh)


MODELS = [tiny_model, lambda: with_lora(tiny_model()), partial(family_model, "gemma2")]


def a_token_loss_has_the_built_in_gradient(folder):
    def loss(x):
        return -(x.logprobs - x.old_logprobs).exp() * x.advantages

    for settings in ({"reward": flat_on_rank_one}, SPLIT_GROUPS | {"loss_type": "grpo"} | RATIO):
        assert_same_training(
            run(folder, trainer_options={"token_loss_func": loss}, **settings), run(folder, **settings)
        )


def agents_with_several_rows_and_a_failure_on_one_rank(folder):
    agent = Chatting()

    async def uneven(episode, prompt, row):
        reward = await agent(episode, prompt, row)
        for _ in range(3 * dist.get_rank()):
            await agent.say(episode, prompt)
        if dist.get_rank() and len(agent.episodes) > 1 and episode is agent.episodes[1]:
            del agent.rewards[episode]
            raise ConnectionError
        return reward

    trainer = agent_trainer(folder, uneven, reward_retries=0, **SPLIT_GROUPS)
    trainer.train()
    episodes = gather_object(list(map(agent.as_rows, agent.episodes)))
    rewards = gather_object(list(map(agent.rewards.get, agent.episodes)))
    assert rewards.count(None) == 1
    assert worst_error(trainer.gradients, plain_gradient(tiny_model(), episodes, rewards)) < 1e-4
    assert logged(trainer, "step/busiest_rank")[0] < 1.2


OWN = [
    agents_with_several_rows_and_a_failure_on_one_rank,
    ddp_refuses_an_order_that_would_leave_gradients_unaveraged, ddp_with_long_rows,
    an_own_loop_gets_the_mean_gradient, a_token_loss_has_the_built_in_gradient,
    ddp, ddp_with_passes_that_fill_sooner_on_one_rank, ddp_trains_again_after_a_step_was_cut_short,
    ddp_with_several_passes_in_a_micro_batch, ddp_with_a_static_graph_and_sampling_masks,
    ddp_with_an_idle_rank, moved_rows_keep_their_logprobs_and_masks, moved_rows_are_logged_once,
    rows_stay_where_ranks_weigh_them_differently, groups_are_whole_wherever_the_shape_allows,
    a_model_that_ddp_has_not_wrapped_is_refused, dynamic_sampling, dynamic_sampling_resumes,
    ranks_fall_back_together_or_not_at_all, images_on_one_rank_alone,
    fsdp2_with_an_output_layer_that_is_a_unit_of_its_own, fsdp2, ranks_carry_groups_over,
]  # fmt: skip
CHECKS = [f"tests.ranks.test_update_ranks.{check.__name__}" for check in OWN] + [
    "tests.ranks.training.a_rank_is_killed"
]


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    return launch("multi_node", CHECKS, tmp_path_factory.mktemp("ranks"))


@pytest.mark.parametrize("check", CHECKS, ids=lambda check: check.rpartition(".")[2])
def test_two_ranks(results, check):
    assert_passed(check, results[check])
