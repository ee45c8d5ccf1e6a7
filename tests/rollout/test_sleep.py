"""Which failures of vLLM's sleep are passed over."""

import inspect
from types import SimpleNamespace

import pytest

from rollout import RolloutError


def test_only_the_assertion_that_a_neighbour_can_trip_is_passed_over():
    from vllm.v1.worker.gpu_worker import Worker

    from rollout.backends.vllm import internals

    def failing(message):
        def call(*_, **__):
            raise AssertionError(message)

        return SimpleNamespace(collective_rpc=call)

    assert internals.SLEEP_FREED_NOTHING in inspect.getsource(Worker.sleep)
    internals.sleep(failing(f"{internals.SLEEP_FREED_NOTHING}."))
    with pytest.raises(RolloutError, match="no such pool"):
        internals.sleep(failing("no such pool"))
