"""Models in 4 bits, loaded as a QLoRA script loads them."""

import torch
from peft import prepare_model_for_kbit_training
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

from tests.helpers.models import DEVICE
from tests.helpers.parity import with_lora


def in_four_bits(source, dtype=torch.float32, compute_dtype=None, device=DEVICE, quant_type="nf4", is_nested=True):
    """`source` is a model's name or folder."""
    quantization = BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type=quant_type,
        bnb_4bit_use_double_quant=is_nested,
        bnb_4bit_compute_dtype=compute_dtype or dtype,
    )
    model = AutoModelForCausalLM.from_pretrained(
        source, quantization_config=quantization, device_map=device, dtype=dtype
    )
    for module in model.modules():
        module.support_avx512bf16_for_cpu = False  # or a forward pass would repack it, for bfloat16 alone
    return model


def qlora(path, dtype=torch.bfloat16, compute_dtype=torch.bfloat16, is_prepared=False, device="cpu", **lora):
    """`is_prepared` puts all that is not in 4 bits into float32, as many scripts do."""
    model = in_four_bits(path, dtype, compute_dtype or torch.float32, device)
    return with_lora(prepare_model_for_kbit_training(model) if is_prepared else model, **lora).train()
