"""The arguments of a trainer's constructor, which may be TRL's own or those of a user's subclass."""

from collections.abc import Callable
from typing import Any

from transformers import TrainingArguments

from trainers.compat.overrides import is_stock

# The same in all of TRL's trainers that take them.
_PLACES = {"model": 0, "reward_funcs": 1, "args": 2, "train_dataset": 3, "processing_class": 5}


class Arguments:
    def __init__(self, trainer: Any, init: Callable[..., None], args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """If they hold no config, one of the trainer's `config_class` is added, with TRL's name for its folder."""
        self.args, self.kwargs = list(args), dict(kwargs)
        self.config: Any = next((one for one in (*args, *kwargs.values()) if isinstance(one, TrainingArguments)), None)
        self._is_in_trls_order = is_stock(init) or (len(args) > 2 and args[2] is self.config)
        if self.config is None and (model := self["model"]) is not None and is_stock(init):  # a subclass makes its own
            name = model if isinstance(model, str) else model.config.name_or_path
            self["args"] = self.config = trainer.config_class(f"{name.split('/')[-1]}-{trainer._name}")

    def __getitem__(self, name: str) -> Any:
        return self.args[_PLACES[name]] if self._is_positional(name) else self.kwargs.get(name)

    def __setitem__(self, name: str, value: Any) -> None:
        if self._is_positional(name):
            self.args[_PLACES[name]] = value
        elif value is not self.kwargs.get(name):
            self.kwargs[name] = value

    def _is_positional(self, name: str) -> bool:
        return self._is_in_trls_order and len(self.args) > _PLACES[name]
