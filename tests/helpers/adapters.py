"""Adapters that have an effect, as if they had been trained."""

import torch
from peft import LoraConfig, get_peft_model

ON_EXPERTS = {"target_modules": ["q_proj"], "target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}


def with_lora(model, size=0.05, **options):
    model = get_peft_model(model, LoraConfig(**{"r": 4, "lora_alpha": 8, "target_modules": "all-linear"} | options))
    return train_adapters(model, 0, size).eval()


@torch.no_grad()
def train_adapters(model, seed, size=0.05):
    generator = torch.Generator().manual_seed(seed)
    for name, parameter in model.named_parameters():
        if "lora_B" in name or "lora_embedding_A" in name or "modules_to_save" in name:
            parameter += size * torch.randn(parameter.shape, generator=generator).to(parameter.device)
    return model
