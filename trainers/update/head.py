"""The output layer: each target's logprob and entropy, holding only a chunk's logits at a time."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch

from rollout.support import Support, unpack

_CHUNK_LOGITS = 1 << 26


class Scoring(NamedTuple):
    """How logits become a distribution."""

    scale: float
    softcap: float | None
    temperature: float
    support: Support | None  # the tokens that each target was drawn among
    constrained: bool  # if so, entropy is over those too

    def __call__(self, logits: torch.Tensor, targets: torch.Tensor, span: slice) -> torch.Tensor:
        scores = logits.float() * self.scale
        scores = (torch.tanh(scores / self.softcap) * self.softcap if self.softcap else scores) / self.temperature
        within = spread = scores.log_softmax(-1)
        if self.support:
            draws = np.arange(len(self.support))[span]
            allowed = unpack(self.support.bitmasks(draws, scores.size(1), scores.device), scores.size(1))
            within = scores.masked_fill(~allowed, -torch.inf).log_softmax(-1)
            # A token outside the support gets 0 for -inf: its share of the entropy is then 0, and not NaN.
            spread = within.masked_fill(~allowed, 0.0) if self.constrained else spread
        return torch.stack([within.gather(1, targets[span, None])[:, 0], -(spread.exp() * spread).sum(-1)], 1)


class Head(torch.autograd.Function):
    """From `[tokens, hidden size]` to `[tokens, 2]`."""

    @staticmethod
    def forward(ctx: Any, hidden: Any, weight: Any, bias: Any, targets: torch.Tensor, scoring: Scoring) -> Any:
        ctx.save_for_backward(hidden, weight, bias, targets)
        ctx.scoring = scoring
        out = hidden.new_empty(len(hidden), 2, dtype=torch.float32)
        with torch.autocast(hidden.device.type, enabled=False):
            for span, logits in _logit_chunks(hidden, weight.to(hidden.dtype), bias):
                out[span] = scoring(logits, targets, span)
        return out

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> Any:
        hidden, weight, bias, targets = ctx.saved_tensors
        weight, grad_hidden = weight.to(hidden.dtype), torch.empty_like(hidden)
        # Summed over chunks in float32: rounding each partial sum to 16 bits would bias the gradient.
        grad_weight = torch.zeros_like(weight, dtype=torch.float32) if ctx.needs_input_grad[1] else None
        grad_bias = torch.zeros_like(bias, dtype=torch.float32) if ctx.needs_input_grad[2] else None
        for span, logits in _logit_chunks(hidden, weight, bias):
            with torch.enable_grad():
                scores = ctx.scoring(logits.requires_grad_(), targets, span)
            (grad_logits,) = torch.autograd.grad(scores, logits, grad[span])
            grad_hidden[span] = grad_logits @ weight
            if grad_weight is not None:
                grad_weight += grad_logits.T @ hidden[span]
            if grad_bias is not None:
                grad_bias += grad_logits.sum(0)
        return grad_hidden, grad_weight, grad_bias, None, None


def _logit_chunks(hidden: torch.Tensor, weight: torch.Tensor, bias: Any) -> Iterator[tuple[slice, torch.Tensor]]:
    step = max(1, _CHUNK_LOGITS // len(weight))
    for start in range(0, len(hidden), step):
        span = slice(start, start + step)
        yield span, torch.nn.functional.linear(hidden[span], weight, None if bias is None else bias.to(hidden.dtype))
