"""The memory planner, which is plain arithmetic, and the estimates that feed it."""

import gc
import logging
import random
import weakref
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from accelerate.utils import DeepSpeedPlugin, FullyShardedDataParallelPlugin
from transformers import TrainerCallback

from rollout import RolloutConfig, RolloutSampler, Sampling
from rollout.memory import heap
from rollout.memory.growth import GrowthWatch
from rollout.memory.needs import TrainingNeeds
from rollout.memory.plan import PLACEMENTS, Demand, make_plan
from rollout.memory.sizes import GIB, bytes_of, parse_budget
from tests.helpers.failed_start import fail_a_start
from tests.helpers.models import tiny_model, tiny_tokenizer
from tests.helpers.training import build_trainer

KEEP, SLEEP, MOVE_OPTIMIZER, MOVE_FROZEN = PLACEMENTS


def demand(budget, **changes):
    training = TrainingNeeds(optimizer=6 * GIB, gradients=3 * GIB, activations=2 * GIB, optimizer_state=list)
    sizes = {"held": 8, "movable_frozen": 4, "weights": 8, "runtime": 1, "scratch": 1}
    sizes |= {"kv_least": 1, "kv_batch": 10, "kv_preferred": 16, "budget": budget} | changes
    return Demand(training=training, **{name: int(size * GIB) for name, size in sizes.items()})


@pytest.mark.parametrize(
    ("budget", "placement", "kv"),
    [
        (80, KEEP, 16),
        (38, KEEP, 10),
        (37, SLEEP, 10),
        (33, MOVE_OPTIMIZER, 10),
        (27, MOVE_FROZEN, 10),
        (20, MOVE_FROZEN, 6),
    ],
)
def test_the_cheapest_plan_that_fits_is_taken(budget, placement, kv):
    plan = make_plan(demand(budget))
    assert (plan.placement, plan.kv_bytes) == (placement, kv * GIB)
    assert ("waves" in str(plan)) == (kv < 10)
    assert (plan.table() in plan.summary()) == (kv < 10 or plan.placement.moves_optimizer)


@pytest.mark.parametrize(
    ("budget", "sleeps", "placement", "activations"),
    [(80, None, KEEP, 22), (57, None, SLEEP, 22), (30, None, MOVE_OPTIMIZER, 10.5), (48, False, KEEP, 10.5)],
)
def test_the_engine_sleeps_before_the_update_goes_short_of_memory(budget, sleeps, placement, activations):
    asked = demand(budget)
    plan = make_plan(replace(asked, training=replace(asked.training, preferred_activations=22 * GIB)), sleeps)
    assert (plan.placement, plan.demand.training.activations / GIB) == (placement, pytest.approx(activations))
    assert plan.peak <= asked.budget


@pytest.mark.parametrize(
    ("budget", "sleeps", "placement", "activations"),
    [(48, None, KEEP, 10.5), (43, None, SLEEP, 21.55), (48, True, SLEEP, 22)],
)
def test_the_engine_stays_awake_for_carried_rows_unless_the_update_would_lose_more(
    budget, sleeps, placement, activations
):
    asked = demand(budget)
    plan = make_plan(
        replace(asked, training=replace(asked.training, preferred_activations=22 * GIB, keeps_cache=True)), sleeps
    )
    assert (plan.placement, plan.demand.training.activations / GIB) == (placement, pytest.approx(activations))


@pytest.mark.parametrize(("budget", "kept", "kv"), [(80, 8, 16), (47, 8, 10), (45, 0, 10)])
def test_a_sharded_base_is_kept_whole_only_if_a_batch_still_has_its_cache(budget, kept, kv):
    asked = demand(budget)
    plan = make_plan(replace(asked, training=replace(asked.training, sharded_frozen=8 * GIB)))
    assert (plan.placement, plan.kept_frozen, plan.kv_bytes) == (KEEP, kept * GIB, kv * GIB)
    assert plan.peak <= asked.budget


@pytest.mark.parametrize(
    ("budget", "keeps_cache", "placement", "merges"),
    [(80, False, KEEP, True), (35, False, SLEEP, True), (35, True, KEEP, False), (33, False, KEEP, False)],
)
def test_a_merged_copy_takes_only_memory_that_nothing_else_needs(budget, keeps_cache, placement, merges):
    asked = demand(budget, weights=0.5, faster_weights=8)
    plan = make_plan(replace(asked, training=replace(asked.training, keeps_cache=keeps_cache)))
    assert (plan.placement, plan.merges) == (placement, merges)
    assert plan.kv_bytes >= asked.kv_batch
    assert plan.peak <= asked.budget


@pytest.mark.parametrize(("budget", "merges", "activations"), [(70, True, 22), (55, True, 16.45), (42, False, 11.775)])
@pytest.mark.parametrize(("keeps_cache", "sleeps"), [(True, None), (False, False)])
def test_a_sampler_that_stays_awake_merges_while_the_update_keeps_enough(
    budget, merges, activations, keeps_cache, sleeps
):
    asked = demand(budget, weights=0.5, faster_weights=8)
    needs = replace(asked.training, preferred_activations=22 * GIB, keeps_cache=keeps_cache)
    plan = make_plan(replace(asked, training=needs), sleeps)
    assert (plan.placement, plan.merges) == (KEEP, merges)
    assert plan.demand.training.activations / GIB == pytest.approx(activations)
    assert plan.kv_bytes >= asked.kv_batch
    assert plan.peak <= asked.budget


def test_cache_that_no_batch_needs_goes_before_the_update_pays_for_a_merged_copy():
    asked = demand(64, weights=0.5, faster_weights=16, kv_batch=2)
    asked = replace(asked, training=replace(asked.training, preferred_activations=30 * GIB, keeps_cache=True))
    assert make_plan(replace(asked, faster_weights=0)).kv_bytes > asked.kv_batch
    plan = make_plan(asked)
    assert (plan.merges, plan.kv_bytes) == (True, asked.kv_batch)
    assert plan.demand.training.activations / GIB == pytest.approx(24.1)
    assert make_plan(asked, kv_bytes=5 * GIB).kv_bytes == 5 * GIB


@pytest.mark.parametrize(("budget", "activations"), [(30, 11.7), (28, 10), (27, 7.8), (20, 1.85)])
def test_the_update_offloads_only_if_recomputing_does_not_fit(budget, activations):
    asked = demand(budget)
    sizes = {"activations": 10 * GIB, "least_activations": GIB, "preferred_activations": 50 * GIB}
    plan = make_plan(replace(asked, training=replace(asked.training, **sizes)))
    assert plan.demand.training.activations / GIB == pytest.approx(activations)


def test_any_plan_is_within_its_budget_and_any_refusal_names_a_budget_that_works():
    rng = random.Random(0)
    for _ in range(500):
        sizes = {name: rng.uniform(0, 12) for name in ("weights", "faster_weights", "scratch", "movable_frozen")}
        asked = demand(rng.uniform(1, 70), held=12 + rng.uniform(0, 9), **sizes)
        needs = replace(asked.training, preferred_activations=rng.randrange(30) * GIB, keeps_cache=rng.random() < 0.5)
        asked = replace(asked, training=needs)
        try:
            plan = make_plan(asked)
        except ValueError as error:
            enough = float(str(error).split("of at least ")[1].split()[0]) + 0.01
            assert enough * GIB > asked.budget
            plan = make_plan(replace(asked, budget=int(enough * GIB)))
        assert plan.peak <= plan.demand.budget
        assert plan.kv_bytes >= asked.kv_least


def test_evaluation_is_counted_beside_the_engine_that_stays_awake_for_it():
    asked = demand(34)
    assert make_plan(asked).placement == SLEEP
    assert make_plan(replace(asked, training=replace(asked.training, scoring=2 * GIB))).placement == MOVE_OPTIMIZER


def test_a_refusal_shows_the_sum_and_the_settings_that_would_help():
    with pytest.raises(ValueError, match=r"(?s)needs 20\.00 GiB and has 19\.00.*optimizer state +0\.00 +6\.00.*LoRA"):
        make_plan(demand(19))


def test_images_take_room_in_both_phases_and_a_refusal_names_them():
    plain = demand(80)
    with_images = replace(plain, training=replace(plain.training, images=6 * GIB))
    totals = [make_plan(one, False, GIB).totals for one in (plain, with_images)]
    assert [more - less for less, more in zip(*totals, strict=True)] == [6 * GIB] * 2
    with pytest.raises(ValueError, match=r"smaller images.*images take 90.00 GiB"):
        make_plan(replace(plain, training=replace(plain.training, images=90 * GIB)))


def test_the_users_own_settings_win():
    assert make_plan(demand(80), sleeps=True).placement == SLEEP
    assert (make_plan(demand(32), sleeps=False).placement, make_plan(demand(32), sleeps=False).kv_bytes) == (
        KEEP,
        4 * GIB,
    )
    assert make_plan(demand(20), kv_bytes=30 * GIB).kv_bytes == 30 * GIB


def test_a_job_is_not_refused_on_a_guess():
    guessed = replace(demand(19), training=TrainingNeeds(optimizer=100 * GIB, is_guess=True))
    assert make_plan(guessed).peak <= 19 * GIB


def test_budgets_are_read_as_people_write_them():
    settings = ["auto", 0.5, "0.5", 1, "40GiB", "1.5 gib", "24GB", "512MiB", 2 * GIB]
    assert list(map(parse_budget, settings)) == [
        None,
        0.5,
        0.5,
        1.0,
        40 * GIB,
        3 * GIB // 2,
        24 * 10**9,
        GIB // 2,
        2 * GIB,
    ]
    for setting in (0, -1, 40, "40", "40 gigs", True, None, float("nan")):
        with pytest.raises(ValueError, match="`memory_budget`"):
            RolloutConfig(memory_budget=setting)


def test_optimizer_state_and_gradients_are_counted_before_they_exist(tmp_path):
    trainer = build_trainer(tmp_path, decoder="transformers", max_steps=1)
    needs = trainer._training_needs()
    assert list(needs.optimizer_state()) == []
    trainer.train()
    assert needs.optimizer == bytes_of(needs.optimizer_state()) == 2 * needs.gradients
    assert needs.lasting == 0
    assert 0 < needs.activations < needs.preferred_activations
    assert 0 < needs.scoring < needs.preferred_activations


def test_what_deepspeed_or_fsdp_offloads_is_not_counted(tmp_path, monkeypatch):
    trainer = build_trainer(tmp_path, decoder="transformers")
    for name in ("ACCELERATE_DEEPSPEED_ZERO3_INIT", "FSDP_CPU_RAM_EFFICIENT_LOADING"):  # the plugins write them
        monkeypatch.setenv(name, "false")

    def on_device(**plugins):
        trainer.accelerator = SimpleNamespace(state=SimpleNamespace(**plugins))
        needs = trainer._training_needs()
        return needs.optimizer > 0, needs.gradients > 0, needs.lasting >= 0

    def zero(stage, **offload):
        return on_device(deepspeed_plugin=DeepSpeedPlugin(zero_stage=stage, **offload))

    def fsdp(offload):
        return on_device(fsdp_plugin=FullyShardedDataParallelPlugin(fsdp_version=2, cpu_offload=offload))

    assert zero(2) == fsdp(False) == (True, True, True)
    assert zero(2, offload_optimizer_device="cpu") == (False, False, True)
    assert zero(3, offload_optimizer_device="cpu", offload_param_device="cpu") == fsdp(True) == (False, False, False)


def test_growth_after_the_warm_up_is_reported(caplog):
    watch = GrowthWatch(torch.device("cpu"), allowance=1 << 26)
    for _ in range(12):
        before = watch.measure()["host"]
    assert not caplog.records
    leak = torch.ones(1 << 25)
    assert watch.measure()["host"] >= before + bytes_of([leak]) * 0.9
    assert "leaking" in caplog.text


@pytest.mark.cpu
def test_the_plan_is_printed_and_many_cycles_leave_host_memory_flat(caplog):
    with caplog.at_level(logging.INFO, "rollout"):
        sampler = RolloutSampler(tiny_model(), tiny_tokenizer(), RolloutConfig(max_model_len=64, reserve=GIB))
    assert "everything stays on the device" in caplog.text
    with sampler:
        held = []
        for _ in range(120):
            sampler.sync_weights()
            sampler.generate([[5, 6]], Sampling(max_tokens=2), n=2)
            held.append(sampler.stats.memory["host"])
    assert held[-1] - held[20] < 1 << 24  # a copy of the weights for each cycle would be ten times this


def test_a_start_that_fails_holds_no_weights_while_its_error_is_kept():
    error, weights = fail_a_start(tiny_model())
    assert weights
    assert [weight() for weight in weights] == [None] * len(weights)
    assert "in initialize" in error.__cause__.__notes__[0]


@pytest.mark.usefixtures("real_freezing")
def test_freezing_often_does_not_keep_the_callers_garbage(monkeypatch):
    def freeze_at(period):
        monkeypatch.setattr(heap, "_period", lambda: period)
        with heap.heap_frozen():
            pass

    freeze_at(0)
    young, old = torch.nn.Identity(), torch.nn.Identity()
    young.cycle, old.cycle = [young], [old]
    watched = weakref.ref(young), weakref.ref(old)
    del young
    freeze_at(0)
    assert watched[0]() is None
    del old
    freeze_at(0)
    assert watched[1]() is not None
    freeze_at(1)
    assert watched[1]() is None


@pytest.mark.usefixtures("real_freezing")
def test_garbage_that_grew_old_in_a_frozen_heap_goes_as_that_ends():
    thresholds = gc.get_threshold()
    with heap.heap_frozen():
        assert gc.get_threshold()[2] > thresholds[2]
        client = torch.nn.Identity()
        client.cycle, watched = [client], weakref.ref(client)
        gc.collect(1)
        del client
    assert (watched(), gc.get_threshold()) == (None, thresholds)


@pytest.mark.usefixtures("real_freezing")
def test_a_user_who_collects_by_hand_finds_young_garbage_still_young():
    gc.disable()
    try:
        with heap.heap_frozen():
            client = torch.nn.Identity()
            client.cycle, watched = [client], weakref.ref(client)
        with heap.heap_frozen():
            del client
        assert watched() is not None
        gc.collect(1)
    finally:
        gc.enable()
    assert watched() is None


@pytest.mark.usefixtures("real_freezing")
def test_the_heap_is_frozen_inside_a_step_and_whole_for_callbacks_and_after_an_error(tmp_path):
    def is_frozen():
        return gc.get_freeze_count() > 10_000  # Python 3.12 freezes its immortal objects by itself

    def reward(completions, **_):
        with heap.heap_frozen():  # as an engine's sleep does
            pass
        frozen["reward"] = is_frozen()
        if "callback" in frozen:
            raise LookupError
        return list(map(float, range(len(completions))))

    class Looks(TrainerCallback):
        def on_step_end(self, *_, **__):
            frozen["callback"] = is_frozen()

    frozen, trainer = {}, build_trainer(tmp_path, reward=reward, max_steps=2, use_vllm=False)
    trainer.add_callback(Looks())
    with pytest.raises(LookupError):
        trainer.train()
    assert frozen == {"reward": True, "callback": False}
    assert not is_frozen()
