"""An engine that fails late in its start, as one does that runs out of memory."""

import weakref

import pytest

from rollout import RolloutConfig, RolloutError, RolloutSampler
from tests.helpers.models import tiny_tokenizer


def fail_a_start(model, **engine_kwargs):
    """Returns the error, as a notebook would keep it, and weak references to the engine's weights."""
    from vllm.v1.executor.abstract import Executor

    real, weights = Executor.initialize_from_config, []

    def initialize(self, *args):
        real(self, *args)
        held = self.driver_worker.get_model()
        weights.extend(map(weakref.ref, held.parameters()))
        (lambda: held and 1 / 0)()  # a closure outlives its frame's locals

    config = RolloutConfig(decoder="engine", max_model_len=256, engine_kwargs=engine_kwargs)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Executor, "initialize_from_config", initialize)
        with pytest.raises(RolloutError, match="could not start") as caught:
            RolloutSampler(model, tiny_tokenizer(), config)
    return caught.value, weights
