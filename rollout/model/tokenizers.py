"""Avoiding Mistral's own tokenizer class, which Transformers picks for a folder with `tekken.json`.

That class reads a rendered `[INST]` as plain text, and neither vLLM nor TRL can take it.
"""

from typing import Any

from transformers import AutoConfig, AutoProcessor, AutoTokenizer
from transformers.integrations.mistral.tokenizer import resolve_mistral_format

from rollout.model.policy import is_a


def with_text_tokenizer(processing_class: Any, model: Any) -> Any:
    """Returns the same object, unless it is of that class. `model` is loaded, or is a name."""
    if not is_a(processing_class, "MistralCommonBackend"):
        return processing_class
    if not (name := _name_of(model)):
        raise ValueError(
            "Mistral's own tokenizer class cannot be used. Load the tokenizer with `mistral_format=False`."
        )
    sides = {side: getattr(processing_class, side) for side in ("padding_side", "truncation_side")}
    tokenizer = AutoTokenizer.from_pretrained(name, mistral_format=False, **sides)
    tokenizer.pad_token = processing_class.pad_token
    return tokenizer


def default_for_mistral(model: Any, revision: str | None) -> Any:
    """What TRL would load for the model but in the other class, or None if TRL's own choice will do."""
    name = _name_of(model)
    if not name or not resolve_mistral_format(name, revision=revision)[0]:
        return None
    kind = AutoProcessor if "vision_config" in AutoConfig.from_pretrained(name, revision=revision) else AutoTokenizer
    return kind.from_pretrained(
        name, revision=revision, truncation_side="left", padding_side="left", mistral_format=False
    )


def _name_of(model: Any) -> str:
    return model if isinstance(model, str) else getattr(getattr(model, "config", None), "name_or_path", "")
