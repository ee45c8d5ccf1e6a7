"""An environment: find a secret number, with a tool that says whether a guess is too low or too high."""

import random
from typing import Any

from datasets import DatasetDict

from recipes.tasks.common import ask, split

NUMBERS, GUESSES = 30, 6  # halving the range each time needs five guesses at most


def load() -> DatasetDict:
    """Puts the secret in the data, so that the episodes of a group play the same game."""
    rng = random.Random(0)
    rows = [
        {"prompt": ask("Find my secret number with the tool."), "low": low, "secret": low + rng.randrange(NUMBERS)}
        for low in rng.sample(range(1, 900), 832)
    ]
    return split(rows, held_out=32)


class GuessingGame:
    def reset(self, low: Any, secret: Any, **_: Any) -> str:
        self._secret, self._guesses, self._is_found = int(secret), 0, False
        return f" It is from {low} to {int(low) + NUMBERS - 1}, and you have {GUESSES} guesses."

    def guess(self, number: int) -> str:
        """Guess the secret number.

        Args:
            number: Your guess.
        """
        if self._is_found or self._guesses == GUESSES:
            return "The game is over."
        self._guesses, self._is_found = self._guesses + 1, int(number) == self._secret
        return "Right!" if self._is_found else "Too low." if int(number) < self._secret else "Too high."

    def get_reward(self) -> float:
        """Gives 1 for finding the number, less a little for each wrong guess."""
        return 1 - 0.05 * (self._guesses - 1) if self._is_found else 0.0
