"""Models of real shapes with random weights, which cost the same to run as the real ones and need no download."""

from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

_FIELDS = (
    "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads",
    "num_key_value_heads", "vocab_size", "tie_word_embeddings",
)  # fmt: skip
SHAPES = {
    "qwen2.5-1.5b": ("qwen2", 1536, 8960, 28, 12, 2, 151936, True),
    "qwen2.5-7b": ("qwen2", 3584, 18944, 28, 28, 4, 152064, False),
    "qwen3-0.6b": ("qwen3", 1024, 3072, 28, 16, 8, 151936, True),
    "qwen3-1.7b": ("qwen3", 2048, 6144, 28, 16, 8, 151936, True),
}


def random_model(shape: str, device: str = "cuda") -> Any:
    """In bfloat16."""
    family, *sizes = SHAPES[shape]
    fields = dict(zip(_FIELDS, sizes, strict=True))
    config = AutoConfig.for_model(family, **fields, head_dim=128, max_position_embeddings=32768)
    torch.manual_seed(0)
    with torch.device(device):
        return AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)


def write_random_model(shape: str, tokenizer_name: str, folder: str) -> None:
    random_model(shape).save_pretrained(folder)
    torch.cuda.empty_cache()
    AutoTokenizer.from_pretrained(tokenizer_name, model_max_length=32768).save_pretrained(folder)
