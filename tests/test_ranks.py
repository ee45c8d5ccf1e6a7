"""Several processes: they share the work correctly, and when one fails, all of them end."""

import json

import pytest
from accelerate.commands.config.config_args import load_config_from_file

from tests.launching import ROOT, run_on_two_ranks, run_python
from tests.ranks.working import CHECKS

pytestmark = pytest.mark.cpu


@pytest.fixture(scope="module")
def working():
    return run_on_two_ranks("tests.ranks.working", timeout=900)


@pytest.mark.parametrize("check", [check.__name__ for check in CHECKS])
def test_two_ranks(working, check):
    assert f"passed: {check}." in working.stdout, working.stderr


def test_two_ranks_exit_cleanly(working):
    assert working.returncode == 0, working.stderr


@pytest.fixture(scope="module")
def failing():
    return json.loads(run_python("-m", "tests.ranks.failing").splitlines()[-1])


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ("raises", "rank 1 raised OSError: the disk is on fire"),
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
