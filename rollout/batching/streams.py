"""The random streams of a sampler's calls. Each call gets a number, from which its rows' seeds follow."""

from collections.abc import Mapping

from rollout.config import check_whole

_STATE_FORMAT = 1
_FIRST_SIDE_CALL = 1 << 62


class RandomStreams:
    def __init__(self, seed: int) -> None:
        self.seed, self._calls = seed, 0
        self.side_calls = 0
        self.is_aside = False
        """While this is set, calls are counted apart, so that evaluation and callbacks do not change training."""

    @property
    def next(self) -> int:
        return _FIRST_SIDE_CALL + self.side_calls if self.is_aside else self._calls

    def take(self) -> int:
        """Returns the number of the next call, and moves on."""
        number = self.next
        if self.is_aside:
            self.side_calls += 1
        else:
            self._calls += 1
        return number

    def state_dict(self) -> dict[str, int]:
        return {"format": _STATE_FORMAT, "seed": self.seed, "calls": self._calls}

    def load_state_dict(self, state: Mapping[str, int]) -> None:
        if not isinstance(state, Mapping) or state.get("format") != _STATE_FORMAT:
            raise ValueError(f"This is not sampler state of format {_STATE_FORMAT}, the one this release reads.")
        counts = {"side_calls": 0, **state}
        for key in ("seed", "calls", "side_calls"):
            check_whole(key, counts.get(key), 0)
        self.seed, self._calls, self.side_calls = counts["seed"], counts["calls"], counts["side_calls"]
