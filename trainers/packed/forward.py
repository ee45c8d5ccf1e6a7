"""A packed batch through the model's own layers, compiled, and recomputing only what the budget has no room for."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import save_on_cpu
from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedConfig
from transformers.modeling_outputs import BaseModelOutputWithPast

from rollout.model.families import family_of
from rollout.model.modules import backbone_of, modules_of
from rollout.model.policy import is_a, unwrap
from trainers.packed.attention import Segments, packed_attention
from trainers.packed.backbones import BACKBONES, Llama
from trainers.packed.budget import Budget, Load
from trainers.packed.casts import Casts
from trainers.packed.chunks import in_chunks
from trainers.packed.compiler import CompileFailed, Compiler
from trainers.packed.experts import compilable
from trainers.packed.packing import PackedBatch
from trainers.replacing import replaced


class States(NamedTuple):
    hidden: Tensor  # [targets, hidden size]
    router_logits: tuple[Tensor, ...]  # of each layer with experts, if the batch counts its tokens' copies
    logits_fit: bool  # in the budget, until the backward pass


def final_states(model: Any, batch: PackedBatch, budget: Budget, casts: Casts, may_compile: bool) -> States:
    """The forward pass of the model's backbone, without masks or a cache."""
    backbone, kind = backbone_of(model), BACKBONES[family_of(model.config).packed_as]
    routed: list[Tensor] | None = None if batch.copies is None else []

    def forward(input_ids: Tensor, inputs_embeds: Tensor | None = None, **_: Any) -> Any:
        hidden = backbone.embed_tokens(input_ids) if inputs_embeds is None else inputs_embeds
        hidden = _through_layers(kind(model, batch), input_ids, hidden, routed, budget, casts, may_compile)
        return BaseModelOutputWithPast(backbone.norm(hidden))

    with replaced(vars(backbone), forward=forward):  # its own call runs the hooks of libraries
        ids = batch.ids if backbone is model.base_model else kind.text_ids(model.config, batch.ids)
        hidden = backbone(input_ids=ids).last_hidden_state[0, batch.predictors]
    return States(hidden, tuple(routed or ()), not budget.savings(Load.of(batch)).recomputes_logits)


def _through_layers(
    family: Llama, ids: Tensor, hidden: Tensor, routed: list[Tensor] | None,
    budget: Budget, casts: Casts, may_compile: bool,
) -> Tensor:  # fmt: skip
    layers, batch, has_grad = family.backbone.layers, family.batch, torch.is_grad_enabled()
    hidden = family.first_states(hidden)
    # The first layer's input must look like the others', or it would be compiled apart from them.
    if not has_grad:
        hidden = hidden.detach()
    elif any(parameter.requires_grad for parameter in layers[0].parameters()):
        hidden.requires_grad_()
    for index, (layer, inputs) in enumerate(zip(layers, family.layer_inputs(ids, hidden), strict=True)):
        savings = budget.savings(Load.of(batch))  # which change if compiling fails
        is_kept = index >= savings.recomputed
        compiler = budget.compiler if may_compile and budget.compiler.is_on else None
        routers = {} if routed is None else {one: _Recorder(one.forward) for one in _routers(family.backbone, layer)}
        forwards = (inputs.forwards or {}) | {router: recorder.run for router, recorder in routers.items()}
        call = partial(_LayerCall(family, compiler, casts, is_kept, savings.chunks_mlp, forwards), layer)
        call = partial(call, attention_mask=batch.segments, **inputs.arguments)
        is_asked = layer.training and layer.gradient_checkpointing
        if is_kept or not has_grad or not (is_asked or budget.settings.recomputes_unasked):
            hidden = call(hidden)
        else:
            # The layer's own function may be of the reentrant form, which would cut the gradients of these.
            takes_own = is_asked and not family.shares_between_layers and routed is None
            recompute = layer._gradient_checkpointing_func if takes_own else partial(checkpoint, use_reentrant=False)
            with save_on_cpu(pin_memory=True) if index < savings.offloaded else nullcontext():
                hidden = recompute(call, hidden)  # it saves only `hidden`
        if routed is not None:
            routed += [recorder.logits for recorder in routers.values() if recorder.logits is not None]
        hidden = family.after_layer(index, hidden)
    return hidden


@dataclass
class _LayerCall:
    """It sets up all that a packed call changes, because recomputation makes the same call again, later."""

    family: Llama
    compiler: Compiler | None
    casts: Casts
    is_kept: bool
    chunks_mlp: bool
    forwards: dict[Any, Callable[..., Any]]

    def __call__(self, layer: Any, *args: Any, **kwargs: Any) -> Any:
        with self._set_up(layer), self._chunking(layer.mlp) if self.chunks_mlp else nullcontext():
            return layer(*args, **kwargs)

    @contextmanager
    def _set_up(self, layer: Any) -> Iterator[None]:
        with ExitStack() as stack:
            for module in modules_of(layer):
                if isinstance(config := vars(module).get("config"), PreTrainedConfig):  # a copied layer has its own
                    stack.enter_context(packed_attention(config))
                if module in self.forwards:
                    stack.enter_context(replaced(vars(module), forward=self.forwards[module]))
                elif is_a(module, "CheckpointWrapper"):  # FSDP's own recomputation
                    through = partial(self._through, module.checkpoint_fn)
                    stack.enter_context(replaced(vars(module), checkpoint_fn=through))
                elif is_a(module, "GradientCheckpointingLayer") and module is unwrap(module):
                    forward = vars(module).get("forward", partial(self._forward, module))  # a library's own stays
                    stack.enter_context(replaced(vars(module), gradient_checkpointing=False, forward=forward))
                elif self.compiler and is_a(module, "LoraLayer"):  # the compiler notes which of them share one list
                    stack.enter_context(replaced(vars(module), _active_adapter=[*module.active_adapters]))
                elif self.compiler and vars(module).get("has_gate"):
                    stack.enter_context(compilable(module))
            yield

    def _chunking(self, mlp: Any) -> AbstractContextManager[None]:
        run_chunk = partial(self._run_chunk, mlp, vars(mlp).get("forward"))
        return replaced(vars(mlp), forward=partial(in_chunks, run_chunk))

    def _run_chunk(self, mlp: Any, librarys_forward: Callable[[Tensor], Tensor] | None, states: Tensor) -> Tensor:
        """Runs the MLP on one chunk. Its recomputation comes outside the layer's call, so this sets up again."""
        with self._set_up(mlp), self.casts.applied(mlp, keep=False):
            if librarys_forward:
                return librarys_forward(states)
            if self.compiler:
                states = states.clone()  # or the compiler would note the chunk's offset
                with suppress(CompileFailed):
                    return self.compiler.run(_mlp_forward, [(states, 1)], mlp, states)
                self.compiler = None
            return _mlp_forward(mlp, states)

    def _through(self, checkpoint: Callable[..., Any], module: Any, *args: Any, **kwargs: Any) -> Any:
        return checkpoint(partial(self, module), *args, **kwargs)

    def _forward(self, layer: Any, hidden: Tensor, attention_mask: Segments, **arguments: Any) -> Any:
        """Inside the layer's own call, where FSDP has gathered its weights."""
        with self.casts.applied(layer, self.is_kept), ExitStack() as stack:
            if self.compiler and not self.chunks_mlp:  # in one graph, the chunks' tensors could all exist at once
                with suppress(CompileFailed):
                    run = partial(_run_compiled, self.compiler, layer, hidden, attention_mask)
                    return self.family.run_compiled(run, layer, arguments)
                self.compiler = None
            fuses = family_of(self.family.model.config).has_llama_norms
            for norm in filter(_is_plain_norm, modules_of(layer)) if fuses else ():
                stack.enter_context(replaced(vars(norm), forward=partial(_fused_norm, norm)))
            return _layer_forward(layer, hidden, attention_mask, arguments)


def _run_compiled(
    compiler: Compiler, layer: Any, hidden: Tensor, segments: Segments,
    arguments: dict[str, Any], varying: list[tuple[Tensor, int]],
) -> Any:  # fmt: skip
    along_row = hidden, *arguments["position_embeddings"], segments.starts, segments.host_starts
    varying = [*varying, *((one, 1) for one in along_row), (segments.keys, 0)]
    return compiler.run(_layer_forward, varying, layer, hidden, segments, arguments)


def _layer_forward(layer: Any, hidden: Tensor, segments: Segments, arguments: dict[str, Any]) -> Any:
    return type(layer).forward(layer, hidden, attention_mask=segments, **arguments)


def _mlp_forward(mlp: Any, states: Tensor) -> Tensor:
    return type(mlp).forward(mlp, states)


def _routers(backbone: Any, layer: Any) -> list[Any]:
    """Returns those whose logits Transformers gives to the auxiliary loss. Granite's are not among them."""
    recorder = (backbone._can_record_outputs or {}).get("router_logits")
    return [module for module in modules_of(layer) if recorder and isinstance(module, recorder.target_class)]


class _Recorder:
    """Keeps a router's logits. The compiler knows a method by its code, so all layers still share one graph."""

    def __init__(self, forward: Callable[..., Any]) -> None:
        self._forward = forward
        self.logits: Tensor | None = None
        """None unless the router has run. Under `modules_to_save` a layer has two, and runs one."""

    def run(self, *args: Any) -> Any:
        output = self._forward(*args)
        self.logits = output[0]
        return output


def _is_plain_norm(module: Any) -> bool:
    """True for one of Transformers' own norms, unless a library has replaced its forward pass."""
    is_stock = type(module).__module__.startswith("transformers.") and "forward" not in vars(module)
    return is_stock and type(module).__name__.endswith("RMSNorm")


def _fused_norm(norm: Any, states: Tensor) -> Any:
    """One kernel. Transformers spells it out in some twenty, counting the backward pass."""
    if states.dtype != norm.weight.dtype:
        return type(norm).forward(norm, states)
    with torch.autocast(states.device.type, enabled=False):  # the kernel works in float32 by itself
        return torch.nn.functional.rms_norm(states, states.shape[-1:], norm.weight, norm.variance_epsilon)
