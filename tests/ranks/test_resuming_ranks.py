"""On two ranks too, a resumed run is the unbroken run, and an error loses no finished step and hangs nothing."""

import pytest

from tests.ranks.launch import launch
from tests.ranks.verdicts import assert_passed

pytestmark = pytest.mark.cpu
ENDS_THE_JOB = "tests.ranks.resuming.one_rank_raises_while_the_other_waits_in_a_collective"
NAMES = [
    "the_step_that_one_rank_saved_resumes_unbroken", "a_run_resumes_in_its_second_epoch_and_inside_a_batch",
    "a_stream_of_several_shards_gives_each_prompt_once", "ranks_that_all_raise_save_together@fsdp2",
    "ranks_that_all_raise_save_together@zero3",
]  # fmt: skip


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    checks = [ENDS_THE_JOB, *(f"tests.ranks.resuming.{name}" for name in NAMES)]
    return launch("ddp", checks, tmp_path_factory.mktemp("ranks"))


@pytest.mark.parametrize("name", NAMES)
def test_two_ranks(results, name):
    check = f"tests.ranks.resuming.{name}"
    assert_passed(check, results[check])
