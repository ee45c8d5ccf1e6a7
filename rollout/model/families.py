"""What sets each family apart from Llama, beyond the sizes that `ModelSpec` reads."""

from typing import NamedTuple

_INPUT, _POST_ATTENTION = "input_layernorm", "post_attention_layernorm"
_PRE_MLP, _POST_MLP = "pre_feedforward_layernorm", "post_feedforward_layernorm"


class Family(NamedTuple):
    mixer_norms: tuple[str | None, str | None] = (_INPUT, None)
    """The names of the norms before and after attention or a Gated DeltaNet."""
    mlp_norms: tuple[str | None, str | None] = (_POST_ATTENTION, None)
    norm_offset: float = 0.0
    """Added to the weights of its norms."""
    gates_attention: bool = False
    norms_values: bool = False
    takes_images: bool = False
    """In Qwen's way: causally, at positions of three parts."""


_GEMMA = Family((_INPUT, _POST_ATTENTION), (_PRE_MLP, _POST_MLP))
_GEMMA_3, _GEMMA_4 = _GEMMA._replace(norm_offset=1.0), _GEMMA._replace(norms_values=True)
_OLMO = Family((None, _POST_ATTENTION), (None, _POST_MLP))
_QWEN_3_5 = Family(norm_offset=1.0, gates_attention=True)

FAMILIES = dict.fromkeys(("granite", "llama", "mistral", "phi3", "qwen2", "qwen3", "smollm3"), Family()) | {
    "gemma": Family(norm_offset=1.0),
    "gemma3": _GEMMA_3,
    "gemma3_text": _GEMMA_3,
    "gemma4": _GEMMA_4,
    "gemma4_text": _GEMMA_4,
    "olmo2": _OLMO,
    "olmo3": _OLMO,
    "qwen2_5_vl": Family(takes_images=True),
    "qwen3_vl": Family(takes_images=True),
    "qwen3_5": _QWEN_3_5._replace(takes_images=True),
    "qwen3_5_text": _QWEN_3_5,
}
