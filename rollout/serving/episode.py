"""An episode: where its agent finds the policy, and the rows that the agent's calls have made."""

import secrets
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from rollout.completion import Completion
from rollout.support import Support

Message = dict[str, Any]


@dataclass
class Row(Completion):
    """Turns of which each continues the one before. `token_ids` has all that follows the first turn's prompt."""

    tool_mask: list[int] = field(default_factory=list)
    """1 for a token that the policy drew, and 0 for one between two turns, whose logprob is given as 0."""
    turns: list[Completion] = field(default_factory=list, repr=False)
    """The replies that it is made of."""


class Turn(NamedTuple):
    """One reply of the policy."""

    number: int
    """Replies are numbered as they are asked for."""
    completion: Completion
    messages: list[Message]
    """Those that the agent has added since the reply that this one continues, and then this one."""


class Episode:
    """Give `base_url`, `api_key` and `model` to any OpenAI client. The key ends with the episode."""

    def __init__(self, base_url: str, model: str, stream: Sequence[int], vocab_size: int) -> None:
        self.base_url, self.model = base_url, model
        self.api_key = f"sk-{secrets.token_urlsafe(32)}"
        self._vocab_size = vocab_size
        # The rest is the endpoint's.
        self.stream = stream
        self.asked = 0
        self.turns: list[Turn] = []
        self.replies: dict[bytes, Completion] = {}
        """By the digests of the chat that each ends."""
        self.open_calls: set[Future[list[Completion]]] = set()
        self.is_open = True
        self.error: BaseException | None = None
        """What the sampler has raised, which the agent may have caught."""

    @property
    def messages(self) -> list[Message]:
        """The policy's replies in order, with what the agent said between two that are in one row."""
        return [message for turn in self._in_order() for message in turn.messages]

    @property
    def rows(self) -> list[Row]:
        """Every drawn token is in exactly one, after the tokens that it was drawn after."""
        chains: list[list[Completion]] = []
        for turn in self._in_order():
            prompt = turn.completion.prompt_token_ids
            continued = [chain for chain in chains if _continues(prompt, chain[-1])]
            if continued:
                max(continued, key=lambda chain: len(chain[-1].prompt_token_ids)).append(turn.completion)
            else:
                chains.append([turn.completion])
        return [_as_row(chain, self._vocab_size) for chain in chains]

    def _in_order(self) -> list[Turn]:
        return sorted(self.turns, key=lambda turn: turn.number)


def _continues(prompt: list[int], earlier: Completion) -> bool:
    start = len(earlier.prompt_token_ids)
    drawn = prompt[start : start + len(earlier.token_ids)]
    return drawn == earlier.token_ids and prompt[:start] == earlier.prompt_token_ids


def _as_row(turns: list[Completion], vocab_size: int) -> Row:
    prompt, last = turns[0].prompt_token_ids, turns[-1]
    ids: list[int] = []
    logprobs: list[float] = []
    mask: list[int] = []
    for turn in turns:
        between = turn.prompt_token_ids[len(prompt) + len(ids) :]
        ids += between + turn.token_ids
        logprobs += [0.0] * len(between) + turn.logprobs
        mask += [0] * len(between) + [1] * len(turn.token_ids)
    support = _joined_support(turns, vocab_size) if any(turn.support for turn in turns) else None
    return Row(prompt, ids, logprobs, last.finish_reason, support, last._decode, tool_mask=mask, turns=turns)


def _joined_support(turns: list[Completion], vocab_size: int) -> Support:
    """A token that was not drawn, or was drawn without a filter, could have been any."""
    anything, length = Support.everything(1, vocab_size), len(turns[0].prompt_token_ids)
    parts: list[Support] = []
    for turn in turns:
        parts += [anything] * (len(turn.prompt_token_ids) - length)
        parts += [turn.support] if isinstance(turn.support, Support) else [anything] * len(turn.token_ids)
        length = len(turn.prompt_token_ids) + len(turn.token_ids)
    return Support.join(parts)
