"""Models of real shapes with random weights, which cost the same to run as the real ones and need no download."""

from typing import Any

import torch
import transformers
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText, AutoTokenizer

from benchmarks.common.checkpoints import engine_form_of

_FIELDS = (
    "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads",
    "num_key_value_heads", "vocab_size", "tie_word_embeddings",
)  # fmt: skip
_ROTARY = {"rope_type": "default", "rope_theta": 1e7, "partial_rotary_factor": 0.25, "mrope_section": [11, 11, 10]}
_QWEN_3_5 = {
    "head_dim": 256, "linear_num_key_heads": 16, "linear_num_value_heads": 16,
    "rope_parameters": _ROTARY | {"mrope_interleaved": True},
    "vision": {"depth": 24, "hidden_size": 1024, "intermediate_size": 4096, "num_heads": 16},
}  # fmt: skip
_TINY = {
    "linear_num_key_heads": 1, "linear_num_value_heads": 2,
    "vision": {"depth": 1, "hidden_size": 64, "intermediate_size": 64, "num_heads": 1},
}  # fmt: skip
_GEMMA_4 = {
    "head_dim": 256, "global_head_dim": 512, "layer_types": (["sliding_attention"] * 4 + ["full_attention"]) * 7,
    "sliding_window": 512, "num_kv_shared_layers": 20, "use_double_wide_mlp": True, "final_logit_softcapping": 30.0,
}  # fmt: skip
_QWEN_3 = {"max_position_embeddings": 40960}
_QWEN_3_EXPERTS = {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768, "norm_topk_prob": True}
_GPT_OSS = {"head_dim": 64, "num_local_experts": 32, "num_experts_per_tok": 4, "max_position_embeddings": 131072}
SHAPES: dict[str, tuple[Any, ...]] = {
    "qwen2.5-0.5b": ("qwen2", 896, 4864, 24, 14, 2, 151936, True, {"head_dim": 64}),
    "qwen2.5-1.5b": ("qwen2", 1536, 8960, 28, 12, 2, 151936, True, {}),
    "qwen2.5-7b": ("qwen2", 3584, 18944, 28, 28, 4, 152064, False, {}),
    "qwen3-0.6b": ("qwen3", 1024, 3072, 28, 16, 8, 151936, True, {}),
    "qwen3-1.7b": ("qwen3", 2048, 6144, 28, 16, 8, 151936, True, {}),
    "qwen3-4b": ("qwen3", 2560, 9728, 36, 32, 8, 151936, True, {}),
    "qwen3-8b": ("qwen3", 4096, 12288, 36, 32, 8, 151936, False, _QWEN_3),
    "qwen3-14b": ("qwen3", 5120, 17408, 40, 40, 8, 151936, False, _QWEN_3),
    "qwen3-32b": ("qwen3", 5120, 25600, 64, 64, 8, 151936, False, _QWEN_3),
    "qwen3-30b-a3b": ("qwen3_moe", 2048, 6144, 48, 32, 4, 151936, False, _QWEN_3_EXPERTS),
    "qwen3-30b-a3b-8-layers": ("qwen3_moe", 2048, 6144, 8, 32, 4, 151936, False, _QWEN_3_EXPERTS),
    "gpt-oss-20b": ("gpt_oss", 2880, 2880, 24, 64, 8, 201088, False, _GPT_OSS),
    "qwen3-tiny": ("qwen3", 128, 128, 2, 2, 1, 49280, True, {}),  # for the smoke workloads
    "qwen3.5-2b": ("qwen3_5", 2048, 6144, 24, 8, 2, 248320, True, _QWEN_3_5),
    "qwen3.5-4b": ("qwen3_5", 2560, 9216, 32, 16, 4, 248320, True, _QWEN_3_5 | {"linear_num_value_heads": 32}),
    "qwen3.5-tiny": ("qwen3_5", 128, 128, 4, 2, 1, 49280, True, _QWEN_3_5 | _TINY),  # for the smoke workloads
    "gemma3-4b": ("gemma3_text", 2560, 10240, 34, 8, 4, 262144, True, {"head_dim": 256, "sliding_window": 1024}),
    "gemma4-e2b": ("gemma4_text", 1536, 6144, 35, 8, 1, 262144, True, _GEMMA_4),
}
_MARKS = {
    "vision_start": "<|vision_start|>", "image": "<|image_pad|>", "vision_end": "<|vision_end|>",
    "video": "<|video_pad|>",
}  # fmt: skip
_TEMPLATE = (
    "{% for message in messages %}{% for part in message.content %}"
    "{{ part.text if part.type == 'text' else '<|vision_start|><|image_pad|><|vision_end|>' }}{% endfor %}{% endfor %}"
)


def random_model(shape: str, device: str = "cuda") -> Any:
    """In bfloat16. Qwen3.5 has its image encoder, and Gemma is the language model alone."""
    family, *sizes, others = SHAPES[shape]
    fields = dict(zip(_FIELDS, sizes, strict=True)) | {"head_dim": 128, "max_position_embeddings": 32768} | others
    if vision := fields.pop("vision", None):
        vision = vision | {"out_hidden_size": fields["hidden_size"]}
        fields = {"text_config": fields, "vision_config": vision, "tie_word_embeddings": fields["tie_word_embeddings"]}
    config, kind = (
        AutoConfig.for_model(family, **fields),
        AutoModelForImageTextToText if vision else AutoModelForCausalLM,
    )
    torch.manual_seed(0)
    with torch.device(device):
        return kind.from_config(config, dtype=torch.bfloat16)


def write_random_model(shape: str, tokenizer_name: str, folder: str) -> None:
    model = random_model(shape, "cuda" if torch.cuda.is_available() else "cpu")
    _describe(model, tokenizer_name, folder)
    unused = {name: torch.zeros(size).bfloat16() for name, size in engine_form_of(model.config).fillers.items()}
    model.save_pretrained(folder, state_dict=model.state_dict() | unused if unused else None)  # which vLLM insists on
    del model
    torch.cuda.empty_cache()


def write_without_weights(shape: str, tokenizer_name: str, folder: str) -> None:
    """Writes all of a checkpoint but its weights, which `random_weights.load` makes up."""
    _describe(random_model(shape, "meta"), tokenizer_name, folder)


def _describe(model: Any, tokenizer_name: str, folder: str) -> None:
    """Completes the model's config, and writes it with a tokenizer or a processor."""
    config = model.config
    context = config.get_text_config().max_position_embeddings
    tokenizer = AutoTokenizer.from_pretrained(tokenizer_name, model_max_length=context)
    (_processor(tokenizer, config) if hasattr(config, "vision_config") else tokenizer).save_pretrained(folder)
    config.architectures = [type(model).__name__]
    config.save_pretrained(folder)


def _processor(tokenizer: Any, config: Any) -> Any:
    """Qwen3.5's, around any tokenizer. The config is given the ids of the tokens that this adds."""
    tokenizer.add_tokens(list(_MARKS.values()), special_tokens=True)
    config.update({f"{name}_token_id": tokenizer.convert_tokens_to_ids(token) for name, token in _MARKS.items()})
    images = transformers.Qwen2VLImageProcessor(patch_size=16, size={"shortest_edge": 1 << 16, "longest_edge": 1 << 24})
    videos = transformers.Qwen3VLVideoProcessor()
    return transformers.Qwen3VLProcessor(images, tokenizer, videos, chat_template=_TEMPLATE)
