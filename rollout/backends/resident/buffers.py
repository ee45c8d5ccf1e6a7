"""What a step reads, as named views of one tensor on the device, so that a burst's plan is sent in one copy."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from rollout.backends.resident.segments import COLUMNS, Tiling


class StepInputs(NamedTuple):
    """The inputs of a step. The first seven have an entry for each query: a row's last token, or one of its drafts."""

    seeds: Any  # int64
    tokens: Any
    positions: Any  # -1 for a finished row, and for padding
    last: Any  # the last position that the row may feed in
    tables: Any
    slots: Any
    shifts: Any
    partials: Any
    segments: Any
    pages: Any


def padded(queries: int) -> int:
    """Rounds a number of queries up to a CUDA graph's batch size.

    Matrix products cost nearly the same within a band.
    """
    # There is none of 96, whose products would take the tiles of 128.
    band = 16 if queries <= 32 else 32 if 128 < queries <= 256 else 64
    return -(-queries // band) * band


def upload(values: np.ndarray, device: torch.device) -> torch.Tensor:
    """Copies an array to the device as int32, without waiting for the device."""
    tensor = torch.from_numpy(values.astype(np.int32, order="C"))
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor


def parts_of(buffer: torch.Tensor, layout: list[int]) -> tuple[torch.Tensor, ...]:
    """Returns a view of each size in `layout`, and one of the rest."""
    return buffer.tensor_split(np.cumsum(layout).tolist())


def load_parts(buffer: torch.Tensor, layout: list[int], parts: Sequence[np.ndarray], positions: np.ndarray) -> None:
    """Writes what `parts_of` reads, in one copy. It pads with 0, but with -1 the part that is `positions`."""
    *fixed, rest = parts
    rooms = [np.zeros(entries, np.int32) for entries in layout]
    for room, part in zip(rooms, fixed, strict=True):
        room[: part.size], room[part.size :] = part.ravel(), -(part is positions)
    whole = np.concatenate([*rooms, rest], dtype=np.int32)
    buffer[: len(whole)].copy_(upload(whole, buffer.device))


class StepBuffer:
    def __init__(self, tiling: Tiling, max_size: int, max_pages: int, device: torch.device) -> None:
        self._tiling = tiling
        self._whole = torch.zeros(sum(self._layout(max_size)) + max_pages, dtype=torch.int32, device=device)

    def views(self, size: int) -> StepInputs:
        flat = StepInputs(*parts_of(self._whole, self._layout(size)))
        partials, segments = flat.partials.view(-1, 2), flat.segments.view(-1, COLUMNS)
        return flat._replace(seeds=flat.seeds.view(torch.long), partials=partials, segments=segments)

    def load(self, size: int, inputs: StepInputs) -> None:
        """Copies NumPy arrays to the device, padded to `size` queries."""
        parts = inputs._replace(seeds=inputs.seeds.view(np.int32))
        load_parts(self._whole, self._layout(size), parts, inputs.positions)

    def _layout(self, size: int) -> list[int]:
        """Returns the size of each field except `pages`, which takes the rest of the buffer."""
        segments = -(-self._tiling.capacity(size)[0] // 2) * 2  # even, so that every part starts on 16 bytes
        return [2 * size, *[size] * 6, 2 * size, COLUMNS * segments]
