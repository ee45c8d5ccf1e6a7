"""Saving the reference model that `sync_ref_model` moves towards the policy."""

import logging
from pathlib import Path
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from rollout.model.policy import is_a

logger = logging.getLogger(__name__)
_REFERENCE, _REFERENCE_SHARD = "reference.pt", "reference_{}_of_{}.pt"  # vLLM would load safetensors as the model's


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
