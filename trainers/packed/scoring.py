"""The logprobs and entropies of one pass: through the model's wrappers, its layers, and our output layer."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from transformers.models.mixtral.modeling_mixtral import load_balancing_loss_func

from rollout import Completion
from rollout.model.policy import compute_dtype
from rollout.model.structure import homes
from rollout.support import Support, unpack
from trainers.compat.head import logit_scale, scored_vocab_size
from trainers.packed.compiler import Compiler
from trainers.packed.head import Distribution, Head
from trainers.packed.hooks import without_users_hooks
from trainers.replacing import replaced

PLAIN_LOGIT_BYTES = 20  # that `plain_scores` takes for each logit: its copies in float32, and their gradients


class Scores(NamedTuple):
    """The first two are `[rows, tokens]`, and 0 where there is no token."""

    logprobs: Tensor
    entropies: Tensor
    aux_loss: Tensor | None = None


class Scoring(NamedTuple):
    """How a pass's logits become logprobs."""

    temperature: float = 1.0
    support: Support | None = None  # for each scored token, the set that it was drawn from
    is_constrained: bool = False  # if so, the entropy is over that set too
    has_float32_head: bool = False


def through_head(
    model: Any, hidden: Tensor, targets: Tensor, scoring: Scoring, keeps_logits: bool, compiler: Compiler
) -> Tensor:
    """From final states as `[tokens, hidden size]` to each target's logprob and entropy, as `[tokens, 2]`."""
    text, head = model.config.get_text_config(), model.get_output_embeddings()
    softcap = getattr(text, "final_logit_softcapping", None)
    distribution = Distribution(logit_scale(text), softcap, scoring.temperature, scoring.is_constrained)
    score = Head(distribution, targets, scoring.support, keeps_logits, compiler)
    dtype = torch.float32 if scoring.has_float32_head else compute_dtype(hidden)
    # A wrapper, such as that of `modules_to_save`, holds the layer that owns the weight.
    owned = head.weight
    linear = next((module for module in head.modules() if module._parameters.get("weight") is owned), head)

    def forward(states: Tensor) -> Tensor:
        weight, bias = linear.weight, linear.bias
        if size := scored_vocab_size(text):
            weight, bias = weight[:size], None if bias is None else bias[:size]
        return score(states.to(dtype), weight, bias)

    # Inside the output layer's own call, FSDP, DeepSpeed and a device map have its weight in place.
    with _running(head, linear), _running(linear, forward):
        return head(hidden)


def router_loss(model: Any, router_logits: Any, weights: Any) -> Tensor:
    """Transformers weighs each token by its mask, so a token that stands for several takes their number."""
    if not router_logits:
        return weights.new_zeros((), dtype=torch.float32)
    active = model.config.get_text_config().num_experts_per_tok
    return load_balancing_loss_func(router_logits, router_logits[0].size(-1), active, weights)


def padded_scores(scores: Tensor, places: Tensor, like: Tensor) -> tuple[Tensor, ...]:
    """Puts `[tokens, 2]` at their `places` in two tensors of the shape of `like`."""
    padded = scores.new_zeros(like.numel(), 2).index_copy(0, places.to(scores.device), scores)
    return padded.view(*like.shape, 2).to(like.device).unbind(-1)


def plain_scores(model: Any, completions: Sequence[Completion], mask: Tensor, scoring: Scoring) -> Scores:
    """Takes the logits from the model's own forward pass. Padding is on the right, where no token attends to it."""
    rows = [torch.tensor([*one.prompt_token_ids, *one.token_ids]) for one in completions]
    ids = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True).to(mask.device)
    is_token = torch.nn.utils.rnn.pad_sequence([torch.ones_like(row) for row in rows], batch_first=True).to(mask.device)
    logits = model(input_ids=ids, attention_mask=is_token, use_cache=False).logits[:, -ids.size(1) :]
    row, column = mask.nonzero(as_tuple=True)
    column = column + ids.new_tensor([len(one.prompt_token_ids) for one in completions])[row]
    scaled = logits[row, column - 1].float() / scoring.temperature
    whole = within = scaled.log_softmax(-1)
    if scoring.support:
        bitmasks = scoring.support.bitmasks(np.arange(len(scaled)), scaled.size(1), scaled.device)
        within = scaled.masked_fill(~unpack(bitmasks, scaled.size(1)), -torch.inf).log_softmax(-1)
    entropies = -(whole.exp() * whole.clamp(min=torch.finfo().min)).sum(-1)
    scores = torch.stack([within.gather(1, ids[row, column, None])[:, 0], entropies], 1)
    return Scores(*padded_scores(scores, mask.flatten().nonzero()[:, 0], mask))


@contextmanager
def _running(module: Any, forward: Callable[..., Any]) -> Iterator[None]:
    """Inside, a call of the module runs `forward`. TRL does not call the output layer, so no user's hook runs."""
    is_dispatched = hasattr(module, "_hf_hook") and next(homes(module.forward)).startswith("accelerate.")
    name = "_old_forward" if is_dispatched else "forward"
    with replaced(vars(module), **{name: forward}), without_users_hooks(module):
        yield
