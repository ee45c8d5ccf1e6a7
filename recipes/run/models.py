"""Loads the config and the tokenizer of a model or an adapter, or says why it cannot."""

import logging
import os
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

from peft import PeftConfig
from transformers import AutoConfig, AutoProcessor, AutoTokenizer
from transformers.utils import find_adapter_config_file, has_file

from recipes.config.settings import Setting
from recipes.data.sources import looks_like_path
from recipes.problems import suggest
from recipes.run.folders import settings_of
from trainers.checkpoints.files import find_broken_file
from trainers.setup.fp8 import recorded_quantization

logger = logging.getLogger(__name__)
_IN_PEFTS_CONFIG = {"lora_r": "r"} | {key: key for key in ("lora_alpha", "lora_dropout", "use_rslora", "use_dora")}
_MODULES = ("lora_target_modules", "lora_target_parameters", "lora_modules_to_save")
_QUANTISED_BASE = {
    "load_in_4bit": ("bnb_4bit_quant_type", "use_bnb_nested_quant"),
    "load_in_8bit": (),
    "quantization": (),
}


def is_adapter(name: str) -> bool:
    """Raises `ValueError` for a folder with neither a whole model nor a whole adapter."""
    if _is_missing_folder(name):
        return False  # `read_config` says that there is no such folder
    if Path(name, "adapter_config.json").exists() or Path(name, "config.json").exists():
        if damage := find_broken_file(Path(name), only_model=True):
            raise ValueError(f"{name} cannot be loaded: {damage}.")
    elif Path(name).is_dir():
        raise ValueError(f"{name} holds no model or adapter. If its run has not finished, name a `checkpoint-N` in it.")
    return bool(find_adapter_config_file(name))


def settings_of_adapter(adapter: str, settings: dict[str, Any], given: frozenset[str]) -> dict[str, Any]:
    """Returns the settings that an adapter brings to a run that trains it further. Raises if `given` ones differ."""
    cure = "merge it with `volley export`, and name the result"
    if not settings["use_peft"]:
        raise ValueError(f"it is an adapter. Set `use_peft: true` to train it further. To train all weights, {cure}.")
    config, before = PeftConfig.from_pretrained(adapter), settings_of(Path(adapter))
    own = {key: getattr(config, name, settings[key]) for key, name in _IN_PEFTS_CONFIG.items()}
    # PEFT saves these spelled out, so they can be compared only with the adapter's own recipe.
    own |= {key: before.get(key, settings[key]) for key in _MODULES}
    for key in sorted(given & own.keys()):
        if settings[key] != own[key]:
            raise ValueError(f"it has `{key}: {own[key]}`, and the recipe has {settings[key]}. For a new one, {cure}.")
        if key in _MODULES and key not in before and settings[key]:
            logger.warning("`%s` is ignored: the adapter keeps the modules that it has.", key)
    return own


def with_adapters_base(settings: dict[str, Setting]) -> dict[str, Setting]:
    """If the model is an adapter that a run trained on a quantised base, adds that run's settings for the base.

    The adapter has learned to fit that base's rounding. A key that the new recipe gives keeps its value.
    """
    name = getattr(settings.get("model_name_or_path"), "value", None)
    if not isinstance(name, str) or Path(name, "config.json").exists():
        return settings
    kept = {key: Setting(value, name) for key, value in quantised_base_of(name).items() if key not in settings}
    if kept:
        listed = ", ".join(f"`{key}: {setting.value}`" for key, setting in kept.items())
        logger.info("The base is loaded as it was for %s, with %s.", name, listed)
    return kept | settings


def quantised_base_of(adapter: str) -> dict[str, Any]:
    """Returns the settings with which the adapter's run quantised its base."""
    before = settings_of(Path(adapter)) if os.path.isdir(adapter) else {}
    with suppress(OSError, ValueError):  # the check of the model says what is wrong with it
        if is_adapter(adapter) and (quantization := recorded_quantization(adapter)):  # a script's has only this
            before = before | {"quantization": quantization}
    keys = [key for switch, more in _QUANTISED_BASE.items() if before.get(switch) for key in (switch, *more)]
    return {key: before[key] for key in keys if key in before}


def read_config(name: str, options: dict[str, Any]) -> Any:
    path = Path(name)
    if _is_missing_folder(name):
        raise ValueError(f"there is no such folder.{_suggest_folder(path)}")
    try:
        return AutoConfig.from_pretrained(name, **options)
    except OSError as error:
        if path.is_dir() or not path.parent.is_dir():
            raise
        # A name such as `runs/mine` could be a folder or a model on the hub.
        raise ValueError(f"there is no such folder.{_suggest_folder(path)} As a model on the hub: {error}") from error


def read_processor(name: str, trained: str | None, config: Any, options: dict[str, Any]) -> Any:
    """Loads the tokenizer or processor. That of an adapter or checkpoint is preferred, for its chat template."""
    has_images = "vision_config" in config.sub_configs
    files = ("processor_config.json", "preprocessor_config.json") if has_images else ("tokenizer_config.json",)
    if trained and any(has_file(trained, file) for file in files):
        name, options = trained, options | {"revision": "main", "config": config}
    kind = AutoProcessor if has_images else AutoTokenizer
    # For a folder with `tekken.json`, the default class would tokenize a rendered `[INST]` as plain text.
    return kind.from_pretrained(name, truncation_side="left", padding_side="left", mistral_format=False, **options)


def template_drops(processor: Any, messages: list[dict[str, Any]], at: int) -> bool:
    """True if the chat template writes these messages without the one at that index."""
    marker = "Volley0marker"
    content = [{"type": "text", "text": marker}] if hasattr(processor, "tokenizer") else marker
    marked = [*messages[:at], messages[at] | {"content": content}, *messages[at + 1 :]]
    try:
        return marker not in processor.apply_chat_template(marked, tokenize=False)
    except Exception:  # a template that refuses is not silent, and is reported where prompts are measured
        return False


def _is_missing_folder(name: str) -> bool:
    """Returns whether the name is clearly a local path, and no such folder exists. Other names may be on the hub."""
    return bool(looks_like_path(name) or re.search(r"(^|/)checkpoint-\d+$", name)) and not Path(name).is_dir()


def _suggest_folder(path: Path) -> str:
    return suggest(path.name, (entry.name for entry in path.parent.glob("*/")))
