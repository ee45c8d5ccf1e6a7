"""Which checkpoint a recipe resumes from, and how the final model gets into its folder."""

import shutil
from pathlib import Path
from typing import Any

from trainers.checkpoints.files import (
    STAGING,
    find_damage,
    last_whole,
    list_checkpoints,
    matching,
    publish,
)


def choose_checkpoint(args: Any) -> Path | None:
    """Returns the checkpoint that `resume_from_checkpoint` asks for. Raises `ValueError` if it cannot be resumed."""
    if not (resume := args.resume_from_checkpoint):
        return None
    needs_optimizer = not args.save_only_model
    folder = Path(args.output_dir)
    if resume == "auto" and not list_checkpoints(folder):
        return None
    if resume in (True, "auto"):
        return last_whole(folder, needs_optimizer)
    if not matching(Path(resume), ["trainer_state.json"]) and not Path(resume).name.startswith("checkpoint-"):
        raise ValueError(f"{resume} is not a checkpoint. Name a `checkpoint-N` folder, or give `true` for the latest.")
    if damage := find_damage(Path(resume), needs_optimizer):
        raise ValueError(
            f"{resume} cannot be resumed: {damage}. Name another checkpoint. "
            "To start a new run from its weights, give it as `model_name_or_path`."
        )
    return Path(resume)


def publish_model(folder: Path) -> None:
    """Moves the staged model into `folder`. Its config comes last, so that a half-moved model does not load."""
    for staged in sorted(
        (folder / STAGING).iterdir(), key=lambda path: path.name in ("config.json", "adapter_config.json")
    ):
        publish(staged, folder)
    shutil.rmtree(folder / STAGING)
