"""What the mixins derive from: TRL's trainer to a type checker, and nothing at run time, so that they suit RLOO too."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from trl import GRPOTrainer as MixinBase
else:
    MixinBase = object

__all__ = ["MixinBase"]
