"""`GRPOConfig` and `GRPOTrainer`."""

from dataclasses import dataclass

import trl

from trainers.arguments import RolloutArguments
from trainers.dynamic import DynamicSamplingArguments, DynamicSamplingMixin
from trainers.mixin import SamplerMixin
from trainers.overlong import OverlongArguments, OverlongMixin
from trainers.sharing import SharingArguments, SharingMixin
from trainers.timing import TimingMixin
from trainers.update import UpdateMixin


@dataclass
class GRPOConfig(DynamicSamplingArguments, SharingArguments, OverlongArguments, RolloutArguments, trl.GRPOConfig):
    """TRL's arguments, each with its meaning, and those of the other bases."""

    _VALID_DICT_FIELDS = [*trl.GRPOConfig._VALID_DICT_FIELDS, "engine_kwargs"]  # noqa: RUF012


class GRPOTrainer(
    UpdateMixin, DynamicSamplingMixin, SharingMixin, TimingMixin, OverlongMixin, SamplerMixin, trl.GRPOTrainer
):
    """TRL's trainer, with the same arguments. It also takes a plain `trl.GRPOConfig`."""

    _config_class = GRPOConfig
