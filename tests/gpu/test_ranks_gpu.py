"""The whole trainer on two ranks over NCCL, launched with each shipped config. The launches run side by side.

`RANKS_ON_CPU=1` runs the same over gloo, one launch after another, which takes too long for CI.
"""

import os
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec

import pytest

from tests.ranks.launch import launch
from tests.ranks.verdicts import assert_passed

pytestmark = pytest.mark.cpu if os.environ.get("RANKS_ON_CPU") else pytest.mark.gpu
UPDATES = ["update_of_all_weights", "update_of_an_adapter", "update_after_an_evaluation"]
ADAPTER, AGENTS = "trains_an_adapter_beside_a_sleeping_engine", "agents_take_different_numbers_of_turns"
CARRY_OVER = "carries_groups_over"
LAUNCHES = [
    ("ddp", [*UPDATES, "update_compiled"]),
    ("fsdp2", [*UPDATES, "update_compiled"]),
    ("ddp", [ADAPTER, "ranks_share_an_engine"]),
    ("fsdp2", ["trains_and_resumes", "resumes_inside_torch_compile"]),
    ("fsdp2", [ADAPTER, AGENTS, CARRY_OVER]),
    ("ddp", ["trains_and_resumes", CARRY_OVER, "trains_with_the_resident_decoder"]),
    ("multi_node", ["update_of_all_weights", AGENTS, "a_rank_is_killed"]),
    ("zero2", [*UPDATES, "update_compiled", ADAPTER, AGENTS, CARRY_OVER, "trains_and_resumes"]),
    ("zero3", [*UPDATES, ADAPTER, AGENTS, CARRY_OVER, "trains_and_resumes"]),
]
CASES = [(config, check) for config, checks in LAUNCHES for check in checks]


def can_run(config):
    return not config.startswith("zero") or find_spec("deepspeed")


@pytest.fixture(scope="module")
def launches(request, tmp_path_factory):
    """Of the cases that were selected."""
    own = [item.callspec.params for item in request.session.items if item.module is request.module]
    selected, futures = {(case["config"], case["check"]) for case in own if can_run(case["config"])}, {}
    with ThreadPoolExecutor(max(1, os.cpu_count() // 2)) as pool:
        for config, checks in LAUNCHES:
            if checks := [check for check in checks if (config, check) in selected]:
                names = [f"tests.ranks.training.{check}" for check in checks]
                future = pool.submit(launch, config, names, tmp_path_factory.mktemp(config))
                futures |= {(config, check): future for check in checks}
        yield futures


@pytest.mark.parametrize(("config", "check"), CASES)
def test_two_ranks(launches, config, check):
    if not can_run(config):
        pytest.skip("needs DeepSpeed")
    import tests.ranks.training  # noqa: F401  (while the ranks start)

    assert_passed(check, launches[config, check].result()[f"tests.ranks.training.{check}"])
