"""What a call returns."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal

FinishReason = Literal["stop", "length"]
TopLogprobs = list[dict[int, float]]


@dataclass
class Completion:
    """One row's output."""

    prompt_token_ids: list[int]
    token_ids: list[int]
    """Never empty. The token that stopped the completion is kept."""
    logprobs: list[float]
    """The logprob of each token, under the distribution that it was drawn from."""
    finish_reason: FinishReason
    support: Sequence[list[int]] | None = None
    """Under top-k, top-p, min-p or a constraint, the token ids that each token was drawn among. Otherwise None."""
    _decode: Callable[[list[int]], Any] = field(default=str, repr=False, compare=False)
    top_logprobs: TopLogprobs | None = None
    """If asked for, each draw's likeliest ids with their logprobs, likeliest first. All are in its support."""
    stop_string: str | None = None
    """The string of `Sampling.stop` that ended it, if one did."""

    @cached_property
    def text(self) -> str:
        """The completion without special tokens, decoded on first use."""
        return self._decode(self.token_ids)


def as_top_logprobs(logprobs: Any, ids: Any) -> TopLogprobs:
    """Takes two arrays or tensors of `[draws, k]`, and leaves out the tokens that could not have been drawn."""
    draws = (zip(*pair, strict=True) for pair in zip(ids.tolist(), logprobs.tolist(), strict=True))
    return [{token: logprob for token, logprob in draw if logprob > -math.inf} for draw in draws]


@dataclass
class Stats:
    """What the last call did."""

    rows: int = 0
    unique_prompts: int = 0
    decoder: str = ""
    prompt_tokens: int = 0
    """The prompt tokens of all rows, counted as if nothing were shared."""
    prefill_tokens: int = 0
    """The prompt tokens that really went through the model."""
    completion_tokens: int = 0
    cut_short: int = 0
    """The number of completions that ended by length."""
    seconds: dict[str, float] = field(default_factory=dict)
    """The time of each phase. It includes any sync made since the previous call."""
    memory: dict[str, int] = field(default_factory=dict)
    """Bytes that the process has allocated afterwards, on the "host" and on the "device"."""
    accepted_drafts: int = 0
    """Completion tokens that speculation guessed, each of which saved its row a step."""
