"""A mixture's experts in a compiled layer.

Transformers calls PyTorch's grouped product, and Inductor may hand that a layout which it cannot read. On a GPU that
ends the process. So a compiled layer takes `grouped_product`, which keeps the eager layouts.
"""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

from transformers.integrations.moe import ExpertsInterface

from rollout.model.experts import grouped_experts
from rollout.model.grouped import has_grouped_product
from trainers.replacing import replaced

_NAME = "volley_grouped"


def compilable(experts: Any) -> AbstractContextManager[None]:
    """`experts` is a module in Transformers' common layout of gated experts."""
    if experts.config._experts_implementation != "grouped_mm" or not has_grouped_product(experts.down_proj.device):
        return nullcontext()
    return replaced(vars(experts.config), _experts_implementation_internal=_NAME)


ExpertsInterface.register(_NAME, grouped_experts)
