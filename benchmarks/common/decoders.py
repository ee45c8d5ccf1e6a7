"""Giving a sampler another resident decoder, with other drafts."""

import copy
from collections.abc import Callable
from typing import Any

from benchmarks.common.replay import replaying
from rollout.backends.resident.decoder import ResidentDecoder

Call = Callable[..., Any]


def rebuilt(sampler: Any, speculation: bool | str) -> ResidentDecoder:
    """Another decoder over the sampler's weights and cache."""
    backend = sampler._core.backend
    whole = backend._built.decoder
    model, tokens = copy.copy(whole._model), backend._prefill_tokens
    return ResidentDecoder(model, None, whole.vision, tokens, speculation, backend._graph_tokens)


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
