"""A packed batch through the model's own layers."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch

from rollout.policy import is_a
from trainers.replacing import replaced
from trainers.update.attention import packed_attention
from trainers.update.packing import PackedBatch


def final_states(backbone: Any, batch: PackedBatch) -> torch.Tensor:
    """`[targets, hidden size]`. This is the backbone's forward pass, without its masks and cache."""
    config = backbone.config
    hidden = backbone.embed_tokens(batch.ids)
    if config.model_type == "granite":
        hidden = hidden * config.embedding_multiplier
    # These two families have other rotary frequencies in their windowed layers.
    kinds = config.layer_types if config.model_type in ("gemma3_text", "olmo3") else [None] * len(backbone.layers)
    angles = {kind: backbone.rotary_emb(hidden, batch.positions, *filter(None, [kind])) for kind in set(kinds)}
    for layer, kind in zip(backbone.layers, kinds, strict=True):
        call = partial(_call, config, layer, position_embeddings=angles[kind], segments=batch.segments)
        recomputes = getattr(layer, "gradient_checkpointing", False) and layer.training
        hidden = layer._gradient_checkpointing_func(call, hidden) if recomputes else call(hidden)
    return backbone.norm(hidden)[0, hidden.size(1) - len(batch.targets) :]


def _call(config: Any, layer: Any, *args: Any, **kwargs: Any) -> Any:
    """All that a packed call changes is set up in here, because recomputation makes the call again, later."""
    with packed_attention(config), ExitStack() as stack:
        for module in layer.modules():
            stack.enter_context(replaced(vars(module), **_changes(config, module)))
        return layer(*args, **kwargs)


def _changes(config: Any, module: Any) -> dict[str, Any]:
    if is_a(module, "CheckpointWrapper"):  # FSDP's own recomputation
        return {"checkpoint_fn": partial(_through, module.checkpoint_fn, config)}
    if getattr(module, "gradient_checkpointing", False):
        return {"gradient_checkpointing": False}
    # Gemma's norm is of another form, and one that a library has replaced stays.
    is_plain = type(module).__module__.startswith("transformers.") and "forward" not in vars(module)
    if is_plain and type(module).__name__.endswith("RMSNorm") and hasattr(module, "variance_epsilon"):
        return {"forward": partial(_fused_norm, module)}
    return {}


def _through(checkpoint: Callable[..., Any], config: Any, module: Any, *args: Any, **kwargs: Any) -> Any:
    return checkpoint(partial(_call, config, module), *args, **kwargs)


def _fused_norm(norm: Any, states: torch.Tensor) -> Any:
    """One kernel. Transformers spells it out in some twenty, counting the backward pass."""
    if states.dtype != norm.weight.dtype:
        return type(norm).forward(norm, states)
    with torch.autocast(states.device.type, enabled=False):  # the kernel works in float32 by itself
        return torch.nn.functional.rms_norm(states, states.shape[-1:], norm.weight, norm.variance_epsilon)
