"""Moving rows within and between TRL's micro-batches."""

from typing import Any

import torch
from trl.trainer.utils import pad, permute_sequence_dict

Batch = dict[str, Any]
NOMINAL_ROWS = "nominal_rows"  # how many rows a micro-batch had before they were dealt anew


def flat_groups(trainer: Any, rewards: torch.Tensor) -> torch.Tensor:
    """Which groups of adjacent rows have equal rewards, from `[rows, reward functions]`. NaN is no reward."""
    rewards = rewards * trainer.reward_weights.to(rewards.device)
    if getattr(trainer, "multi_objective_aggregation", None) != "normalize_then_sum":
        rewards = rewards.nansum(1, keepdim=True).masked_fill(rewards.isnan().all(1, keepdim=True), torch.nan)
    grouped = rewards.unflatten(0, (-1, trainer.num_generations))
    return (grouped.nan_to_num(-torch.inf).amax(1) <= grouped.nan_to_num(torch.inf).amin(1)).all(1)


def has_gradient(batch: Batch) -> torch.Tensor:
    """For each row, whether the policy's loss depends on it."""
    advantages = batch["advantages"]
    return (advantages != 0).view(len(advantages), -1).any(1) & batch["completion_mask"].bool().any(1)


def regroup(batches: list[Batch], busy_first: bool) -> Batch:
    """The rows of all the micro-batches, with those of one prompt side by side."""
    whole = {key: _join(key, [batch[key] for batch in batches]) for key in batches[0]}
    prompts = whole["prompt_ids"].tolist()
    busy = has_gradient(whole).tolist() if busy_first else [True] * len(prompts)
    order = sorted(range(len(prompts)), key=lambda row: (not busy[row], prompts[row]))
    return permute_sequence_dict(whole, torch.tensor(order))


def deal(rows: Batch, sizes: list[int], count: int) -> list[Batch]:
    """`count` micro-batches, filled from the last, which reduces the gradients. Those left over are empty."""
    spans = torch.arange(sum(sizes)).split(sizes + [0] * (count - len(sizes)))
    nominal = {NOMINAL_ROWS: torch.tensor(sum(sizes) // count)}
    return [permute_sequence_dict(rows, span) | nominal for span in reversed(spans)]


def _join(key: str, parts: list[Any]) -> Any:
    if isinstance(parts[0], list):
        return [item for part in parts for item in part]
    if parts[0] is None or parts[0].ndim == 0:
        return parts[0]
    # TRL has trimmed each micro-batch to its own longest completion.
    return pad(parts, padding_value=-1 if key == "sampling_mask" else 0).flatten(0, 1)
