"""Keeping dropout out of the importance ratio, which is to measure the sampler alone.

TRL divides the policy's probability in training mode by the sampler's. A sampler has no dropout, so that ratio would be
mostly noise. The true one is measured in a pass of its own, and the sampler's logprobs are shifted to give it.
"""

import re
from typing import Any

import torch
from transformers import PreTrainedConfig

from rollout.model.modules import modules_of
from rollout.model.policy import Policy
from trainers.compat.batches import MicroBatch
from trainers.compat.loss import has_importance_ratio, score_rows

_LOG_RATIO, _SAMPLED = "sampler_log_ratio", "sampling_per_token_logps"
_NOISE = re.compile(r"^(?!classifier|summary).*(drop|jitter|noise)")  # a language model has no classifier
_WITHOUT_RATES = {torch.nn.Linear, torch.nn.Identity, torch.nn.ModuleDict, torch.nn.ParameterDict}  # most of a LoRA


def measure_ratio(trainer: Any, batch: MicroBatch) -> None:
    """Collective. Where the training passes have noise, adds the true ratio to a whole batch, if the loss has one."""
    policy = Policy(trainer.model)
    if not has_importance_ratio(trainer):
        return
    with torch.no_grad(), policy.evaluating():
        logprobs = score_rows(trainer, trainer.model, batch, batch_size=trainer.args.per_device_train_batch_size)[0]
    batch[_LOG_RATIO] = logprobs - batch[_SAMPLED]
    if "old_per_token_logps" in batch:
        batch[_SAMPLED] = batch["old_per_token_logps"] - batch.pop(_LOG_RATIO)


def apply_ratio(rows: MicroBatch, logprobs: torch.Tensor) -> None:
    """Call it when the loss has scored its rows. Without old logprobs, TRL then takes these in their place."""
    if _LOG_RATIO in rows and rows[_SAMPLED].shape == logprobs.shape:
        rows[_SAMPLED] = logprobs.detach() - rows[_LOG_RATIO][:, : logprobs.size(1)]


def has_training_noise(policy: Policy, args: Any) -> bool:
    """Models keep a rate in a module or in a config, under many names."""
    modules = [module for module in modules_of(policy.module) if type(module) not in _WITHOUT_RATES]
    configs = {id(config): config for one in modules if isinstance(config := vars(one).get("config"), PreTrainedConfig)}
    settings = (setting for holder in (*modules, *configs.values()) for setting in vars(holder).items())
    if args.neftune_noise_alpha or any(
        isinstance(rate, float) and rate and _NOISE.search(name) for name, rate in settings
    ):
        return True
    return any(module.p for module in modules if isinstance(module, torch.nn.modules.dropout._DropoutNd))
