"""Finding a model's modules quickly. With LoRA there are thousands, and a step looks at them all several times.

PyTorch's own walk makes each module's name, and passes it up through a generator for each level.
"""

from typing import Any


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
