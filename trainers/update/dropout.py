"""Keeping dropout out of the importance ratio, which is to measure the sampler alone.

TRL divides the policy's probability in training mode by the sampler's. A sampler has no dropout, so that ratio would be
mostly noise. The true one is measured in a pass of its own, and the sampler's logprobs are shifted to give it.
"""

from collections.abc import Callable
from typing import Any

import torch

from rollout.model.policy import Policy
from trainers.compat.trl import MicroBatch
from trainers.update.batches import padded

_LOG_RATIO, _SAMPLED = "sampler_log_ratio", "sampling_per_token_logps"


def has_training_noise(policy: Policy, args: Any) -> bool:
    rates = [value for name, value in vars(policy.config.get_text_config()).items() if _names_noise(name)]
    rates += [module.p for module in policy.module.modules() if isinstance(module, torch.nn.Dropout)]
    return any(isinstance(rate, float) and rate for rate in [*rates, args.neftune_noise_alpha])


def measure_ratio(batch: MicroBatch, policy: Policy, score: Callable[..., Any]) -> None:
    """Collective. Adds the true ratio to a whole batch. `score` is TRL's scoring call, bound to the model."""
    with torch.no_grad(), policy.evaluating():
        logprobs = score(*padded(batch), images=batch.get("images"), sampling_mask=batch.get("sampling_mask"))[0]
    batch[_LOG_RATIO] = logprobs - batch[_SAMPLED]
    if "old_per_token_logps" in batch:
        batch[_SAMPLED] = batch["old_per_token_logps"] - batch.pop(_LOG_RATIO)


def apply_ratio(rows: MicroBatch, logprobs: torch.Tensor) -> None:
    """Call it when the loss has scored its rows. Without old logprobs, TRL then takes these in their place."""
    if _LOG_RATIO in rows and rows[_SAMPLED].shape == logprobs.shape:
        rows[_SAMPLED] = logprobs.detach() - rows[_LOG_RATIO][:, : logprobs.size(1)]


def _names_noise(name: str) -> bool:
    return name in ("attention_dropout", "router_jitter_noise", "hidden_dropout", "dropout")
