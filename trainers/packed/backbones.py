"""What each kind of backbone does around its layers, for a packed row. The table of families says which a model has."""

from collections import UserDict
from collections.abc import Callable
from types import MethodType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rollout.images import joined_features, media_tokens
from rollout.model.modules import backbone_of
from rollout.model.policy import compute_dtype, unwrap
from trainers.packed import delta_tree
from trainers.packed.compiler import CompileFailed
from trainers.packed.delta_net import Buckets, packed_forward
from trainers.packed.packing import PackedBatch

Run = Callable[[dict[str, Any], list[tuple[Tensor, int]]], Tensor]


class LayerInputs(NamedTuple):
    arguments: dict[str, Any]
    """Beside the hidden states and the mask."""
    forwards: dict[Any, Callable[..., Any]] | None = None
    """Stand-ins for modules inside the layer."""


class Llama:
    """Tokens meet only in attention, which is causal, perhaps windowed, and sees positions only as rotary offsets."""

    shares_between_layers = False

    def __init__(self, model: Any, batch: PackedBatch) -> None:
        self.model, self.backbone, self.batch = model, backbone_of(model), batch

    @classmethod
    def text_ids(cls, config: Any, ids: Tensor) -> Tensor:
        """What a model that also takes images passes on to its language model."""
        return ids

    @classmethod
    def why_plain(cls, config: Any, device: torch.device, dtype: torch.dtype) -> str | None:
        """Why its layers would run without their kernels, in code that cannot be compiled."""
        return None

    def first_states(self, embeddings: Tensor) -> Tensor:
        return embeddings

    def layer_inputs(self, ids: Tensor, hidden: Tensor) -> list[LayerInputs]:
        angles = self.backbone.rotary_emb(hidden, self.batch.positions)
        return [LayerInputs({"position_embeddings": angles})] * len(self.backbone.layers)

    def run_compiled(self, run: Run, layer: Any, arguments: dict[str, Any]) -> Tensor:
        """`run` takes the layer's arguments, and the family's own tensors whose length changes, with that dimension."""
        return run(arguments, [])

    def after_layer(self, index: int, hidden: Tensor) -> Tensor:
        return hidden


class Granite(Llama):
    def first_states(self, embeddings: Tensor) -> Tensor:
        return embeddings * self.backbone.config.embedding_multiplier


class Gemma3(Llama):
    """Its windowed layers have other rotary frequencies."""

    @classmethod
    def text_ids(cls, config: Any, ids: Tensor) -> Tensor:
        return ids.masked_fill(ids >= config.get_text_config().vocab_size, 0)

    def layer_inputs(self, ids: Tensor, hidden: Tensor) -> list[LayerInputs]:
        kinds = self.backbone.config.layer_types
        angles = {kind: self.backbone.rotary_emb(hidden, self.batch.positions, kind) for kind in set(kinds)}
        return [LayerInputs({"position_embeddings": angles[kind]}) for kind in kinds]


class Gemma4(Gemma3):
    """Each layer has an embedding of its own, and the last layers read earlier ones' keys and values."""

    shares_between_layers = True

    @classmethod
    def text_ids(cls, config: Any, ids: Tensor) -> Tensor:
        for token in media_tokens(config):
            ids = ids.masked_fill(ids == token, config.get_text_config().pad_token_id)
        return ids

    def layer_inputs(self, ids: Tensor, hidden: Tensor) -> list[LayerInputs]:
        backbone, shared = self.backbone, UserDict[str, Any]()  # FSDP would copy a dict on its way to each layer
        own = [None] * len(backbone.layers)
        if backbone.hidden_size_per_layer_input:
            embeddings = backbone.project_per_layer_inputs(hidden, backbone.get_per_layer_inputs(ids, hidden))
            own = [part.contiguous() for part in embeddings.unbind(2)]
        return [
            LayerInputs(inputs.arguments | {"per_layer_input": embedding, "shared_kv_states": shared})
            for inputs, embedding in zip(super().layer_inputs(ids, hidden), own, strict=True)
        ]

    def run_compiled(self, run: Run, layer: Any, arguments: dict[str, Any]) -> Tensor:
        # The compiler notes a dict's keys, so a layer gets only the entry that it reads.
        attention, shared, embedding = layer.self_attn, arguments["shared_kv_states"], arguments["per_layer_input"]
        own = {attention.layer_type: shared[attention.layer_type]} if attention.is_kv_shared_layer else {}
        varying = [(states, 2) for pair in own.values() for states in pair] + [(embedding, 1)] * (embedding is not None)
        hidden = run(arguments | {"shared_kv_states": own}, varying)
        shared.update(own)
        return hidden


class QwenVL(Llama):
    """An image's features take the place of its tokens. A position has three parts, which are equal in text."""

    def __init__(self, model: Any, batch: PackedBatch) -> None:
        super().__init__(model, batch)
        self._positions, self._deep_features = batch.positions.repeat(3, 1, 1), list[Tensor]()
        self._places = batch.ids.new_zeros(0)
        for span, images in batch.images:
            if span.stop:
                self._place(span, images.grids)

    def first_states(self, embeddings: Tensor) -> Tensor:
        if not (shown := [images for _, images in self.batch.images]):
            return embeddings
        pixels, grids = torch.cat([one.pixel_values for one in shown]), torch.cat([one.grids for one in shown])
        encoded = self.model.base_model.get_image_features(pixels, grids, return_dict=True)
        # A pass without image tokens encodes one all the same, and takes none of it.
        count = None if len(self._places) else 0
        self._deep_features = [
            joined_features(one)[:count].to(embeddings) for one in encoded.get("deepstack_features") or []
        ]
        return embeddings.index_copy(
            1, self._places, joined_features(encoded.pooler_output)[None, :count].to(embeddings)
        )

    def layer_inputs(self, ids: Tensor, hidden: Tensor) -> list[LayerInputs]:
        angles = self.backbone.rotary_emb(hidden, self._positions)
        return [LayerInputs({"position_embeddings": angles})] * len(self.backbone.layers)

    def after_layer(self, index: int, hidden: Tensor) -> Tensor:
        has_features = index < len(self._deep_features)
        return hidden.index_add(1, self._places, self._deep_features[index][None]) if has_features else hidden

    def _place(self, prompt: slice, grids: Tensor) -> None:
        ids, segments = self.batch.ids[:, prompt], self.batch.segments
        is_image = ids == self.model.config.image_token_id
        positions, shift = self.model.base_model.get_rope_index(ids, is_image.int(), image_grid_thw=grids)
        for keys, start in zip(segments.host_keys, segments.host_starts[0].tolist(), strict=False):
            if keys[0] == prompt.start:  # the prompt itself, or one of its completions
                self._positions[..., start : keys[-1] + 1] += shift
        self._positions[..., prompt] = positions
        self._places = torch.cat([self._places, prompt.start + is_image[0].nonzero()[:, 0]])


class Qwen35(QwenVL):
    """Most of its layers are Gated DeltaNets."""

    @classmethod
    def why_plain(cls, config: Any, device: torch.device, dtype: torch.dtype) -> str | None:
        reason = delta_tree.why_no_kernels(config.get_text_config(), device, dtype)
        return reason and f"the Gated DeltaNet runs in plain PyTorch, as {reason}"

    def layer_inputs(self, ids: Tensor, hidden: Tensor) -> list[LayerInputs]:
        config, segments, device = self.backbone.config, self.batch.segments, hidden.device
        row: delta_tree.Tree | Buckets
        if self.why_plain(config, device, compute_dtype(hidden)):
            row = Buckets(segments, config.linear_conv_kernel_dim)
        else:
            row = delta_tree.Tree(segments.host_starts[0], segments.parents(), config.linear_conv_kernel_dim, device)
        inputs = super().layer_inputs(ids, hidden)[0]
        mixers = (getattr(unwrap(layer), "linear_attn", None) for layer in self.backbone.layers)
        arguments = inputs.arguments | {"row": row}
        # The compiler knows a method by its code. It would know a `partial` by its identity, and compile each anew.
        return [LayerInputs(arguments, {one: MethodType(packed_forward, one)}) if one else inputs for one in mixers]

    def run_compiled(self, run: Run, layer: Any, arguments: dict[str, Any]) -> Tensor:
        if isinstance(row := arguments.get("row"), Buckets):  # a reference model may be of another type
            raise CompileFailed
        return run(arguments, row.varying if row else [])


BACKBONES: dict[str | None, type[Llama]] = {
    kind.__name__: kind for kind in (Llama, Granite, Gemma3, Gemma4, QwenVL, Qwen35)
}
