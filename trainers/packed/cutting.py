"""Cutting rows into passes that fit the budget, at the ends of groups where that is possible."""

from itertools import pairwise
from typing import Any

import numpy as np
import torch

from trainers.packed.budget import Load
from trainers.packed.packing import Rows


def row_costs(rows: Rows, share: Load) -> torch.Tensor:
    """Returns `[3, rows]`: the share of a pass that a row's prompt takes, that of its own part, and 1 for a repeat.

    A repeat has the prompt of the row before it. `share` is what one token takes, and one key.
    """
    lengths = np.array([len(prompt) for prompt in rows.prompts])
    repeats = [key == before for before, key in pairwise([None, *rows.prompt_keys()])]
    own = rows.completion_lengths * sum(share) + lengths * share.keys
    if not rows.can_pack:
        own = np.full(len(own), rows.ids.shape[1] * sum(share))
    return torch.from_numpy(np.stack([lengths * sum(share), own, repeats]).astype(np.float32))


def cut(costs: torch.Tensor, least_rows: int = 1) -> list[slice]:
    """Returns passes that fit on every rank, from the `row_costs` of each as `[ranks, 3, rows]`."""
    prompt_costs, own_costs, repeats = costs.unbind(1)
    total, repeats = repeats.size(1), repeats.bool()
    group_ends = [*(~repeats).all(0).nonzero()[:, 0].tolist(), total]
    costs = own_costs + prompt_costs.masked_fill(repeats, 0)
    spans, start = [], 0
    while start < total:
        filled = costs[:, start:].cumsum(1) + (prompt_costs[:, start] * repeats[:, start])[:, None]
        least = min(start + least_rows, total)
        most = max(least, start + int((filled <= 1).all(0).sum()))
        end = max((end for end in group_ends if least <= end <= most), default=most)
        spans.append(slice(start, end))
        start = end
    return spans


def largest_first(passes: list[Any], rows: Rows) -> list[Any]:
    """Later passes then fit in the blocks that torch has cached. One that is larger needs all of its memory anew."""

    def tokens(places: Any) -> int:
        own = rows.select(places)
        prompts = dict(zip(own.prompt_keys(), map(len, own.prompts), strict=True))
        return sum(prompts.values()) + int(own.completion_lengths.sum())

    return sorted(passes, key=tokens, reverse=True)
