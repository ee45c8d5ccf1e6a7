"""Makes the ranks agree: on what each has found, and on falling back only if none of them could start a decoder."""

from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from itertools import count
from typing import TypeVar

import torch.distributed as dist

from rollout.errors import ModelNotServed, RolloutError

WAIT_SECONDS = 120
_starts = count()
Value = TypeVar("Value")


def of_ranks(value: Value, is_collective: bool = True) -> list[Value]:
    """Returns each rank's `value`, in rank order. Unless it `is_collective`, it returns this rank's alone."""
    values = [value] * (dist.get_world_size() if is_collective and dist.is_initialized() else 1)
    if len(values) > 1:
        dist.all_gather_object(values, value)
    return values


@contextmanager
def failing_together() -> Iterator[None]:
    """Lets `ModelNotServed` through only if every rank raises it.

    The other ranks may be waiting inside one of vLLM's collectives, so a rank that fails asks through the store.
    """
    start = next(_starts)
    try:
        yield
    except ModelNotServed as error:
        if dist.is_initialized() and dist.get_world_size() > 1:
            keys = [f"volley/failed/{start}/{rank}" for rank in range(dist.get_world_size())]
            store = dist.distributed_c10d._get_default_store()
            store.set(keys[dist.get_rank()], "")
            try:
                store.wait(keys, timedelta(seconds=WAIT_SECONDS))
            except dist.DistStoreError:
                raise RolloutError(f"The engine failed on rank {dist.get_rank()}, but not on all. {error}") from error
        raise
