"""Compiling constraints for one tokenizer, and following rows through them."""

import json
import os
import time
from collections.abc import Sequence
from functools import cache, cached_property, lru_cache, partial
from typing import Any, NamedTuple

import llguidance
import llguidance.numpy
import numpy as np

from rollout.constraints.added_tokens import mentioned, name_tokens
from rollout.constraints.constraint import Constraint, first_lines, within_time

_CACHED_GRAMMARS = 1024
_LANE_ROWS = 16
_MAX_LANES = min(16, os.cpu_count() or 1)
_LANE_SECONDS = 0.5  # the time allowed for compiling all lanes of a grammar
# llguidance allows a whole slice of the vocabulary at once where it can, and tries the other tokens one by one. Its
# own slices suit JSON strings. This one, of tokens without ASCII punctuation, suits text up to a mark, as in `[^<]*`.
_SLICES = [*llguidance.LLTokenizer.general_slices(), r"[^\x00-\x1F!-/:-@\[-`{-\x7F]{1,30}"]


class Shortcut(NamedTuple):
    """A simpler grammar that gives the same masks, ten times as fast, until a row has drawn `room` bytes.

    llguidance keeps a row's mask while its state stays the same, as it does inside a string unless that has a bound.
    """

    start: llguidance.LLMatcher
    room: int
    token_bytes: list[int]


class Grammar(NamedTuple):
    lark: str
    start: llguidance.LLMatcher  # rows take copies of it
    shortcut: Shortcut | None
    lanes: int


class GrammarCompiler:
    """Keeps the most recently used grammars. They do not depend on the weights, so a sync leaves them alone."""

    def __init__(self, tokenizer: Any, vocab_size: int) -> None:
        self._tokenizer, self._vocab_size = tokenizer, vocab_size
        self.stop_ids: Sequence[int] = ()
        """Tokens that may end a complete match, as the tokenizer's end-of-sequence token does."""
        self._compiled = lru_cache(_CACHED_GRAMMARS)(self._compile)

    def compile(self, constraint: Constraint, rows_before: int = 0) -> Grammar:
        """Returns the grammar for the next rows, after `rows_before` others with the same constraint.

        Copies of a matcher share one lexer behind a lock. So that cores need not queue for it, the rows are spread over
        several separately compiled copies of the grammar, called lanes.
        """
        stop_ids = tuple(self.stop_ids)
        first = self._compiled(constraint, stop_ids, 0)
        return self._compiled(constraint, stop_ids, rows_before // _LANE_ROWS % first.lanes)

    @cached_property
    def _vocabulary(self) -> llguidance.LLTokenizer:
        """llguidance's tokenizer, without added tokens that have no logit, such as Gemma 3 1B's image token."""
        if not getattr(self._tokenizer, "is_fast", False):
            raise ValueError("a constraint needs a fast tokenizer.")
        layout = json.loads(self._tokenizer.backend_tokenizer.to_str()) | {"padding": None, "truncation": None}
        layout["added_tokens"] = [token for token in layout["added_tokens"] if token["id"] < self._vocab_size]
        if self._tokenizer.backend_tokenizer.get_vocab_size(with_added_tokens=False) > self._vocab_size:
            raise ValueError(f"the tokenizer has more ordinary tokens than the model's {self._vocab_size}.")
        end = self._tokenizer.eos_token_id
        return llguidance.LLTokenizer(json.dumps(layout), n_vocab=self._vocab_size, eos_token=end, slices=_SLICES)

    @cached_property
    def _token_bytes(self) -> tuple[list[int], int]:
        sizes = [len(self._vocabulary.decode_bytes([token])) for token in range(self._vocab_size)]
        return sizes, max(sizes)

    @cached_property
    def _symbols(self) -> dict[str, int]:
        """The added tokens that llguidance does not treat as text."""
        added = {text: token for text, token in self._tokenizer.get_added_vocab().items() if token < self._vocab_size}
        return {text: token for text, token in added.items() if self._vocabulary.is_special_token(token)}

    @cached_property
    def _missing(self) -> dict[str, int]:
        """The added tokens that the model has no logit for."""
        return {text: token for text, token in self._tokenizer.get_added_vocab().items() if token >= self._vocab_size}

    @cached_property
    def _written_symbols(self) -> dict[str, int]:
        """The added tokens that stay in a completion's text, as `<think>` does. Decoding leaves out special tokens."""
        decode = partial(self._tokenizer.decode, skip_special_tokens=True)
        return {text: token for text, token in self._symbols.items() if decode([token])}

    def _compile(self, constraint: Constraint, stop_ids: tuple[int, ...], lane: int) -> Grammar:
        vocabulary = self._vocabulary
        shortcut = None
        whole = partial(self._for_this_model, after=constraint.after, stop_ids=stop_ids)
        lark = whole(constraint._lark)
        began = time.perf_counter()
        start = within_time(_start, vocabulary, lark)
        lanes = min(_MAX_LANES, max(1, int(_LANE_SECONDS / (time.perf_counter() - began))))
        if start.is_error():
            raise ValueError(f"the constraint cannot be met: {first_lines(start.get_error())}")
        if constraint._loose:
            (loose, bound), (sizes, longest) = constraint._loose, self._token_bytes
            if bound > longest:
                shortcut = Shortcut(within_time(_start, vocabulary, whole(loose)), bound - longest, sizes)
        return Grammar(lark, start, shortcut, lanes)

    def _for_this_model(self, lark: str, after: str | None, stop_ids: tuple[int, ...]) -> str:
        """Adds the model's added tokens, `after` and the stop tokens to a grammar.

        They must be in the grammar itself, since vLLM builds its own vocabulary for llguidance.
        """
        lark = name_tokens(lark, self._written_symbols)
        # Where only one text can follow, llguidance tokenizes it, and would then refuse the added token that it got.
        # vLLM's vocabulary also has the added tokens without a logit, and could force one of those.
        options = '%llguidance {"no_forcing": true}\n' if mentioned(lark, self._symbols | self._missing) else ""
        if after:
            lark = self._after_thinking(after, lark)
        vocabulary = self._vocabulary
        ends = [token for token in stop_ids if token != vocabulary.eos_token and vocabulary.is_special_token(token)]
        if ends:
            lark = f"start: whole <[{','.join(map(str, ends))}]>?\nwhole: %lark {{\n{lark}\n}}"
        return options + lark

    def _after_thinking(self, marker: str, answer: str) -> str:
        special = self._symbols
        if marker not in special:
            thought = f"thought[lazy]: /(?s:.*)/ {json.dumps(marker, ensure_ascii=False)}"
        else:
            opener = special.get(marker.replace("</", "<")) if marker.startswith("</") else None
            opening = "" if opener is None else f"<[{opener}]>? "
            thought = f"thought: {opening}/(?s:.*)/ <[{special[marker]}]>"
        return f"start: thought /[ \\n]{{0,2}}/ answer\n{thought}\nanswer: %lark {{\n{answer}\n}}"


def _start(vocabulary: llguidance.LLTokenizer, lark: str) -> llguidance.LLMatcher:
    matcher = llguidance.LLMatcher(vocabulary, lark, log_level=0)
    matcher.compute_bitmask()  # this fails if nothing matches, and leaves the lexer warm for the copies
    return matcher


def fill_masks(matchers: Sequence[tuple[llguidance.LLMatcher, int]], masks: np.ndarray) -> None:
    """Write each matcher's bitmask of allowed tokens into its row of `masks`, on all cores."""
    if matchers:
        llguidance.numpy.fill_next_token_bitmask_par(_executor(), list(matchers), masks)


def advance(matchers: Sequence[tuple[llguidance.LLMatcher, int]]) -> None:
    """Feeds each matcher its token. A matcher that cannot accept it is left in its error state."""
    if matchers:
        _executor().consume_token_par(list(matchers))


@cache
def _executor() -> llguidance.LLExecutor:
    return llguidance.LLExecutor()
