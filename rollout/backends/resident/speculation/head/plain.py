"""The head's operations other than its products, in plain PyTorch. The kernels are tested against them.

A *match* is a place in one stretch of a group's text that ends in the same tokens as a row does. It is held as the
token that came next there, times `LENGTHS`, plus the number of tokens that are the same. 0 is no match.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from rollout.backends.resident.speculation.match import CONTEXT
from rollout.draw import BLOCK, gumbel

STRETCHES = 16  # a row is matched against its prompt, its own completion, and then its siblings'
LENGTHS = 16
KINDS = 32  # of match: three for each length, by whose text it is in. The last few are padding.


class Vocabulary(NamedTuple):
    """The tokens among which the head guesses, and their part of the policy's output layer."""

    words: Tensor  # sorted token ids
    weights: Tensor  # for scaled states
    bias: Tensor
    block_starts: Tensor  # where in `words` each of the draw's blocks starts, and the last one ends


def match_stretches(text: Tensor, stretches: Tensor, contexts: Tensor) -> Tensor:
    """Returns each row's longest match in each stretch, and the latest of those.

    `stretches` is `[rows, STRETCHES, 2]`, and `contexts` has each row's last `CONTEXT` tokens. A gap in the text is -1.
    """
    starts, ends = stretches.long().flatten(0, 1).T
    places = starts[:, None] + torch.arange(max(1, int((ends - starts).max())), device=text.device)
    places = places.masked_fill_(places >= ends[:, None], 0)
    wanted = contexts.repeat_interleave(STRETCHES, 0)
    found, at = ((text[places] == wanted[:, -1:]) & (wanted[:, -1:] >= 0) & (text[places + 1] >= 0)).nonzero().T
    places, wanted = places[found, at], wanted[found].flip(1)
    is_same = (text[places[:, None] - torch.arange(CONTEXT, device=text.device)] == wanted) & (wanted >= 0)
    best = torch.zeros_like(starts).scatter_reduce_(0, found, is_same.cumprod(1).sum(1) << 24 | places, "amax")
    matches = torch.where(best > 0, text[best % (1 << 24) + 1] * LENGTHS + (best >> 24), 0)
    return matches.int().view(-1, STRETCHES)


def clues(states: Tensor, embeddings: Tensor, scale: Tensor, tokens: Tensor, matches: Tensor) -> Tensor:
    """Returns what the head is told: a state, the token after it, what the matches suggest, and their kinds."""
    lengths, (votes, total) = matches % LENGTHS, _votes(matches)
    suggested = (embeddings[matches // LENGTHS].float() * votes[..., None]).sum(1) / total
    kinds = 3 * lengths + torch.arange(STRETCHES, device=matches.device).clamp(max=2)
    by_kind = votes.new_zeros(len(votes), KINDS).scatter_add_(1, kinds, votes) / total
    own = embeddings[tokens.clamp(min=0)].float()
    return torch.cat([states, own * scale, suggested * scale, by_kind], 1).to(states.dtype)


def scores_of(logits: Tensor, trust: Tensor, matches: Tensor, vocabulary: Vocabulary) -> Tensor:
    """Adds the bias, and raises the tokens that the matches suggest as far as the head trusts them."""
    words, suggested, (votes, total) = vocabulary.words, matches // LENGTHS, _votes(matches)
    columns = torch.searchsorted(words, suggested).clamp_(max=len(words) - 1)
    # The votes are whole numbers, so the order in which a GPU adds them does not matter.
    by_word = votes.new_zeros(logits.shape).scatter_add_(1, columns, votes * (words[columns] == suggested))
    return torch.addcmul(logits + vocabulary.bias, by_word, trust[:, None] / total)


def guess(
    logits: Tensor, trust: Tensor, matches: Tensor, vocabulary: Vocabulary, sharpness: Tensor, seeds: Tensor,
    positions: Tensor, depth: int, out: Tensor,
) -> None:  # fmt: skip
    """Writes what `rollout.draw.draw` would give `depth` tokens after `positions`, if these were the only words."""
    scores, words = scores_of(logits, trust, matches, vocabulary) * sharpness, vocabulary.words.long()
    blocks = len(vocabulary.block_starts) - 1
    noise = gumbel(seeds, positions + depth, BLOCK + blocks)
    masses = scores.new_zeros(len(scores), blocks).index_add_(1, words // BLOCK, scores.softmax(1))
    block = (masses.log() + noise[:, BLOCK:]).argmax(1, keepdim=True)
    out.copy_(words[(scores + noise[:, words % BLOCK]).masked_fill_(words // BLOCK != block, -torch.inf).argmax(1)])


def _votes(matches: Tensor) -> tuple[Tensor, Tensor]:
    """Returns each match's votes, and each row's total. That has one more, for none of them."""
    votes = (matches % LENGTHS).square().float()
    return votes, votes.sum(1, keepdim=True) + 1
