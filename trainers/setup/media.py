"""Refusing the inputs that neither the sampler nor TRL's loss carries to the model."""

from typing import Any

from transformers import ProcessorMixin

from trainers.compat.overrides import is_overridden

_MEDIA = ("image", "video", "audio")


def check_media(trainer: Any, prompts: list[Any]) -> None:
    """The template would write such a part's tokens, and rows that differ only in it would become one prompt."""
    if is_overridden(trainer, "_get_image_inputs"):  # where a subclass would add them
        return
    has_processor = isinstance(trainer.processing_class, ProcessorMixin)
    for row, prompt in enumerate(prompts):
        contents = [] if isinstance(prompt, str) else [message.get("content") for message in prompt]
        parts = [part for content in contents if isinstance(content, list) for part in content]
        for kind in (part.get("type") for part in parts if isinstance(part, dict)):
            if has_processor and kind not in ("text", "image"):
                raise ValueError(f"Row {row} has a part of type {kind!r}. Only text and images reach the model.")
            if not has_processor and any(medium in str(kind) for medium in _MEDIA):
                raise ValueError(f"Row {row} has a part of type {kind!r}, and a tokenizer passes on only text.")
