"""How much of the decoder's time goes into teaching the head: more while that still makes its drafts better.

As in `depth.py`, the seconds are estimates from counts, so that a seed repeats a run.
"""

import numpy as np

# An estimate: twice the lessons save 3% of the steps of a head that is right half the time, and none if it never is.
_LEAST_SHARE, _SHARE_IF_ALWAYS_RIGHT = 0.005, 0.07
_FIRST_STAGE = 8192  # tokens, which are taught whatever they cost. Each later stage is as long as all before it.
# Guesses, for an H200: making a burst's examples, and a step of the optimizer, which grows with the head and the batch.
_TEACH_SECONDS, _STEP_SECONDS, _SECONDS_A_WEIGHT = 1e-3, 2e-3, 5e-11
_CHAIN_SECONDS, _CHAIN_SECONDS_A_WEIGHT = 2e-7, 3e-14


class Pace:
    def __init__(self, weights: int) -> None:
        self._step_seconds = _STEP_SECONDS + _SECONDS_A_WEIGHT * weights
        self._chain_seconds = _CHAIN_SECONDS + _CHAIN_SECONDS_A_WEIGHT * weights
        self.share, self._credit = _SHARE_IF_ALWAYS_RIGHT / 2, 0.0
        self._tokens, self._stage_end = 0, _FIRST_STAGE
        self._hits, self._tries, self._rates = 0, 0, [0.0, 0.0]

    def observe(self, kept: np.ndarray) -> None:
        """Takes a burst in which the head drafted, as `Speculation.observe` does."""
        self._hits += int(kept[..., 1:].sum())
        self._tries += int(kept[..., :-1].sum())

    def affords(self, tokens: int, steps: float, batch: int, burst_seconds: float) -> bool:
        """Returns whether to teach the tokens of this burst, which take so many steps of the optimizer."""
        cost = _TEACH_SECONDS + steps * (self._step_seconds + batch * self._chain_seconds)
        if self._tokens >= _FIRST_STAGE:
            # It pays afterwards. Saving up would let the short bursts at a rollout's end take all the credit.
            self._credit = min(self._credit, 0) + self.share * burst_seconds
            if self._credit < 0:
                return False
            self._credit -= cost
        self._tokens += tokens
        if self._tokens >= self._stage_end:
            self._end_stage()
        return True

    def _end_stage(self) -> None:
        """A stage's rate depends on its prompts too, so it is compared with that of two stages before."""
        if self._tries:
            rate = self._hits / self._tries
            most = _SHARE_IF_ALWAYS_RIGHT * rate
            share = most if rate > self._rates[-2] else min(most, self.share / 2)
            self.share, self._rates = max(share, _LEAST_SHARE), [self._rates[-1], rate]
        self._hits, self._tries, self._stage_end = 0, 0, 2 * self._tokens
