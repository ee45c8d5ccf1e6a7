"""Rotary frequencies that depend on the length of the batch, and keeping them at one set.

Transformers chooses them by the last position of a whole padded batch. So a token could be scored with other
frequencies than it was drawn with.
"""

import copy
import logging
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from rollout.model.modules import modules_of

logger = logging.getLogger(__name__)


def longrope_switch(config: Any) -> int | None:
    """The length past which a model takes LongRoPE's long factors, or None if it has none."""
    rope = getattr(config.get_text_config(), "rope_parameters", None) or {}
    return rope["original_max_position_embeddings"] if rope.get("rope_type") == "longrope" else None


def changes_with_length(model: Any) -> bool:
    """False for a model that has LongRoPE inside `fixed_frequencies`."""
    return any(vars(module).get("rope_type") == "longrope" for module in modules_of(model))


@contextmanager
def fixed_frequencies(models: Iterable[Any], long_factors: bool) -> Iterator[None]:
    """Inside, LongRoPE keeps to its long or its short factors, and `dynamic` scaling is off."""
    with ExitStack() as stack:
        for rotary in (module for model in models for module in modules_of(model)):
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


class FixedRotary:
    """The one set of frequencies that a decoder has for all rows."""

    def __init__(self, model: Any, config: Any, length: int, long_factors: bool | None, own_length: int | None) -> None:
        """`long_factors` is a trainer's choice under LongRoPE, and `own_length` the user's `max_model_len`."""
        self.config = copy.deepcopy(config)
        """The model's `config`, changed so that it gives those frequencies at every position below `length`."""
        self.is_approximate = False
        """True if the policy takes the short factors for a short batch, where the decoder has the long ones."""
        self._switch: int | None = None
        text = self.config.get_text_config()
        rope = getattr(text, "rope_parameters", None) or {}
        if rope.get("rope_type") == "dynamic":  # Transformers scales only past the context, and vLLM at every position
            rope["rope_type"] = "default"
            del rope["factor"]
        elif rope.get("rope_type") == "yarn":
            rope.pop("attn_factor", None)  # Transformers ignores it
            text.max_position_embeddings = max(text.max_position_embeddings, length)
        elif switch := longrope_switch(config):
            is_long = (own_length or 0) > switch if long_factors is None else long_factors
            self.is_approximate = is_long and changes_with_length(model)
            if not is_long:
                rope["long_factor"], self._switch = rope["short_factor"], switch
            elif long_factors is None:
                logger.warning(
                    "The sampler has LongRoPE's long factors, so rows of under %d tokens are inexact.", switch
                )

    def warn_if_too_long(self, lengths: Iterable[int]) -> None:
        if self._switch and max(lengths, default=0) > self._switch:
            logger.warning(
                "Past %d tokens this model needs other rotary factors. Set `max_model_len` higher.", self._switch
            )
            self._switch = None  # once is enough
