"""Compiling constraints for one tokenizer, and following rows through them."""

import json
from collections.abc import Sequence
from functools import cache, cached_property, lru_cache
from typing import Any, NamedTuple

import llguidance
import llguidance.numpy
import numpy as np

from rollout.constraints.constraint import Constraint, first_lines, within_time

_CACHED_GRAMMARS = 1024
# llguidance allows a whole slice of the vocabulary at once where it can, and tries the other tokens one by one. Its
# own slices suit JSON strings. This one, of tokens without ASCII punctuation, suits text up to a mark, as in `[^<]*`.
_SLICES = [*llguidance.LLTokenizer.general_slices(), r"[^\x00-\x1F!-/:-@\[-`{-\x7F]{1,30}"]


class Grammar(NamedTuple):
    lark: str
    start: llguidance.LLMatcher  # rows take copies of it


class GrammarCompiler:
    """Keeps the most recently used grammars. They do not depend on the weights, so a sync leaves them alone."""

    def __init__(self, tokenizer: Any, vocab_size: int) -> None:
        self._tokenizer, self._vocab_size = tokenizer, vocab_size
        self.compile = lru_cache(_CACHED_GRAMMARS)(self._compile)

    @cached_property
    def _vocabulary(self) -> llguidance.LLTokenizer:
        from llguidance.hf import from_tokenizer

        if len(self._tokenizer) > self._vocab_size:
            raise ValueError(f"the tokenizer has more tokens than the model's {self._vocab_size}.")
        return from_tokenizer(self._tokenizer, self._vocab_size, slices=_SLICES)

    def _compile(self, constraint: Constraint) -> Grammar:
        lark = self._after_thinking(constraint.after, constraint._lark) if constraint.after else constraint._lark

        def build(vocabulary: llguidance.LLTokenizer) -> llguidance.LLMatcher:
            matcher = llguidance.LLMatcher(vocabulary, lark, log_level=0)
            matcher.compute_bitmask()  # this fails if nothing matches, and leaves the lexer warm for the copies
            return matcher

        matcher = within_time(build, self._vocabulary)
        if matcher.is_error():
            raise ValueError(f"the constraint cannot be met: {first_lines(matcher.get_error())}")
        return Grammar(lark, matcher)

    def _after_thinking(self, marker: str, answer: str) -> str:
        # To llguidance, a token such as Qwen's "</think>" is a symbol of its own, and not text.
        special = {
            text: token
            for text, token in self._tokenizer.get_added_vocab().items()
            if self._vocabulary.is_special_token(token)
        }
        if marker not in special:
            thought = f"thought[lazy]: /(?s:.*)/ {json.dumps(marker, ensure_ascii=False)}"
        else:
            opener = special.get(marker.replace("</", "<")) if marker.startswith("</") else None
            opening = "" if opener is None else f"<[{opener}]>? "
            thought = f"thought: {opening}/(?s:.*)/ <[{special[marker]}]>"
        return f"start: thought /[ \\n]{{0,2}}/ answer\n{thought}\nanswer: %lark {{\n{answer}\n}}"


def fill_masks(matchers: Sequence[tuple[llguidance.LLMatcher, int]], masks: np.ndarray) -> None:
    """Write each matcher's bitmask of allowed tokens into its row of `masks`, on all cores."""
    if matchers:
        llguidance.numpy.fill_next_token_bitmask_par(_executor(), list(matchers), masks)


def advance(matchers: Sequence[tuple[llguidance.LLMatcher, int]]) -> None:
    """Give each matcher its token. One that cannot take it is left in error."""
    if matchers:
        _executor().consume_token_par(list(matchers))


@cache
def _executor() -> llguidance.LLExecutor:
    return llguidance.LLExecutor()
