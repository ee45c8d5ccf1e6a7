"""A loop's completions, as the scorer needs them: checked, measured, and with the sets that they were drawn from."""

from collections.abc import Sequence
from statistics import fmean
from typing import Any

import numpy as np
import torch

from rollout import Completion
from rollout.images import media_tokens
from rollout.model.policy import Policy
from rollout.support import Support
from trainers.packed.budget import Lengths

ToolMasks = Sequence[Sequence[int] | None]


def check_completions(policy: Policy, completions: Sequence[Completion], tool_masks: ToolMasks | None) -> None:
    """Raises `ValueError`, naming the row, for what cannot be scored."""
    if tool_masks is not None and len(tool_masks) != len(completions):
        raise ValueError(f"There are {len(completions)} completions, but {len(tool_masks)} `tool_masks`.")
    media, vocab_size = media_tokens(policy.config), policy.spec.vocab_size
    for row, one in enumerate(completions):
        if not isinstance(one, Completion):
            raise ValueError(f"Row {row} must be a `Completion`, not {type(one).__name__}.")
        if not len(one.prompt_token_ids) or not len(one.token_ids):
            raise ValueError(f"Row {row} needs at least one token in its prompt, and one in its completion.")
        ids = np.array([*one.prompt_token_ids, *one.token_ids])
        if (np.isin(ids[1:], media) & (ids[1:] == ids[:-1])).any():  # a lone one may be text that mentions it
            raise ValueError(
                f"Row {row} holds the tokens of an image, a video or audio. `PackedScorer` takes only text."
            )
        if ids.min() < 0 or ids.max() >= vocab_size:
            raise ValueError(f"Row {row} holds a token id outside the model's vocabulary of {vocab_size}.")
        for name, values in {
            "support": one.support,
            "tool mask": None if tool_masks is None else tool_masks[row],
        }.items():
            if values is not None and len(values) != len(one.token_ids):
                raise ValueError(f"Row {row} has {len(one.token_ids)} tokens, but its {name} has {len(values)}.")
        if one.support is not None and not isinstance(one.support, Support):  # a loop has put it together
            for at, (token, allowed) in enumerate(zip(one.token_ids, one.support, strict=True)):
                if allowed is not None and token not in allowed:
                    raise ValueError(f"Token {at} of row {row} is not in its support. A tool's token takes None there.")


def lengths_of(completions: Sequence[Completion]) -> tuple[Lengths, int]:
    """Returns their lengths, and the mean number of rows that have one prompt."""
    prompts = [len(one.prompt_token_ids) for one in completions]
    distinct = len({tuple(one.prompt_token_ids) for one in completions})
    lengths = Lengths(int(fmean(prompts)), max(prompts), max(len(one.token_ids) for one in completions))
    return lengths, round(len(completions) / distinct)


def support_of(completions: Sequence[Completion], vocab_size: int) -> Support | None:
    """Returns the set of each of their tokens, row by row, or None if all could have been any."""
    if all(one.support is None for one in completions):
        return None
    parts: list[Support] = []
    for one in completions:
        if isinstance(one.support, Support):
            parts.append(one.support)
        elif one.support is None:
            parts.append(Support.everything(len(one.token_ids), vocab_size))
        else:  # a loop has joined several turns, with None for a tool's token
            sets: Any = one.support
            anything = Support.everything(1, vocab_size)
            parts += [anything if ids is None else Support.from_ids([np.asarray(ids)]) for ids in sets]
    return Support.join(parts)


def without_tools(mask: torch.Tensor, tool_masks: list[Sequence[int] | None]) -> torch.Tensor:
    """Returns `mask` less the tokens that have a 0 in their row's tool mask."""
    kept = torch.ones(mask.shape, dtype=torch.bool)
    for row, own in enumerate(tool_masks):
        if own is not None:
            kept[row, : len(own)] = torch.as_tensor(own)
    return mask & kept.to(mask.device)
