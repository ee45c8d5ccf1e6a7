"""GRPO's loss around a user's `token_loss_func`: TRL's importance ratio, mask, normaliser and auxiliary loss."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from trainers.compat.batches import MicroBatch, loss_mask
from trainers.compat.loss import NORMALISED_BY_WHOLE_BATCH, has_importance_ratio, score_rows
from trainers.compat.overrides import is_overridden
from trainers.compat.state import metrics_of, mode


@dataclass(frozen=True)
class TokenLossInputs:
    """What a `token_loss_func` gets for one pass. All but `advantages` are `[rows, tokens]`."""

    logprobs: Tensor
    old_logprobs: Tensor
    """The policy's before its first step on this batch. In that step they equal `logprobs`, detached."""
    ref_logprobs: Tensor | None
    """None where `beta` is 0."""
    sampling_logprobs: Tensor | None
    """The sampler's. None unless they are of the distribution that `logprobs` are of."""
    entropies: Tensor
    mask: Tensor
    advantages: Tensor
    """`[rows, 1]`."""


TokenLossFunc = Callable[[TokenLossInputs], Tensor]


def check_token_loss(trainer: Any, function: Any) -> None:
    if not callable(function):
        raise ValueError(f"`token_loss_func` must be a function, not {type(function).__name__}.")
    replaced_terms = {
        "the entropy bonus": trainer._entropy_bonus_enabled,
        "`top_entropy_quantile`": trainer.top_entropy_quantile < 1,
        "`off_policy_mask_threshold`": trainer.off_policy_mask_threshold is not None,
        "`importance_sampling_level`": trainer.importance_sampling_level != "token",
        "`delta`": trainer.args.delta is not None,
        "a subclass's `_compute_loss`": is_overridden(trainer, "_compute_loss"),
    }
    if term := next(filter(replaced_terms.get, replaced_terms), None):
        raise ValueError(f"`token_loss_func` takes the place of {term}. Leave that out, and write it in the function.")


def token_loss(trainer: Any, model: Any, rows: MicroBatch) -> Tensor:
    """Collective. Takes the place of TRL's `_compute_loss`."""
    options = {"compute_entropy": True, "compute_aux_loss": trainer.aux_loss_enabled}
    logprobs, entropies, aux_loss = score_rows(trainer, model, rows, **options)
    old, sampled = rows.get("old_per_token_logps", logprobs.detach()), rows.get("sampling_per_token_logps")
    x = TokenLossInputs(
        logprobs=logprobs,
        old_logprobs=old,
        ref_logprobs=rows.get("ref_per_token_logps"),
        sampling_logprobs=None if sampled is None else sampled.where(~sampled.isnan(), old),  # NaN is unknown
        entropies=entropies,
        mask=loss_mask(rows),
        advantages=rows["advantages"].view(len(logprobs), -1),
    )
    losses = trainer.token_loss_func(x)
    if not torch.is_tensor(losses) or losses.shape != logprobs.shape:
        found = f"of shape {list(losses.shape)}" if torch.is_tensor(losses) else f"a {type(losses).__name__}"
        raise ValueError(
            f"`token_loss_func` must return [rows, tokens], here {list(logprobs.shape)}. It gave one {found}."
        )
    if logprobs.requires_grad and not losses.requires_grad:
        raise ValueError("The result of `token_loss_func` has no gradient. Compute it from `logprobs` or `entropies`.")

    is_counted = x.mask.bool()
    logged = {"entropy": entropies[is_counted]}
    if x.ref_logprobs is not None:
        to_reference = (x.ref_logprobs - logprobs)[is_counted]
        logged["kl"] = to_reference.exp() - to_reference - 1
    if has_importance_ratio(trainer):
        losses = losses * _importance_ratio(trainer, x, logged)
    steps = trainer.current_gradient_accumulation_steps if mode(trainer) == "train" else 1
    loss = _normalised(trainer, rows, losses.masked_fill(~is_counted, 0), x.mask, steps)
    if trainer.aux_loss_enabled:
        loss = loss + trainer.router_aux_loss_coef * aux_loss / steps
        logged["aux_loss"] = aux_loss
    _log(trainer, logged)
    return loss


def _importance_ratio(trainer: Any, x: TokenLossInputs, logged: dict[str, Tensor]) -> Tensor:
    assert x.sampling_logprobs is not None
    level, _, treatment = trainer.vllm_importance_sampling_mode.partition("_")
    if level not in ("token", "sequence") or treatment not in ("truncate", "mask"):
        raise ValueError(f"Unknown `vllm_importance_sampling_mode`: {trainer.vllm_importance_sampling_mode!r}.")
    differences = (x.old_logprobs - x.sampling_logprobs) * x.mask
    raw = (differences.sum(1, keepdim=True) if level == "sequence" else differences).exp()
    low, high = trainer.vllm_importance_sampling_clip_min, trainer.vllm_importance_sampling_clip_max
    clipped = raw.clamp(low or 0.0, torch.inf if high is None else high)
    ratio = clipped if treatment == "truncate" else raw.masked_fill(raw != clipped, 0.0)
    counted = x.mask.bool() if level == "token" else torch.ones_like(raw, dtype=torch.bool)
    logged["sampling/sampling_logp_difference/"] = differences.abs()[x.mask.bool()]
    logged["sampling/importance_sampling_ratio/"] = ratio[counted]
    logged["sampling/raw_importance_sampling_ratio/"] = raw[counted]
    logged["sampling/frac_modified_importance_sampling_ratio"] = (raw != clipped)[counted]
    return ratio


def _normalised(trainer: Any, rows: MicroBatch, losses: Tensor, mask: Tensor, steps: int) -> Tensor:
    """`steps` is the number of micro-batches in an optimizer step."""
    kind = trainer.loss_type
    if kind in NORMALISED_BY_WHOLE_BATCH:
        tokens = rows["num_items_in_batch"].clamp(min=1.0) / trainer.accelerator.num_processes
        share = steps / trainer.args.steps_per_generation if mode(trainer) == "train" else 1
        return losses.sum() / (tokens * share)
    if kind in ("grpo", "sapo"):
        return (losses.sum(1) / mask.sum(1).clamp(min=1)).mean() / steps
    if kind == "bnpo":
        return losses.sum() / mask.sum().clamp(min=1) / steps
    if kind == "dr_grpo":
        return losses.sum(1).mean() / trainer.max_completion_length / steps
    if kind == "luspo":
        return losses.sum(1).mean() / steps
    raise ValueError(f"Unknown `loss_type`: {kind!r}.")


@torch.no_grad()
def _log(trainer: Any, logged: dict[str, Tensor]) -> None:
    """Logs the mean of all ranks' values. A name that ends in a slash gets its least and its greatest too."""
    own = [one.float().flatten() for one in logged.values()]
    parts = [
        torch.stack([one.sum(), one.new_tensor(len(one)), one.min(), one.max()])
        if len(one)
        else one.new_tensor([0, 0, torch.inf, -torch.inf])
        for one in own
    ]
    ranks, log = trainer.accelerator.gather(torch.stack(parts)[None]).cpu(), metrics_of(trainer)
    for name, (totals, counts, least, greatest) in zip(logged, ranks.permute(1, 2, 0), strict=True):
        if not counts.any():
            continue
        log[f"{name}mean" if name.endswith("/") else name].append(float(totals.sum() / counts.sum()))
        if name.endswith("/"):
            log[f"{name}min"].append(float(least.min()))
            log[f"{name}max"].append(float(greatest.max()))
