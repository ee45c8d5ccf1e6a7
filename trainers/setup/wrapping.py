"""Seeing to it that the model is trained inside the wrapper that averages the ranks' gradients."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import cache, partial
from typing import Any

import torch
from accelerate.utils import DynamoBackend

from rollout.model.policy import is_a
from rollout.model.structure import changes_no_value
from trainers.replacing import replaced


@contextmanager
def training_on_ranks(accelerator: Any, model: Any, wrapped: Any) -> Iterator[Any]:
    """Around `train`. Undoes what an evaluation, by any trainer, has left on the model. Yields its `model_wrapped`."""
    if is_a(wrapped, "DeepSpeedEngine") and wrapped.basic_optimizer is None:
        raise ValueError(
            "Under DeepSpeed, `evaluate` or `predict` before `train` builds an engine that cannot train. "
            "Set `eval_on_start=True` instead."
        )
    if _needs_ddp(accelerator) and not _has_ddp(wrapped):
        # Accelerate leaves DDP out for an evaluation, and never wraps a model that it has prepared before.
        vars(wrapped := model).pop("_is_accelerate_prepared", None)
    for module in model.modules():
        if is_a(module, "FSDPModule"):  # a forward pass leaves copies of some weights, which the optimizer would take
            module.reshard()
    # Otherwise FSDP2 holds whole gradients on every rank until a step's last micro-batch.
    options = accelerator.gradient_state.plugin_kwargs
    with ExitStack() as stack:
        if accelerator.is_fsdp2:
            stack.enter_context(replaced(options, sync_each_batch=True))
            stack.enter_context(model.register_forward_pre_hook(_gather_output_layer))
        yield wrapped


@changes_no_value
def _gather_output_layer(model: Any, _: Any) -> None:
    """TRL reads its weight without calling it. Where it is an FSDP unit of its own, as in untied vision and PEFT
    models, TRL would gather the shards itself, and each shard would get only its own rank's gradient.
    """
    if is_a(head := model.get_output_embeddings(), "FSDPModule"):
        head.unshard()


class CompilingAfterSharding:
    """Under FSDP2, Accelerate would shard the wrapper that `torch.compile` makes, and not the model inside it.

    The sampler's checks call the model, which would then have no hooks to gather its embeddings. So Accelerate is kept
    from compiling, and a training step gets the wrapper around the sharded model, as it does under DDP.
    """

    def __init__(self, accelerator: Any) -> None:
        self._plugin = plugin = accelerator.state.dynamo_plugin
        self._is_on = accelerator.is_fsdp2 and plugin.backend != DynamoBackend.NO
        self._is_on &= not plugin.use_regional_compilation  # which wraps only the layers
        compiled = cache(partial(torch.compile, **plugin.to_kwargs()))
        self.for_step: Callable[[Any], Any] = compiled if self._is_on else lambda model: model

    def preparing(self) -> AbstractContextManager[Any]:
        """Around whatever may call `accelerator.prepare` on the model."""
        return replaced(vars(self._plugin), backend=DynamoBackend.NO) if self._is_on else nullcontext()


def check_wrapped(accelerator: Any, wrapped: Any) -> None:
    if _needs_ddp(accelerator) and not _has_ddp(wrapped):
        raise ValueError(
            "The model is not wrapped in DDP, so each rank would train a model of its own. "
            "Leave it to the trainer to call `accelerator.prepare` on it."
        )


def _needs_ddp(accelerator: Any) -> bool:
    is_split = getattr(accelerator.parallelism_config, "tp_enabled", False)
    return accelerator.num_processes > 1 and accelerator.distributed_type.startswith("MULTI_") and not is_split


def _has_ddp(wrapped: Any) -> bool:
    return any(is_a(module, "DistributedDataParallel") for module in (wrapped, getattr(wrapped, "_orig_mod", None)))
