"""A model's forward pass, over the decoder's weights and cache."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from rollout.backends.resident.batch import ForwardBatch
from rollout.backends.resident.cache import Cache, State
from rollout.backends.resident.layers import (
    Attention,
    DeltaNet,
    Experts,
    LayerEmbedding,
    Mlp,
    ResidualNorm,
    WholeNormAttention,
)
from rollout.backends.resident.linear import Linear
from rollout.backends.resident.speculation.depth import StepCost
from rollout.model.families import family_of
from rollout.model.modules import backbone_of
from rollout.model.spec import ModelSpec


class _Step(NamedTuple):
    """One part of a layer, and the join that leads into it."""

    join: ResidualNorm
    part: Any
    layer: int | None  # if it is that layer's first part


class Model:
    def __init__(
        self,
        ops: Any,
        meta_model: Any,
        rotary_config: Any,
        weights: Mapping[str, Any],
        cache: Cache,
        max_length: int,
        logits_dtype: torch.dtype,
    ) -> None:
        """`meta_model` is the Transformers model, whose own weights are not read. `weights` is `Weights.by_name`."""
        self.ops, self.max_length, self.cache, self.logits_dtype = ops, max_length, cache, logits_dtype
        self._family = family_of(meta_model.config)
        self._config = config = meta_model.config.get_text_config()
        self._backbone = backbone = backbone_of(meta_model)
        self._spec = spec = ModelSpec.from_config(config)
        self.vocab_size, self.hidden_size, self.window = spec.vocab_size, spec.hidden_size, spec.window
        self.heads = [(one.heads, one.kv_heads, one.head_size) for one in spec.layers if one.mixer != "linear"]

        self._left = dict(weights)
        self._embeddings = self._left.pop("embed_tokens.weight")
        self._head = self._left.pop("lm_head.weight", self._embeddings)
        self.device, self.dtype = self._head.device, self._head.dtype
        self._has_fp8 = any(isinstance(one, Linear) and one.fp8_scales is not None for one in weights.values())
        self._rotary = type(backbone.rotary_emb)(rotary_config).to(self.device)
        self._angles: dict[tuple[str, ...], Tensor] = {}

        scale = getattr(backbone.embed_tokens, "scalar_embed_scale", getattr(config, "embedding_multiplier", 1))
        self._embedding_scale = torch.tensor(scale, dtype=self.dtype).item()  # rounded, as Transformers has it
        names = "embed_tokens_per_layer", "per_layer_model_projection", "per_layer_projection_norm"
        self._per_layer = [self._left.pop(key) for name in names if (key := f"{name}.weight") in self._left]
        self._steps, self._last_join = self._take_layers()
        self._last_store = max(at for at, step in enumerate(self._steps) if getattr(step.part, "stores", False))
        self.mixtures = [step.part for step in self._steps if isinstance(step.part, Experts)]
        self.step_cost = self._step_cost(weights)
        assert not self._left, f"the model has weights that this forward pass does not use: {sorted(self._left)[:3]}"

    def forward(self, batch: ForwardBatch, logits: Tensor | None = None) -> None:
        """Stores the batch's keys, values and states. If `logits` is given, it also writes the next token's there."""
        ops, update = self.ops, self._embeddings[batch.tokens]  # `embedding` is slow for few tokens
        if self._embedding_scale != 1:
            update *= self._embedding_scale
        places, features = batch.images or (batch.tokens, ())
        if features:
            update.index_copy_(0, places, features[0])
        if self._per_layer:
            batch = batch._replace(layer_embeddings=self._layer_embeddings(batch.tokens, update))
        residual, update = torch.zeros_like(update, dtype=torch.float32), update[None]
        add_norm = ops.add_norm_and_quantize if self._has_fp8 else ops.add_norm
        for at, (join, part, layer) in enumerate(self._steps):
            if layer and layer < len(features):  # Qwen3-VL adds more of an image after each of its first layers
                residual.index_add_(0, places, features[layer].float())
            hidden = add_norm(update, residual, join)
            if logits is None and at == self._last_store:
                part.store(ops, hidden, batch)
                return
            update = part(ops, hidden, batch)
        hidden = ops.add_norm(update, residual, self._last_join)
        ops.logits(hidden, self._head, logits)
        divisor, cap = getattr(self._config, "logits_scaling", 1), getattr(self._config, "final_logit_softcapping", 0)
        if divisor != 1 or cap:
            ops.squash(logits, 1 / divisor, cap or 0)

    def angles_at(self, positions: Tensor, *kind: str) -> Tensor:
        """Transformers' own, rounded as it rounds them. `positions` is `[tokens]`, or `[3, tokens]`."""
        positions = positions.expand(3, -1) if hasattr(self._rotary, "mrope_section") else positions
        cos, sin = self._rotary(self._head, positions.unsqueeze(-2), *kind)
        return torch.cat([one[0].chunk(1 + self._family.repeats_angles, 1)[0] for one in (cos, sin)], 1)

    def _step_cost(self, weights: Mapping[str, Any]) -> StepCost:
        read = self._head.nbytes + sum(one.nbytes for name, one in weights.items() if name.startswith("layers."))
        mixtures = self.mixtures
        routed = sum(one.gate_up.nbytes + one.down.nbytes for one in mixtures)
        share = mixtures[0].active / mixtures[0].router.columns if mixtures else 0.0
        key_bytes = self._spec.kv_bytes(self.cache.size.kv_dtype or self.dtype)
        return StepCost(len(self._spec.layers), read - routed, key_bytes, routed, share)

    def _table(self, *kind: str) -> Tensor:
        if kind not in self._angles:
            self._angles[kind] = self.angles_at(torch.arange(self.max_length, device=self.device), *kind)
        return self._angles[kind]

    def _layer_embeddings(self, tokens: Tensor, embedded: Tensor) -> Tensor:
        table, projection, norm = self._per_layer
        projected = (F.linear(embedded, projection) * embedded.size(1) ** -0.5).unflatten(1, (-1, len(norm)))
        normed = F.rms_norm(projected, norm.shape, norm, self._config.rms_norm_eps)
        return normed.add_(torch.embedding(table, tokens).view_as(normed), alpha=len(norm) ** 0.5).mul_(0.5**0.5)

    def _take_layers(self) -> tuple[list[_Step], ResidualNorm]:
        config, family, steps = self._config, self._family, []
        is_gelu = activation(config) != "silu"
        join = ResidualNorm(None, config.rms_norm_eps, self.dtype, family.norm_offset)
        for index, memory in enumerate(self.cache.of_layers):

            def take(name: str | None, suffix: str = ".weight", index: int = index) -> Any:
                return self._left.pop(f"layers.{index}.{name}{suffix}", None)

            mixer = self._delta_net(take, memory) if isinstance(memory, State) else self._attention(take, memory, index)
            mlp = self._experts(take, index) or Mlp(take("mlp.gate_up_proj"), take("mlp.down_proj"), is_gelu)
            parts: list[tuple[Any, Any]] = [(mixer, family.mixer_norms), (mlp, family.mlp_norms)]
            if self._per_layer:
                embedding = LayerEmbedding(index, take("per_layer_input_gate"), take("per_layer_projection"))
                parts.append((embedding, (None, "post_per_layer_input_norm")))
            for part, (before, after) in parts:
                steps.append(_Step(join._replace(before=take(before)), part, index if part is mixer else None))
                join = join._replace(after=take(after), scale=getattr(config, "residual_multiplier", 1.0), keep=None)
            join = join._replace(keep=take("layer_scalar", ""))
        return steps, join._replace(before=self._left.pop("norm.weight"))

    def _attention(self, take: Callable[..., Any], pages: Tensor, index: int) -> Attention:
        spec, config, module = self._spec.layers[index], self._config, self._backbone.layers[index].self_attn
        kind = [config.layer_types[index]] if "rope_type" not in config.rope_parameters else []
        attention = Attention(
            take("self_attn.qkv_proj"),
            take("self_attn.o_proj"),
            pages,
            spec.heads,
            module.scaling,
            self._table(*kind) if getattr(module, "use_rope", True) else None,
            config.rms_norm_eps,
            window=spec.window if spec.window < self.max_length or self.cache.size.window_pages else 0,
            bias=take("self_attn.qkv_proj", ".bias"),
            norm_offset=self._family.norm_offset,
            norms_values=self._family.norms_values,
            is_gated=self._family.gates_attention,
            stores=spec.kv_source is None,
            query_dtype=self.dtype,
            sinks=take("self_attn.sinks", ""),
            output_bias=take("self_attn.o_proj", ".bias"),
        )
        query_norm, key_norm = take("self_attn.q_norm"), take("self_attn.k_norm")
        if query_norm is not None and len(query_norm) > spec.head_size:
            return WholeNormAttention(**vars(attention), whole_norms=(query_norm, key_norm))
        return replace(attention, query_norm=query_norm, key_norm=query_norm if key_norm is None else key_norm)

    def _experts(self, take: Callable[..., Any], index: int) -> Experts | None:
        """Returns None for a dense layer, of which a mixture may have some."""
        if (router := take(name := self._family.router)) is None:
            return None
        block = name.partition(".")[0]
        module, shared_gate = getattr(self._backbone.layers[index], block).experts, take(f"{block}.shared_expert_gate")
        shared = Mlp(take(f"{block}.shared_expert.gate_up_proj"), take(f"{block}.shared_expert.down_proj"), False)
        return Experts(
            router,
            take(f"{block}.experts.gate_up_proj", ""),
            take(f"{block}.experts.down_proj", ""),
            self._spec.layers[index].experts,
            normalises=getattr(self._backbone.layers[index].get_submodule(name), "norm_topk_prob", True),
            router_bias=take(name, ".bias"),
            gate_up_bias=take(f"{block}.experts.gate_up_proj_bias", ""),
            down_bias=take(f"{block}.experts.down_proj_bias", ""),
            clamp=(module.alpha, module.limit) if hasattr(module, "limit") else None,
            shared=shared_gate and (shared, shared_gate),
        )

    def _delta_net(self, take: Callable[..., Any], state: State) -> DeltaNet:
        names = "in_proj_qkvz.weight", "in_proj_ba.weight", "conv1d.weight", "A_log", "dt_bias", "norm.weight"
        qkvz, rates, convolution, log_decay, bias, norm = (take(f"linear_attn.{name}", "") for name in names)
        output, eps = take("linear_attn.out_proj"), self._config.rms_norm_eps
        return DeltaNet(qkvz, rates, convolution, log_decay, bias, norm, output, state, eps)


def activation(config: Any) -> str:
    return getattr(config, "hidden_activation", None) or config.hidden_act
