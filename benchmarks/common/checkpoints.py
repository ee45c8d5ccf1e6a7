"""Loading a checkpoint in the same form in every arm."""

from importlib.util import find_spec
from typing import Any

import torch
import transformers
from transformers import AutoConfig, AutoProcessor, AutoTokenizer

from rollout.model.policy import Policy
from rollout.model.rotary import FixedRotary
from rollout.model.spec import ModelSpec


def load_model(checkpoint: str, **options: Any) -> Any:
    """With its image encoder, if it has one."""
    kind = getattr(transformers, AutoConfig.from_pretrained(checkpoint).architectures[0])
    return kind.from_pretrained(checkpoint, **{"dtype": "auto"} | options)


def meta_model(config: Any, **options: Any) -> Any:
    """Returns the model without storage for its weights."""
    with torch.device("meta"):
        return getattr(transformers, config.architectures[0])._from_config(config, **options)


def load_processing_class(checkpoint: str, has_images: bool) -> Any:
    return (AutoProcessor if has_images else AutoTokenizer).from_pretrained(checkpoint, padding_side="left")


def with_one_placeholder(prompt: list[int], image_token: int) -> list[int]:
    """For a prompt with one image. vLLM makes the run of image tokens itself, beside any that it is given."""
    first = prompt.index(image_token)
    return prompt[: first + 1] + prompt[first + prompt.count(image_token) :]


def engine_form_of(config: Any, has_images: bool = False) -> Any:
    from rollout.backends.vllm.model_config import vllm_config_for

    policy = Policy(meta_model(config))
    fixed = FixedRotary(policy.base, config, 0, None, None).config
    return vllm_config_for(fixed, policy, {"max_model_len": 0}, has_images)


def vllm_options(config: Any, has_images: bool) -> dict[str, Any]:
    """What a plain engine needs for this model. It is nothing for one like Llama."""
    options = engine_form_of(config, has_images).options
    del options["max_model_len"]
    options.pop("mm_device_do_normalize", None)  # only a sampler needs it off
    if find_spec("flashinfer"):  # vLLM's own choice on Hopper, which it makes without checking that it is installed
        options.pop("gdn_prefill_backend", None)
    return options | (
        {"skip_mm_profiling": True, "limit_mm_per_prompt": {"image": 1, "video": 0}} if has_images else {}
    )


def has_linear_attention(config: Any) -> bool:
    return ModelSpec.from_config(config).state_bytes > 0
