"""The output layer: each target's logprob and entropy.

Where memory allows, the logits are kept, and the backward pass writes their gradient over them. That makes three matrix
products. Otherwise only a chunk's logits exist at a time, and a fourth product makes them again.
"""

from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from rollout.support import Support, unpack
from trainers.packed.compiler import CompileFailed, Compiler

CHUNK_LOGITS = 1 << 27
EAGER_CHUNK_LOGITS = 1 << 26  # eager operations hold several copies in float32
_KEPT_CHUNK_LOGITS = (1 << 31) - 1  # past this, the compiler would compile anew, with 64-bit indices
_WORDS = 8192  # in a slice of the vocabulary


class Distribution(NamedTuple):
    """The settings that turn logits into a distribution."""

    scale: float
    softcap: float | None
    temperature: float
    constrained: bool  # if so, entropy is over the support too


@dataclass
class Head:
    distribution: Distribution
    targets: Tensor
    support: Support | None  # the tokens that each target was drawn among
    keeps_logits: bool
    compiler: Compiler

    def __call__(self, hidden: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        """Maps `[tokens, hidden size]` to `[tokens, 2]`: each target's logprob, and the entropy."""
        self.keeps_logits &= torch.is_grad_enabled()
        return _Function.apply(hidden, weight, bias, self)

    def chunks(self, words: int) -> list[slice]:
        """Returns the spans of tokens whose logits, over so many words, exist at a time."""
        most = _KEPT_CHUNK_LOGITS if self.keeps_logits and not self.support else CHUNK_LOGITS
        return _slices(len(self.targets), max(1, (most if self.compiler.is_on else EAGER_CHUNK_LOGITS) // words))

    def vocabulary_slices(self, vocab: int, trains_weight: bool) -> list[slice]:
        """For the backward pass. Each chunk adds to all the gradient of the words that it covers.

        Few words and many tokens make that a small sum. Kept logits and a support's bitmasks come in whole rows.
        """
        is_whole = self.keeps_logits or self.support or not trains_weight or len(self.chunks(vocab)) < 2
        return _slices(vocab, vocab if is_whole else _WORDS)

    def run(self, function: Any, span: slice, logits: Tensor, *others: Tensor, first_word: int = 0) -> Any:
        draws = np.arange(len(self.targets))[span]
        bitmasks = self.support.bitmasks(draws, logits.size(1), logits.device) if self.support else None
        # A slice is copied, or the compiler would note its offset, and compile anew for the next.
        tensors = [logits, bitmasks, self.targets[span].to(logits.device) - first_word, *map(torch.clone, others)]
        if self.compiler.is_on:
            with suppress(CompileFailed):
                varying = [(tensor, 0) for tensor in tensors if tensor is not None]
                return self.compiler.run(function, varying, self.distribution, *tensors)
        return function(self.distribution, *tensors)


class _Function(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, head: Head) -> Tensor:
        ctx.head, ctx.chunks, ctx.kept = head, head.chunks(len(weight)), {}
        statistics = hidden.new_empty(len(hidden), 4, dtype=torch.float32)
        with torch.autocast(hidden.device.type, enabled=False):
            matrix = weight.to(hidden.dtype)
            for span in ctx.chunks:
                logits = _logits(hidden[span], matrix, bias)
                statistics[span] = head.run(_statistics, span, logits)
                if head.keeps_logits:
                    ctx.kept[span.start] = logits
        ctx.save_for_backward(hidden, weight, bias, statistics)
        return statistics[:, :2].clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        hidden, weight, bias, statistics = ctx.saved_tensors
        if not len(hidden):  # every row is masked
            return *(None if one is None else torch.zeros_like(one) for one in (hidden, weight, bias)), None
        head, (_, trains_weight, trains_bias, _) = ctx.head, ctx.needs_input_grad
        grad_hidden, grad_weights, grad_biases = None, [], []
        for words in head.vocabulary_slices(len(weight), trains_weight):
            matrix, own_bias = weight[words].to(hidden.dtype), None if bias is None else bias[words]
            of_hidden, of_weight, of_bias = torch.empty_like(hidden), None, None
            for span in ctx.chunks if head.keeps_logits else head.chunks(len(matrix)):  # compiling may have failed
                logits = ctx.kept.pop(span.start) if span.start in ctx.kept else _logits(hidden[span], matrix, own_bias)
                others = statistics[span], grad[span].contiguous()
                head.run(_overwrite_with_gradient, span, logits, *others, first_word=words.start)
                torch.mm(logits, matrix, out=of_hidden[span])
                of_weight = _add(of_weight, logits.T @ hidden[span]) if trains_weight else None
                of_bias = _add(of_bias, logits.sum(0)) if trains_bias else None
            grad_hidden = _add(grad_hidden, of_hidden)
            grad_weights.append(of_weight)
            grad_biases.append(of_bias)
        return grad_hidden, _joined(grad_weights, weight), _joined(grad_biases, bias), None


def _slices(length: int, step: int) -> list[slice]:
    return [slice(start, start + step) for start in range(0, length, step)]


def _joined(parts: list[Any], like: Tensor) -> Tensor | None:
    if len(parts) == 1 or parts[0] is None:
        return parts[0]
    whole = torch.empty_like(like)
    for room, part in zip(whole.split(_WORDS), parts, strict=True):
        room.copy_(part)
    return whole


def _logits(hidden: Tensor, matrix: Tensor, bias: Tensor | None) -> Tensor:
    return torch.nn.functional.linear(hidden, matrix, None if bias is None else bias.to(hidden.dtype))


def _add(total: Tensor | None, part: Tensor) -> Tensor:
    """Adds in float32, because rounding each partial sum to 16 bits would bias the gradient."""
    return part if total is None else total.float().add_(part)


def _scores(distribution: Distribution, logits: Tensor) -> Tensor:
    scores = logits.float() * distribution.scale
    if distribution.softcap:
        scores = torch.tanh(scores / distribution.softcap) * distribution.softcap
    return scores / distribution.temperature


def _statistics(distribution: Distribution, logits: Tensor, bitmasks: Tensor | None, targets: Tensor) -> Tensor:
    """Returns `[tokens, 4]`: the logprob, the entropy, and the log-normaliser behind each of the two."""
    spread = within = _scores(distribution, logits)
    if bitmasks is not None:
        # Not -inf: a barred token's share of the entropy must be 0, and not NaN.
        within = within.masked_fill(~unpack(bitmasks, logits.size(1)), -1e30)
        spread = within if distribution.constrained else spread
    top = spread.amax(1, keepdim=True)
    weights = (spread - top).exp()
    total = weights.sum(1)
    entropy = total.log() - (weights * (spread - top)).sum(1) / total
    spread_norm = total.log() + top[:, 0]
    norm = spread_norm if within is spread else within.logsumexp(1)
    logprob = _scores(distribution, logits.gather(1, targets[:, None]))[:, 0] - norm
    return torch.stack([logprob, entropy, norm, spread_norm], 1)


def _overwrite_with_gradient(
    distribution: Distribution,
    logits: Tensor,
    bitmasks: Tensor | None,
    targets: Tensor,
    statistics: Tensor,
    grad: Tensor,
) -> None:
    _, entropy, norm, spread_norm = statistics[:, :, None].unbind(1)
    scores = _scores(distribution, logits)
    spread = probabilities = (scores - spread_norm).exp()
    if bitmasks is not None:
        probabilities = (scores - norm).exp().masked_fill(~unpack(bitmasks, logits.size(1)), 0.0)
        spread = probabilities if distribution.constrained else spread
    is_target = torch.arange(logits.size(1), device=logits.device) == targets[:, None]
    slope = grad[:, :1] * (is_target.float() - probabilities) - grad[:, 1:] * spread * (scores - spread_norm + entropy)
    if distribution.softcap:
        slope = slope * (1 - (scores * distribution.temperature / distribution.softcap) ** 2)
    logits.copy_(slope * (distribution.scale / distribution.temperature))
