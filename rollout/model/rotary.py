"""Rotary frequencies that depend on the length of the batch, and keeping them at one set.

Transformers chooses them by the last position of a whole padded batch. So a token could be scored with other
frequencies than it was drawn with.
"""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS


def longrope_switch(config: Any) -> int | None:
    """The length past which a model takes LongRoPE's long factors, or None if it has none."""
    rope = getattr(config.get_text_config(), "rope_parameters", None) or {}
    return rope["original_max_position_embeddings"] if rope.get("rope_type") == "longrope" else None


def changes_with_length(model: Any) -> bool:
    """False for a model that has LongRoPE inside `fixed_frequencies`."""
    return any(vars(module).get("rope_type") == "longrope" for module in model.modules())


@contextmanager
def fixed_frequencies(models: Iterable[Any], long_factors: bool) -> Iterator[None]:
    """Inside, LongRoPE keeps to its long or its short factors, and `dynamic` scaling is off."""
    with ExitStack() as stack:
        for rotary in (module for model in models for module in model.modules()):
            kind = vars(rotary).get("rope_type")
            if kind not in ("longrope", "dynamic"):
                continue
            # Transformers sets the frequencies anew for each call, once the module has its own type back.
            stack.callback(setattr, rotary, "rope_type", kind)
            rotary.rope_type, frequencies = "default", rotary.original_inv_freq
            if kind == "longrope" and long_factors:
                length = rotary.config.rope_parameters["original_max_position_embeddings"] + 1
                frequencies, _ = ROPE_INIT_FUNCTIONS[kind](rotary.config, seq_len=length)
            rotary.inv_freq = frequencies.to(rotary.inv_freq.device)
        yield
