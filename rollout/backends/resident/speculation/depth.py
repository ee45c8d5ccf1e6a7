"""Which drafter a burst uses, and how many tokens each row drafts, down to none.

It is worked out from counts and never from a clock, since the choice changes rounding and a seed must repeat a run.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np

from rollout.backends.resident.buffers import padded
from rollout.backends.resident.scheduler import PagedRow
from rollout.backends.resident.speculation.text import MAX_QUERIES, MAX_WIDTH

_WIDTHS = 2, 3, 4, 6, MAX_WIDTH  # a row's queries in a step: its last token, and the drafts. Each has its own graphs.
# Fitted to steps on an H200, of models from 4 layers to 7B.
_BYTES_A_SECOND, _LAYER_SECONDS, _DRAFTING_SECONDS = 4e12, 30e-6, 150e-6
_FREE_QUERIES, _QUERY_COST = 32, 0.0035  # each further query adds this share of reading the weights
_HEAD_SECONDS = 60e-6  # for each draft, beside reading the head. It is a guess from the number of its kernels.
# While a drafter is not in use, a short trial comes after so many steps, and then after twice as many each time.
_FIRST_WAIT, _LONGEST_WAIT = 16, 256
_TRIAL_DRAFTS, _TRIAL_STEPS = 64, 8


class StepCost(NamedTuple):
    layers: int
    weight_bytes: int
    key_bytes: int  # of one token's KV
    expert_bytes: int = 0  # beside `weight_bytes`. A step reads only those that a query chooses, so a draft adds some.
    expert_share: float = 0.0  # of them, for one query

    def seconds(self, queries: int, keys: float, drafts: bool) -> float:
        weights = self.weight_bytes * (1 + _QUERY_COST * max(0, padded(queries) - _FREE_QUERIES))
        weights += self.expert_bytes * (1 - (1 - self.expert_share) ** queries)
        reading = (weights + keys * self.key_bytes) / _BYTES_A_SECOND
        return reading + self.layers * _LAYER_SECONDS + drafts * _DRAFTING_SECONDS


class Drafts(NamedTuple):
    drafter: Literal["ngrams", "head"] | None
    width: int


NO_DRAFTS = Drafts(None, 1)


@dataclass
class _Record:
    """How a drafter has done lately."""

    hits: float = 0.0
    tries: float = 0.0
    wait: int = _FIRST_WAIT
    steps_to_trial: int = 0


class Speculation:
    def __init__(self, setting: bool | str, cost: StepCost, shared_queries: int) -> None:
        """`shared_queries` is the most queries that can share one read of a prefix."""
        self._insists = setting is True
        self._cost = cost
        self._shared = shared_queries
        self._widths = [width for width in _WIDTHS if width <= shared_queries and setting]
        self._head_seconds: float | None = None
        self._takes_only_head = False
        self.reset()

    def reset(self) -> None:
        self.drafts = NO_DRAFTS
        self.step_seconds = 0.0
        """An estimate, for the chosen drafts. It is 0 where the rows allow none."""
        self._records: dict[Any, _Record] = {"head": _Record(), "ngrams": _Record()}

    def offer_head(self, weight_bytes: int, insists: bool) -> None:
        self._head_seconds, self._takes_only_head = _HEAD_SECONDS + weight_bytes / _BYTES_A_SECOND, insists

    def choose(self, rows: Sequence[PagedRow], common: np.ndarray, steps: int) -> int:
        """Sets `drafts` for the next burst, and returns how many steps the burst should take."""
        widths = [width for width in self._widths if width * len(rows) <= MAX_QUERIES]
        self.drafts, self.step_seconds = NO_DRAFTS, 0.0
        # A penalty or a constraint would have to know the drafts before each draw.
        if not widths or rows[0].job.sampling.repetition_penalty != 1 or any(row.matcher for row in rows):
            return steps
        shared = common.sum()
        own = sum(len(row.tokens) for row in rows) - shared

        def seconds(drafts: Drafts) -> float:
            drafter, width = drafts
            step = self._cost.seconds(width * len(rows), own + shared / (self._shared // width), width > 1)
            return step + (width - 1) * (self._head_seconds or 0) * (drafter == "head")

        def speed(drafts: Drafts) -> float:
            return self._gain(drafts) / seconds(drafts)

        drafters: list[Any] = ["head"] if self._takes_only_head else ["head", "ngrams"]
        drafters = drafters if self._head_seconds else ["ngrams"]
        options = [Drafts(drafter, width) for drafter in drafters for width in widths]
        self.drafts = max(options if self._insists or self._takes_only_head else [NO_DRAFTS, *options], key=speed)
        steps = self._try_another(drafters, len(rows)) or steps
        for drafter in drafters:
            self._records[drafter].steps_to_trial -= steps * (drafter != self.drafts.drafter)
        self.step_seconds = seconds(self.drafts)
        return steps

    def steps_for(self, tokens: int) -> int:
        """Returns the steps that a row is expected to need for so many tokens, with the chosen drafts."""
        return math.ceil(tokens / self._gain(self.drafts))

    def observe(self, kept: np.ndarray) -> None:
        """Updates the acceptance rate from a burst's `kept`, `[rows, steps, width]`.

        A draft counts as tried only if those before it were right.
        """
        for drafter, record in self._records.items():
            if self.drafts.drafter in (drafter, None):
                record.hits = record.hits / 2 + kept[..., 1:].sum()
                record.tries = record.tries / 2 + kept[..., :-1].sum()

    def _gain(self, drafts: Drafts) -> float:
        """Returns the tokens that a row is expected to draw in a step."""
        record = self._records.get(drafts.drafter, _Record())
        return sum((record.hits / max(record.tries, 1)) ** count for count in range(drafts.width))

    def _try_another(self, drafters: list[Any], rows: int) -> int:
        """Turns the burst into a trial if one is due. Returns its steps, or else 0."""
        if chosen := self._records.get(self.drafts.drafter):
            chosen.wait = chosen.steps_to_trial = _FIRST_WAIT
        if self.drafts.drafter == "head":  # it reads the n-grams too, so they will seldom do better alone
            self._records["ngrams"].wait = _LONGEST_WAIT
        for drafter in drafters:
            if (record := self._records[drafter]).steps_to_trial <= 0:
                self.drafts = Drafts(drafter, 2)
                record.steps_to_trial, record.wait = record.wait, min(2 * record.wait, _LONGEST_WAIT)
                return min(_TRIAL_STEPS, -(-_TRIAL_DRAFTS // rows))
        return 0
