"""`RLOOConfig` and `RLOOTrainer`. Saved configs name this module, so they stay in it."""

from dataclasses import dataclass
from functools import wraps
from typing import Any

import trl

from trainers.config import Arguments
from trainers.trainer import Trainer


@dataclass
class RLOOConfig(Arguments, trl.RLOOConfig):
    """TRL's arguments, each with its meaning, and ours."""

    _VALID_DICT_FIELDS = [*trl.RLOOConfig._VALID_DICT_FIELDS, "engine_kwargs"]  # noqa: RUF012


class RLOOTrainer(Trainer, trl.RLOOTrainer):
    """TRL's trainer, with the same arguments. It also takes a plain `trl.RLOOConfig`."""

    config_class = RLOOConfig

    @wraps(trl.RLOOTrainer.__init__, assigned=())  # type: ignore[misc]
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
