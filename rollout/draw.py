"""Drawing a token from logits, in plain PyTorch. The sampling kernels are tested against this file."""

import math
from typing import NamedTuple

import torch

from rollout.config import Sampling, is_filtered
from rollout.support import pack, unpack

# A draw first picks a block of the vocabulary by its mass, then a token inside it. That is exact, and needs
# about two thousand random numbers, where Gumbel-max over the whole vocabulary needs one for each token.
BLOCK = 2048

# The constants of the SplitMix64 generator, as signed integers.
GAMMA, MIX_1, MIX_2 = (c - (1 << 64) for c in (0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB))


class Draws(NamedTuple):
    tokens: torch.Tensor
    logprobs: torch.Tensor
    support: torch.Tensor | None  # a bitmask for each row, if the sampling is filtered or masked


def draw(
    logits: torch.Tensor,
    sampling: Sampling,
    seeds: torch.Tensor,
    positions: torch.Tensor,
    seen: torch.Tensor | None,
    masks: torch.Tensor | None = None,
) -> Draws:
    """Draws one token for each row. The noise depends on the row's seed and position alone.

    `seen` marks the tokens that the repetition penalty applies to, and `masks` has a bitmask of allowed tokens.
    """
    scores, support = adjust_logits(logits, sampling, seen, masks), masks
    if sampling.temperature == 0:
        tokens = scores.argmax(-1)
    else:
        if is_filtered(sampling):
            scores = apply_filters(scores, sampling)
            support = pack(scores > -math.inf)
        padded = torch.nn.functional.pad(scores, (0, -scores.shape[1] % BLOCK), value=-math.inf)
        blocks = padded.unflatten(1, (-1, BLOCK))
        noise = _gumbel(seeds, positions, BLOCK + blocks.shape[1])
        block = (blocks.logsumexp(-1) + noise[:, BLOCK:]).argmax(-1)
        inside = blocks[torch.arange(len(block), device=block.device), block]
        tokens = block * BLOCK + (inside + noise[:, :BLOCK]).argmax(-1)
    return Draws(tokens, scores.gather(1, tokens[:, None])[:, 0] - scores.logsumexp(-1), support)


def likeliest(
    logits: torch.Tensor, sampling: Sampling, seen: torch.Tensor | None, support: torch.Tensor | None
) -> tuple[torch.Tensor, torch.Tensor]:
    """Returns the logprobs and ids for `top_logprobs`, of a draw that has given `support`."""
    logprobs, ids = adjust_logits(logits, sampling, seen, support).log_softmax(-1).topk(sampling.top_logprobs)
    return logprobs, ids


def adjust_logits(
    logits: torch.Tensor, sampling: Sampling, seen: torch.Tensor | None, masks: torch.Tensor | None
) -> torch.Tensor:
    """Applies the masks, bias, penalty and temperature. Returns float32 scores, before top-k, top-p and min-p."""
    scores = logits.to(torch.float32, copy=True)
    if masks is not None:
        scores.masked_fill_(~unpack(masks, scores.shape[1]), -math.inf)
    if sampling.logit_bias:
        scores[:, list(sampling.logit_bias)] += scores.new_tensor(list(sampling.logit_bias.values()))
    if seen is not None:
        penalty = sampling.repetition_penalty
        scores = torch.where(seen, torch.where(scores > 0, scores / penalty, scores * penalty), scores)
    return scores.mul_(1 / (sampling.temperature or 1))


def apply_filters(scores: torch.Tensor, sampling: Sampling) -> torch.Tensor:
    """Applies top-k, top-p and min-p. Each is a cutoff on the score, so ties with the last token kept are kept too."""

    def cut(cutoff: torch.Tensor) -> torch.Tensor:
        return scores.masked_fill(scores < cutoff, -math.inf)

    def cut_at_min_p() -> torch.Tensor:
        return cut(scores.amax(-1, keepdim=True) + math.log(sampling.min_p)) if sampling.min_p > 0 else scores

    if not sampling.min_p_last:
        scores = cut_at_min_p()
    if 0 < sampling.top_k < scores.shape[1]:
        scores = cut(scores.topk(sampling.top_k).values[:, -1:])
    if sampling.top_p < 1:
        ranked = scores.sort(descending=True).values
        last = (ranked.softmax(-1).cumsum(-1) < sampling.top_p).sum(-1, keepdim=True)
        scores = cut(ranked.gather(1, last.clamp(max=ranked.shape[1] - 1)))
    return cut_at_min_p() if sampling.min_p_last else scores


def _gumbel(seeds: torch.Tensor, positions: torch.Tensor, count: int) -> torch.Tensor:
    counters = (positions.long()[:, None] << 16) + torch.arange(count, device=seeds.device)
    state = seeds[:, None] + counters * GAMMA
    state = (state ^ (state >> 30 & (1 << 34) - 1)) * MIX_1  # the masks make torch's signed shifts logical ones
    state = (state ^ (state >> 27 & (1 << 37) - 1)) * MIX_2
    # Floats are dense near 0, so small uniforms are made the winners: a rare token keeps its true chance.
    uniform = ((state >> 24 & (1 << 40) - 1).float() + 0.5) * 2.0**-40
    return -torch.log(-torch.log1p(-uniform.clamp(max=1 - 2.0**-24)))
