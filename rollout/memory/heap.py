"""Keeping Python's garbage collector away from the million objects that the imported libraries hold.

Walking them stops every thread for half a second or more. A step with recomputed layers or with episodes sets that off
by itself, and vLLM asks for it at each sleep and wake.
"""

import gc
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

_SECONDS_BETWEEN_FULL_COLLECTIONS = 300
_frozen = threading.Lock()


def _period() -> int:
    """It goes by the wall clock, so that all ranks pause together."""
    return int(time.time() // _SECONDS_BETWEEN_FULL_COLLECTIONS)


_collected_in = _period()


@contextmanager
def heap_frozen() -> Iterator[None]:
    """Inside, only objects that are made inside are collected, at the latest as it ends. It may be nested.

    Freezing resets the counts that make Python collect by itself, so the caller's garbage is collected here. It does
    nothing while the collector is off, as it is in a user's own scheme and while a thread captures a CUDA graph.
    """
    global _collected_in
    if not gc.isenabled() or not _frozen.acquire(blocking=False):
        yield
        return
    thresholds = gc.get_threshold()
    try:
        before, _collected_in = _collected_in, _period()
        gc.collect(1 if before == _collected_in else 2)
        gc.freeze()
        gc.set_threshold(*thresholds[:2], 10 * thresholds[2])  # what is frozen no longer makes full collections rare
        yield
        if gc.isenabled():  # or the next freeze would keep this garbage, such as the sockets of episodes' clients
            gc.collect()
    finally:
        gc.set_threshold(*thresholds)
        gc.unfreeze()
        _frozen.release()


def collect_all() -> None:
    """For memory that is needed now. It ends any freeze."""
    gc.unfreeze()
    gc.collect()
