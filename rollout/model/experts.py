"""LoRA on a mixture's experts, applied to the tokens that each expert gets.

By itself PEFT adds the adapter to all experts' weights in every pass. That takes a copy of them, and in 16 bits the sum
rounds most of a young adapter away.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from peft.tuners.lora.layer import ParamWrapper
from torch import Tensor

from rollout.model.grouped import grouped_product, has_grouped_product
from rollout.model.modules import modules_of
from rollout.model.structure import BACKWARD_HOOKS, FORWARD_HOOKS, is_known

STACKS = ("gate_up_proj", "down_proj")
_ALIGNMENT = 8  # of a rank, since a grouped product wants rows of 16 bytes


class RoutedLora(ParamWrapper):
    """PEFT's wrapper of one stack of experts. Wrappers nest, and the outermost computes for all."""

    def forward(self, hidden: Tensor, *routes: Any, **options: Any) -> Tensor:  # type: ignore[override]
        chain = self.chain()
        experts = chain[-1].base_layer
        is_routed = all(is_on_experts(one) and not one.merged for one in chain)  # one may be on a bias
        if options or not is_routed or not _may_bypass([*chain[1:], experts], hidden):
            return super().forward(hidden, *routes, **options)
        return grouped_experts(experts, hidden, *routes, wrappers=chain)

    def chain(self) -> list[Any]:
        """Returns this wrapper and those inside it."""
        chain: list[Any] = [self]
        while isinstance(chain[-1].base_layer, ParamWrapper):
            chain.append(chain[-1].base_layer)
        return chain


class RouterLora(ParamWrapper):
    """PEFT's wrapper of a router's weight. PEFT's forward pass changes the router's class, and so cannot compile."""

    def forward(self, hidden: Tensor, **options: Any) -> Any:  # type: ignore[override]
        router: Any = self.base_layer
        if options or self.merged or self.disable_adapters or _is_fetched(router):
            return super().forward(hidden, **options)
        weight = router.weight
        for down, up, scaling in loras_of(self, self.active_adapters):
            weight = weight + (up @ down * scaling).to(weight.dtype)
        return torch.func.functional_call(router, {"weight": weight}, (hidden,))


def grouped_experts(
    experts: Any, hidden: Tensor, top_k_index: Tensor, top_k_weights: Tensor, *, wrappers: Sequence[Any] = ()
) -> Tensor:
    """The forward pass of Transformers' experts, in their own type."""

    def multiply(inputs: Tensor, name: str, ends: Tensor) -> Tensor:
        stack = getattr(experts, name)
        return grouped_product(inputs, stack if experts.is_transposed else stack.mT, ends)

    inputs = hidden.to(experts.down_proj.dtype)
    return through_experts(experts, wrappers, multiply, inputs, top_k_index, top_k_weights).to(hidden.dtype)


def through_experts(
    experts: Any, wrappers: Sequence[Any], multiply: Callable[[Tensor, str, Tensor], Tensor],
    hidden: Tensor, chosen: Tensor, shares: Tensor,
) -> Tensor:  # fmt: skip
    """Computes in the type of `hidden`, with the adapters of `wrappers`.

    `multiply` is the base's product. It takes rows that are sorted by expert, a stack's name, and each expert's end.
    """
    owners, order = chosen.flatten().sort()
    every = torch.arange(len(experts.down_proj), device=owners.device)
    ends = torch.searchsorted(owners, every, right=True, out_int32=True)

    def project(inputs: Tensor, name: str) -> Tensor:
        inputs = inputs.to(hidden.dtype)
        outputs = multiply(inputs, name, ends)
        for wrapper in wrappers:
            is_on = wrapper.parameter_name == name and not wrapper.disable_adapters
            for down, up, scaling in loras_of(wrapper, wrapper.active_adapters) if is_on else ():
                spare = -down.size(1) % _ALIGNMENT
                down, up = F.pad(down, (0, 0, 0, spare)), F.pad(up * scaling, (0, spare))
                ranks = grouped_product(inputs, down.to(hidden.dtype).contiguous().mT, ends)
                outputs = outputs + grouped_product(ranks, up.to(hidden.dtype).contiguous().mT, ends)
        return outputs + getattr(experts, f"{name}_bias")[owners] if experts.has_bias else outputs

    gated = experts._apply_gate(project(hidden[order // chosen.size(1)], "gate_up_proj"))
    weighed = project(gated, "down_proj") * shares.flatten()[order, None]
    places = torch.empty_like(order).scatter(0, order, torch.arange(len(order), device=order.device))
    return weighed[places].unflatten(0, (-1, chosen.size(1))).sum(1)


def route_adapters(model: Any) -> None:
    """Changes PEFT's wrappers in place. Their weights, and the files that they are saved in, stay as they are."""
    for module in modules_of(model):
        if type(module) is ParamWrapper and is_on_experts(module):
            experts: Any = module.get_base_layer()
            if is_known(type(experts).forward) and experts.config._experts_implementation == "grouped_mm":
                module.__class__ = RoutedLora
        elif type(module) is ParamWrapper and is_on_router(module):
            module.__class__ = RouterLora


def is_on_experts(wrapper: Any) -> bool:
    """Whether a `ParamWrapper` adapts one of the two stacks in Transformers' common layout of gated experts."""
    is_gated = getattr(wrapper.get_base_layer(), "has_gate", False)
    return is_gated and wrapper.parameter_name in STACKS and wrapper.num_experts > 1


def is_on_router(wrapper: Any) -> bool:
    return wrapper.parameter_name == "weight" and type(wrapper.base_layer).__name__.endswith("TopKRouter")


def loras_of(layer: Any, active: Iterable[str]) -> Iterator[tuple[Tensor, Tensor, float]]:
    """Yields each `active` adapter's `[rank, depth]`, `[columns, rank]` and scaling. Experts have a stack of each."""
    experts = layer.num_experts if isinstance(layer, ParamWrapper) else 1
    for name in active:
        if name in layer.lora_A:
            down, up = layer.lora_A[name].weight, layer.lora_B[name].weight
            if experts > 1:
                down, up = down.unflatten(0, (experts, -1)), up.unflatten(1, (-1, experts)).permute(2, 0, 1)
            yield down, up, float(layer.scaling[name])


def _is_fetched(router: Any) -> bool:
    """Whether ZeRO-3 or a device map has the weight in place only inside the router's own call."""
    return hasattr(router.weight, "ds_id") or hasattr(router, "_hf_hook")


def _may_bypass(modules: list[Any], hidden: Tensor) -> bool:
    """False where a call of these modules does more than compute: ZeRO-3 and device maps fetch weights in it."""
    for module in modules:
        if "forward" in vars(module) or any(getattr(module, kind) for kind in (*FORWARD_HOOKS, *BACKWARD_HOOKS)):
            return False
    is_stock = type(modules[-1]).forward.__module__.startswith("transformers.")
    return is_stock and has_grouped_product(hidden.device)
