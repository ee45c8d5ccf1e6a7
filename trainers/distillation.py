"""`DistillationConfig` and `DistillationTrainer`. Saved configs name this module, so they stay in it."""

from dataclasses import dataclass
from functools import wraps
from typing import Any

import trl

from trainers.config import SamplerArguments
from trainers.trainer import Trainer


@dataclass
class DistillationConfig(SamplerArguments, trl.DistillationConfig):
    """TRL's arguments, each with its meaning, and ours."""

    _VALID_DICT_FIELDS = [*trl.DistillationConfig._VALID_DICT_FIELDS, "engine_kwargs"]  # noqa: RUF012


class DistillationTrainer(Trainer, trl.DistillationTrainer):
    """TRL's trainer, with the same arguments. It also takes a plain `trl.DistillationConfig`."""

    config_class = DistillationConfig

    @wraps(trl.DistillationTrainer.__init__, assigned=())  # type: ignore[misc]
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
