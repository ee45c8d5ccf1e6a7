"""Standing in for the model in TRL's scoring call, to score packed rows, or over each token's sampling mask."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import torch
from transformers.models.mixtral.modeling_mixtral import load_balancing_loss_func

from rollout.model.policy import Policy
from rollout.support import Support
from trainers.compat.trl import logit_scale, scored_vocab_size
from trainers.generation.sampling_masks import SamplingMasks
from trainers.packed.compiler import Compiler
from trainers.packed.forward import States
from trainers.packed.head import Distribution, Head
from trainers.packed.hooks import without_users_hooks
from trainers.packed.packing import PackedBatch
from trainers.replacing import replaced


@dataclass
class Scorer:
    """Answers as TRL's fused output layer does. Any other use goes to the model."""

    model: Any  # the policy or the reference, inside its wrappers
    temperature: float
    has_float32_head: bool
    masks: SamplingMasks
    width: int  # of the completions, which are the last columns
    pack: Callable[[torch.Tensor, torch.Tensor], PackedBatch | None]
    run_layers: Callable[[Any, PackedBatch], States]
    compiler: Compiler
    check_images: Callable[[Any, bool], None]  # takes the model, and whether the pass has any

    def __getattr__(self, name: str) -> Any:
        return getattr(self.model, name)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if args or not kwargs.get("fused_lm_head"):
            return self.model(*args, **kwargs)
        inputs = {name: kwargs[name] for name in kwargs.keys() - {"fused_lm_head", "labels", "support_ids"}}
        is_text = inputs.keys() - {"output_router_logits"} == {"input_ids", "attention_mask"}
        packed = self.pack(inputs["input_ids"], inputs["attention_mask"]) if is_text else None
        is_routed = "output_router_logits" in inputs
        packed = None if packed and packed.copies is None and is_routed else packed
        self.check_images(self.model, bool(packed.images) if packed else "pixel_values" in inputs)
        if not packed and "support_ids" not in kwargs:
            return self.model(**kwargs)

        labels, support = kwargs["labels"][:, -self.width :], None
        if "support_ids" in kwargs:
            support = self.masks.find(kwargs["support_ids"][:, -self.width :], labels != -100)
        places = packed.places if packed else (labels != -100).flatten().nonzero()[:, 0]
        base = Policy(self.model).base

        def forward(*_: Any, **__: Any) -> tuple[torch.Tensor, torch.Tensor | None]:
            if packed:
                hidden, routed, logits_fit = self.run_layers(base, packed)
                aux_loss = _aux_loss(base, routed, packed.copies) if is_routed else None
                return self._score(base, hidden, packed.targets, support, logits_fit), aux_loss
            output = base.base_model(**inputs, use_cache=False)
            hidden = output.last_hidden_state[:, -self.width - 1 : -1].flatten(0, 1)[places]
            aux_loss = _aux_loss(base, output.router_logits, inputs["attention_mask"]) if is_routed else None
            return self._score(base, hidden, labels.flatten()[places], support, False), aux_loss

        # The call goes through the model's wrappers, which average gradients and gather weights.
        with replaced(vars(base), forward=forward), torch.compiler.set_stance("force_eager"):
            scores, aux_loss = self.model(input_ids=inputs["input_ids"])
        padded = scores.new_zeros(labels.numel(), 2).index_copy(0, places.to(scores.device), scores)
        log_probs, entropy = padded.view(*labels.shape, 2).to(labels.device).unbind(-1)
        return SimpleNamespace(log_probs=log_probs, entropy=entropy, aux_loss=aux_loss)

    def _score(self, base: Any, hidden: Any, targets: Any, support: Support | None, keeps_logits: bool) -> Any:
        text, head, device = base.config.get_text_config(), base.get_output_embeddings(), hidden.device.type
        softcap = getattr(text, "final_logit_softcapping", None)
        form = Distribution(logit_scale(text), softcap, self.temperature, self.masks.constrained)
        score = Head(form, targets, support, keeps_logits, self.compiler)
        dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else hidden.dtype
        dtype = torch.float32 if self.has_float32_head else dtype
        # A wrapper, such as that of `modules_to_save`, holds the layer that owns the weight.
        weight = head.weight
        linear = next((module for module in head.modules() if module._parameters.get("weight") is weight), head)

        def forward(states: torch.Tensor) -> Any:
            weight, bias = linear.weight, linear.bias
            if size := scored_vocab_size(text):
                weight, bias = weight[:size], None if bias is None else bias[:size]
            return score(states.to(dtype), weight, bias)

        # Inside the output layer's own call, FSDP, DeepSpeed and a device map have its weight in place.
        # TRL does not call it, and so runs no user's hooks.
        with _running(head, linear), _running(linear, forward):
            return head(hidden)


@contextmanager
def _running(module: Any, forward: Callable[..., Any]) -> Iterator[None]:
    """Inside, a call of the module runs `forward`, and only the hooks of libraries."""
    name = "_old_forward" if hasattr(module, "_hf_hook") else "forward"
    with replaced(vars(module), **{name: forward}), without_users_hooks(module):
        yield


def _aux_loss(base: Any, router_logits: Any, weights: Any) -> Any:
    """Transformers weighs each token by its mask, so a token that stands for several takes their number."""
    if not router_logits:
        return weights.new_zeros((), dtype=torch.float32)
    active = base.config.get_text_config().num_experts_per_tok
    return load_balancing_loss_func(router_logits, router_logits[0].size(-1), active, weights)
