"""Tiny models in NF4, loaded as a QLoRA script loads them."""

import torch
from peft import prepare_model_for_kbit_training
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

from tests.helpers.parity import with_lora


def qlora(path, dtype=torch.bfloat16, compute_dtype=torch.bfloat16, is_prepared=False, device="cpu", **lora):
    """`is_prepared` puts all that is not in 4 bits into float32, as many scripts do."""
    quantization = BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type="nf4",
        bnb_4bit_use_double_quant=True,
        bnb_4bit_compute_dtype=compute_dtype,
    )
    model = AutoModelForCausalLM.from_pretrained(path, quantization_config=quantization, device_map=device, dtype=dtype)
    for module in model.modules():
        module.support_avx512bf16_for_cpu = False
    return with_lora(prepare_model_for_kbit_training(model) if is_prepared else model, **lora).train()
