"""`Rollout`: all that belongs to one round of sampling, from its rows to the draws that answer them."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from rollout import Completion, Constraint
from rollout.completion import Stats
from rollout.images import are_equal
from rollout.model.check import Draw
from trainers.compat.batches import Examples
from trainers.compat.phases import Generated
from trainers.generation.rewards import StreamedRewards
from trainers.generation.several_rows import EpisodeRows, as_rows
from trainers.metrics import summed_counts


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
    prompts: list[Any] = field(default_factory=list)
    """Those of the rows that have the `constraints`."""
    finished: Finished | None = None
    """Under `max_staleness`, the completions that take the place of new ones."""
    rewards: StreamedRewards | None = None
    inputs: Examples = field(default_factory=list)
    """The dataset's rows, whose columns an agent gets."""
    on_row_end: Callable[[int, Completion], None] | None = None
    """Set while a row can be rewarded as soon as its only turn has ended."""
    episode_tokens: int = 0
    """Where tool turns are taken in lockstep, the most tokens for all of a row's turns together."""

    # What came of it.
    has_begun: bool = False
    calls: list[tuple[list[Draw], Stats]] = field(default_factory=list)
    """Every call of the sampler, also those of a tool or a reward function."""
    decoding: list[tuple[float, float]] = field(default_factory=list)
    """When each call began and ended."""
    episodes: list[EpisodeRows] = field(default_factory=list)
    """Those of a `rollout_func`, if it has given any as a list of rows."""
    completions: list[Any] = field(default_factory=list)
    """What agents have said, which reward functions get in place of the decoded rows."""
    scores: Any = None
    """All ranks' rewards, as `[rows, reward functions]`."""
    turns: list[list[Completion]] = field(default_factory=list)
    """By row. Empty where turns are taken in lockstep, as TRL does not name their rows."""
    probes: list[Draw] = field(default_factory=list)
    """Plain draws, which are checked in place of those that the policy cannot replay."""

    @property
    def draws(self) -> list[Draw]:
        return [draw for draws, _ in self.calls for draw in draws]

    def rows_of(self, output: Any) -> Any:
        """Returns what TRL's generation has returned, with each episode of several rows as those rows."""
        return as_rows(self.episodes, Generated(*output)) if self.episodes else output

    def add_call(self, draws: list[Draw], stats: Stats) -> None:
        """Call it as the call ends."""
        now = time.perf_counter()
        self.calls.append((draws, stats))
        self.decoding.append((now - stats.seconds.get("decode", 0.0), now))

    def merge_calls(self, first: int, began: float, order: list[Completion]) -> None:
        """Makes one of the calls from `first` on, which have overlapped since the time `began`, and ended in any order.

        Their draws take the `order` of their completions.
        """
        places = {id(completion): place for place, completion in enumerate(order)}
        draws = [draw for some, _ in self.calls[first:] for draw in some]
        draws.sort(key=lambda draw: places.get(id(draw.completion), -1))
        busy, until = 0.0, began
        for start, end in sorted(self.decoding):
            busy += max(0, end - max(start, until))
            until = max(until, end)
        seconds = {"decode": busy, "tool_wait": time.perf_counter() - began - busy}
        if syncing := sum(stats.seconds.get("sync", 0.0) for _, stats in self.calls[first:]):
            seconds["sync"] = syncing
        counts: Any = summed_counts(stats for _, stats in self.calls[first:])
        memory = {place: size for _, stats in self.calls[first:] for place, size in stats.memory.items()}
        self.calls[first:] = [(draws, Stats(**counts, seconds=seconds, memory=memory))]

    def check_order(self, prompts: list[Any]) -> None:
        """Raises if the rows that are about to be sampled are not in the order of their constraints."""
        if not self.constraints:
            return
        changed = [now for now, first in zip(prompts, self.prompts, strict=False) if not are_equal(now, first)]
        if len(prompts) != len(self.prompts) or any(are_equal(now, first) for now in changed for first in self.prompts):
            raise ValueError(
                "A subclass has reordered, added or removed rows, so `constraint_column` would give them other rows' "
                "constraints. Change the rows before they reach our `_generate_and_score_completions`."
            )
