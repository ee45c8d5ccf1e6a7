"""Noticing that the policy's weights have changed under a decoder that reads them."""

from collections.abc import Iterator
from contextlib import contextmanager

from torch.nn import Parameter

from rollout.backends.resident.weights import Weights
from rollout.errors import WeightsChanged
from rollout.model.modules import modules_of
from rollout.model.policy import Policy, is_a, watch_tensors


class WeightWatch:
    """Turning an adapter off is no change: open requests go on with the decoder's cast of it."""

    def __init__(self, policy: Policy, weights: Weights) -> None:
        self._weights = weights
        modules = modules_of(policy.module)
        self._adapted = [module for module in modules if is_a(module, "LoraLayer")]
        self._merged = self._read_merged()
        self._held = [(module._parameters, *pair) for module in modules for pair in module._parameters.items()]
        self._is_unchanged = watch_tensors([parameter for *_, parameter in self._held if parameter is not None])

    def is_rearranged(self) -> bool:
        """Whether a weight has moved or been replaced, or an adapter has been merged or taken out again."""
        # A packed pass puts casts in the weights' places for a while, but those are no parameters.
        others = (holder.get(name) for holder, name, parameter in self._held if holder.get(name) is not parameter)
        is_replaced = any(isinstance(other, Parameter) for other in others)
        return is_replaced or self._weights.has_moved() or self._read_merged() != self._merged

    def has_changed(self) -> bool:
        return self.is_rearranged() or not self._is_unchanged()

    @contextmanager
    def steady(self) -> Iterator[None]:
        """Raises `WeightsChanged` unless all that runs inside has read the weights as they were at the start."""
        pinned = self._weights.pinned()
        if self._weights.has_moved():
            raise WeightsChanged
        yield
        has_changed = self.has_changed()  # which ends by waiting for the device
        del pinned
        if has_changed:
            raise WeightsChanged

    def _read_merged(self) -> list[int]:
        return [len(layer.merged_adapters) for layer in self._adapted]
