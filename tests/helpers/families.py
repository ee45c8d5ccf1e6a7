"""A tiny model of each family that people train, with what sets the family apart switched on."""

import torch
from transformers import (
    AutoConfig,
    AutoModelForImageTextToText,
    Gemma3ImageProcessor,
    Gemma3Processor,
    PreTrainedTokenizerFast,
)

from tests.helpers.models import SETTINGS, randomise, tiny_model, tiny_tokenizer

WINDOWS = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 9, "use_sliding_window": True}
EXPERTS = {"num_local_experts": 4, "num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
DELTA_NET = {
    "layer_types": ["linear_attention", "full_attention"], "linear_num_key_heads": 2, "linear_num_value_heads": 4,
    "linear_key_head_dim": 128, "linear_value_head_dim": 128, "head_dim": 64,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.25,
                        "mrope_section": [3, 3, 2], "mrope_interleaved": True},
}  # fmt: skip
GEMMA_4 = {
    "num_hidden_layers": 4, "layer_types": WINDOWS["layer_types"] * 2, "sliding_window": 9, "global_head_dim": 64,
    "num_kv_shared_layers": 2, "use_double_wide_mlp": True, "vocab_size_per_layer_input": 260,
    "hidden_size_per_layer_input": 16, "final_logit_softcapping": 5.0,
}  # fmt: skip
GRANITE = {"embedding_multiplier": 2.0, "residual_multiplier": 0.5, "logits_scaling": 2.0, "attention_multiplier": 0.2}
MAMBA = {"mamba_n_heads": 8, "mamba_d_head": 32, "mamba_d_state": 16, "mamba_chunk_size": 16}
LATENT = {
    "kv_lora_rank": 32, "q_lora_rank": 32, "qk_rope_head_dim": 16, "qk_nope_head_dim": 16, "v_head_dim": 32,
    "head_dim": 16, "num_key_value_heads": 4, "n_routed_experts": 4, "n_group": 1, "topk_group": 1,
    "first_k_dense_replace": 1,
}  # fmt: skip

FAMILIES = {
    "cohere2": WINDOWS,
    "deepseek_v3": EXPERTS | LATENT,
    "exaone4": WINDOWS,
    "falcon_h1": MAMBA | {"mamba_d_ssm": 256},
    "gemma": {},
    "gemma2": WINDOWS,
    "gemma3_text": WINDOWS,
    "gemma4_text": GEMMA_4,
    "glm4": {},
    "gpt_oss": WINDOWS | {"num_local_experts": 4, "num_experts_per_tok": 2, "head_dim": 64},
    "granite": GRANITE,
    "granitemoe": GRANITE | EXPERTS,
    "granitemoehybrid": MAMBA | EXPERTS | {"layer_types": ["mamba", "attention"], "shared_intermediate_size": 64},
    "lfm2": {"layer_types": ["conv", "full_attention"], "conv_dim": 128, "block_dim": 128},
    "llama": {},
    "mamba2": {"num_heads": 8, "n_groups": 1, "state_size": 16, "chunk_size": 16, "intermediate_size": 256},
    "mistral": {"sliding_window": None},
    "mixtral": EXPERTS,
    "nemotron_h": {"layers_block_type": ["mamba", "attention"], "mamba_num_heads": 8, "mamba_head_dim": 32,
                   "ssm_state_size": 16, "n_groups": 1, "chunk_size": 16},
    "olmo2": {},
    "olmo3": WINDOWS,
    "phi3": {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.75}},
    "qwen2": {},
    "qwen3": {},
    "qwen3_5_moe_text": DELTA_NET | EXPERTS | {"shared_expert_intermediate_size": 96},
    "qwen3_5_text": DELTA_NET,
    "qwen3_moe": EXPERTS,
    "smollm3": {"no_rope_layers": [0, 1]},
}  # fmt: skip
_TOWER = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
_QWEN_TOWER = {"depth": 2, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2, "out_hidden_size": 128}
_QWEN_TOWER |= {"patch_size": 4, "num_position_embeddings": 16}
_IMAGE_TOKENS = {"image_token_id": 3, "video_token_id": 0, "vision_start_token_id": 1, "vision_end_token_id": 2}
_THREE_PARTS = {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [6, 5, 5]}}
WITH_VISION = {
    "gemma3": {"vision_config": _TOWER | {"image_size": 16, "patch_size": 8}, "mm_tokens_per_image": 4},
    "gemma4": {"vision_config": _TOWER | {"num_key_value_heads": 2, "head_dim": 16}, "image_token_id": 77},
    "qwen2_5_vl": {"vision_config": _QWEN_TOWER | {"fullatt_block_indexes": [1], "window_size": 16}} | _IMAGE_TOKENS,
    "qwen3_vl": {"vision_config": _QWEN_TOWER | {"deepstack_visual_indexes": [0]}} | _IMAGE_TOKENS,
    "qwen3_5": {"vision_config": _QWEN_TOWER} | _IMAGE_TOKENS,
    "qwen3_5_moe": {"vision_config": _QWEN_TOWER} | _IMAGE_TOKENS,
}
FAMILIES |= {family: FAMILIES.get(f"{family}_text", _THREE_PARTS) for family in WITH_VISION}


def family_model(family, dtype=torch.float32, **overrides):
    if family not in WITH_VISION:
        return tiny_model(family, dtype=dtype, **FAMILIES[family] | overrides)
    text = SETTINGS | FAMILIES[family] | overrides
    config = AutoConfig.for_model(family, text_config=text, tie_word_embeddings=True, **WITH_VISION[family])
    model = randomise(AutoModelForImageTextToText.from_config(config, dtype=dtype), 0).eval()
    for name, parameter in model.named_parameters():
        parameter.requires_grad_("language_model" in name)
    return model


def gemma_3_with_processor(dtype=torch.float32):
    marks = {"boi_token": "<start_of_image>", "eoi_token": "<end_of_image>", "image_token": "<image_soft_token>"}
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=tiny_tokenizer().backend_tokenizer, extra_special_tokens=marks)
    tokenizer.add_tokens(["\n" * count for count in range(1, 5)])
    processor = Gemma3Processor(Gemma3ImageProcessor(size={"height": 16, "width": 16}), tokenizer, image_seq_length=4)
    model = family_model("gemma3", dtype, vocab_size=len(tokenizer))
    model.config.image_token_index = tokenizer.image_token_id
    return model, processor
