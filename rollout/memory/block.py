"""A block of device memory that can be given back between rollouts, and keeps its address for the CUDA graphs."""

import math
import threading
import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from rollout.memory import sizes

_ALIGNMENT = 256
Piece = tuple[tuple[int, ...], torch.dtype]  # the shape and type of a tensor
capturing = threading.RLock()
"""Held while a CUDA graph is captured, which a wait for the whole device in another thread would end."""


def size_of(pieces: Sequence[Piece]) -> int:
    return sum(-(-math.prod(shape) * dtype.itemsize // _ALIGNMENT) * _ALIGNMENT for shape, dtype in pieces)


def cut(memory: Tensor, pieces: Sequence[Piece]) -> list[Tensor]:
    """Returns a view of `memory`, which is flat bytes, for each piece."""
    rooms = memory[: size_of(pieces)].split([size_of([piece]) for piece in pieces])
    return [
        room[: math.prod(shape) * dtype.itemsize].view(dtype).view(shape)
        for room, (shape, dtype) in zip(rooms, pieces, strict=True)
    ]


class Block:
    def __init__(self, size: int, device: torch.device, can_sleep: bool) -> None:
        """It starts awake. One that need not sleep comes from torch's allocator."""
        self._range = _AddressRange(size, device) if can_sleep and device.type == "cuda" else None
        if self._range:
            self._range.map()
            self.bytes = torch.as_tensor(self._range, device=device)[:size]
        else:
            self.bytes = torch.empty(size, dtype=torch.uint8, device=device)

    def sleep(self) -> None:
        """Until `wake`, nothing may read or write it. Its contents are lost."""
        if self._range:
            self._range.unmap()
        else:  # so that a CPU shows a stale read too, as NaN
            self.bytes.fill_(255)

    def wake(self, budget: int = 0) -> None:
        """It empties torch's cache, unless both fit in `budget`. Filling that again slows the next update."""
        if self._range:
            self._range.map(budget)

    def free(self) -> None:
        """Gives the memory back for good, even if views of it are still held."""
        if self._range:
            self._range.unmap()
        elif self.bytes.is_cuda:
            self.bytes.untyped_storage().resize_(0)


class _AddressRange:
    """Addresses from the CUDA driver, with or without memory behind them. They go with the last tensor over them."""

    def __init__(self, size: int, device: torch.device) -> None:
        from cuda.bindings import driver  # which comes with torch's CUDA builds

        self._device, self._kind, self._access = device, driver.CUmemAllocationProp(), driver.CUmemAccessDesc()
        self._kind.type = driver.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
        self._access.flags = driver.CUmemAccess_flags.CU_MEM_ACCESS_FLAGS_PROT_READWRITE
        for location in (self._kind.location, self._access.location):
            location.type, location.id = driver.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE, device.index
        least = driver.CUmemAllocationGranularity_flags.CU_MEM_ALLOC_GRANULARITY_MINIMUM
        unit = _call(device, "cuMemGetAllocationGranularity", self._kind, least)
        self._size = -(-size // unit) * unit
        self._start = int(_call(device, "cuMemAddressReserve", self._size, 0, 0, 0))
        layout = {"shape": (self._size,), "typestr": "|u1", "data": (self._start, False), "version": 2}
        self.__cuda_array_interface__ = layout
        weakref.finalize(self, _free, device, self._start, self._size).atexit = False

    def map(self, budget: int = 0) -> None:
        device, start, size = self._device, self._start, self._size
        if start in sizes.mapped:
            return
        if not sizes.fits_beside_cache(size, device, budget):  # the driver cannot take what torch has cached
            with capturing:
                torch.cuda.empty_cache()
        handle = _call(device, "cuMemCreate", size, self._kind, 0)
        try:
            _call(device, "cuMemMap", start, size, 0, handle, 0)
        finally:
            _call(device, "cuMemRelease", handle)  # the mapping holds the memory from here on
        sizes.mapped[start] = size
        _call(device, "cuMemSetAccess", start, size, [self._access], 1)

    def unmap(self) -> None:
        _unmap(self._device, self._start)


def _unmap(device: torch.device, start: int) -> None:
    if start in sizes.mapped:
        with capturing:
            torch.cuda.synchronize(device)  # the driver does not wait for kernels that still use it
        _call(device, "cuMemUnmap", start, sizes.mapped.pop(start))


def _free(device: torch.device, start: int, size: int) -> None:
    _unmap(device, start)
    _call(device, "cuMemAddressFree", start, size)


def _call(device: torch.device, name: str, *arguments: Any) -> Any:
    """Calls the driver, and returns its result if it has one."""
    from cuda.bindings import driver

    with torch.cuda.device(device):
        torch.cuda.mem_get_info()  # which gives a new thread its context
        status, *results = getattr(driver, name)(*arguments)
    if status == driver.CUresult.CUDA_ERROR_OUT_OF_MEMORY:
        raise torch.OutOfMemoryError(
            f"The GPU has {sizes.gib(sizes.free_bytes(device))} free, too little for the sampler's KV cache and "
            "weights. If something else has taken memory since the plan was made, lower `memory_budget` by that much."
        )
    if status != driver.CUresult.CUDA_SUCCESS:
        raise RuntimeError(f"CUDA's {name} failed with {status.name}.")
    return results[0] if results else None
