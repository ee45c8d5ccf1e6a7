"""The GPU as the driver counts it, seen from outside the runs: filling it, and finding a run's peak."""

import math
import time

import torch

_GIB = 1 << 30
_PAGE = 2 << 20  # the driver hands out memory in these


class Card:
    """Without a GPU it has endless room, and measures nothing."""

    def __init__(self) -> None:
        self.exists = torch.cuda.is_available()
        self.name = torch.cuda.get_device_name() if self.exists else "CPU"
        self._ballast: torch.Tensor | None = None
        self._least_free = math.inf

    def free_gib(self) -> float:
        return torch.cuda.mem_get_info()[0] / _GIB if self.exists else math.inf

    def fill(self, leave_gib: float) -> None:
        """Takes all free memory but so much. A run's CUDA context comes out of what is left."""
        if self.exists:
            size = max(0, math.ceil((self.free_gib() - leave_gib) * _GIB / _PAGE)) * _PAGE
            self._ballast = torch.empty(size, dtype=torch.uint8, device="cuda")

    def empty(self) -> None:
        self._ballast = None
        torch.cuda.empty_cache()

    def start_watching(self) -> None:
        self._least_free = self.free_gib()

    def look(self) -> None:
        self._least_free = min(self._least_free, self.free_gib())

    def peak_gib(self) -> float:
        """Returns the most that the watched run held. Call it when its process has ended, with all others at rest.

        That is what is free now, less the least that was. A container may hide which process holds what.
        """
        before, free = -1.0, self.free_gib()
        while free > before:  # the driver may still be taking memory back
            time.sleep(0.5)
            before, free = free, self.free_gib()
        return free - self._least_free
