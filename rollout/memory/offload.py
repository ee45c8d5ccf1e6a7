"""Parking a trainer's tensors on the host while the engine has the device."""

from collections.abc import Iterable

import torch


class HostOffload:
    def __init__(self) -> None:
        self._parked: list[tuple[torch.Tensor, torch.device]] = []

    @torch.inference_mode(False)  # a copy made in that mode could never be trained with
    def park(self, tensors: Iterable[torch.Tensor]) -> None:
        """Each keeps its identity, so optimizers and modules still hold it. Torch caches the pinned buffers."""
        for tensor in tensors:
            if tensor.is_cuda:
                host = torch.empty_like(tensor.data, device="cpu", pin_memory=True).copy_(tensor.data)
                self._parked.append((tensor, tensor.device))
                tensor.data = host

    @torch.inference_mode(False)
    def restore(self) -> None:
        while self._parked:
            tensor, device = self._parked[-1]
            tensor.data = tensor.data.to(device, non_blocking=True)
            self._parked.pop()
