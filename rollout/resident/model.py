"""The forward pass of a Llama-shaped model over weights and KV memory that belong to someone else."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding

from rollout.resident.batch import ForwardBatch


class Layer(NamedTuple):
    attention_norm: torch.Tensor
    qkv: torch.Tensor
    qkv_bias: torch.Tensor | None
    query_norm: torch.Tensor | None
    key_norm: torch.Tensor | None
    output: torch.Tensor
    mlp_norm: torch.Tensor
    gate_up: torch.Tensor
    down: torch.Tensor
    cache: torch.Tensor  # [pages, kv_heads, page_size, 2 * head_size]: a key, then its value


class Model:
    """`ops` is `kernels` on a GPU, or `plain`, its reference. `weights` has vLLM's names and fused layout."""

    def __init__(
        self,
        ops: Any,
        config: Any,
        weights: Mapping[str, torch.Tensor],
        caches: Sequence[torch.Tensor],
        max_length: int,
        logits_dtype: torch.dtype,
    ) -> None:
        self.ops, self.max_length, self.logits_dtype = ops, max_length, logits_dtype
        self.vocab_size, self.heads, self.eps = config.vocab_size, config.num_attention_heads, config.rms_norm_eps
        self.pages, self.kv_heads, self.page_size, _ = caches[0].shape
        left = {name: weight.detach() for name, weight in weights.items()}
        self.embeddings = left.pop("model.embed_tokens.weight")
        self.head = left.pop("lm_head.weight", self.embeddings)[: self.vocab_size]
        self.norm = left.pop("model.norm.weight")
        self.layers = [_take_layer(left, f"model.layers.{index}.", cache) for index, cache in enumerate(caches)]
        assert not left, f"the model has weights that this forward pass does not use: {sorted(left)[:3]}"
        self.device = self.norm.device
        # Transformers' own table, rounded as it rounds it, so that the trainer sees the same angles.
        positions = torch.arange(max_length, device=self.device)[None]
        cos, sin = LlamaRotaryEmbedding(config).to(self.device)(self.norm, positions)
        half = cos.size(-1) // 2
        self.angles = torch.cat([cos[0, :, :half], sin[0, :, :half]], 1)

    def forward(self, batch: ForwardBatch, logits: torch.Tensor | None = None) -> None:
        """Store the batch's keys and values. If `logits` is given, also write the next token's logits there."""
        ops, eps = self.ops, self.eps
        update = torch.embedding(self.embeddings, batch.tokens)[None]
        residual = torch.zeros_like(update[0], dtype=torch.float32)
        for layer in self.layers:
            hidden = ops.add_norm(update, residual, layer.attention_norm, eps)
            queries = ops.rotate_and_store(ops.project(hidden, layer.qkv), layer, self.angles, batch, eps)
            if logits is None and layer is self.layers[-1]:
                return
            update = ops.project(ops.attend(queries, layer.cache, batch).flatten(1), layer.output)
            hidden = ops.add_norm(update, residual, layer.mlp_norm, eps)
            update = ops.project(ops.gate(hidden, layer.gate_up), layer.down)
        ops.logits(ops.add_norm(update, residual, self.norm, eps), self.head, logits)

    def copy_pages(self, copies: torch.Tensor) -> None:
        """`copies` is `[count, 2]`: from, to."""
        for layer in self.layers:
            layer.cache[copies[:, 1]] = layer.cache[copies[:, 0]]


def _take_layer(weights: dict[str, torch.Tensor], prefix: str, cache: torch.Tensor) -> Layer:
    return Layer(
        weights.pop(prefix + "input_layernorm.weight"),
        weights.pop(prefix + "self_attn.qkv_proj.weight"),
        weights.pop(prefix + "self_attn.qkv_proj.bias", None),
        weights.pop(prefix + "self_attn.q_norm.weight", None),
        weights.pop(prefix + "self_attn.k_norm.weight", None),
        weights.pop(prefix + "self_attn.o_proj.weight"),
        weights.pop(prefix + "post_attention_layernorm.weight"),
        weights.pop(prefix + "mlp.gate_up_proj.weight"),
        weights.pop(prefix + "mlp.down_proj.weight"),
        cache,
    )
