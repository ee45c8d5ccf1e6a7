"""TRL's fused output layer: how it reads a config, and a stand-in that answers as it does."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import torch


def logit_scale(config: Any) -> float:
    """What TRL's output layer multiplies a model's logits by."""
    for name in ("logit_scale", "output_multiplier", "lm_head_multiplier"):
        if (scale := getattr(config, name, None)) is not None:
            return scale
    if (scaling := getattr(config, "logits_scaling", None)) is not None:
        return scaling if config.model_type == "hyperclovax" else 1 / scaling
    return 1 / (getattr(config, "logits_mup_width_multiplier", None) or 1.0)


def scored_vocab_size(config: Any) -> int | None:
    """How many leading rows of a padded output layer TRL scores. None means all."""
    return getattr(config, "unpadded_vocab_size", None)


@dataclass
class FusedHead:
    """Stands in for the model in TRL's scoring call. Any other use goes to the model."""

    model: Any
    width: int  # of the completions, which are the last columns
    score: Callable[[dict[str, Any], torch.Tensor, torch.Tensor | None], tuple[Any, Any, Any] | None]
    """Takes the model's inputs, the mask of the tokens to score and their `sampling_mask`. Returns their logprobs and
    entropies and the auxiliary loss, or None to leave the call to the model."""

    def __getattr__(self, name: str) -> Any:
        return getattr(self.model, name)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if args or not kwargs.get("fused_lm_head"):
            return self.model(*args, **kwargs)
        inputs = {name: kwargs[name] for name in kwargs.keys() - {"fused_lm_head", "labels", "support_ids"}}
        sampling_mask = kwargs["support_ids"][:, -self.width :] if "support_ids" in kwargs else None
        if not (scores := self.score(inputs, kwargs["labels"][:, -self.width :] != -100, sampling_mask)):
            return self.model(**kwargs)
        return SimpleNamespace(log_probs=scores[0], entropy=scores[1], aux_loss=scores[2])


def image_inputs(trainer: Any, images: Sequence[Any], input_ids: torch.Tensor) -> dict[str, torch.Tensor]:
    """Returns what the model takes for these rows' images."""
    return trainer._get_image_inputs(images, input_ids)
