"""`GRPOConfig` and `GRPOTrainer`. Saved configs name this module, so they stay in it."""

import inspect
import threading
from dataclasses import dataclass
from typing import Any

import trl

from rollout.config import check_number, check_whole
from trainers.compat.token_loss import TokenLossFunc
from trainers.config import Arguments, option
from trainers.generation.agents import AgentFunc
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
    reward_timeout: float | None = option(
        None, "Seconds for one call of a reward function, or one episode of an agent."
    )
    reward_retries: int | None = option(
        None, "How often a reward or an agent that fails is tried again. Rows that still fail get no gradient."
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        rounds = self.dynamic_sampling
        if rounds is True or not isinstance(rounds, int) or rounds < 0:
            raise ValueError(f"`dynamic_sampling` must be a number of extra rounds, such as 4, or 0; not {rounds!r}.")
        check_whole("tool_workers", self.tool_workers, 0)
        if self.reward_timeout is not None:
            check_number("reward_timeout", self.reward_timeout, 0, threading.TIMEOUT_MAX, above_low=True)
        if self.reward_retries is not None:
            check_whole("reward_retries", self.reward_retries, 0)


class GRPOTrainer(Trainer, trl.GRPOTrainer):
    """TRL's trainer, with the same arguments. It also takes a plain `trl.GRPOConfig`.

    `token_loss_func` takes a `TokenLossInputs`, and returns a loss for each token in place of TRL's.
    `agent_func` is an `async def f(episode, **row)`, which plays one episode with an OpenAI client.
    """

    config_class = GRPOConfig

    def __init__(
        self,
        *args: Any,
        token_loss_func: TokenLossFunc | None = None,
        agent_func: AgentFunc | None = None,
        **kwargs: Any,
    ) -> None:
        if token_loss_func is not None:  # a subclass may have it as a method
            self.token_loss_func = token_loss_func
        if agent_func is not None:
            self.agent_func = agent_func
        super().__init__(*args, **kwargs)


_TRLS = inspect.signature(trl.GRPOTrainer.__init__)
_OURS = [one for one in inspect.signature(GRPOTrainer.__init__).parameters.values() if one.kind is one.KEYWORD_ONLY]
GRPOTrainer.__init__.__signature__ = _TRLS.replace(parameters=[*_TRLS.parameters.values(), *_OURS])  # type: ignore[attr-defined]
