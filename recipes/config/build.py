"""Turns settings into the arguments of a run. The keys are those of TRL's GRPO script, our config's, and a few more."""

import logging
import os
from contextlib import suppress
from copy import deepcopy
from dataclasses import MISSING, Field, dataclass, field, fields, replace
from pathlib import Path
from types import NoneType
from typing import Any, get_args, get_type_hints

import torch
from pydantic import Json
from trl import DatasetMixtureConfig, ModelConfig, ScriptArguments

from recipes.config.older_keys import with_current_keys
from recipes.config.settings import Setting
from recipes.config.values import convert
from recipes.problems import Findings, nearest, suggest
from recipes.tasks.open_r1 import OpenR1Rewards
from trainers import GRPOConfig, RLOOConfig
from trainers.checkpoints.hub_token import without_inner_tokens

logger = logging.getLogger(__name__)

MAX_BATCH_ROWS = 1 << 17
_TYPO = 0.85  # how alike a key must be to a known one to be taken for it


@dataclass
class RecipeArguments(OpenR1Rewards, ScriptArguments):
    reward_model_name_or_path: str | None = None
    reward_funcs: list[str] | None = None
    tools: list[str] = field(default_factory=list)
    dataset_prompt_column: str = "prompt"
    system_prompt: str | None = None
    chat_template: str | None = None
    environment_factory: str | dict[str, str] | None = None
    rollout_func: str | None = None
    agent_func: str | None = None
    dataset_encoding: str | None = None
    trainer: str = "grpo"
    token_loss_func: str | None = None
    callbacks: list[str] = field(default_factory=list)


_CONFIGS = {"grpo": GRPOConfig, "rloo": RLOOConfig}
_ONLY_FOR_GRPO = ("tools", "environment_factory", "rollout_func", "agent_func", "token_loss_func")
_CLASSES = (RecipeArguments, RLOOConfig, GRPOConfig, ModelConfig, DatasetMixtureConfig)
_FIELDS: dict[str, Field] = {own.name: own for kind in _CLASSES for own in fields(kind) if own.init}
_HINTS = {name: hint for kind in _CLASSES for name, hint in get_type_hints(kind).items()} | {
    # These take more than their annotations admit.
    "fsdp": bool | str | list[str] | None,
    "resume_from_checkpoint": bool | str | None,
    "max_prompt_length": int | None,
    "warmup_ratio": float | None,
    "datasets": list[dict | Json[dict]],  # TRL builds its own class from each
}
# TRL finds a mistake in these only during step one.
_CHOICES = {
    "trainer": tuple(_CONFIGS),
    "loss_type": ("grpo", "bnpo", "dr_grpo", "dapo", "cispo", "sapo", "luspo", "vespo"),
    "importance_sampling_level": ("token", "sequence"),
    "multi_objective_aggregation": ("sum_then_normalize", "normalize_then_sum"),
    "scale_rewards": ("group", "batch", "none"),
    "vllm_importance_sampling_mode": ("token_truncate", "token_mask", "sequence_truncate", "sequence_mask"),
}
_LEAST = {"learning_rate": 0, "num_train_epochs": 0, "test_split_size": 0, "num_generations": 2} | dict.fromkeys(
    ("per_device_train_batch_size", "per_device_eval_batch_size", "gradient_accumulation_steps", "num_iterations",
     "generation_batch_size", "steps_per_generation", "num_generations_eval", "max_completion_length", "lora_r",
     "cosine_max_len", "repetition_n_grams", "soft_punish_cache"), 1
)  # fmt: skip
# Each batch is built as Python objects, and a step reads a whole batch ahead for each pass that it accumulates.
_MOST = {"gradient_accumulation_steps": 1 << 14} | dict.fromkeys(
    ("per_device_train_batch_size", "per_device_eval_batch_size", "generation_batch_size", "steps_per_generation",
     "num_generations", "num_generations_eval"), MAX_BATCH_ROWS
)  # fmt: skip
_FILES = {"dataset_name", "reward_funcs", "chat_template", "callbacks", *_ONLY_FOR_GRPO}


@dataclass(frozen=True)
class Config:
    """The parsed arguments of a run. `recipe`, `args`, `model` or `mixture` is None if its keys were refused."""

    recipe: Any
    args: Any
    model: Any
    mixture: Any
    resolved: dict[str, Any]
    """Every key with its value, as a recipe that repeats the run. Once the data is read, it also holds the `Split`."""
    given: frozenset[str]
    """The keys that the recipe or the command line sets."""
    context_is_derived: bool
    """Whether `vllm_max_model_length` was worked out from an older key, and so may be cut to the model's."""

    @property
    def why_no_training(self) -> str | None:
        if not self.resolved["do_train"]:
            return "`do_train` is false"
        if self.args.max_steps == 0 or (self.args.max_steps < 0 and not self.args.num_train_epochs):
            return "`max_steps` is 0" if self.args.max_steps == 0 else "`num_train_epochs` is 0"
        return None


def build_config(settings: dict[str, Setting], folder: Path, problems: Findings) -> Config:
    """Builds the config, adding each mistake to `problems` instead of stopping. `folder` is the recipe's folder."""
    values = _typed(with_current_keys(settings), problems)
    context_is_derived = not values.get("vllm_max_model_length")
    _translate_older_keys(values)
    if isinstance(options := values.get("model_init_kwargs"), dict) and "revision" in options:
        values["model_revision"] = options.pop("revision")
    for key in values.keys() & _FILES:
        values[key] = _beside_recipe(values[key], folder)
    if "datasets" in values:
        values["datasets"] = [_entry_beside_recipe(entry, folder) for entry in values["datasets"]]
    if not torch.accelerator.is_available():  # TRL's defaults assume one
        values = {"use_cpu": True, "bf16": False, "dataloader_pin_memory": False} | values
    trainer = values.get("trainer", "grpo")
    classes = RecipeArguments, _CONFIGS[trainer], ModelConfig, DatasetMixtureConfig
    defaults = {own.name: _default(own) for kind in classes for own in fields(kind) if own.init}
    for key in sorted(values.keys() - defaults.keys() | {*filter(values.get, _ONLY_FOR_GRPO * (trainer != "grpo"))}):
        problems.append(f"`{key}` cannot be honoured with `trainer: {trainer}`.")
        del values[key]
    if "use_peft" not in values and (idle := sorted(key for key in values if key.startswith("lora_"))):
        logger.warning("`%s` is ignored, and all weights are trained. For LoRA, set `use_peft: true`.", idle[0])
    resolved = without_inner_tokens({name: value for name, value in (defaults | values).items() if name != "hub_token"})
    parts: list[Any] = [None] * len(classes)
    for at, kind in enumerate(classes):
        with problems.catching("The settings are refused", Exception):
            parts[at] = kind(**{own.name: deepcopy(values[own.name]) for own in fields(kind) if own.name in values})
    recipe, args, model, mixture = parts
    if args and args.generation_batch_size > MAX_BATCH_ROWS:
        problems.append(
            f"A batch would have {args.generation_batch_size} rows, over the limit of {MAX_BATCH_ROWS}. Lower "
            "`per_device_train_batch_size`, `gradient_accumulation_steps` or `steps_per_generation`."
        )
        args = None
    resolved["do_train"] = _asks_for_training(settings, values)
    if "request_importance_ratio" in resolved:
        resolved["request_importance_ratio"] = bool(args and args.request_importance_ratio)
    return Config(recipe, args, model, mixture, resolved, frozenset(values), context_is_derived)


def _typed(settings: dict[str, Setting], problems: Findings) -> dict[str, Any]:
    values = {}
    for key, setting in settings.items():
        if setting.words == () and key.startswith("no_") and key[3:] in _FIELDS:
            key, setting = key[3:], replace(setting, value="false")
        if key == "scale_rewards":
            with suppress(ValueError):  # it was once true or false
                setting = replace(setting, value="group" if convert(setting, bool) else "none")
        if key not in _FIELDS and key not in ("max_prompt_length", "warmup_ratio"):
            problems.append(f"{setting.place}: there is no key {key!r:.80}.{suggest(key, _FIELDS)}")
            # Check the value under the likely key, so that its default does not cause further, misleading errors.
            if not (key := nearest(key, _FIELDS, _TYPO) or "") or key in settings:
                continue
            report = Findings()
        else:
            report = problems
        if setting.value is None and key in _FIELDS and NoneType not in get_args(_HINTS[key]):
            logger.warning("%s: `%s` is empty, so it keeps its default.", setting.place, key)
            continue
        try:
            choices = _CHOICES.get(key) or (key in _FIELDS and _FIELDS[key].metadata.get("choices"))
            value = convert(setting, _HINTS[key], choices)
            if value is not None:
                _check_value(key, value)
            values[key] = value
        except ValueError as error:
            report.append(f"{setting.place}: `{key}` {error}")
    return values


def _check_value(key: str, value: Any) -> None:
    """Raises `ValueError` for a value that is out of range. The caller puts the key in front of the message."""
    if key in _LEAST and value < _LEAST[key]:
        raise ValueError(f"must be at least {_LEAST[key]}, not {value}.")
    if key in _MOST and value > _MOST[key]:
        raise ValueError(f"is {value}, over the limit of {_MOST[key]}.")
    if key == "warmup_ratio" and not 0 <= value <= 1:
        raise ValueError(f"is a share of all steps, from 0 to 1, not {value}. For a count, set `warmup_steps`.")
    if key == "dataset_encoding":
        try:
            "text".encode(value)
        except (LookupError, ValueError) as error:
            raise ValueError(f"must name a Python text codec, such as cp1252, not {value!r:.80}.") from error


def _asks_for_training(settings: dict[str, Setting], values: dict[str, Any]) -> bool:
    """Returns whether to train. Transformers' default for `do_train` is false, and TRL's script ignores the key.

    So a file that a program wrote out with every default says false, but is meant to train. In the launcher's own
    `resolved_config.yaml` the key is accurate, and such a file is recognised by keys that TRL lacks.
    """
    if values.get("do_train", True):
        return True
    in_file = {key for key, setting in settings.items() if setting.words is None}
    is_resolved_config = not in_file.isdisjoint(("rollout_func", "environment_factory"))
    if "do_train" in in_file and len(in_file) > len(_FIELDS) / 2 and not is_resolved_config:
        logger.warning(
            "%s: `do_train` is ignored, as in TRL's script, because the file lists TRL's defaults. "
            "To train nothing, pass `--do_train false`.", settings["do_train"].place,
        )  # fmt: skip
        return True
    return False


def _translate_older_keys(values: dict[str, Any]) -> None:
    if (ratio := values.pop("warmup_ratio", None)) is not None:
        if values.get("warmup_steps"):
            logger.warning("`warmup_ratio` is ignored, because `warmup_steps` is given.")
        else:
            values["warmup_steps"] = min(ratio, 1 - 1e-9)  # from 1 on it would count steps
            logger.warning("`warmup_ratio` is read as `warmup_steps: %s`, a share of all steps.", ratio)
    if length := values.pop("max_prompt_length", None):
        completion = values.get("max_completion_length", _FIELDS["max_completion_length"].default)
        if values.get("vllm_max_model_length") or not completion:
            logger.warning("`max_prompt_length` is ignored: `vllm_max_model_length` limits the prompts.")
        else:
            values["vllm_max_model_length"] = length + completion
            policy = values.setdefault("overlong_prompts", "truncate")
            logger.warning(
                "`max_prompt_length` is read as `vllm_max_model_length: %d` with `overlong_prompts: %s`.",
                length + completion, policy,
            )  # fmt: skip


def _beside_recipe(name: Any, folder: Path) -> Any:
    """Resolves file names in a setting: against the working folder first, and then against the recipe's folder."""
    if isinstance(name, dict):
        return {str(key): _beside_recipe(one, folder) for key, one in name.items()}
    if not isinstance(name, str):
        return [_beside_recipe(one, folder) for one in name] if isinstance(name, list) else name
    file = name.rpartition(":")[0] if ".py:" in name else name
    return str(folder / name) if file and not os.path.exists(file) and os.path.exists(folder / file) else name


def _entry_beside_recipe(entry: dict[str, Any], folder: Path) -> dict[str, Any]:
    """Resolves the files of a `datasets` entry. Its `path` is either a loader's name or the place of its files."""
    is_loader = entry.get("path") in ("csv", "json", "parquet")
    key = "path" if not is_loader else "data_dir" if entry.get("data_dir") else "data_files"
    return entry | {key: _beside_recipe(entry[key], folder)} if key in entry else entry


def _default(own: Field) -> Any:
    return own.default if own.default_factory is MISSING else own.default_factory()
