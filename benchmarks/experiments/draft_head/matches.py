"""Finds the places in a group's text that end in the same tokens as a row does."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from benchmarks.experiments.draft_head.sampling import Group

CONTEXT = 8  # the most tokens that are compared
MATCHES = 8  # the most places that are kept
_PROMPT, _SIBLING, _OWN = range(3)  # where a match is, from the least to the most preferred
KINDS = 3 * (CONTEXT + 1)


class Matches(NamedTuple):
    """The best matches of each query, the longest first. Every field starts with `[queries, MATCHES]`."""

    kinds: Tensor  # says how long a match is and whose text it is in, or is 0 for none
    tokens: Tensor  # the token that came next there
    states: Tensor  # the policy's state that drew that token


def contexts_of(tokens: Tensor) -> Tensor:
    """Returns, for each of `[rows, positions]`, its token and those before it, the latest first."""
    return pad(tokens, (CONTEXT - 1, 0), value=-1).unfold(1, CONTEXT, 1).flip(2)


def find_matches(group: Group, rows: Tensor, contexts: Tensor, known: Tensor) -> Matches:
    """Matches each query's context against the group's text.

    A query belongs to one of `rows`, and sees the first `known` tokens of every row. A place counts only if the token
    after it is among those, so the policy's state at that place is known too.
    """
    tokens, width = group.tokens, group.tokens.size(1)
    has_next = pad(tokens[:, 1:] >= 0, (0, 1))
    has_next[1:, : group.prompt_length - 1] = False  # the prompt counts once
    places = has_next.flatten().nonzero()[:, 0]
    queries, found = (contexts[:, :1] == tokens.flatten()[places]).nonzero().unbind(1)
    places = places[found]
    is_known = places % width + 1 < known[queries]
    queries, places = queries[is_known], places[is_known]

    positions = places % width
    lengths = (contexts_of(tokens).flatten(0, 1)[places] == contexts[queries]).cumprod(1).sum(1)
    sources = torch.where(places // width == rows[queries], _OWN, _SIBLING)
    kinds = 3 * lengths + sources.masked_fill(positions < group.prompt_length - 1, _PROMPT)
    order = ((queries * KINDS - kinds) * width - positions).argsort(stable=True)  # among equals, the latest is first
    ranks = torch.arange(len(queries)) - torch.searchsorted(queries, queries)
    is_kept = ranks < MATCHES
    best = torch.zeros(2, len(rows), MATCHES, dtype=torch.long)
    best[:, queries[is_kept], ranks[is_kept]] = torch.stack([places, kinds])[:, order[is_kept]]
    return Matches(best[1], tokens.flatten()[best[0] + 1], group.states.flatten(0, 1)[best[0]])
