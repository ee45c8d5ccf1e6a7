"""A model layer by layer, read from its config. The memory plan, the decoders and the update take their sizes here."""

from typing import Any, Literal, NamedTuple

import torch

Mixer = Literal["full", "window", "linear"]


class LayerSpec(NamedTuple):
    mixer: Mixer
    """The kind of layer: attention to all keys, attention to the last `window` keys, or a Gated DeltaNet."""
    heads: int
    kv_heads: int
    head_size: int
    window: int
    kv_source: int | None
    """The earlier layer whose keys and values this one reads, if it has none of its own."""
    mlp_width: int
    """The MLP width that one token passes through, summed over its active experts."""
    experts: int
    """The number of experts that one token passes through, or 0 in a dense layer."""

    @property
    def kv_size(self) -> int:
        """The number of elements that the layer stores in the KV cache for each token."""
        return 0 if self.mixer == "linear" or self.kv_source is not None else 2 * self.kv_heads * self.head_size

    @property
    def state_bytes(self) -> int:
        """The size of one row's recurrent state, which is in float32."""
        return 4 * self.heads * self.head_size**2 if self.mixer == "linear" else 0


class ModelSpec(NamedTuple):
    hidden_size: int
    vocab_size: int
    layers: tuple[LayerSpec, ...]

    @classmethod
    def from_config(cls, config: Any) -> "ModelSpec":
        """Reads the sizes from a config.

        An unknown kind of layer counts as full attention, which overestimates its memory.
        """
        text = config.get_text_config()
        kinds = getattr(text, "layer_types", None)
        layers = (_layer(text.per_layer_config[at], kinds, at) for at in range(text.num_hidden_layers))
        return cls(text.hidden_size, text.vocab_size, tuple(layers))

    @property
    def attention_width(self) -> int:
        """The width of the queries, averaged over the layers."""
        return sum(layer.heads * layer.head_size for layer in self.layers) // len(self.layers)

    @property
    def mlp_width(self) -> int:
        return sum(layer.mlp_width for layer in self.layers) // len(self.layers)

    @property
    def state_bytes(self) -> int:
        return sum(layer.state_bytes for layer in self.layers)

    @property
    def window(self) -> int:
        """The widest sliding window, or 0 if no layer has one."""
        return max(layer.window for layer in self.layers)

    def kv_bytes(self, dtype: torch.dtype, ranks: int = 1) -> int:
        """Returns one token's KV size on each of `ranks` tensor-parallel ranks.

        Ranks beyond the number of KV heads hold copies.
        """
        return max(1, sum(layer.kv_size // min(ranks, layer.kv_heads) for layer in self.layers)) * dtype.itemsize


def _layer(config: Any, kinds: list[str] | None, index: int) -> LayerSpec:
    def read(name: str, default: Any = 0) -> Any:
        value = getattr(config, name, None)
        return (value[min(index, len(value) - 1)] if isinstance(value, list) else value) or default

    first_shared = config.num_hidden_layers - read("num_kv_shared_layers")
    experts = read("num_experts_per_tok")
    width = read("intermediate_size", 4 * config.hidden_size)
    width = (
        experts * read("moe_intermediate_size", width) + read("shared_expert_intermediate_size") if experts else width
    )
    if index >= first_shared and read("use_double_wide_mlp"):
        width *= 2
    # Without layer types, a window holds for all layers, but only in a family that knows of windows.
    kind = kinds[index] if kinds else "sliding_attention" if hasattr(type(config), "sliding_window") else None
    if kind == "linear_attention" and (heads := read("linear_num_value_heads")):
        sizes = heads, config.linear_num_key_heads, config.linear_value_head_dim
        return LayerSpec("linear", *sizes, 0, None, width, experts)
    heads = read("num_attention_heads", 1)
    window = read("sliding_window") if kind == "sliding_attention" else 0
    sizes = heads, read("num_key_value_heads", heads), read("head_dim", config.hidden_size // heads)
    sources = [at for at in range(first_shared) if kinds and kinds[at] == kind and index >= first_shared]
    return LayerSpec("window" if window else "full", *sizes, window, max(sources, default=None), width, experts)
