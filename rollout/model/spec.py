"""A model layer by layer, read from its config. The memory plan, the decoders and the update take their sizes here."""

from typing import Any, Literal, NamedTuple

import torch

Mixer = Literal["full", "window", "linear"]


class LayerSpec(NamedTuple):
    mixer: Mixer
    """How tokens meet: attention to all keys or to the last `window`, or a Gated DeltaNet's recurrent state."""
    heads: int
    kv_heads: int
    head_size: int
    window: int
    kv_source: int | None
    """The earlier layer whose keys and values it reads, in place of its own."""
    mlp_width: int
    """Of the part that one token passes through."""
    experts: int
    """How many of them one token passes through."""

    @property
    def kv_size(self) -> int:
        """How many numbers it stores for a token."""
        return 0 if self.mixer == "linear" or self.kv_source is not None else 2 * self.kv_heads * self.head_size

    @property
    def state_bytes(self) -> int:
        """For a row, in float32."""
        return 4 * self.heads * self.head_size**2 if self.mixer == "linear" else 0


class ModelSpec(NamedTuple):
    hidden_size: int
    vocab_size: int
    layers: tuple[LayerSpec, ...]

    @classmethod
    def from_config(cls, config: Any) -> "ModelSpec":
        """Any other kind of layer counts as full attention, which takes more memory than it does."""
        text = config.get_text_config()
        kinds = getattr(text, "layer_types", None)
        layers = (_layer(text.per_layer_config[at], kinds, at) for at in range(text.num_hidden_layers))
        return cls(text.hidden_size, text.vocab_size, tuple(layers))

    @property
    def attention_width(self) -> int:
        """Of the queries of an average layer."""
        return sum(layer.heads * layer.head_size for layer in self.layers) // len(self.layers)

    @property
    def mlp_width(self) -> int:
        return sum(layer.mlp_width for layer in self.layers) // len(self.layers)

    @property
    def state_bytes(self) -> int:
        return sum(layer.state_bytes for layer in self.layers)

    def kv_bytes(self, dtype: torch.dtype, ranks: int = 1) -> int:
        """Of one token, on each of so many ranks. Those beyond the number of KV heads hold copies."""
        return max(1, sum(layer.kv_size // min(ranks, layer.kv_heads) for layer in self.layers)) * dtype.itemsize


def _layer(config: Any, kinds: list[str] | None, index: int) -> LayerSpec:
    def read(name: str, default: Any = 0) -> Any:
        value = getattr(config, name, None)
        return (value[min(index, len(value) - 1)] if isinstance(value, list) else value) or default

    first_shared = config.num_hidden_layers - read("num_kv_shared_layers")
    experts, width = read("num_experts_per_tok"), read("intermediate_size", 4 * config.hidden_size)
    width = experts * read("moe_intermediate_size", width) if experts else width
    width *= 2 if index >= first_shared and read("use_double_wide_mlp") else 1
    # Without layer types, a window holds for all layers, but only in a family that knows of windows.
    kind = kinds[index] if kinds else "sliding_attention" if hasattr(type(config), "sliding_window") else None
    if kind == "linear_attention" and (heads := read("linear_num_value_heads")):
        sizes = heads, config.linear_num_key_heads, config.linear_value_head_dim
        return LayerSpec("linear", *sizes, 0, None, width, experts)
    heads, window = read("num_attention_heads", 1), read("sliding_window") * (kind == "sliding_attention")
    sizes = heads, read("num_key_value_heads", heads), read("head_dim", config.hidden_size // heads)
    sources = [at for at in range(first_shared) if kinds and kinds[at] == kind and index >= first_shared]
    return LayerSpec("window" if window else "full", *sizes, window, max(sources, default=None), width, experts)
