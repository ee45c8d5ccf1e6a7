"""Telling whether a policy is still what it was when its weights were copied."""

from typing import Any

import torch

from rollout.model.modules import modules_of, parameters_of
from rollout.model.policy import Policy, is_a
from rollout.model.weights import checksum


class Fingerprint:
    def __init__(self, policy: Policy) -> None:
        self._policy, self._tensors = policy, _tensors(policy)
        self._adapted = _adapted(policy)
        self._adapters = list(map(_adapter_state, self._adapted))
        self._versions, self._state = self._read_versions(), self._read_state()
        self._is_unchanged = policy.watch_weights()

    def was_written_to(self) -> bool:
        """It sees a step or a switch of adapters, but reads only a few weights, and may miss an edit of `.data`."""
        is_switched = list(map(_adapter_state, self._adapted)) != self._adapters
        return is_switched or self._read_versions() != self._versions or not self._is_unchanged()

    def differs(self) -> bool:
        """It reads every weight once."""
        return self._read_state() != self._state

    def _read_versions(self) -> list[int]:
        return [one._version for one in self._tensors if not one.is_inference()]

    def _read_state(self) -> list[Any]:
        adapters = list(map(_adapter_state, _adapted(self._policy)))
        sums = [_checksum(one) for one in _tensors(self._policy) if not one.is_meta]
        return [adapters, torch.stack([one.to(sums[0].device) for one in sums]).tolist()]


def _tensors(policy: Policy) -> list[torch.Tensor]:
    """Parameters and persistent buffers, which are what a sync copies."""
    modules = modules_of(policy.module)
    buffers = [one._buffers[name] for one in modules for name in one._buffers.keys() - one._non_persistent_buffers_set]
    return [*parameters_of(policy.module), *(buffer for buffer in buffers if buffer is not None)]


def _adapted(policy: Policy) -> list[Any]:
    layers = [module for module in modules_of(policy.module) if hasattr(type(module), "active_adapters")]
    return [layer for layer in layers if not is_a(layer, "PreTrainedModel")]


def _adapter_state(layer: Any) -> tuple[Any, ...]:
    own = vars(layer)
    return own.get("_disable_adapters"), list(layer.active_adapters), dict(own.get("scaling", {}))


def _checksum(tensor: torch.Tensor) -> torch.Tensor:
    """The wrapping sum of its bits sees the least change. That of its values sees a doubling, which the bits hide."""
    bits = checksum(tensor.data)
    return bits + tensor.data.sum().float().view(torch.int32) if tensor.is_floating_point() else bits
