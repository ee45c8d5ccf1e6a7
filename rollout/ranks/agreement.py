"""Makes the ranks agree: they may fall back to running without an engine only if none of them could start one."""

from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from itertools import count

import torch.distributed as dist

from rollout.errors import ModelNotServed, RolloutError

WAIT_SECONDS = 120
_starts = count()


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
