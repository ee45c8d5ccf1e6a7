"""What the mixins share."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

# TRL's trainer to a type checker, and nothing at run time, so that the mixins suit RLOO too.
if TYPE_CHECKING:
    from trl import GRPOTrainer as MixinBase
else:
    MixinBase = object

__all__ = ["MixinBase", "closing_on_error"]


@contextmanager
def closing_on_error(trainer: Any) -> Iterator[None]:
    """For a constructor that goes on after the sampler is built. Its traceback would keep the engine alive."""
    try:
        yield
    except BaseException:
        if trainer.sampler:
            trainer.sampler.close()
        raise
