"""Writing the policy's weights into the engine, with proof that all of them arrived."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from rollout.backends.vllm import internals
from rollout.errors import RolloutError
from rollout.model.weights import NamedTensors, checksum, name_some, total_checksum

Weights = Iterable[tuple[str, torch.Tensor]]


@torch.no_grad()
def load_in_place(llm: Any, weights: Weights) -> None:
    """For engines whose weights are the checkpoint's tensors, at most joined end to end. A checksum is the proof."""
    model, dtype, sent = internals.model_of(llm), internals.config_of(llm).model_config.dtype, []

    def summed() -> NamedTensors:
        for name, tensor in weights:
            tensor = tensor.to(dtype)
            sent.append(checksum(tensor))
            yield name, tensor

    _load(model, summed())
    if total_checksum(sent) != total_checksum([checksum(parameter) for parameter in model.parameters()]):
        raise RolloutError("After the sync, the checksum of the engine's weights is not that of the policy's.")


@torch.no_grad()
def reload(llm: Any, weights: Weights) -> Any:
    """For any engine: vLLM repacks each layer for its kernel. Returns the names that its loader reports."""
    with internals.reloading(llm):
        return _load(internals.model_of(llm), iter(weights))


@torch.no_grad()
def reload_over_nans(llm: Any, weights: Weights) -> None:
    """Proves that `reload` writes every weight. Loaders report names that they have not loaded."""
    parameters = dict(internals.model_of(llm).named_parameters())
    floats = {name: one for name, one in parameters.items() if one.is_floating_point() and one.itemsize > 1}
    for parameter in floats.values():
        parameter.fill_(torch.nan)
    with _new_memory_is_nan():  # a layer is loaded into a new tensor
        reported = reload(llm, weights)
    unwritten = {name for name, parameter in floats.items() if parameter.isnan().any()}
    # A CPU's kernels hold their weights out of sight. There a NaN shows in the logprobs, and a name must do here.
    unseen = {name for name, parameter in parameters.items() if not parameter.numel()}
    if unwritten := unwritten | (unseen - set(reported or unseen)):
        raise RolloutError(f"The sync left engine weights unwritten: {name_some(unwritten)}.")


def _load(model: Any, weights: NamedTensors) -> Any:
    try:
        return model.load_weights(weights)
    except (KeyError, ValueError, AssertionError) as error:
        raise RolloutError(f"vLLM's {type(model).__name__} could not take the policy's weights: {error}") from error


@contextmanager
def _new_memory_is_nan() -> Iterator[None]:
    """Which is one of the things that torch does in its deterministic mode."""
    mode = torch.get_deterministic_debug_mode()
    torch.set_deterministic_debug_mode(mode or "warn")
    try:
        yield
    finally:
        torch.set_deterministic_debug_mode(mode)
