"""Where stop strings end a completion."""

from collections.abc import Sequence
from functools import partial
from typing import Any

_CHARACTER_BYTES = 4
_BROKEN = "\N{REPLACEMENT CHARACTER}"


class StopStrings:
    def __init__(self, tokenizer: Any, stops: Sequence[str]) -> None:
        self._tokenizer, self._stops = tokenizer, stops
        # A token holds at least one byte. The extra ones absorb what decoding does to the start of a text.
        self._reach = max((len(stop.encode()) for stop in stops), default=0) + _CHARACTER_BYTES

    def find(self, tokens: Sequence[int], prompt_length: int, checked: int) -> int | None:
        """Returns the length of `tokens` at which the completion first holds a stop string, or None.

        `tokens[:checked]` is known to hold none.
        """

        text = partial(self._text, tokens, prompt_length)

        def search(after: int, end: int) -> int | None:
            # Where a cut splits a character, tokenizers such as Llama 2's garble the whole run of byte tokens around
            # it, newlines included. So only a text without a broken character can show that it holds no stop.
            found = text(start := after - self._reach, end)
            if _BROKEN not in found and not self._has_stop(found):
                return None
            if (middle := (after + end) // 2) > after:
                return search(after, middle) or search(middle, end)
            return end if any(self._has_stop(text(start + at, end)) for at in range(_CHARACTER_BYTES)) else None

        return search(checked, len(tokens)) if self._stops else None

    def at_end(self, tokens: Sequence[int], prompt_length: int) -> str | None:
        """Returns the stop string that has ended a completion. Of several in its last token, it is the first to end."""
        starts = (len(tokens) - 1 - self._reach + at for at in range(_CHARACTER_BYTES))
        for text in (self._text(tokens, prompt_length, start, len(tokens)) for start in starts if self._stops):
            if ends := {stop: text.index(stop) + len(stop) for stop in self._stops if stop in text}:
                return min(ends, key=ends.__getitem__)
        return None

    def _text(self, tokens: Sequence[int], prompt_length: int, start: int, end: int) -> str:
        """Returns the part of the completion's text that `tokens[start:end]` holds."""
        start = max(0, start)
        prompt_text = len(self._decode(tokens[start:prompt_length])) if start < prompt_length else 0
        return self._decode(tokens[start:end])[prompt_text:]

    def _has_stop(self, text: str) -> bool:
        return any(stop in text for stop in self._stops)

    def _decode(self, tokens: Sequence[int]) -> str:
        return self._tokenizer.decode(list(tokens), skip_special_tokens=False, clean_up_tokenization_spaces=False)
