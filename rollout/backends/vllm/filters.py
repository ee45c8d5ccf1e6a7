"""A logits processor that applies min-p after top-k and top-p. vLLM's own sampler always applies it before them."""

from collections import defaultdict
from typing import Any

import torch
from vllm.v1.sample.logits_processor import BatchUpdate, LogitsProcessor
from vllm.v1.sample.logits_processor.builtin import process_dict_updates

from rollout.config import Sampling
from rollout.draw import apply_filters

Filters = tuple[int, float, float]  # top-k, top-p and min-p


class MinPLast(LogitsProcessor):
    """Filters the rows of requests that have `extra_args["min_p_last"]`, and leaves the others alone."""

    def __init__(self, vllm_config: Any, device: torch.device, is_pin_memory: bool) -> None:
        self._filters: dict[int, Filters] = {}  # by row of vLLM's batch

    def is_argmax_invariant(self) -> bool:
        """Returns True, so that vLLM runs this processor after the penalties and the temperature."""
        return True

    def update_state(self, batch_update: BatchUpdate | None) -> None:
        process_dict_updates(
            self._filters, batch_update, lambda params, *_: (params.extra_args or {}).get("min_p_last")
        )

    def apply(self, logits: torch.Tensor) -> torch.Tensor:
        alike: dict[Filters, list[int]] = defaultdict(list)
        for row, filters in self._filters.items():
            alike[filters].append(row)
        for (top_k, top_p, min_p), rows in alike.items():
            logits[rows] = apply_filters(logits[rows], Sampling(top_k=top_k, top_p=top_p, min_p=min_p, min_p_last=True))
        return logits
