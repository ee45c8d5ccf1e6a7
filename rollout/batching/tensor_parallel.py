"""The tensor-parallel ranks that share one engine. All of them must give it the same requests."""

from typing import Any

import torch
import torch.distributed as dist

from rollout.config import Sampling
from rollout.prompts import EncodedRow


class TensorParallelGroup:
    def __init__(self, size: int) -> None:
        """Creates the groups. It is collective over all ranks."""
        rank, world = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
        if world % size:
            raise ValueError(f"`tensor_parallel_size` is {size}, which does not divide the {world} processes.")
        self.size = size
        self.index, self._place = divmod(rank, size)
        self._group = dist.new_subgroups(size, backend="gloo")[0] if size > 1 else None

    def pool(self, rows: list[EncodedRow] | ValueError, sampling: Sampling) -> tuple[list[EncodedRow], slice]:
        """Gathers the rows of the group's ranks, and returns them with this rank's slice.

        Bad input on one raises on all.
        """
        calls: list[Any] = [(rows, sampling)] * self.size
        if self._group:
            if torch.cuda.is_initialized():
                torch.cuda.synchronize()  # the engine's collectives have hung when racing those of training
            dist.all_gather_object(calls, (rows, sampling), group=self._group)
        if isinstance(rows, ValueError):
            raise rows
        for place, (theirs, their_sampling) in enumerate(calls):
            rank = self.index * self.size + place
            if isinstance(theirs, ValueError):
                raise ValueError(f"Rank {rank}, which shares this engine, had bad input. {theirs}")
            if their_sampling != sampling:
                raise ValueError(f"Rank {rank} shares this engine, so it must pass the same `sampling`.")
        start = sum(len(theirs) for theirs, _ in calls[: self._place])
        return [row for theirs, _ in calls for row in theirs], slice(start, start + len(rows))
