"""The resident decoder with techniques switched off, to show what each brings, or with recorded drafts."""

import copy
from collections.abc import Callable
from functools import cache, partial
from types import SimpleNamespace
from typing import Any

import torch

from benchmarks.common.replay import replaying
from rollout.backends.resident.decoder import ResidentDecoder
from rollout.backends.resident.ops import kernels
from rollout.backends.resident.segments import Heads
from rollout.backends.resident.speculation.head.learner import Learner

Call = Callable[..., Any]


def ablated(sampler: Any, call: Call) -> dict[str, Call]:
    """`call`, through each changed decoder. From the first to `no-drafts`, each adds one technique."""

    def unshared(shapes: Heads, device: torch.device) -> Any:
        return kernels.tiling(shapes, device)._replace(min_shared=1 << 30)

    cublas = {"project": kernels.matmul._by_cublas, "gate": kernels.matmul.gate_by_cublas}
    builders: dict[str, Callable[[], ResidentDecoder]] = {
        "resident": partial(rebuilt, sampler, False, **cublas, tiling=unshared),
        "resident+shared": partial(rebuilt, sampler, False, **cublas),
        "no-drafts": partial(rebuilt, sampler, False),
        "recorded-drafts": lambda: replaying(rebuilt(sampler, "auto")),
    }
    return {name: partial(through, sampler, cache(build), call) for name, build in builders.items()}


def rebuilt(sampler: Any, speculation: bool | str, **operations: Any) -> ResidentDecoder:
    """Another decoder over the sampler's weights and cache."""
    backend = sampler._core.backend
    whole = backend._built.decoder
    model = copy.copy(whole._model)
    model.ops = SimpleNamespace(**vars(model.ops) | operations)
    return ResidentDecoder(model, None, whole.vision, backend._prefill_tokens, speculation)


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
    trainer.sampler._core.backend._built.decoder = replaying(rebuilt(trainer.sampler, "auto"))


def head_of(sampler: Any) -> Learner:
    return sampler._core.backend._learner


def give_head(sampler: Any, head: Learner) -> None:
    """The sampler builds its decoder again at its next call, with a head that another has taught."""
    sampler._core.backend._drop()
    sampler._core.backend._learner = head
