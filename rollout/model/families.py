"""The one table of what is known of each model family, beyond the sizes that `ModelSpec` reads from its config.

A family that is not here still trains, through vLLM's scheduler or Transformers, and with TRL's own update.
"""

from typing import Any, Literal, NamedTuple

_INPUT, _POST_ATTENTION = "input_layernorm", "post_attention_layernorm"
_PRE_MLP, _POST_MLP = "pre_feedforward_layernorm", "post_feedforward_layernorm"

Backbone = Literal["Llama", "Granite", "Gemma3", "Gemma4", "QwenVL", "Qwen35"]


class Family(NamedTuple):
    """The defaults are Llama's, except that a sync is not known to work in place."""

    packed_as: Backbone | None = "Llama"
    """The class in `trainers/packed/backbones.py` that does what the backbone does around its layers."""
    is_resident: bool = True
    """Whether the resident decoder has all of its parts."""
    syncs_in_place: bool = False
    """Whether vLLM holds its weights as they are sent, at most joined end to end."""
    takes_images: bool = False
    """Whether it takes them in Qwen's way: causally, at positions of three parts."""

    mixer_norms: tuple[str | None, str | None] = (_INPUT, None)
    """The names of the norms before and after attention or a Gated DeltaNet."""
    mlp_norms: tuple[str | None, str | None] = (_POST_ATTENTION, None)
    norm_offset: float = 0.0
    """What is added to the weights of its norms."""
    norms_values: bool = False
    """Whether attention's values have a norm too, without a weight."""
    gates_attention: bool = False
    repeats_angles: bool = True
    """Whether its rotary module returns each angle twice, once for each half of a head."""
    router: str = "mlp.gate"
    """The name of the router, in a layer that has experts. They are beside it."""

    in_vllm: Literal["as it is", "inside its vision model", "with one head size"] = "as it is"
    """How the language model's config must be written for the releases of vLLM that cannot read it."""

    @property
    def has_llama_norms(self) -> bool:
        """Whether PyTorch's fused `rms_norm` computes all norms of a layer."""
        return not self.norm_offset and not self.norms_values


_IN_PLACE = Family(syncs_in_place=True)
_GEMMA = Family(mixer_norms=(_INPUT, _POST_ATTENTION), mlp_norms=(_PRE_MLP, _POST_MLP))
_GEMMA_3 = _GEMMA._replace(packed_as="Gemma3", norm_offset=1.0)
_GEMMA_4 = _GEMMA._replace(packed_as="Gemma4", norms_values=True, in_vllm="with one head size")
_OLMO = Family(mixer_norms=(None, _POST_ATTENTION), mlp_norms=(None, _POST_MLP))
_QWEN_3_5 = Family(packed_as="Qwen35", norm_offset=1.0, gates_attention=True, in_vllm="inside its vision model")
_OTHER = Family(packed_as=None, is_resident=False)

FAMILIES = {
    "gemma": Family(norm_offset=1.0),
    "gemma3": _GEMMA_3,
    "gemma3_text": _GEMMA_3,
    "gemma4": _GEMMA_4,
    "gemma4_text": _GEMMA_4,
    "glm4": Family(is_resident=False),
    "gpt_oss": Family(repeats_angles=False, router="mlp.router"),
    "granite": Family(packed_as="Granite"),
    "granitemoe": Family(packed_as="Granite", router="block_sparse_moe.router"),
    "llama": _IN_PLACE,
    "mistral": _IN_PLACE,
    "mixtral": Family(),
    "olmo2": _OLMO,
    "olmo3": _OLMO._replace(packed_as="Gemma3"),
    "phi3": Family(),
    "qwen2": _IN_PLACE,
    "qwen2_5_vl": Family(packed_as="QwenVL", takes_images=True),
    "qwen3": _IN_PLACE,
    "qwen3_5": _QWEN_3_5._replace(takes_images=True),
    "qwen3_5_moe": _QWEN_3_5._replace(takes_images=True),
    "qwen3_5_moe_text": _QWEN_3_5,
    "qwen3_5_text": _QWEN_3_5,
    "qwen3_moe": Family(),
    "qwen3_vl": Family(packed_as="QwenVL", takes_images=True),
    "smollm3": Family(),
}
"""By the `model_type` of the config."""
RESIDENT = sorted(name for name, family in FAMILIES.items() if family.is_resident)
PACKED = sorted(name for name, family in FAMILIES.items() if family.packed_as)


def family_of(config: Any) -> Family:
    return FAMILIES.get(config.model_type, _OTHER)
