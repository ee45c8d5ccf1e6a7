"""An OpenEnv environment: find a secret number. `python examples/openenv_server.py` serves it on this machine."""

import re
from typing import Any

import uvicorn
from openenv.core.env_server import Action, Environment, Observation, State, create_fastapi_app

NUMBERS, GUESSES = 30, 5


class Guess(Action):
    text: str


class Hint(Observation):
    text: str


class Game(Environment):
    SUPPORTS_CONCURRENT_SESSIONS = True

    def reset(self, low: int = 1, secret: int = 1, **_: Any) -> Hint:
        self._secret, self._guesses = secret, 0
        return Hint(text=f"Guess my number from {low} to {low + NUMBERS - 1}. Reply with only a number.")

    def step(self, action: Guess, **_: Any) -> Hint:
        """The reward is 1 for the secret, and less the farther the guess is from it."""
        self._guesses += 1
        is_last = self._guesses == GUESSES
        if not (numbers := re.findall(r"\d{1,9}", action.text)):
            return Hint(text="That is no number.", reward=0.0, done=is_last)
        miss = int(numbers[-1]) - self._secret
        hint = "Too high." if miss > 0 else "Too low." if miss else "Right!"
        return Hint(text=hint, reward=1 / (1 + abs(miss)), done=is_last or not miss)

    @property
    def state(self) -> State:
        return State(step_count=self._guesses)


if __name__ == "__main__":
    app = create_fastapi_app(Game, Guess, Hint, max_concurrent_envs=256)
    uvicorn.run(app, host="127.0.0.1", port=8123, log_level="warning")
