"""`GRPOConfig` and `GRPOTrainer`."""

from dataclasses import dataclass

import trl

from trainers.arguments import RolloutArguments
from trainers.mixin import SamplerMixin
from trainers.timing import TimingMixin
from trainers.update import UpdateArguments, UpdateMixin


@dataclass
class GRPOConfig(UpdateArguments, RolloutArguments, trl.GRPOConfig):
    """TRL's arguments, each with its meaning, and those of the other bases."""

    _VALID_DICT_FIELDS = [*trl.GRPOConfig._VALID_DICT_FIELDS, "engine_kwargs"]  # noqa: RUF012


class GRPOTrainer(UpdateMixin, TimingMixin, SamplerMixin, trl.GRPOTrainer):
    """TRL's trainer, with the same arguments. It also takes a plain `trl.GRPOConfig`."""

    _config_class = GRPOConfig
