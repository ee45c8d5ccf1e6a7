"""Giving a trainer and its reward models tokenizers that read a rendered chat, where Mistral's own would be chosen."""

from typing import Any

from rollout.model.tokenizers import default_for_mistral, with_text_tokenizer
from trainers.compat.arguments import Arguments


def choose_tokenizer(arguments: Arguments) -> None:
    given, model = arguments["processing_class"], arguments["model"]
    if given is not None:
        arguments["processing_class"] = with_text_tokenizer(given, model)
    else:
        revision = (getattr(arguments.config, "model_init_kwargs", None) or {}).get("revision")
        arguments["processing_class"] = default_for_mistral(model, revision)


def choose_reward_tokenizers(trainer: Any) -> None:
    for at, reward in enumerate(getattr(trainer, "reward_funcs", [])):
        trainer.reward_processing_classes[at] = with_text_tokenizer(trainer.reward_processing_classes[at], reward)
