"""Offloads a trainer's tensors to the host while the sampler has the device."""

from collections.abc import Iterable

import torch

_SLAB = 2 << 30  # torch rounds a pinned buffer up to a power of two, which would nearly double a model's weights
_ALIGNMENT = 512
_SMALL = 10 << 20  # below this, torch puts several tensors in one block


class HostOffload:
    def __init__(self) -> None:
        self._parked: list[tuple[torch.Tensor, torch.device]] = []

    @torch.inference_mode(False)  # a copy made in that mode could never be trained with
    def park(self, tensors: Iterable[torch.Tensor]) -> None:
        """Moves tensors to pinned host memory, which torch caches.

        Each keeps its identity, so optimizers and modules still hold it.
        """
        moving = list({id(tensor): tensor for tensor in tensors if tensor.is_cuda}.values())
        sizes = [-(-tensor.nbytes // _ALIGNMENT) * _ALIGNMENT for tensor in moving]
        slab, left = torch.empty(0, dtype=torch.uint8), sum(sizes)
        for tensor, size in zip(moving, sizes, strict=True):
            if len(slab) < size:
                slab = torch.empty(max(size, min(left, _SLAB)), dtype=torch.uint8, device="cpu", pin_memory=True)
            host = slab[: tensor.nbytes].view(tensor.dtype).view(tensor.shape).copy_(tensor.data)
            slab, left = slab[size:], left - size
            self._parked.append((tensor, tensor.device))
            tensor.data = host

    @torch.inference_mode(False)
    def restore(self) -> None:
        while self._parked:
            tensor, device = self._parked[-1]
            tensor.data = tensor.data.to(device, non_blocking=True)
            self._parked.pop()


def repack_small(tensors: Iterable[torch.Tensor], device: torch.device) -> None:
    """Reallocates small tensors. An adapter's would otherwise pin the blocks that they share with the offloaded base.

    Only their storage moves. A parameter that changed its device would lose DDP's hook, and no longer be averaged.
    """
    storages = {tensor.untyped_storage() for tensor in tensors if tensor.device == device}
    small = [storage for storage in storages if 0 < storage.nbytes() < _SMALL and storage.resizable()]
    copies = [torch.UntypedStorage(storage.nbytes(), device="cpu").copy_(storage) for storage in small]
    try:
        for storage in small:
            storage.resize_(0)
        torch.cuda.empty_cache()
    finally:
        for storage, copy in zip(small, copies, strict=True):
            storage.resize_(copy.nbytes())
            storage.copy_(copy)
