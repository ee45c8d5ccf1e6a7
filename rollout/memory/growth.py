"""Noticing memory that creeps up over a run, before it ends the run."""

import logging

import torch

from rollout.memory.sizes import GIB, gib, held_bytes

logger = logging.getLogger(__name__)
_WARM_UP_CALLS = 10  # optimizer state, graphs and caches appear during these


class GrowthWatch:
    def __init__(self, device: torch.device, allowance: int = 2 * GIB) -> None:
        self._places = {"host": torch.device("cpu")} | ({"device": device} if device.type == "cuda" else {})
        self._allowance, self._calls = allowance, 0
        self._usual = dict.fromkeys(self._places, 0)

    def measure(self) -> dict[str, int]:
        """Returns the bytes held on host and device. Warns each time that they have grown by another `allowance`."""
        self._calls += 1
        held = {name: held_bytes(place) for name, place in self._places.items()}
        for name, size in held.items():
            if self._calls <= _WARM_UP_CALLS:
                self._usual[name] = max(self._usual[name], size)
            elif size > self._usual[name] + self._allowance:
                logger.warning(
                    "Memory on the %s has grown from %s to %s by rollout %d. Something may be leaking.",
                    name, gib(self._usual[name]), gib(size), self._calls,
                )  # fmt: skip
                self._usual[name] = size
        return held
