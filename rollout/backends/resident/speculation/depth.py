"""How many tokens each row drafts in a burst, down to none.

It is worked out from counts and never from a clock, since the choice changes rounding and a seed must repeat a run.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from rollout.backends.resident.buffers import padded
from rollout.backends.resident.scheduler import PagedRow
from rollout.backends.resident.speculation.drafter import MAX_QUERIES, MAX_WIDTH

_WIDTHS = 2, 3, 4, 6, MAX_WIDTH  # a row's queries in a step: its last token, and the drafts. Each has its own graphs.
# Fitted to steps on an H200, of models from 4 layers to 7B.
_BYTES_A_SECOND, _LAYER_SECONDS, _DRAFTING_SECONDS = 4e12, 30e-6, 150e-6
_FREE_QUERIES, _QUERY_COST = 32, 0.0035  # each further query adds this share of reading the weights
# While drafts do not pay, a short trial comes after so many steps, and then after twice as many each time.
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


class Speculation:
    def __init__(self, setting: bool | str, cost: StepCost, shared_queries: int) -> None:
        """`shared_queries` is the most queries that can share one read of a prefix."""
        self._insists = setting is True
        self._cost = cost
        self._shared = shared_queries
        self._widths = [width for width in _WIDTHS if width <= shared_queries and setting]
        self.reset()

    def reset(self) -> None:
        self.width, self._hits, self._tries = 1, 0.0, 0.0
        self._wait, self._steps_to_trial = _FIRST_WAIT, 0

    def choose(self, rows: Sequence[PagedRow], common: np.ndarray, steps: int) -> int:
        """Sets `width` for the next burst, and returns how many steps the burst should take."""
        widths, self.width = [width for width in self._widths if width * len(rows) <= MAX_QUERIES], 1
        # A penalty or a constraint would have to know the drafts before each draw.
        if not widths or rows[0].job.sampling.repetition_penalty != 1 or any(row.matcher for row in rows):
            return steps
        shared = common.sum()
        own = sum(len(row.tokens) for row in rows) - shared

        def speed(width: int) -> float:
            seconds = self._cost.seconds(width * len(rows), own + shared / (self._shared // width), width > 1)
            return self._gain(width) / seconds

        self.width = max(widths if self._insists else [1, *widths], key=speed)
        if self.width > 1:
            self._wait = self._steps_to_trial = _FIRST_WAIT
        elif self._steps_to_trial <= 0:
            self.width, self._steps_to_trial, self._wait = 2, self._wait, min(2 * self._wait, _LONGEST_WAIT)
            return min(_TRIAL_STEPS, -(-_TRIAL_DRAFTS // len(rows)))
        else:
            self._steps_to_trial -= steps
        return steps

    def steps_for(self, tokens: int) -> int:
        """Returns the steps that a row is expected to need for so many tokens, at the chosen width."""
        return math.ceil(tokens / self._gain(self.width))

    def observe(self, kept: np.ndarray) -> None:
        """Updates the acceptance rate from a burst's `kept`, `[rows, steps, width]`.

        A draft counts as tried only if those before it were right.
        """
        self._hits = self._hits / 2 + kept[..., 1:].sum()
        self._tries = self._tries / 2 + kept[..., :-1].sum()

    def _gain(self, width: int) -> float:
        """Returns the tokens that a row is expected to draw in a step."""
        return sum((self._hits / max(self._tries, 1)) ** drafts for drafts in range(width))
