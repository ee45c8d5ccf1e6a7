"""Finds the model that a run started from, and puts an adapter on its base.

PEFT and a recipe save only the model's name. That may since have come to mean other weights, on which an adapter would
load without complaint. So a run also records the commit of a model on the hub, or a checksum of one in a folder.
"""

import json
import logging
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import torch
from peft import PeftConfig, PeftModel, load_peft_weights
from transformers.modeling_utils import load_state_dict
from transformers.utils import cached_file, extract_commit_hash
from xxhash import xxh3_128_hexdigest

from recipes.run.folders import BASE, settings_of
from trainers.checkpoints.files import find_broken_file

logger = logging.getLogger(__name__)
_WEIGHTS = ("model*.safetensors", "pytorch_model*.bin", "adapter_model.*")  # a folder's are the first that it has


class Base(NamedTuple):
    name: str
    revision: str | None
    """None if the adapter does not say."""


class Record(NamedTuple):
    """What a run started from."""

    checksum: str | None = None
    """Of the base, if that is a folder."""
    commit: str | None = None
    """Of the base, if that is on the hub."""
    adapter: str | None = None
    """The checksum of the adapter that the run trains further."""

    @classmethod
    def read(cls, folder: Path) -> "Record":
        return cls(**json.loads((folder / BASE).read_bytes())) if (folder / BASE).exists() else cls()

    def write(self, folder: Path) -> None:
        if any(self):
            (folder / BASE).write_text(json.dumps(self._asdict()) + "\n")


def find_base(adapter: str) -> Base:
    config, run = PeftConfig.from_pretrained(adapter), settings_of(Path(adapter))
    revision = config.revision or (run.get("model_init_kwargs") or {}).get("revision", run.get("model_revision"))
    setting = f"`base_model_name_or_path` in {Path(adapter, 'adapter_config.json')}"
    return Base(_require_base(str(config.base_model_name_or_path), Path(adapter), setting), revision)


def find_start(checkpoint: Path, name: str) -> str:
    """Returns where the recipe's model or adapter is now, or else `name`."""
    record = Record.read(checkpoint)
    return _locate(name, checkpoint, record.adapter or record.checksum) or name


def find_base_to_resume(checkpoint: Path, name: str, is_reference: bool) -> Base:
    """A checkpoint of all weights needs the same base only if that is its reference."""
    if is_reference or (checkpoint / "adapter_config.json").exists():
        name = _require_base(name, checkpoint, "`model_name_or_path`")
    return Base(name, Record.read(checkpoint).commit)


def _require_base(name: str, trained: Path, setting: str) -> str:
    if place := _locate(name, trained, Record.read(trained).checksum):
        return place
    found = "has other weights now" if Path(name).is_dir() else "is not there"
    raise ValueError(
        f"{trained} was trained on the model in {Path(name).absolute()}, which {found}. Restore it, or give its new "
        f"place as {setting}. To take other weights all the same, delete {trained / BASE}."
    )


def _locate(name: str, trained: Path, wanted: str | None) -> str | None:
    if wanted is None or checksum(name) == wanted:
        return name
    # A relative name is from the run's working folder, which is often above its output.
    folders = [Path(name), *(above / name for above in trained.resolve().parents)]
    # A later run in a folder sets its model and checkpoints aside. The run's own folder may have been renamed since.
    used = [*folders, *(folder.parent for folder in folders), trained, trained.parent]
    aside = [one for folder in used for one in folder.glob("previous-*")]
    for place in (*folders, *aside, *(one / Path(name).name for one in aside)):
        if checksum(place) == wanted:
            logger.warning("%s started from %s, which is now in %s.", trained, name, place)
            return str(place)
    return None


def checksum(folder: str | Path) -> str | None:
    """Of every weight, however they are spread over files. None if the folder has no whole set of them."""
    files = next(filter(None, (list(Path(folder).glob(pattern)) for pattern in _WEIGHTS)), [])
    if not files or find_broken_file(Path(folder), only_model=True):
        return None
    digests = [one for file in files for one in _digests(file.resolve(), file.stat().st_ctime_ns)]
    return xxh3_128_hexdigest("".join(sorted(digests)).encode())


@cache
def _digests(file: Path, _changed_at: int) -> list[str]:
    tensors = load_state_dict(file).items()  # mapped, so they take no memory
    return [name + xxh3_128_hexdigest(one.detach().flatten().view(torch.uint8).numpy()) for name, one in tensors]


def record_base(trainer: Any, name: str, options: dict[str, Any], adapter_checksum: str | None) -> None:
    """`options` are those that the base was loaded with, which left its commit in the hub's cache."""
    place = {key: options[key] for key in ("revision", "cache_dir", "subfolder") if key in options}
    commit = extract_commit_hash(cached_file(name, "config.json", local_files_only=True, **place), None)
    for adapter in getattr(trainer.model, "peft_config", {}).values():
        adapter.base_model_name_or_path, adapter.revision = name, commit
    trainer.started_from = Record(checksum(name), commit, adapter_checksum)


def with_adapter(base: Any, adapter: str, trains: bool = False) -> PeftModel:
    if str(getattr(PeftConfig.from_pretrained(adapter), "init_lora_weights", "")).startswith("pissa_niter"):
        raise ValueError(
            f"{adapter} was trained on a base that PiSSA had changed at random, and that cannot be made again. Save "
            "the adapter with PEFT's `path_initial_model_for_weight_conversion`."
        )
    embeddings = base.get_input_embeddings()
    name = next(name for name, module in base.named_modules() if module is embeddings)
    for key, saved in load_peft_weights(adapter, "cpu").items():
        if key.endswith((f"{name}.weight", f"{name}.base_layer.weight")) and len(saved) != len(embeddings.weight):
            base.resize_token_embeddings(len(saved), mean_resizing=False)  # its script added tokens
    return PeftModel.from_pretrained(base, adapter, is_trainable=trains)
