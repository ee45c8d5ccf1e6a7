"""How many bytes the engine may take."""

from typing import Any

import psutil
import torch

GIB = 1 << 30


def free_bytes(device: torch.device) -> int:
    """What this process could still allocate, counting what torch has cached."""
    if device.type != "cuda":
        return psutil.virtual_memory().available
    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0] + cached


def head_size(config: Any) -> int:
    return getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads


def kv_bytes_per_token(config: Any, dtype: torch.dtype) -> int:
    text = config.get_text_config()
    kv_heads = getattr(text, "num_key_value_heads", None) or text.num_attention_heads
    return 2 * text.num_hidden_layers * kv_heads * head_size(text) * dtype.itemsize


def default_kv_bytes(device: torch.device, engine_weight_bytes: int, fraction: float | None) -> int:
    """What the engine's weights leave of `fraction` of the GPU, or else a quarter of what they leave free."""
    if fraction and device.type == "cuda":
        return max(int(fraction * torch.cuda.mem_get_info(device)[1]) - engine_weight_bytes, 0)
    share = max(free_bytes(device) - engine_weight_bytes, 0) // 4
    return share if device.type == "cuda" else min(share, GIB)
