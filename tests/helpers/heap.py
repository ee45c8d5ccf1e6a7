"""Each training run and engine start collects garbage. Walking the imported libraries is most of a tiny test's time."""

import gc
from contextlib import contextmanager
from unittest import mock

FREEZING = {"freeze": gc.freeze, "unfreeze": gc.unfreeze}


def freeze_survivors():
    gc.collect()
    gc.freeze()


@contextmanager
def collecting_only_new_objects(thaw=False):
    """Nothing inside can freeze or thaw the heap. A test of what is freed needs the `real_freezing` fixture."""
    freeze_survivors()
    try:
        with mock.patch.multiple(gc, freeze=lambda: None, unfreeze=lambda: None):
            yield
    finally:
        if thaw:  # the next collection is slow, but on a GPU what stays frozen would keep its memory
            gc.unfreeze()


class Survivors:
    """Freezes what a module's tests leave, such as the compiler's caches, which each training step would walk again."""

    has_frozen = False

    def freeze_if_many(self):
        if len(gc.get_objects()) > 100_000:
            gc.collect()
            FREEZING["freeze"]()
            self.has_frozen = True

    def release(self):
        if self.has_frozen:  # the module's engines are among them
            FREEZING["unfreeze"]()


def collect_seldom():
    """Imports, the compiler and Triton's interpreter make millions of small objects."""
    gc.set_threshold(50_000)
