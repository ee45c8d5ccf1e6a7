"""Keeping one run apart from another: their settings, and their files in one `output_dir`."""

import fcntl
import filecmp
import json
import logging
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import yaml

from recipes.data import split
from trainers.checkpoints.files import STAGING, WEIGHTS, list_checkpoints, matching, next_free, read_state, step_of
from trainers.setup import fp8

logger = logging.getLogger(__name__)

CONFIG, BASE = "resolved_config.yaml", "base_checksum.json"
# A run writes files of these names.
_MODEL = (
    *WEIGHTS, "config.json", "adapter_config.json", "generation_config.json", "training_args.bin", "tokenizer*.json",
    "chat_template.jinja", "additional_chat_templates", "*processor_config.json", "README.md",
)  # fmt: skip
_LOGS = (CONFIG, split.FILE, "metrics.jsonl", "samples.jsonl", "reward.png", "completions")
# Beside weights, these are parts of the model too. Left behind, they would be loaded with the next one.
_MODEL_PARTS = (
    "vocab.json", "vocab.txt", "merges.txt", "special_tokens_map.json", "added_tokens.json", "tokenizer.model*",
    "spiece.model", "*.tiktoken", "tekken.json", "chat_template.json", "params.json", "consolidated*.safetensors*",
    "quantiz*_config.json", "configuration_*.py", "modeling_*.py", "tokenization_*.py", "processing_*.py",
    "image_processing_*.py", "ref/adapter_config.json", fp8.RECORD, BASE,
)  # fmt: skip
# The optimizer's saved state holds these, so Transformers would ignore new values.
_IN_OPTIMIZER = ("learning_rate", "optim", "weight_decay", "adam_beta1", "adam_beta2", "adam_epsilon")
# Under new values of these, an adapter's saved weights would not load, or would mean something else.
_IN_ADAPTER = (
    "lora_r", "lora_alpha", "lora_target_modules", "lora_target_parameters", "lora_modules_to_save", "use_rslora",
    "use_dora",
)  # fmt: skip
_FREE_TO_CHANGE = ("resume_from_checkpoint", "output_dir", "do_train")


def check_same_run(checkpoint: Path, resolved: dict[str, Any]) -> None:
    """Compares the settings with those that the checkpoint was trained with, where they are known."""
    before = settings_of(checkpoint)
    changed = {
        key: f"`{key}` was {before[key]!r:.60} and is now {value!r:.60}"
        for key, value in _plain(resolved).items()
        if _as_read(before.get(key, value)) != _as_read(value) and key not in _FREE_TO_CHANGE
    }
    fixed = ["use_peft", "trainer"]
    if before.get("test_split_size") or resolved["test_split_size"]:
        fixed.append("test_split_size")
    if resolved["use_peft"]:
        fixed += _IN_ADAPTER
    if not resolved["save_only_model"]:
        fixed += _IN_OPTIMIZER
    if refused := [changed[key] for key in fixed if key in changed]:
        raise ValueError(
            f"{checkpoint} is from a run with other settings, which resuming cannot change: {', '.join(refused)}. "
            "For a new run, leave out `resume_from_checkpoint`."
        )
    if resolved["resume_from_checkpoint"] == "auto" and (model := changed.get("model_name_or_path")):
        raise ValueError(
            f"{checkpoint} is from a run of another model: {model}. For a new run, set another `output_dir`. "
            "If the model has only been moved, set `resume_from_checkpoint` to `true`."
        )
    if changed:
        logger.warning("Since %s was saved, settings have changed: %s.", checkpoint, ", ".join(changed.values()))


def _as_read(value: Any) -> Any:
    """Treats "no" as False. A default of "no" is read back as False where its key also takes true or false."""
    return False if value == "no" else value


def model_of_run(checkpoint: Path, model: str) -> str:
    """Returns the present path of `model`. If an earlier run left it in this folder, it is now under `previous-N`."""
    recorded = str(settings_of(checkpoint).get("model_name_or_path"))
    folder = checkpoint.parent
    places = (_moved(model, folder, aside).resolve() for aside in folder.glob("previous-*"))
    return recorded if Path(recorded).resolve() in places else model


def settings_of(checkpoint: Path) -> dict[str, Any]:
    files = matching(checkpoint, [CONFIG]) or matching(checkpoint.parent, [CONFIG])
    return (yaml.safe_load(files[0].read_bytes()) or {}) if files else {}


def save_config(folder: Path, resolved: dict[str, Any]) -> None:
    """Writes the settings and, to a file of its own, the prompt split that `resolved` holds under `split.FILE`."""
    if prompts := resolved.get(split.FILE):
        with replacing(folder / split.FILE) as draft:
            prompts.write(draft)
    if resolved["resume_from_checkpoint"] is True:  # which could not repeat the run in an empty folder
        resolved = resolved | {"resume_from_checkpoint": "auto"}
    with replacing(folder / CONFIG) as draft:
        draft.write_text(yaml.safe_dump(_plain(resolved), allow_unicode=True, sort_keys=False), encoding="utf-8")


def _plain(resolved: dict[str, Any]) -> dict[str, Any]:
    settings = {key: value for key, value in resolved.items() if key != split.FILE}
    return json.loads(json.dumps(settings, default=str))


@contextmanager
def replacing(file: Path) -> Iterator[Path]:
    """Yields a temporary path that then replaces `file`, so that a reader never sees it half written."""
    yield (draft := file.with_name(f".{file.name}"))
    draft.replace(file)


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Keeps a second run out of the folder. The lock ends with the process, however that ends."""
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / ".lock").open("w") as file:
        try:
            fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise ValueError(f"Another run is training in {folder}. Stop it, or set another `output_dir`.") from None
        except OSError:  # some network file systems have no locks
            pass
        yield


def set_earlier_run_aside(folder: Path, resumed: Path | None, models: list[str]) -> list[str]:
    """Moves the files of any other run into `previous-N`. Returns the paths of `models` afterwards."""
    shutil.rmtree(folder / STAGING, ignore_errors=True)
    others = list_checkpoints(folder)
    if resumed and resumed.resolve().parent == folder.resolve():
        step = read_state(resumed)["global_step"]
        is_model_kept = not matching(folder, WEIGHTS) or any(_has_weights_of(folder, one) for one in others)
        others = [checkpoint for checkpoint in others if step_of(checkpoint) > step]
        if is_model_kept and not others:
            return models
    others += (*_model_files(folder), *matching(folder, _LOGS))
    if not (others := [path for path in others if not _is_empty_log(path)]):
        return models
    aside = _move_aside(folder, others)
    if (aside / "completions").is_dir():
        (folder / "completions").mkdir()
    logger.warning("%s held files of an earlier run. They are now in %s.", folder, aside)
    return [_moved_model(model, folder, aside) for model in models]


def set_final_model_aside(folder: Path, resumed: Path) -> None:
    """For a finished run that is trained on. If it were stopped, its earlier model would pass for its result."""
    if matching(folder, WEIGHTS):
        aside = _move_aside(folder, _model_files(folder))
        for record in matching(resumed, (CONFIG, split.FILE)):
            shutil.copy(record, aside)
        logger.warning("The model that the run had ended with is now in %s.", aside)


def _model_files(folder: Path) -> list[Path]:
    parts = matching(folder, _MODEL_PARTS) if matching(folder, WEIGHTS) else []
    return list(
        dict.fromkeys([*matching(folder, _MODEL), *(folder / one.relative_to(folder).parts[0] for one in parts)])
    )


def _move_aside(folder: Path, paths: list[Path]) -> Path:
    (aside := next_free(folder, "previous")).mkdir()
    for path in paths:
        path.rename(aside / path.name)
    return aside


def _moved_model(model: str, folder: Path, aside: Path) -> str:
    moved = _moved(model, folder, aside)
    return str(moved) if moved != Path(model) and matching(moved, ("config.json", "adapter_config.json")) else model


def _has_weights_of(folder: Path, checkpoint: Path) -> bool:
    """Returns whether the folder's weights equal the checkpoint's.

    They differ if training went on past it, or if another script saved them.
    """
    names = [file.name for file in matching(folder, WEIGHTS)]
    same, _, _ = filecmp.cmpfiles(folder, checkpoint, names, shallow=False)
    return same == names


def _is_empty_log(path: Path) -> bool:
    """Returns whether this is the empty `log_completions` folder.

    TRL makes it as its trainer is built, and needs it later.
    """
    return path.name == "completions" and path.is_dir() and not any(path.iterdir())


def _moved(model: str, folder: Path, aside: Path) -> Path:
    path, folder = Path(model).resolve(), folder.resolve()
    return aside / path.relative_to(folder) if path.is_relative_to(folder) else Path(model)
