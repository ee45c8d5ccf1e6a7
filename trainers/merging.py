"""Filling each pass through the model. Launching its kernels takes the host as long for few rows as for many.

Packed rows need less memory than padded ones, so a pass takes as many as fit in the room of TRL's micro-batch.
"""

from collections.abc import Callable
from typing import Any

import torch

from rollout.memory.sizes import head_size, mlp_width
from trainers.packing import is_packable

_ENOUGH_TOKENS = 16384  # to keep a GPU busy. A larger pass would only take more memory


def pass_sizes(
    prompt_ids: torch.Tensor, mask: torch.Tensor, micro_batch: int, config: Any, gather: Callable[..., Any] | None
) -> list[int]:
    """How many rows each pass takes, in order. `mask` spans the prompts and the completions.

    With `gather` this is collective: the sizes are then the same on every rank, and fit on each.
    """
    own = _costs(prompt_ids, mask.bool(), micro_batch, config)[None]
    prompt_costs, row_costs, repeats = (gather(own) if gather else own).cpu().unbind(1)
    total, repeats = repeats.size(1), repeats.bool()
    group_ends = [*(~repeats).all(0).nonzero()[:, 0].tolist(), total]
    costs = row_costs + prompt_costs.masked_fill(repeats, 0)
    sizes, start = [], 0
    while start < total:
        filled = costs[:, start:].cumsum(1) + (prompt_costs[:, start] * repeats[:, start])[:, None]
        least = min(start + micro_batch, total)
        most = max(least, start + int((filled <= 1).all(0).sum()))
        end = max((end for end in group_ends if least <= end <= most), default=most)
        sizes.append(end - start)
        start = end
    return sizes


def _costs(ids: torch.Tensor, mask: torch.Tensor, micro_batch: int, config: Any) -> torch.Tensor:
    """`[3, rows]`: the shares of a pass that a row's prompt and its completion take, and if the prompt is a repeat."""
    prompt, completion = mask[:, : ids.size(1)].sum(1), mask[:, ids.size(1) :].sum(1)
    repeats = (ids == ids.roll(1, 0)).all(1) & (prompt == prompt.roll(1))
    # Each completion has a copy of its prompt's keys and values. This is their size, against a token's in one layer.
    attention = config.num_attention_heads * head_size(config)
    copy = attention / (3 * attention + 4 * config.hidden_size + 2 * mlp_width(config))
    own = completion + copy * prompt if is_packable(mask, ids.size(1)) else prompt + torch.inf
    room = min(micro_batch * mask.size(1), _ENOUGH_TOKENS)
    return torch.stack([prompt / room, own / room, repeats])
