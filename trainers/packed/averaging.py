"""DDP averages gradients in the backward pass of the latest forward pass. This refuses any order that breaks that."""

from functools import partial

from torch import Tensor


class BackwardOrder:
    def __init__(self) -> None:
        self._made = self._gone_back = 0  # the number of the latest pass to have run forward, and backward

    def watch(self, *outputs: Tensor) -> None:
        """Call it with the outputs of each pass."""
        self._made += 1
        for output in outputs:
            output.register_hook(partial(self._note, self._made))

    def check_end(self) -> None:
        if 0 < self._gone_back < self._made:
            raise RuntimeError("Under DDP, call `backward` on the last pass too. It averages the gradients of all.")

    def _note(self, number: int, _: Tensor) -> None:
        if number != self._made:
            raise RuntimeError("Under DDP, call `backward` on each pass before you take the next.")
        self._gone_back = number
