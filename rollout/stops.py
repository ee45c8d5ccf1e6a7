"""Where stop strings end a completion."""

from bisect import bisect_left
from collections.abc import Sequence
from typing import Any


class StopStrings:
    def __init__(self, tokenizer: Any, stops: Sequence[str]) -> None:
        self._tokenizer, self._stops = tokenizer, stops
        # A token holds at least one byte. The extra ones absorb what decoding does to the start of a text.
        self._reach = max((len(stop.encode()) for stop in stops), default=0) + 4

    def find(self, tokens: Sequence[int], prompt_length: int, checked: int) -> int | None:
        """The length of `tokens` at which the completion first holds a stop string. `tokens[:checked]` holds none."""
        if not self._stops:
            return None
        start = max(0, checked - self._reach)
        prompt_text = len(self._decode(tokens[start:prompt_length])) if start < prompt_length else 0

        def stopped(end: int) -> bool:
            text = self._decode(tokens[start:end])[prompt_text:]
            return any(stop in text for stop in self._stops)

        return bisect_left(range(len(tokens)), True, lo=checked + 1, key=stopped) if stopped(len(tokens)) else None

    def _decode(self, tokens: Sequence[int]) -> str:
        return self._tokenizer.decode(list(tokens), skip_special_tokens=False, clean_up_tokenization_spaces=False)
