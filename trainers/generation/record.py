"""`Rollout`: all that belongs to one round of sampling, from its rows to the draws that answer them."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from rollout import Completion, Constraint
from rollout.completion import Stats
from rollout.model.check import Draw
from trainers.generation.rewards import StreamedRewards


class Finished(NamedTuple):
    """A batch that was sampled before TRL asked for it, partly by older weights."""

    draws: list[Draw]
    stats: Stats
    checkable: list[Draw]
    """What the latest weights drew, for this batch or later ones. The policy is checked against these instead."""


@dataclass
class Rollout:
    # What is asked for.
    constraints: list[Constraint | None] = field(default_factory=list)
    """By row, as the dataset's columns do not reach the backend's `generate`."""
    finished: Finished | None = None
    """Under `max_staleness`, the completions that take the place of new ones."""
    rewards: StreamedRewards | None = None
    on_row_end: Callable[[int, Completion], None] | None = None
    """Set while a row can be rewarded as soon as its only turn has ended."""
    episode_tokens: int = 0
    """Where tool turns are taken in lockstep, the most tokens for all of a row's turns together."""

    # What came of it.
    has_begun: bool = False
    calls: list[tuple[list[Draw], Stats]] = field(default_factory=list)
    """Every call of the sampler, also those of a tool or a reward function."""
    turns: list[list[Completion]] = field(default_factory=list)
    """By row. Empty where turns are taken in lockstep, as TRL does not name their rows."""
    probes: list[Draw] = field(default_factory=list)
    """Plain draws, which are checked in place of those that the policy cannot replay."""

    @property
    def draws(self) -> list[Draw]:
        return [draw for draws, _ in self.calls for draw in draws]
