"""What TRL's trainers keep in private attributes and leave out of a checkpoint, and the files that we keep it in."""

import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from torch.distributed.tensor import DTensor
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only
from trl.trainer.callbacks import SyncRefModelCallback

from rollout.model.policy import is_a
from rollout.support import Support
from trainers.compat.trl import micro_steps_per_batch, with_groups
from trainers.data.order import refuse

logger = logging.getLogger(__name__)

Writer = Callable[[Path], object]
"""Writes a rank's state, as it was when the writer was made, into a checkpoint. It uses no device and no collective."""

_BATCH, _BATCH_FORMAT = "batch_{}.pt", 1
_PLAIN = (torch.Tensor, Image.Image, int, float, str, bytes, type(None))
_REFERENCE, _REFERENCE_SHARD = "reference.pt", "reference_{}_of_{}.pt"  # vLLM would load safetensors as the model's


def tools_by_environment(trainer: Any) -> Any:
    """The tools that prompts are rendered with. With several environments, a dict by the `environment` column."""
    return trainer._env_tools if getattr(trainer, "_multi_environment", False) else getattr(trainer, "tools", None)


def changing_attributes(trainer: Any) -> dict[str, Any]:
    """Those that TRL saves, and that a step changes before it has finished."""
    names = ("entropy_coef", "_last_world_entropy", "current_flos")
    return {name: getattr(trainer, name) for name in names if hasattr(trainer, name)}


def start_at(trainer: Any, micro_step: int, batch: list[Any] | None) -> None:
    """Without a `batch`, the next micro-batch samples one. TRL would go on with that of an earlier `train`."""
    # Given None, TRL works its place out from `global_step`, which is wrong once an epoch has ended in a short step.
    starts_batch = micro_step % _batch_length(trainer) == 0
    trainer._buffered_inputs, trainer._step = batch or ([] if starts_batch and micro_step else None), micro_step
    getattr(trainer, "_pending_extra_logs", {}).clear()
    getattr(trainer, "_pending_metrics", {}).clear()


def renew_batch(trainer: Any) -> None:
    """Makes the batch look newly sampled, so that the update plans its passes."""
    trainer._buffered_inputs = list(trainer._buffered_inputs)


def is_inside_batch(trainer: Any) -> bool:
    """Whether the next step trains on completions that have been sampled already."""
    return bool(trainer._buffered_inputs) and trainer._step % _batch_length(trainer) != 0


def can_save_batch(trainer: Any) -> bool:
    """Whether it `is_inside_batch`, and no subclass has put objects there that would not be safe to load."""
    return is_inside_batch(trainer) and all(isinstance(leaf, _PLAIN) for leaf in tree_leaves(trainer._buffered_inputs))


def batch_writer(trainer: Any) -> Writer:
    """For a trainer that `can_save_batch`."""
    batch = tree_map_only(torch.Tensor, lambda tensor: tensor.detach().cpu(), trainer._buffered_inputs)
    masks = [trainer._update.masks.export(one["sampling_mask"]) if "sampling_mask" in one else None for one in batch]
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
            trainer._update.masks.adopt(micro_batch["sampling_mask"], supports, own[1])
    return tree_map_only(torch.Tensor, lambda tensor: tensor.to(trainer.args.device), batch)


def sync_reference_first(trainer: Any) -> None:
    """A callback that raises at the end of a step then cannot keep the reference from following that step."""
    trainer.callback_handler.callbacks.sort(key=lambda callback: not isinstance(callback, SyncRefModelCallback))


def reshard_reference(trainer: Any) -> None:
    """Under FSDP2 a forward pass leaves whole copies in place of some shards, which cannot be synced or saved."""
    for module in trainer.ref_model.modules():
        if is_a(module, "FSDPModule"):
            module.reshard()


def save_reference(trainer: Any, checkpoint: Path) -> None:
    """`sync_ref_model` moves the reference towards the policy. Each rank saves its own part of a sharded one."""
    file, tensors = _reference(trainer, checkpoint)
    if file.name != _REFERENCE or trainer.args.should_save:
        checkpoint.mkdir(parents=True, exist_ok=True)
        torch.save(tensors, file)


@torch.no_grad()
def load_reference(trainer: Any, checkpoint: Path) -> None:
    file, tensors = _reference(trainer, checkpoint)
    if file.exists():
        for name, saved in torch.load(file, "cpu", weights_only=True, mmap=True).items():
            tensors[name].copy_(saved)
    elif other := next(checkpoint.glob("reference*.pt"), None):
        raise ValueError(
            f"{other} holds the reference of `sync_ref_model`, split over the ranks in another way than now. Resume "
            "with that run's ranks and sharding, or start a new run from its weights."
        )
    else:
        logger.warning("The reference of `sync_ref_model` is not restored, as %s has none.", checkpoint)


def _reference(trainer: Any, checkpoint: Path) -> tuple[Path, dict[str, torch.Tensor]]:
    """This rank's file, and the reference's own tensors that it is for."""
    model, args = trainer.accelerator.unwrap_model(trainer.ref_model, keep_torch_compile=False), trainer.args
    reshard_reference(trainer)
    if not any(isinstance(one, DTensor) or hasattr(one, "ds_tensor") for one in model.parameters()):
        return checkpoint / _REFERENCE, model.state_dict()
    shards = {
        name: one.to_local().detach() if isinstance(one, DTensor) else getattr(one, "ds_tensor", one).detach()
        for name, one in model.named_parameters()
    }
    return checkpoint / _REFERENCE_SHARD.format(args.process_index, args.world_size), shards


def _batch_length(trainer: Any) -> int:
    return micro_steps_per_batch(with_groups(trainer.args))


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
