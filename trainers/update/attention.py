"""Attention over one packed row, in which each completion sees its prompt and itself."""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface

_NAME = "volley_packed"


class Segments:
    """A packed row, cut into runs of queries. Each attends to a list of positions that ends with its own.

    It is not a dataclass or a tuple, which FSDP would take apart on its way to the layers.
    """

    def __init__(self, query_counts: list[int], keys: list[np.ndarray], device: torch.device) -> None:
        self.query_counts, self.key_counts = query_counts, [len(positions) for positions in keys]
        self.keys = torch.from_numpy(np.concatenate(keys)).to(device)
        self.query_starts, self.key_starts = (
            torch.tensor([0, *accumulate(counts)], dtype=torch.int32, device=device)
            for counts in (self.query_counts, self.key_counts)
        )


@contextmanager
def packed_attention(config: Any) -> Iterator[None]:
    """Inside, the model's layers take `segments=`. Outside, they keep the attention that they were loaded with."""
    loaded, config._attn_implementation = config._attn_implementation, _NAME
    try:
        yield
    finally:
        config._attn_implementation = loaded


def _attention(
    module: Any,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: None,
    *,
    segments: Segments,
    scaling: float,
    sliding_window: int | None = None,
    **_: Any,
) -> tuple[torch.Tensor, None]:
    """From `[1, heads, tokens, size]` to `[1, tokens, heads, size]`."""
    device = query.device
    dtype = torch.get_autocast_dtype(device.type) if torch.is_autocast_enabled(device.type) else query.dtype
    query = query.squeeze(0).transpose(0, 1).to(dtype)

    def gather(states: torch.Tensor) -> torch.Tensor:
        # Through float32, in which the backward pass then sums a prompt's gradient over its completions.
        return states.squeeze(0).transpose(0, 1).float().index_select(0, segments.keys.to(device)).to(dtype)

    window = sliding_window if sliding_window and sliding_window < max(segments.key_counts) else None
    attend = flash_attention if _has_flash(query) else plain_attention
    return attend(query, gather(key), gather(value), segments, scaling, window)[None], None


def _has_flash(query: torch.Tensor) -> bool:
    fits = query.dtype in (torch.bfloat16, torch.float16) and query.size(-1) in range(8, 257, 8)
    return fits and query.is_cuda and not torch.version.hip and torch.cuda.get_device_capability(query.device)[0] >= 8


def flash_attention(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, segments: Segments, scale: float, window: int | None
) -> Any:
    """One call of the FlashAttention that ships in PyTorch. It aligns each segment's last query with its last key.

    `varlen_attn` wraps this operator in Python, and takes grouped query heads differently from release to release.
    """
    return torch.ops.aten._flash_attention_forward(
        query.contiguous(),
        key.contiguous(),
        value.contiguous(),
        segments.query_starts.to(query.device),
        segments.key_starts.to(query.device),
        max(segments.query_counts),
        max(segments.key_counts),
        dropout_p=0.0,
        is_causal=not window,
        return_debug_mask=False,
        scale=scale,
        window_size_left=window - 1 if window else -1,
        window_size_right=0,
    )[0]


def plain_attention(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, segments: Segments, scale: float, window: int | None
) -> torch.Tensor:
    """The same, one segment at a time, for any device and type. Tensors are `[tokens, heads, size]`."""
    outputs = []
    parts = query.split(segments.query_counts), key.split(segments.key_counts), value.split(segments.key_counts)
    for q, k, v in zip(*parts, strict=True):
        visible = torch.ones(len(q), len(k), dtype=torch.bool, device=q.device).tril(len(k) - len(q))
        if window:
            visible = visible.triu(len(k) - len(q) - window + 1)
        k, v = (states.repeat_interleave(q.size(1) // k.size(1), 1) for states in (k, v))
        q, k, v = (states.transpose(0, 1)[None] for states in (q, k, v))
        outputs.append(scaled_dot_product_attention(q, k, v, visible, scale=scale)[0].transpose(0, 1))
    return torch.cat(outputs)


AttentionInterface.register(_NAME, _attention)
