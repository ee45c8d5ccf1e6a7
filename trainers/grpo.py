"""`GRPOConfig` and `GRPOTrainer`. Saved configs name this module, so they stay in it."""

import inspect
from dataclasses import dataclass
from typing import Any

import trl

from rollout.config import check_whole
from trainers.compat.token_loss import TokenLossFunc
from trainers.config import Arguments, option
from trainers.trainer import Trainer


@dataclass
class GRPOConfig(Arguments, trl.GRPOConfig):
    """TRL's arguments, each with its meaning, and ours."""

    _VALID_DICT_FIELDS = [*trl.GRPOConfig._VALID_DICT_FIELDS, "engine_kwargs"]  # noqa: RUF012

    dynamic_sampling: int = option(0, "The most extra rounds in which to replace groups whose rewards are all equal.")
    request_importance_ratio: bool = option(
        False, "Apply the importance ratio without `use_vllm=True`. Setting any of the ratio's fields sets this."
    )
    tool_workers: int = option(
        0, "Threads for synchronous tools and resets. With 0 they run on the trainer's, in turn."
    )
    stream_rewards: bool = option(False, "Call the reward functions on each group as it ends, not on the whole batch.")
    max_staleness: int = option(
        0, "For how many optimizer steps an unfinished group may be carried over. 0 is on-policy."
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        rounds = self.dynamic_sampling
        if rounds is True or not isinstance(rounds, int) or rounds < 0:
            raise ValueError(f"`dynamic_sampling` must be a number of extra rounds, such as 4, or 0; not {rounds!r}.")
        check_whole("tool_workers", self.tool_workers, 0)


class GRPOTrainer(Trainer, trl.GRPOTrainer):
    """TRL's trainer, with the same arguments. It also takes a plain `trl.GRPOConfig`.

    `token_loss_func` takes a `TokenLossInputs`, and returns a loss for each token in place of TRL's.
    """

    config_class = GRPOConfig

    def __init__(self, *args: Any, token_loss_func: TokenLossFunc | None = None, **kwargs: Any) -> None:
        if token_loss_func is not None:  # a subclass may have it as a method
            self.token_loss_func = token_loss_func
        super().__init__(*args, **kwargs)


_TRLS = inspect.signature(trl.GRPOTrainer.__init__)
_OURS = inspect.signature(GRPOTrainer.__init__).parameters["token_loss_func"]
GRPOTrainer.__init__.__signature__ = _TRLS.replace(parameters=[*_TRLS.parameters.values(), _OURS])  # type: ignore[attr-defined]
