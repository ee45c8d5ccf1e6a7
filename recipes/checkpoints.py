"""A run's folder: which checkpoints are whole, which to resume from, and keeping one run apart from another."""

import fcntl
import json
import logging
import os
import re
import shutil
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count
from pathlib import Path
from typing import Any

import yaml
from safetensors import SafetensorError, safe_open

logger = logging.getLogger(__name__)

CONFIG = "resolved_config.yaml"
STAGING = ".saving"  # everything is written here first, and renamed once it is whole
_WEIGHTS = ("model*.safetensors*", "adapter_model.*", "pytorch_model*")
_MODEL = (
    *_WEIGHTS, "config.json", "adapter_config.json", "generation_config.json", "training_args.bin", "tokenizer*.json",
    "chat_template.jinja", "*processor_config.json",
)  # fmt: skip
_LOGS = (CONFIG, "metrics.jsonl", "reward.png", "completions")
# The optimizer's saved state holds these, so Transformers would ignore new values.
_IN_OPTIMIZER = ("learning_rate", "optim", "weight_decay", "adam_beta1", "adam_beta2", "adam_epsilon")
_FREE_TO_CHANGE = ("resume_from_checkpoint", "output_dir", "do_train")


def list_checkpoints(folder: Path) -> list[Path]:
    """Oldest first."""
    found = (path for path in folder.glob("checkpoint-*") if re.fullmatch(r"checkpoint-\d+", path.name))
    return sorted(filter(Path.is_dir, found), key=_step)


def _step(checkpoint: Path) -> int:
    return int(checkpoint.name.removeprefix("checkpoint-"))


def read_state(checkpoint: Path) -> dict[str, Any]:
    return json.loads((checkpoint / "trainer_state.json").read_bytes())


def find_damage(checkpoint: Path, needs_optimizer: bool) -> str | None:
    """Ours are whole when written. One may still have been copied in part, or cut off while another program saved."""
    needed = {"trainer_state.json": ["trainer_state.json"], "weights": [*_WEIGHTS, "global_step*"]}
    if needs_optimizer:  # DeepSpeed keeps all of it in `global_stepN`
        needed |= {f"{name}.pt": [f"{name}*", "global_step*"] for name in ("optimizer", "scheduler")}
    for name, patterns in needed.items():
        if not _matching(checkpoint, patterns):
            return f"it has no {name}"
    return find_broken_file(checkpoint)


def find_broken_file(folder: Path, only_model: bool = False) -> str | None:
    """From each file's header or index, without reading any weights."""
    model = ("*.safetensors", "*.index.json", "*config.json", "tokenizer.json")
    state = ("*.json", "*.pt", "*.pth", "*.bin", "global_step*/*.pt")
    for file in _matching(folder, model if only_model else model + state):
        try:
            if file.suffix == ".safetensors":
                safe_open(file, "numpy")
            elif file.suffix != ".json":
                zipfile.ZipFile(file).close()
            else:
                content = json.loads(file.read_bytes())
                shards = content["weight_map"].values() if file.name.endswith(".index.json") else ()
                if missing := [name for name in shards if not (folder / name).exists()]:
                    return f"it has no {missing[0]}"
        except (ValueError, OSError, SafetensorError, zipfile.BadZipFile):
            return f"its {file.relative_to(folder)} is cut off or damaged"
    return None


def choose_checkpoint(args: Any) -> Path | None:
    """The one that `resume_from_checkpoint` asks for. Raises `ValueError` if that cannot be resumed."""
    if not (resume := args.resume_from_checkpoint):
        return None
    needs_optimizer = not args.save_only_model
    if resume not in (True, "auto"):
        if not _matching(Path(resume), ["trainer_state.json"]) and not Path(resume).name.startswith("checkpoint-"):
            raise ValueError(
                f"{resume} is not a checkpoint. Name a `checkpoint-N` folder, or give `true` for the latest."
            )
        if damage := find_damage(Path(resume), needs_optimizer):
            raise ValueError(
                f"{resume} cannot be resumed: {damage}. Name another checkpoint. "
                "To start a new run from its weights, give it as `model_name_or_path`."
            )
        return Path(resume)
    checkpoints = list_checkpoints(Path(args.output_dir))
    for checkpoint in reversed(checkpoints):
        if not (damage := find_damage(checkpoint, needs_optimizer)):
            return checkpoint
        logger.warning("%s is skipped: %s.", checkpoint, damage)
    if resume is True or checkpoints:
        raise ValueError(f"There is no {'whole ' * bool(checkpoints)}checkpoint in {args.output_dir} to resume from.")
    return None


def check_same_run(checkpoint: Path, resolved: dict[str, Any]) -> None:
    """Compares the settings with those that the checkpoint was trained with, where they are known."""
    if not (files := _matching(checkpoint, [CONFIG]) or _matching(checkpoint.parent, [CONFIG])):
        return
    before, now = yaml.safe_load(files[0].read_bytes()) or {}, _plain(resolved)
    changed = {
        key: f"`{key}` was {before[key]!r:.60} and is now {value!r:.60}"
        for key, value in now.items()
        if before.get(key, value) != value and key not in _FREE_TO_CHANGE
    }
    if not resolved["save_only_model"] and (ignored := [changed[key] for key in _IN_OPTIMIZER if key in changed]):
        raise ValueError(
            f"{checkpoint} is from a run with other settings, which resuming would bring back: {', '.join(ignored)}. "
            "For a new run, leave out `resume_from_checkpoint`. The checkpoint can be its `model_name_or_path`."
        )
    if changed:
        logger.warning("Since %s was saved, settings have changed: %s.", checkpoint, ", ".join(changed.values()))


def save_config(folder: Path, resolved: dict[str, Any]) -> None:
    with replacing(folder / CONFIG) as draft:
        draft.write_text(yaml.safe_dump(_plain(resolved), allow_unicode=True, sort_keys=False), encoding="utf-8")


def _plain(resolved: dict[str, Any]) -> dict[str, Any]:
    return json.loads(json.dumps(resolved, default=str))


@contextmanager
def replacing(file: Path) -> Iterator[Path]:
    """A draft to write to, so that a reader of `file` never sees half of it."""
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


def set_earlier_run_aside(folder: Path, resumed: Path | None, model: str) -> None:
    """Moves whatever is not this run's own past into `previous-N`. Nothing is deleted."""
    shutil.rmtree(folder / STAGING, ignore_errors=True)
    others = list_checkpoints(folder)
    if resumed and resumed.resolve().parent == folder.resolve():
        step = read_state(resumed)["global_step"]
        if not (others := [checkpoint for checkpoint in others if _step(checkpoint) > step]):
            return
    if (folder / CONFIG).exists():  # without it, these files are not the launcher's
        others += _matching(folder, _LOGS if Path(model).resolve() == folder.resolve() else (*_MODEL, *_LOGS))
    if others:
        aside = next_free(folder, "previous")
        aside.mkdir()
        for path in others:
            path.rename(aside / path.name)
        logger.warning("%s held files of an earlier run. They are now in %s.", folder, aside)


def next_free(folder: Path, name: str) -> Path:
    return next(path for number in count(1) if not (path := folder / f"{name}-{number}").exists())


def publish(staged: Path, folder: Path) -> None:
    """Moves a finished file or folder into `folder`, in one step, once it is safely on the disk."""
    for file in filter(Path.is_file, (staged, *staged.rglob("*"))):
        with file.open("rb") as opened:
            os.fsync(opened.fileno())
    if (target := folder / staged.name).is_dir():
        target.rename(next_free(folder / STAGING, "replaced"))
    staged.replace(target)


def publish_model(folder: Path) -> None:
    """Without its config a folder does not load as a model, so that comes last."""
    for staged in sorted(
        (folder / STAGING).iterdir(), key=lambda path: path.name in ("config.json", "adapter_config.json")
    ):
        publish(staged, folder)
    shutil.rmtree(folder / STAGING)


def remove_old_checkpoints(folder: Path, limit: int | None, best: str | None) -> None:
    """The latest and the best always stay. A checkpoint loses its name before it loses any file."""
    checkpoints = list_checkpoints(folder)
    spare = [checkpoint for checkpoint in checkpoints[:-1] if checkpoint.name != Path(best or "").name]
    for checkpoint in spare[: max(0, len(checkpoints) - limit)] if limit and limit > 0 else ():
        checkpoint.rename(folder / STAGING / checkpoint.name)
    shutil.rmtree(folder / STAGING)


def _matching(folder: Path, patterns: Any) -> list[Path]:
    return list(dict.fromkeys(path for pattern in patterns for path in sorted(folder.glob(pattern))))
