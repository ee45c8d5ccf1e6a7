"""Noticing that the policy's weights have changed under a decoder that reads them."""

from collections.abc import Iterator
from contextlib import contextmanager

from rollout.backends.resident.weights import Weights
from rollout.errors import WeightsChanged
from rollout.model.modules import modules_of, parameters_of
from rollout.model.policy import Policy, is_a, watch_tensors


class WeightWatch:
    """Turning an adapter off is no change: open requests go on with the decoder's cast of it."""

    def __init__(self, policy: Policy, weights: Weights) -> None:
        self._weights = weights
        self._adapted = [module for module in modules_of(policy.module) if is_a(module, "LoraLayer")]
        self._merged = self._read_merged()
        self._is_unchanged = watch_tensors(parameters_of(policy.module))

    def is_rearranged(self) -> bool:
        """Whether a weight has moved, or an adapter has been merged into its base or taken out again."""
        return self._weights.has_moved() or self._read_merged() != self._merged

    def has_changed(self) -> bool:
        return self.is_rearranged() or not self._is_unchanged()

    @contextmanager
    def steady(self) -> Iterator[None]:
        """Raises `WeightsChanged` unless all that runs inside has read the weights as they were at the start."""
        pinned = self._weights.pinned()
        if self._weights.has_moved():
            raise WeightsChanged
        yield
        del pinned
        if self.has_changed():
            raise WeightsChanged

    def _read_merged(self) -> list[int]:
        return [len(layer.merged_adapters) for layer in self._adapted]
