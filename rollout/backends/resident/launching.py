"""Keeping other threads out of the way while the decoder launches kernels.

Each launch lets go of the GIL, and getting it back from a busy thread takes up to 5 ms. A prefill is hundreds of
launches, so a few busy threads would leave the GPU idle for most of the time.
"""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

_not_launching, _one_at_a_time = threading.Event(), threading.Lock()
_not_launching.set()


@contextmanager
def launching() -> Iterator[None]:
    """For the decoder. It never waits."""
    _not_launching.clear()
    try:
        yield
    finally:
        _not_launching.set()


@contextmanager
def between_launches() -> Iterator[None]:
    """For a short piece of Python that many threads may want to run at once."""
    with _one_at_a_time:
        _not_launching.wait()
        yield
