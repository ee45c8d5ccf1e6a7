"""Giving a sampler another resident decoder: one with other drafts, or with another draft head."""

import copy
from collections.abc import Callable
from typing import Any

from benchmarks.common.replay import replaying
from rollout.backends.resident.decoder import ResidentDecoder
from rollout.backends.resident.speculation.head.learner import Learner

Call = Callable[..., Any]


def rebuilt(sampler: Any, speculation: bool | str) -> ResidentDecoder:
    """Another decoder over the sampler's weights and cache."""
    backend = sampler._core.backend
    whole = backend._built.decoder
    head = backend._learner, whole._insists_on_head
    return ResidentDecoder(copy.copy(whole._model), None, whole.vision, backend._prefill_tokens, speculation, *head)


def through(sampler: Any, decoder: Callable[[], ResidentDecoder], call: Call, *args: Any) -> Any:
    built = sampler._core.backend._built
    whole, built.decoder = built.decoder, decoder()
    try:
        return call(*args)
    finally:
        built.decoder = whole
        whole.reset()


def replay_drafts(trainer: Any) -> None:
    """For the rest of its training, unless its weights move."""
    backend = trainer.sampler._core.backend
    backend._built.decoder = replaying(rebuilt(trainer.sampler, backend._config.speculation))


def head_of(sampler: Any) -> Learner:
    return sampler._core.backend._learner


def give_head(sampler: Any, head: Learner) -> None:
    """The sampler builds its decoder again at its next call, with a head that another has taught."""
    sampler._core.backend._drop()
    sampler._core.backend._learner = head
