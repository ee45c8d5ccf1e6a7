"""What a user's hooks on modules and parameters mean for the update."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from rollout.model.modules import parameters_of
from rollout.model.structure import BACKWARD_HOOKS, FORWARD_HOOKS, homes, users_hooks
from trainers.replacing import replaced

_KINDS = FORWARD_HOOKS + BACKWARD_HOOKS
_REDUCE_OR_WATCH_GRADIENTS = ("torch.", "deepspeed.", "accelerate.", "wandb.")


def has_users_hooks(module: Any) -> bool:
    return bool(users_hooks(module, _KINDS))


@contextmanager
def without_users_hooks(module: Any) -> Iterator[None]:
    left_out = users_hooks(module, _KINDS)
    kept = {kind: {key: hook for key, hook in vars(module)[kind].items() if hook not in left_out} for kind in _KINDS}
    with replaced(vars(module), **kept if left_out else {}):
        yield


def acts_in_backward(model: Any, optim: str) -> bool:
    """Whether code may step or change a gradient in each backward pass. `optim` is the optimizer's name."""
    if "lomo" in optim or "layerwise" in optim:  # these add their hooks only when training starts
        return True
    for parameter in parameters_of(model):
        hooks = [*(parameter._backward_hooks or {}).values(), *(parameter._post_accumulate_grad_hooks or {}).values()]
        if hasattr(parameter, "_in_backward_optimizers"):
            return True
        if not all(home.startswith(_REDUCE_OR_WATCH_GRADIENTS) for hook in hooks for home in homes(hook)):
            return True
    return False
