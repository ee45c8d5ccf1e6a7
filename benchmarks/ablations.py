"""The resident decoder with techniques switched off, to show what each brings."""

import copy
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch

from rollout.resident import kernels, plain
from rollout.resident.decoder import ResidentDecoder


def ablated(sampler: Any, call: Callable[..., Any]) -> dict[str, Callable[..., Any]]:
    """`call`, through each reduced decoder. Each step up to the whole adds one technique."""

    def unshared(heads: int, kv_heads: int, device: torch.device) -> Any:
        return kernels.tiling(heads, kv_heads, device)._replace(min_shared=1 << 30)

    cublas = {"project": plain.project, "gate": kernels.matmul.gate_by_cublas}
    return {
        "resident": _through(sampler, call, {**cublas, "tiling": unshared}),
        "resident+shared": _through(sampler, call, cublas),
    }


def _through(sampler: Any, call: Callable[..., Any], changes: dict[str, Any]) -> Callable[..., Any]:
    backend = sampler._backend
    built: list[ResidentDecoder] = []

    def reduced_call(*args: Any) -> Any:
        whole = backend._resident
        if not built:
            model = copy.copy(whole._model)
            model.ops = SimpleNamespace(**vars(kernels) | changes)
            built.append(ResidentDecoder(model, None, whole.vision))
        backend._resident = built[0]
        try:
            return call(*args)
        finally:
            backend._resident = whole
            whole.reset()

    return reduced_call
