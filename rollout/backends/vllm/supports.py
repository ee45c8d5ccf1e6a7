"""Recovering the set that each of the engine's draws came from, which vLLM does not report."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch

from rollout.config import Sampling, is_filtered
from rollout.constraints.masks import advance, fill_masks
from rollout.draw import apply_filters
from rollout.errors import check_matcher
from rollout.support import Support, SupportTable

_USUAL_WIDTH = 64
_TIES = 8  # room for tokens that tie with the k-th, which top-k keeps


class Ranking(NamedTuple):
    """Top logprobs for each draw: the drawn token, then the likeliest in order.

    Tokens outside the support have -inf.
    """

    ids: np.ndarray
    logprobs: np.ndarray

    @classmethod
    def of(cls, completion: Any) -> "Ranking":
        flat, draws = completion.logprobs, len(completion.token_ids)
        return cls(
            *(np.array(list(values)).reshape(len(flat), -1)[:draws] for values in (flat.token_ids, flat.logprobs))
        )


# Takes lengths of a row's completion, sampling settings and a width. Returns the ranking of the token after each
# length.
Ask = Callable[[Sequence[int], Sampling, int], Ranking]


def ranking_width(sampling: Sampling, vocab_size: int) -> int:
    """Returns how many top logprobs to ask for with each draw."""
    if not is_filtered(sampling):
        return 0
    width = sampling.top_k + _TIES if sampling.top_k else _USUAL_WIDTH
    return min(width, _USUAL_WIDTH if sampling.top_p < 1 or sampling.min_p > 0 else width, vocab_size)


def filtered_support(
    ranking: Ranking, sampling: Sampling, vocab_size: int, allowed: Support | None, ask: Ask
) -> Support:
    """Returns each draw's support.

    Where the top logprobs end before the support does, it asks vLLM for more, which the prefix cache makes cheap.
    """
    sets = [ids[logprobs > -np.inf] for ids, logprobs in zip(*ranking, strict=True)]
    width = ranking.ids.shape[1] - 1
    cut = np.flatnonzero(ranking.logprobs[:, -1] > -np.inf)
    while width < vocab_size and cut.size:
        if allowed is None:
            width = min(32 * width, vocab_size)
            ids, logprobs = ask(cut.tolist(), sampling, width)
        else:  # a new request cannot start inside a grammar, so mask and filters are applied here
            width = vocab_size
            ids, logprobs = ask(cut.tolist(), replace(sampling, top_k=0, top_p=1, min_p=0), width)
            logprobs[:, 0] = -np.inf
            for row, at in enumerate(cut):
                logprobs[row, ~np.isin(ids[row], allowed[at])] = -np.inf
            logprobs = apply_filters(torch.from_numpy(logprobs), sampling).numpy()
        for row, at in enumerate(cut):
            sets[at] = np.append(ids[row, logprobs[row] > -np.inf], ranking.ids[at, 0])
        cut = cut[logprobs[:, -1] > -np.inf]
    return Support.from_ids(sets)


def replay(rows: dict[int, tuple[Any, list[int]]], vocab_size: int) -> dict[int, Support]:
    """Returns the tokens that the grammar allowed at each draw.

    `rows` is `{row: (its initial matcher, its tokens)}`.
    """
    table = SupportTable()
    matchers = {row: start.deep_copy() for row, (start, _) in rows.items()}
    masks = np.zeros((len(rows), -(-vocab_size // 32)), np.int32)
    parts: dict[int, list[Support]] = {row: [] for row in rows}
    for step in range(max((len(tokens) for _, tokens in rows.values()), default=0)):
        live = [row for row, (_, tokens) in rows.items() if step < len(tokens)]
        fill_masks([(matchers[row], at) for at, row in enumerate(live)], masks)
        support = table.from_bitmasks(torch.from_numpy(masks[: len(live)]))
        advance([(matchers[row], rows[row][1][step]) for row in live])
        for at, row in enumerate(live):
            parts[row].append(support[at : at + 1])
    for row, matcher in matchers.items():
        check_matcher(row, matcher)
    return {row: Support.join(found) for row, found in parts.items()}
