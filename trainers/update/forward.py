"""A packed batch through the model's own layers, compiled, and recomputing only what the budget has no room for."""

from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedConfig
from transformers.modeling_outputs import BaseModelOutputWithPast

from rollout.policy import is_a, unwrap
from trainers.replacing import replaced
from trainers.update.attention import Segments, packed_attention
from trainers.update.budget import Budget, Load
from trainers.update.casts import Casts
from trainers.update.compiler import CompileFailed, Compiler
from trainers.update.hooks import has_users_hooks
from trainers.update.packing import PackedBatch


def final_states(backbone: Any, batch: PackedBatch, budget: Budget, casts: Casts, may_compile: bool) -> Tensor:
    """The backbone's forward pass, without masks or a cache. Returns `[targets, hidden size]`."""
    inner = (module for layer in backbone.layers for module in layer.modules() if module is not layer)
    if budget.compiler.is_on and any(map(has_users_hooks, inner)):  # compiled code misses hooks that come and go
        budget.compiler.turn_off("a module inside one has a hook")

    def forward(input_ids: Tensor, inputs_embeds: Tensor | None = None, **_: Any) -> Any:
        hidden = backbone.embed_tokens(input_ids) if inputs_embeds is None else inputs_embeds
        return BaseModelOutputWithPast(_through_layers(backbone, hidden, batch, budget, casts, may_compile))

    with replaced(vars(backbone), forward=forward):  # so that its hooks run
        hidden = backbone(input_ids=batch.ids).last_hidden_state
    return hidden[0, hidden.size(1) - len(batch.targets) :]


def _through_layers(
    backbone: Any, hidden: Tensor, batch: PackedBatch, budget: Budget, casts: Casts, may_compile: bool
) -> Any:
    config, layers, has_grad = backbone.config, backbone.layers, torch.is_grad_enabled()
    if config.model_type == "granite":
        hidden = hidden * config.embedding_multiplier
    # The first layer's input must look like the others', or it would be compiled apart from them.
    if not has_grad:
        hidden = hidden.detach()
    elif any(parameter.requires_grad for parameter in layers[0].parameters()):
        hidden.requires_grad_()
    # These two families have other rotary frequencies in their windowed layers.
    kinds = config.layer_types if config.model_type in ("gemma3_text", "olmo3") else [None] * len(layers)
    angles = {kind: backbone.rotary_emb(hidden, batch.positions, *filter(None, [kind])) for kind in set(kinds)}
    for index, (layer, kind) in enumerate(zip(layers, kinds, strict=True)):
        is_kept = index >= budget.level(Load.of(batch))  # which changes if compiling fails
        compiler = budget.compiler if may_compile and budget.compiler.is_on else None
        call = partial(_LayerCall(compiler, casts, is_kept), layer)
        call = partial(call, position_embeddings=angles[kind], attention_mask=batch.segments)
        may_recompute = has_grad and layer.training and layer.gradient_checkpointing
        hidden = layer._gradient_checkpointing_func(call, hidden) if may_recompute and not is_kept else call(hidden)
    return backbone.norm(hidden)


@dataclass
class _LayerCall:
    """It sets up all that a packed call changes, because recomputation makes the same call again, later."""

    compiler: Compiler | None
    casts: Casts
    is_kept: bool

    def __call__(self, layer: Any, *args: Any, **kwargs: Any) -> Any:
        with ExitStack() as stack:
            for module in layer.modules():
                if isinstance(config := vars(module).get("config"), PreTrainedConfig):  # a copied layer has its own
                    stack.enter_context(packed_attention(config))
                if is_a(module, "CheckpointWrapper"):  # FSDP's own recomputation
                    checkpoint = partial(self._through, module.checkpoint_fn)
                    stack.enter_context(replaced(vars(module), checkpoint_fn=checkpoint))
                elif "self_attn" in module._modules and module is unwrap(module):
                    forward = vars(module).get("forward", partial(self._forward, module))  # a library's own stays
                    stack.enter_context(replaced(vars(module), gradient_checkpointing=False, forward=forward))
                elif self.compiler and is_a(module, "LoraLayer"):  # the compiler notes which of them share one list
                    stack.enter_context(replaced(vars(module), _active_adapter=[*module.active_adapters]))
            return layer(*args, **kwargs)

    def _through(self, checkpoint: Callable[..., Any], module: Any, *args: Any, **kwargs: Any) -> Any:
        return checkpoint(partial(self, module), *args, **kwargs)

    def _forward(self, layer: Any, hidden: Tensor, position_embeddings: Any, attention_mask: Segments) -> Any:
        """Inside the layer's own call, where FSDP has gathered its weights."""
        segments = attention_mask
        inputs = layer, hidden, position_embeddings, segments
        with self.casts.applied(layer, self.is_kept), ExitStack() as stack:
            if self.compiler:
                varying = [(one, 1) for one in (hidden, *position_embeddings, segments.starts, segments.host_starts)]
                with suppress(CompileFailed):
                    return self.compiler.run(_layer_forward, [*varying, (segments.keys, 0)], *inputs)
                self.compiler = None
            for norm in filter(_is_plain_norm, layer.modules()):
                stack.enter_context(replaced(vars(norm), forward=partial(_fused_norm, norm)))
            return _layer_forward(*inputs)


def _layer_forward(layer: Any, hidden: Tensor, position_embeddings: Any, segments: Segments) -> Any:
    return type(layer).forward(layer, hidden, position_embeddings=position_embeddings, attention_mask=segments)


def _is_plain_norm(module: Any) -> bool:
    """Gemma's is of another form, and one that a library has replaced stays."""
    is_plain = type(module).__module__.startswith("transformers.") and "forward" not in vars(module)
    return is_plain and type(module).__name__.endswith("RMSNorm") and hasattr(module, "variance_epsilon")


def _fused_norm(norm: Any, states: Tensor) -> Any:
    """One kernel. Transformers spells it out in some twenty, counting the backward pass."""
    if states.dtype != norm.weight.dtype:
        return type(norm).forward(norm, states)
    with torch.autocast(states.device.type, enabled=False):  # the kernel works in float32 by itself
        return torch.nn.functional.rms_norm(states, states.shape[-1:], norm.weight, norm.variance_epsilon)
