"""Moving rows within and between TRL's micro-batches."""

from typing import Any

import torch
from trl.trainer.utils import pad, permute_sequence_dict, split_tensor_dict

Batch = dict[str, Any]


def flat_groups(rewards: torch.Tensor, weights: torch.Tensor, size: int, summed: bool) -> torch.Tensor:
    """Which groups of `size` adjacent rows have equal rewards, from `[rows, functions]`. NaN is no reward.

    With `summed` the weighted sums are compared, and otherwise each function's rewards.
    """
    rewards = rewards * weights.to(rewards.device)
    if summed:
        rewards = rewards.nansum(1, keepdim=True).masked_fill(rewards.isnan().all(1, keepdim=True), torch.nan)
    grouped = rewards.unflatten(0, (-1, size))
    return (grouped.nan_to_num(-torch.inf).amax(1) <= grouped.nan_to_num(torch.inf).amin(1)).all(1)


def has_gradient(batch: Batch) -> torch.Tensor:
    """For each row, whether the policy's loss depends on it."""
    advantages = batch["advantages"]
    return (advantages != 0).view(len(advantages), -1).any(1) & batch["completion_mask"].bool().any(1)


def regroup(batches: list[Batch], idle_first: bool) -> list[Batch]:
    """The same rows in as many micro-batches, with those of one prompt side by side."""
    whole = {key: _join(key, [batch[key] for batch in batches]) for key in batches[0]}
    prompts = whole["prompt_ids"].tolist()
    busy = has_gradient(whole).tolist() if idle_first else [True] * len(prompts)
    order = sorted(range(len(prompts)), key=lambda row: (busy[row], prompts[row]))
    return split_tensor_dict(permute_sequence_dict(whole, torch.tensor(order)), len(batches))


def _join(key: str, parts: list[Any]) -> Any:
    if isinstance(parts[0], list):
        return [item for part in parts for item in part]
    if parts[0] is None or parts[0].ndim == 0:
        return parts[0]
    # TRL has trimmed each micro-batch to its own longest completion.
    return pad(parts, padding_value=-1 if key == "sampling_mask" else 0).flatten(0, 1)
