"""Loading a checkpoint's weights into the model that is being trained.

`save_pretrained` writes some families in their published form, with other names, or with a tensor for each expert.
Transformers' trainer loads tensors only by the model's own names, and would leave those as they were at step 0.
"""

from functools import reduce
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from transformers import PreTrainedModel

from rollout.model.weights import name_some


def is_in_published_form(model: Any, checkpoint: str) -> bool:
    """Whether the checkpoint has a tensor that the model does not have under that name, and in that shape."""
    if not isinstance(model, PreTrainedModel):  # such as PEFT's, which converts its own
        return False
    shapes = {name: list(tensor.shape) for name, tensor in model.state_dict().items()}
    files = _open_weights(checkpoint)
    return any(file.get_slice(name).get_shape() != shapes.get(name) for file in files for name in file.keys())  # noqa: SIM118


@torch.no_grad()
def load_published_form(model: Any, checkpoint: str) -> None:
    """It builds the saved model on the host for a moment, as Transformers holds a checkpoint's tensors there."""
    own = model.state_dict()
    widest = reduce(torch.promote_types, (tensor.dtype for tensor in own.values() if tensor.is_floating_point()))
    saved, notes = type(model).from_pretrained(checkpoint, dtype=widest, device_map="cpu", output_loading_info=True)
    tensors = {name: tensor for name, tensor in saved.state_dict().items() if name not in notes["missing_keys"]}
    for file in _open_weights(checkpoint):  # for what the user has added to it
        tensors |= {name: file.get_tensor(name) for name in own.keys() & file.keys() - tensors.keys()}
    check_complete(model, list(own.keys() - tensors.keys()))
    model.load_state_dict(tensors, strict=False)


def check_complete(model: Any, missing: list[str]) -> None:
    """Raises `ValueError` if a trained weight is among those that a checkpoint lacks, under each of its names."""
    parameters, unsaved = dict(model.named_parameters(remove_duplicate=False)), set(missing)
    loaded = {id(one) for name, one in parameters.items() if name not in unsaved}
    unsaved -= set(getattr(model, "_keys_to_ignore_on_save", None) or ())
    trained = (name for name, one in parameters.items() if one.requires_grad and id(one) not in loaded)
    if lost := unsaved.intersection(trained):
        raise ValueError(
            f"The checkpoint lacks weights that this model trains: {name_some(lost)}. Build the model as the run that "
            "saved it did."
        )


def _open_weights(checkpoint: str) -> list[Any]:
    return [safe_open(path, "pt") for path in sorted(Path(checkpoint).glob("model*.safetensors"))]
