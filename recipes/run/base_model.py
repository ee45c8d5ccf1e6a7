"""Finds the base model that an adapter was trained on, and puts the adapter on it.

PEFT saves only the base's name. That may since have come to mean other weights, on which the adapter would load
without complaint. So a run also records the commit of a base on the hub, or a checksum of one in a folder.
"""

import json
import logging
from hashlib import blake2b
from pathlib import Path
from typing import Any, NamedTuple

from peft import PeftConfig, PeftModel, load_peft_weights
from safetensors import safe_open

from recipes.run.folders import BASE, settings_of
from trainers.checkpoints.files import find_broken_file

logger = logging.getLogger(__name__)


class Base(NamedTuple):
    name: str
    revision: str | None
    """None if the adapter does not say."""


def find_base(adapter: str) -> Base:
    config, run = PeftConfig.from_pretrained(adapter), settings_of(Path(adapter))
    revision = config.revision or (run.get("model_init_kwargs") or {}).get("revision", run.get("model_revision"))
    setting = f"`base_model_name_or_path` in {Path(adapter, 'adapter_config.json')}"
    return Base(_locate(str(config.base_model_name_or_path), Path(adapter), setting), revision)


def find_base_to_resume(checkpoint: Path, name: str) -> Base:
    """`name` is the recipe's base, which may have been moved."""
    is_adapter = (checkpoint / "adapter_config.json").exists()
    revision = PeftConfig.from_pretrained(str(checkpoint)).revision if is_adapter else None
    return Base(_locate(name, checkpoint, "`model_name_or_path`"), revision)


def _locate(name: str, trained: Path, setting: str) -> str:
    """A relative name is from the run's working folder, which is often above its output."""
    if not (trained / BASE).exists():
        return name
    wanted = json.loads((trained / BASE).read_bytes())["checksum"]
    for folder in dict.fromkeys([Path(name), *(above / name for above in trained.resolve().parents)]):
        # A later run in the base's folder sets the earlier model and its checkpoints aside.
        aside = (*folder.glob("previous-*"), *(one / folder.name for one in folder.parent.glob("previous-*")))
        for place in (folder, *aside):
            if _checksum(place) != wanted:
                continue
            if place == Path(name):
                return name
            logger.warning("The base of %s was %s, and is now in %s.", trained, name, place)
            return str(place)
    found = "has other weights now" if Path(name).is_dir() else "is not there"
    raise ValueError(
        f"{trained} was trained on the model in {Path(name).absolute()}, which {found}. Restore it, or give its new "
        f"place as {setting}. To take other weights all the same, delete {trained / BASE}."
    )


def _checksum(folder: Path) -> str | None:
    """From the first row of each matrix, so that it is quick for any size. None if the folder has no such weights."""
    if find_broken_file(folder, only_model=True):
        return None
    rows = {}
    for file in (safe_open(path, "pt") for path in folder.glob("model*.safetensors")):
        for name in file.keys():  # noqa: SIM118
            if len(shape := (tensor := file.get_slice(name)).get_shape()) > 1:
                rows[name] = tensor[(slice(1),) * (len(shape) - 1)].float().numpy().tobytes()
    return blake2b(b"".join(rows[name] for name in sorted(rows)), digest_size=16).hexdigest() if rows else None


def record_base(trainer: Any, name: str) -> None:
    """Without an adapter, the base still matters to a resumed run if it is the reference."""
    adapters = getattr(trainer.model, "peft_config", {}).values()
    for adapter in adapters:
        adapter.base_model_name_or_path, adapter.revision = name, trainer.model.config._commit_hash
    if adapters or (trainer.ref_model is not None and not trainer.args.sync_ref_model):
        trainer.base_checksum = _checksum(Path(name))


def save_checksum(folder: Path, checksum: str | None) -> None:
    if checksum:
        (folder / BASE).write_text(json.dumps({"checksum": checksum}) + "\n")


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
