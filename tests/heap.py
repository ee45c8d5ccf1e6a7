"""Each training run and engine start collects garbage. Walking the imported libraries is most of a tiny test's time."""

import gc
from contextlib import contextmanager
from unittest import mock

FREEZING = {"freeze": gc.freeze, "unfreeze": gc.unfreeze}


@contextmanager
def collecting_only_new_objects():
    """Nothing inside can freeze or thaw the heap. A test of what is freed needs the `real_freezing` fixture."""
    gc.collect()
    gc.freeze()
    try:
        with mock.patch.multiple(gc, freeze=lambda: None, unfreeze=lambda: None):
            yield
    finally:
        gc.unfreeze()
