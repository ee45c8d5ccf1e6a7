"""Running a function through `torch.compile`, once for all lengths, and eagerly if that fails."""

import logging
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch._dynamo.exc import TorchDynamoException
from torch.fx.experimental.symbolic_shapes import ConstraintViolationError

logger = logging.getLogger(__name__)
_LEAST_PARAMETERS = 50_000_000  # a smaller model never earns back the time that compiling takes
_OPTIONS = {
    "shape_padding": False,  # it times matrix products while compiling, and our sizes are aligned already
    "triton.mix_order_reduction": False,  # it holds for a range of lengths only, and recompiles outside it
}
# The backward pass makes the norms' outputs and the MLP's product again, which saves a third of a layer's memory.
_REMAKING: dict[str, Any] = {
    "ban_recompute_materialized_backward": False,
    "ban_recompute_used_far_apart": False,
    "ban_recompute_long_fusible_chains": False,
}


def pays_to_compile(model: torch.nn.Module, device: torch.device) -> bool:
    count = sum(getattr(parameter, "ds_numel", parameter.numel()) for parameter in model.parameters())
    return device.type == "cuda" and count >= _LEAST_PARAMETERS


class CompileFailed(Exception):
    """The function was not run compiled, so the caller must run it eagerly."""


class Compiler:
    def __init__(self, name: str, is_on: bool) -> None:
        self._name, self.is_on = name, is_on

    def turn_off(self, reason: str) -> None:
        self.is_on = False
        logger.warning("The update runs %s eagerly, which is slower, because %s.", self._name, reason)

    def run(self, function: Callable[..., Any], varying: list[tuple[torch.Tensor, int]], *args: Any) -> Any:
        """Runs `function` compiled, or raises `CompileFailed`.

        `varying` lists the tensors among the arguments whose length changes, each with that dimension.
        """
        if any(tensor.size(dim) < 2 for tensor, dim in varying):  # torch would compile anew for such a length
            raise CompileFailed
        for tensor, dim in varying:
            torch._dynamo.mark_dynamic(tensor, dim)
        try:
            with (
                torch.compiler.set_stance("default"),
                torch._dynamo.config.patch(recompile_limit=256),  # each kind of layer, of each model in a sweep
                # The backward pass must fail here, if at all.
                torch._functorch.config.patch(force_non_lazy_backward_lowering=True, **_REMAKING),
            ):
                return _compiled(function)(*args)
        except (TorchDynamoException, ConstraintViolationError) as error:
            cause = str(error).strip().partition("\n")[0][:300]
            self.turn_off(f"compiling failed ({cause}). Compiling needs a C compiler, and layers that torch can trace")
            raise CompileFailed from error


@cache
def _compiled(function: Callable[..., Any]) -> Any:
    return torch.compile(function, fullgraph=True, dynamic=False, options=_OPTIONS)  # type: ignore[arg-type]
