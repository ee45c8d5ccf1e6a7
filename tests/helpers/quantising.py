"""Models in 4 bits, loaded as users load them."""

import torch
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

from tests.helpers.models import DEVICE


def in_four_bits(source, dtype=torch.float32, quant_type="nf4", is_nested=True):
    """`source` is a model's name or folder."""
    quantization = BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type=quant_type,
        bnb_4bit_use_double_quant=is_nested,
        bnb_4bit_compute_dtype=dtype,
    )
    model = AutoModelForCausalLM.from_pretrained(
        source, quantization_config=quantization, dtype=dtype, device_map=DEVICE
    )
    for module in model.modules():
        if hasattr(module, "support_avx512bf16_for_cpu"):  # or a forward pass would repack it, for bfloat16 alone
            module.support_avx512bf16_for_cpu = False
    return model
