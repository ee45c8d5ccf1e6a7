"""Finding a model's modules quickly. With LoRA there are thousands, and a step looks at them all several times.

PyTorch's own walk makes each module's name, and passes it up through a generator for each level.
"""

from typing import Any

PIECES = {
    "qkv_proj": ("q_proj", "k_proj", "v_proj"),
    "gate_up_proj": ("gate_proj", "up_proj"),
    "in_proj_qkvz": ("in_proj_qkv", "in_proj_z"),
    "in_proj_ba": ("in_proj_b", "in_proj_a"),
}
"""The projections of one input, by the name under which the resident decoder joins them."""
JOINED_AS = {piece: name for name, pieces in PIECES.items() for piece in pieces}


def modules_of(root: Any) -> list[Any]:
    """Returns what `root.modules()` yields, in the same order."""
    found: dict[Any, None] = {}
    waiting = [root]
    while waiting:
        if (module := waiting.pop()) is not None and module not in found:
            found[module] = None
            if children := module._modules:
                waiting += reversed(list(children.values()))
    return list(found)


def parameters_of(root: Any) -> list[Any]:
    """Returns what `root.parameters()` yields, in the same order."""
    held = (parameter for module in modules_of(root) for parameter in module._parameters.values())
    return list({id(parameter): parameter for parameter in held if parameter is not None}.values())


def backbone_of(model: Any) -> Any:
    """Returns the part of a Transformers model that holds the language model's layers."""
    return getattr(model.base_model, "language_model", model.base_model)


def joined_with(name: str) -> tuple[str, ...]:
    """Returns the names of the modules that have the same input as this one, which is among them."""
    return PIECES[JOINED_AS[name]] if name in JOINED_AS else (name,)
