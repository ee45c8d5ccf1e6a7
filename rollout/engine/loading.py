"""Writing the policy's weights into the engine, with proof that all of them arrived."""

from collections.abc import Iterable
from contextlib import nullcontext
from typing import Any

import torch

from rollout.engine import internals
from rollout.errors import RolloutError
from rollout.weights import NamedTensors, name_some


@torch.no_grad()
def load_weights(llm: Any, weights: Iterable[tuple[str, torch.Tensor]], in_place: bool) -> None:
    """`in_place` is for engines whose weights are the checkpoint's tensors, at most joined end to end."""
    model, dtype = internals.model_of(llm), internals.config_of(llm).model_config.dtype
    expected = {name for name, _ in model.named_parameters()}
    sent = []

    def summed() -> NamedTensors:
        for name, tensor in weights:
            tensor = tensor.to(dtype)
            sent.append(_checksum(tensor))
            yield name, tensor

    try:
        with nullcontext() if in_place else internals.reloading(llm):
            written = model.load_weights(summed() if in_place else iter(weights))
    except (KeyError, ValueError, AssertionError) as error:
        raise RolloutError(
            f"vLLM's {type(model).__name__} could not take the policy's weights: {error}\n"
            'Load the whole checkpoint with its own model class, or use `decoder="transformers"`.'
        ) from error
    if written is None:
        raise RolloutError(f"vLLM's {type(model).__name__} does not say which weights it loaded, so no sync is proven.")
    if unwritten := set(map(internals.reported_name, expected)) - set(map(internals.reported_name, written)):
        raise RolloutError(f"The sync left engine weights unwritten: {name_some(unwritten)}.")
    if in_place and _total(sent) != _total([_checksum(parameter) for parameter in model.parameters()]):
        raise RolloutError("After the sync, the checksum of the engine's weights is not that of the policy's.")


def _checksum(tensor: torch.Tensor) -> torch.Tensor:
    """The wrapping sum of the bits, which neither fusing tensors nor padding them with zeros changes."""
    return tensor.detach().contiguous().view(torch.int32).sum(dtype=torch.int32)


def _total(checksums: list[torch.Tensor]) -> int:
    return int(torch.stack([checksum.to(checksums[0].device) for checksum in checksums]).sum(dtype=torch.int32))
