"""Which checkpoints are whole, which to resume from, and how one gets its name."""

import errno
import json
import logging
import os
import re
import shutil
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import UTC, datetime
from itertools import count
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

logger = logging.getLogger(__name__)

Writer = Callable[[Path], object]
"""Writes a rank's state, as it was when the writer was made, into a checkpoint. It uses no device and no collective."""
STAGING = ".saving"  # everything is written here first, and renamed once it is whole
WEIGHTS = ("model*.safetensors*", "adapter_model.*", "pytorch_model*")
_MODEL = ("*.safetensors", "*.index.json", "*config.json", "tokenizer.json")
_STATE = ("*.json", "*.pt", "*.pth", "*.bin", "global_step*/*.pt")
_CONTENTS, _SAVED_AT = "contents.json", "saved_at.txt"
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_TORCH_WRITE_FAILURES = ("PytorchStreamWriter failed writing", "unexpected pos")


def list_checkpoints(folder: Path) -> list[Path]:
    """Oldest first."""
    found = (path for path in folder.glob("checkpoint-*") if re.fullmatch(r"checkpoint-\d+", path.name))
    return sorted(filter(Path.is_dir, found), key=step_of)


def step_of(checkpoint: Path) -> int:
    return int(checkpoint.name.removeprefix("checkpoint-"))


def read_state(checkpoint: Path) -> dict[str, Any]:
    return json.loads((checkpoint / "trainer_state.json").read_bytes())


def find_damage(checkpoint: Path, needs_optimizer: bool) -> str | None:
    """Ours are whole when written. One may still have been copied in part, or cut off while another program saved."""
    needed = {"trainer_state.json": ["trainer_state.json"], "weights": [*WEIGHTS, "global_step*"]}
    if needs_optimizer:  # DeepSpeed keeps all of it in `global_stepN`
        needed |= {f"{name}.pt": [f"{name}*", "global_step*"] for name in ("optimizer", "scheduler")}
    for name, patterns in needed.items():
        if not matching(checkpoint, patterns):
            return f"it has no {name}"
    if not (checkpoint / _CONTENTS).exists():
        return find_broken_file(checkpoint)
    if damage := _find_broken(checkpoint, (_CONTENTS,)):
        return damage
    if needs_optimizer and (missing := missing_files(checkpoint)):
        return f"it has no {missing[0]}"
    return _find_broken(checkpoint, (*_MODEL, *_listed(checkpoint)))  # what a callback has added may be in any format


def missing_files(checkpoint: Path) -> list[str]:
    """Of those that it was saved with."""
    return [name for name in _listed(checkpoint) if not (checkpoint / name).exists()]


def _listed(checkpoint: Path) -> list[str]:
    contents = checkpoint / _CONTENTS
    return json.loads(contents.read_bytes()) if contents.exists() else []


def list_contents(checkpoint: Path) -> None:
    """Which files it has depends on the ranks and the settings, and a trainer resumes without most of them."""
    names = [str(file.relative_to(checkpoint)) for file in matching(checkpoint, _STATE)]
    checkable = [name for name in names if not _find_broken(checkpoint, (name,))]  # a subclass's may be in any format
    (checkpoint / _CONTENTS).write_text(json.dumps(checkable))
    (checkpoint / _SAVED_AT).write_text(datetime.now(UTC).isoformat(timespec="microseconds"))


def find_broken_file(folder: Path, only_model: bool = False) -> str | None:
    """From each file's header or index, without reading any weights."""
    return _find_broken(folder, _MODEL if only_model else _MODEL + _STATE)


def _find_broken(folder: Path, patterns: tuple[str, ...]) -> str | None:
    for file in matching(folder, patterns):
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


def last_whole(folder: Path, needs_optimizer: bool) -> Path:
    """Returns the whole checkpoint that was saved last. Each later one is named, with what is wrong with it."""
    checkpoints = list_checkpoints(folder)
    for staged in list_checkpoints(folder / STAGING):
        if all(step_of(staged) > step_of(named) for named in checkpoints):  # an older one was being removed
            logger.warning("%s is skipped: the run ended while saving it.", staged)
    if all((one / _SAVED_AT).exists() for one in checkpoints):  # an earlier run may have left one of a later step
        checkpoints.sort(key=lambda one: (one / _SAVED_AT).read_bytes())
    for checkpoint in reversed(checkpoints):
        if not (damage := find_damage(checkpoint, needs_optimizer)):
            return checkpoint
        logger.warning("%s is skipped: %s.", checkpoint, damage)
    missing = "whole checkpoint" if checkpoints else "checkpoint"
    raise ValueError(f"There is no {missing} in {folder} to resume from.")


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


def remove_old_checkpoints(latest: Path, limit: int | None, best: str | None) -> None:
    """The latest and the best always stay. A checkpoint loses its name before it loses any file."""
    folder = latest.parent
    # One of a later step is left from an earlier run, and so is the oldest.
    checkpoints = sorted(list_checkpoints(folder), key=lambda checkpoint: step_of(checkpoint) <= step_of(latest))
    spare = [checkpoint for checkpoint in checkpoints[:-1] if checkpoint.name != Path(best or "").name]
    (folder / STAGING).mkdir(exist_ok=True)
    for checkpoint in spare[: max(0, len(checkpoints) - limit)] if limit and limit > 0 else ():
        checkpoint.rename(folder / STAGING / checkpoint.name)
    shutil.rmtree(folder / STAGING)


@contextmanager
def saving(name: str, folder: Path) -> Iterator[None]:
    """If the save inside fails, its files are removed, and the error names the last whole checkpoint."""
    try:
        yield
    except Exception as error:
        shutil.rmtree(folder / STAGING, ignore_errors=True)
        failure = f"{name} could not be saved in {folder}."
        kept = "".join(f" {last} is whole." for last in list_checkpoints(folder)[-1:])
        if _is_failed_write(error):
            raise OSError(f"{failure} Is the disk full?{kept} The cause: {error}") from error
        if isinstance(error, OSError):
            raise OSError(f"{failure}{kept} The cause: {error}") from error
        error.add_note(failure + kept)
        raise


def _is_failed_write(error: Exception) -> bool:
    """Each writer reports a lack of room in its own way. A collective's timeout is a `RuntimeError` too."""
    if isinstance(error, OSError):
        return error.errno in _NO_ROOM
    if isinstance(error, SafetensorError):
        return any(f"os error {number})" in str(error) for number in _NO_ROOM)
    return isinstance(error, RuntimeError) and any(text in str(error) for text in _TORCH_WRITE_FAILURES)


def matching(folder: Path, patterns: Any) -> list[Path]:
    return list(dict.fromkeys(path for pattern in patterns for path in sorted(folder.glob(pattern))))
