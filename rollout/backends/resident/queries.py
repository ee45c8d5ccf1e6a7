"""Filling a step's queries with drafts, and moving them on after its draws, in plain PyTorch.

Each function is one kernel on a GPU, which is tested against it.
"""

from typing import NamedTuple

import torch
from torch import Tensor


class Queries(NamedTuple):
    """Each is `[rows, width]`: a row's last token, and then its drafts."""

    tokens: Tensor
    positions: Tensor  # -1 for a row that has ended, and where there is no draft
    last: Tensor  # the last position that the row may feed in


class Text(NamedTuple):
    """What rows draft from. A gap is -1, and the text starts with one."""

    tokens: Tensor
    places: Tensor  # the index of each row's last token, or 0 once the row has ended


class Record(NamedTuple):
    """A burst's draws. All but `step` are `[steps, queries]`."""

    step: Tensor  # the one that is running
    tokens: Tensor
    logprobs: Tensor
    positions: Tensor  # -1 for a draw that is not kept

    @classmethod
    def new(cls, steps: int, queries: int) -> "Record":
        draws = (torch.zeros(steps, queries, dtype=dtype) for dtype in (torch.long, torch.float32, torch.int32))
        return cls(torch.zeros(1, dtype=torch.long), *draws)


def write_drafts(source: Tensor, starts: Tensor, queries: Queries) -> None:
    """A row drafts the tokens that follow its start in `source`, up to the first gap."""
    tokens, positions, last = queries
    ahead = torch.arange(1, tokens.size(1), device=tokens.device)
    drafts, later = source[starts[:, None] + ahead], positions[:, :1] + ahead
    is_void = (positions[:, :1] < 0) | (drafts.cummin(1).values < 0) | (later > last[:, :1])
    tokens[:, 1:], positions[:, 1:] = drafts.clamp(min=0), later.masked_fill(is_void, -1)


def advance(
    drawn: Tensor, logprobs: Tensor, is_no_stop: Tensor, queries: Queries, record: Record, text: Text | None
) -> None:
    """Keeps each row's draws as far as its drafts were right, and makes the last of them its next query.

    `drawn` and `logprobs` have an entry for each query, and `is_no_stop` for each token of the vocabulary.
    """
    tokens, positions, last = queries
    (rows, width), size = tokens.shape, tokens.numel()
    drawn, columns = drawn[:size].view(rows, width), torch.arange(width, device=tokens.device)
    goes_on = (positions >= 0) & (positions < last) & is_no_stop[drawn]
    is_right = goes_on[:, :-1] & (drawn[:, :-1] == tokens[:, 1:]) & (positions[:, 1:] >= 0)
    right = is_right.cumprod(1).sum(1, keepdim=True)
    kept, following = positions.masked_fill(columns > right, -1), (positions + 1).where(goes_on, -1).gather(1, right)

    for whole, values in zip(record[1:], (drawn, logprobs[:size], kept), strict=True):
        whole[record.step, :size] = values.flatten()
    record.step.add_(1)
    if text:
        later = text.places[:rows, None] + columns + 1
        text.tokens.scatter_(0, later.where(kept >= 0, 0).flatten(), drawn.int().where(kept >= 0, -1).flatten())
        text.places[:rows] = later.gather(1, right).where(following >= 0, 0)[:, 0]
    tokens.copy_(drawn.gather(1, right))
    positions.copy_(following)
