"""Saving the batch that is being trained on, where one rollout feeds several optimizer steps."""

from pathlib import Path
from typing import Any

import torch
from PIL import Image
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from rollout.support import Support
from trainers.checkpoints.files import Writer
from trainers.compat.state import is_inside_batch, micro_batches
from trainers.data.order import refuse

_BATCH, _BATCH_FORMAT = "batch_{}.pt", 1
_PLAIN = (torch.Tensor, Image.Image, int, float, str, bytes, type(None))


def can_save_batch(trainer: Any) -> bool:
    """Whether it `is_inside_batch`, and no subclass has put objects there that would not be safe to load."""
    return is_inside_batch(trainer) and all(isinstance(leaf, _PLAIN) for leaf in tree_leaves(micro_batches(trainer)))


def batch_writer(trainer: Any) -> Writer:
    """For a trainer that `can_save_batch`."""
    batch = tree_map_only(torch.Tensor, lambda tensor: tensor.detach().cpu(), micro_batches(trainer))
    masks = [trainer._rollouts.masks.export(one["sampling_mask"]) if "sampling_mask" in one else None for one in batch]
    name, shape = _BATCH.format(trainer.args.process_index), _batch_shape(trainer.args)

    def write(checkpoint: Path) -> None:
        sets = [own and ({row: support.to_tensors() for row, support in own[0].items()}, own[1]) for own in masks]
        images: dict[int, Any] = {}
        plain = tree_map(lambda value: _without_image(value, images), batch)
        torch.save({"format": _BATCH_FORMAT, "shape": shape, "batch": plain, "masks": sets}, checkpoint / name)

    return write


def check_batch(checkpoint: Path, args: Any) -> None:
    if (file := checkpoint / _BATCH.format(0)).exists():
        saved = _read_batch(file)
        for name, value in _batch_shape(args).items():
            if value != (before := saved["shape"][name]):
                refuse(checkpoint, f"it was saved inside a batch, when `{name}` was {before}, and now that is {value}")


def load_batch(trainer: Any, checkpoint: Path) -> list[Any] | None:
    """This rank's micro-batches, if the checkpoint was saved between two steps of one batch."""
    file = checkpoint / _BATCH.format(trainer.args.process_index)
    if not file.exists():
        return None
    saved = _read_batch(file)
    batch = tree_map(_with_image, saved["batch"], is_leaf=_is_saved_image)
    for micro_batch, own in zip(batch, saved["masks"], strict=True):
        if own:
            supports = {row: Support.from_tensors(*parts) for row, parts in own[0].items()}
            micro_batch["sampling_mask"] = micro_batch["sampling_mask"].clone()
            trainer._rollouts.masks.adopt(micro_batch["sampling_mask"], supports, own[1])
    return tree_map_only(torch.Tensor, lambda tensor: tensor.to(trainer.args.device), batch)


def _batch_shape(args: Any) -> dict[str, int]:
    names = ("world_size", "per_device_train_batch_size", "steps_per_generation", "gradient_accumulation_steps")
    return {name: getattr(args, name) for name in names}


def _read_batch(file: Path) -> dict[str, Any]:
    saved = torch.load(file, "cpu", weights_only=True)
    if saved["format"] != _BATCH_FORMAT:
        raise ValueError(f"{file} has format {saved['format']}, which needs a later release.")
    return saved


def _without_image(value: Any, known: dict[int, Any]) -> Any:
    """An image as plain data, which `torch.load` accepts. A group's rows share theirs."""
    if not isinstance(value, Image.Image):
        return value
    if id(value) not in known:
        pixels = torch.frombuffer(bytearray(value.tobytes()), dtype=torch.uint8)
        known[id(value)] = {"pixels": pixels, "mode": value.mode, "size": value.size, "palette": value.getpalette()}
    return known[id(value)]


def _is_saved_image(value: Any) -> bool:
    return isinstance(value, dict) and value.keys() == {"pixels", "mode", "size", "palette"}


def _with_image(value: Any) -> Any:
    if not _is_saved_image(value):
        return value
    image = Image.frombytes(value["mode"], value["size"], value["pixels"].numpy().tobytes())
    if value["palette"]:
        image.putpalette(value["palette"])
    return image
