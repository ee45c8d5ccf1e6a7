"""What a call returns."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal

FinishReason = Literal["stop", "length"]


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

    @cached_property
    def text(self) -> str:
        """The completion without special tokens, decoded on first use."""
        return self._decode(self.token_ids)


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
