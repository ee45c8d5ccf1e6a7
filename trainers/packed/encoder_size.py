"""Estimates the activations of an image encoder, which is taken to be a transformer over patches."""

import math
from typing import Any

from rollout.model.policy import Policy, is_a


def count_patches(config: Any, pixel_values: int) -> float:
    """0 for an encoder that takes no patches."""
    vision = getattr(config, "vision_config", None)
    if not (sides := getattr(vision, "patch_size", None)):
        return 0
    area = sides**2 if isinstance(sides, int) else math.prod(sides)
    return pixel_values / (3 * area * getattr(vision, "temporal_patch_size", 1))


def patch_activations(policy: Policy, recomputes: bool) -> tuple[int, int]:
    """How many numbers the encoder holds for one patch, in training and in a pass without a gradient."""
    vision = getattr(policy.config, "vision_config", None)
    depth = getattr(vision, "depth", 0) or getattr(vision, "num_hidden_layers", 0)
    width = getattr(vision, "embed_dim", 0) or getattr(vision, "hidden_size", 0)
    scoring = width * (depth + 16)  # some models keep each layer's output
    if recomputes:  # Transformers then takes a gradient through a frozen encoder too
        return width * (depth + 40), scoring
    layers = (
        one for one in policy.base.get_encoder(modality="image").modules() if is_a(one, "GradientCheckpointingLayer")
    )
    trains = any(weight.requires_grad for layer in layers for weight in layer.parameters())
    return 20 * depth * width if trains else scoring, scoring
