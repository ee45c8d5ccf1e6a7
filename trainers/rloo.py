"""`RLOOConfig` and `RLOOTrainer`."""

from dataclasses import dataclass

import trl

from trainers.arguments import RolloutArguments
from trainers.mixin import SamplerMixin
from trainers.overlong import OverlongArguments, OverlongMixin
from trainers.sharing import SharingArguments
from trainers.timing import TimingMixin
from trainers.update import UpdateMixin


@dataclass
class RLOOConfig(SharingArguments, OverlongArguments, RolloutArguments, trl.RLOOConfig):
    """TRL's arguments, each with its meaning, and those of the other bases."""

    _VALID_DICT_FIELDS = [*trl.RLOOConfig._VALID_DICT_FIELDS, "engine_kwargs"]  # noqa: RUF012


class RLOOTrainer(UpdateMixin, TimingMixin, OverlongMixin, SamplerMixin, trl.RLOOTrainer):
    """TRL's trainer, with the same arguments. It also takes a plain `trl.RLOOConfig`."""

    _config_class = RLOOConfig
