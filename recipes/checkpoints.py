"""Which checkpoints are whole, which to resume from, and how one gets its name."""

import json
import logging
import os
import re
import shutil
import zipfile
from itertools import count
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

logger = logging.getLogger(__name__)

STAGING = ".saving"  # everything is written here first, and renamed once it is whole
WEIGHTS = ("model*.safetensors*", "adapter_model.*", "pytorch_model*")
_STATE = ("*.json", "*.pt", "*.pth", "*.bin", "global_step*/*.pt")
_CONTENTS = "contents.json"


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
    if damage := find_broken_file(checkpoint):
        return damage
    contents = checkpoint / _CONTENTS
    saved = json.loads(contents.read_bytes()) if needs_optimizer and contents.exists() else []
    return next((f"it has no {name}" for name in saved if not (checkpoint / name).exists()), None)


def list_contents(checkpoint: Path) -> None:
    """Which files it has depends on the ranks and the settings, and a trainer resumes without most of them."""
    names = [str(file.relative_to(checkpoint)) for file in matching(checkpoint, _STATE)]
    (checkpoint / _CONTENTS).write_text(json.dumps(names))


def find_broken_file(folder: Path, only_model: bool = False) -> str | None:
    """From each file's header or index, without reading any weights."""
    model = ("*.safetensors", "*.index.json", "*config.json", "tokenizer.json")
    for file in matching(folder, model if only_model else model + _STATE):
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
        if not matching(Path(resume), ["trainer_state.json"]) and not Path(resume).name.startswith("checkpoint-"):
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
    for staged in list_checkpoints(Path(args.output_dir, STAGING)):
        if all(step_of(staged) > step_of(named) for named in checkpoints):  # an older one was being removed
            logger.warning("%s is skipped: the run ended while saving it.", staged)
    for checkpoint in reversed(checkpoints):
        if not (damage := find_damage(checkpoint, needs_optimizer)):
            return checkpoint
        logger.warning("%s is skipped: %s.", checkpoint, damage)
    if resume is True or checkpoints:
        raise ValueError(f"There is no {'whole ' * bool(checkpoints)}checkpoint in {args.output_dir} to resume from.")
    return None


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


def matching(folder: Path, patterns: Any) -> list[Path]:
    return list(dict.fromkeys(path for pattern in patterns for path in sorted(folder.glob(pattern))))
