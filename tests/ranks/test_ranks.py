"""Several processes: they share the work correctly, and when one fails, all of them end."""

import json

import pytest
from accelerate.commands.config.config_args import load_config_from_file

from rollout.ranks import watchdog
from tests.helpers.launching import ROOT, run_python
from tests.ranks.launch import launch
from tests.ranks.verdicts import assert_passed

pytestmark = pytest.mark.cpu
SAMPLER = [
    "data_parallel", "tensor_parallel", "tensor_parallel_straight_after_a_lora_update", "fsdp2",
    "gradients_are_still_averaged_after_a_repack", "buckets_hold_uneven_shards_of_several_types",
    "a_kept_base_is_gathered_again_only_where_it_has_changed", "zero3",
    "zero3_leaves_the_plain_copy_of_a_vision_model_alone",
]  # fmt: skip
UPDATES = ["update_of_all_weights", "update_of_an_adapter", "update_after_an_evaluation"]
TRAINER = [
    *(f"{check}@{config}" for config in ("ddp", "fsdp2", "zero2", "zero3") for check in UPDATES),
    "ranks_share_an_engine", "agents_take_different_numbers_of_turns@zero2", "resumes_inside_torch_compile@fsdp2",
    "trains_an_adapter_beside_a_sleeping_engine@zero3", "ranks_give_up_the_resident_decoder_together",
    "resumes_in_a_batch_with_several_rows_on_one_rank@fsdp2",
    "trains_an_adapter_whose_reference_is_idle_in_the_update@zero3",
    *(f"trains_with_the_resident_decoder@{config}" for config in ("ddp", "fsdp2", "zero2", "zero3")),
]  # fmt: skip
CHECKS = [f"tests.ranks.working.{one}" for one in SAMPLER] + [f"tests.ranks.training.{one}" for one in TRAINER]
CHECKS += ["tests.ranks.recipe.a_signal_to_one_rank_saves_on_both_and_the_run_goes_on@fsdp2"]


@pytest.fixture(scope="module")
def working(tmp_path_factory):
    """One launch, in which other configs are only set. `test_ranks_gpu.py` launches each, with every check."""
    return launch("ddp", CHECKS, tmp_path_factory.mktemp("ranks"))


@pytest.mark.parametrize("check", CHECKS, ids=lambda check: check.rpartition(".")[2])
def test_two_ranks(working, check):
    assert_passed(check, working[check])


def test_two_ranks_exit_cleanly(working):
    assert working[CHECKS[-1]].codes == [0], working[CHECKS[-1]].log


@pytest.fixture(scope="module")
def failing():
    return json.loads(run_python("-m", "tests.ranks.failing").splitlines()[-1])


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ("raises", "rank 1 raised OSError: the disk is on fire"),
        ("raises in a fork", "rank 1 raised OSError: the disk is on fire"),
        ("killed", "rank 1 was killed"),
        ("stalls", "rank 1 made no progress in decode for 8 s"),
        ("stalls in a collective", "rank 1 made no progress in sync for 8 s"),
        ("interrupted", "rank 1 raised KeyboardInterrupt"),
    ],
)
def test_every_rank_exits_and_names_the_one_that_failed(failing, fault, cause):
    job = failing[fault]
    assert job["codes"] == [1, -9 if fault == "killed" else 1, 1], job["output"]
    assert cause in job["output"][0]
    assert cause in job["output"][2]


def test_a_slow_but_healthy_rank_is_left_alone(failing):
    assert failing["slow"]["codes"] == [0, 0, 0], failing["slow"]["output"]


def test_forked_ranks_that_end_early_leave_the_last_one_to_finish(failing):
    assert failing["forked"]["codes"] == [0, 0, 0], failing["forked"]["output"]


@pytest.mark.parametrize(
    ("addresses", "expected"),
    [
        (["127.0.0.1", "127.0.0.1"], "127.0.0.1"),
        (["192.0.2.1", "192.0.2.2"], "192.0.2.1"),
        (["127.0.1.1", "127.0.0.1", "192.0.2.2"], "towards 192.0.2.2"),
        (["::1", "2001:db8::2"], "towards 2001:db8::2"),
    ],
)
def test_rank_0_announces_loopback_only_if_all_ranks_are_on_its_machine(monkeypatch, addresses, expected):
    monkeypatch.setattr(watchdog, "_address_towards", "towards {}".format)
    assert watchdog._address_for(addresses) == expected


def test_each_accelerate_config_asks_for_what_its_name_says():
    configs = {path.stem: load_config_from_file(str(path)) for path in (ROOT / "accelerate_configs").glob("*.yaml")}
    kinds = {name: config.distributed_type.value for name, config in configs.items()}
    assert kinds == {
        "cpu": "NO", "single_gpu": "NO", "ddp": "MULTI_GPU", "multi_node": "MULTI_GPU", "fsdp2": "FSDP",
        "zero3": "DEEPSPEED",
    }  # fmt: skip
    assert configs["fsdp2"].fsdp_config["fsdp_version"] == 2
    assert configs["zero3"].deepspeed_config["zero_stage"] == 3
    assert configs["multi_node"].num_machines == 2
