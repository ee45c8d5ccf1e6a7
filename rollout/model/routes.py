"""How often the sampler and the policy choose different experts for a token, on a sample of a rollout."""

from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor

from rollout.model.families import family_of
from rollout.model.modules import backbone_of
from rollout.model.policy import Policy

SAMPLED_TOKENS, _SAMPLED_LAYERS = 128, 4
LONGEST_PROMPT = 2048  # after a longer one, the policy's own attention may need memory that no plan has kept


def sampled_layers(layers: Sequence[Any]) -> Sequence[Any]:
    """Returns a few of the layers that have experts, evenly spaced, and the last among them."""
    return layers[:: -max(1, len(layers) // _SAMPLED_LAYERS)][:_SAMPLED_LAYERS]


def routers_of(policy: Policy) -> list[Any]:
    """Returns the router of each layer that has experts. Of `modules_to_save`, attributes lead to the copy in use."""
    routers = list(backbone_of(policy.base).layers)
    for name in family_of(policy.config).router.split("."):
        routers = [getattr(module, name) for module in routers if hasattr(module, name)]
    return routers


def chosen_experts(outputs: tuple[Tensor, ...]) -> Tensor:
    """Returns `[tokens, chosen experts]` from a router's outputs, whose order depends on the family."""
    return next(one for one in outputs if not one.is_floating_point())


@torch.no_grad()
def differing_routes(policy: Policy, prompt: list[int], completion: list[int], routes: Tensor) -> Tensor:
    """Returns `[draws, sampled layers]`: whether the policy chooses other experts than the sampler's `routes`.

    Those are `[draws, sampled layers, chosen experts]`, for the first draws of the completion.
    """
    routes, chosen = routes[: len(completion)], list[Tensor]()

    def keep(router: Any, inputs: Any, outputs: tuple[Tensor, ...]) -> None:
        chosen.insert(0, chosen_experts(outputs)[-len(routes) :])

    ids = torch.tensor([prompt + completion[: len(routes) - 1]], device=policy.device)
    with ExitStack() as stack, policy.evaluating():
        for router in sampled_layers(routers_of(policy)):
            stack.enter_context(router.register_forward_hook(keep))
        policy.module(input_ids=ids, use_cache=False, logits_to_keep=1)
    return (torch.stack(chosen, 1).cpu().sort().values != routes.sort().values).any(2)
