"""One layer that guesses the policy's next hidden state, from its last one and the token that it drew.

A position's keys and values come from the policy's state there and the token after it. Drafts attend to those alone,
and pass on what they know in their state. So a draft writes nothing to the cache, and a wrong one leaves no trace.
"""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import embedding_bag, pad, rms_norm, scaled_dot_product_attention, silu

from benchmarks.experiments.draft_head.matches import KINDS, Matches
from benchmarks.experiments.draft_head.vocabulary import Vocabulary

_HEADS, _KEY_HEADS, _HEAD_SIZE = 4, 2, 64
_ROTARY_PAIRS, _ROTARY_BASE = 16, 1000
_ATTENTION_SCALE = 0.25


class Queries(NamedTuple):
    """Drafts of the same depth, sorted by row."""

    depth: int  # how many drafts come before these in their step
    rows: Tensor
    anchors: Tensor  # the last position that the policy has run on
    states: Tensor  # the policy's state there, or the state that the draft before guessed
    tokens: Tensor  # the token that the policy drew there, or the draft before


class _Scale(nn.Module):
    """Each channel's mean and deviation. A policy has a few channels that are far larger than the rest."""

    mean: Tensor
    deviation: Tensor

    def __init__(self, examples: Tensor) -> None:
        super().__init__()
        self.register_buffer("mean", examples.float().mean(0))
        self.register_buffer("deviation", examples.float().std(0))

    def forward(self, values: Tensor, weight: Tensor | float = 1.0) -> Tensor:
        """`values` may be a weighted sum, whose weights add up to `weight`."""
        return (values - weight * self.mean) / self.deviation


class DraftHead(nn.Module):
    def __init__(self, embeddings: Tensor, states: Tensor, mlp_size: int = 1024, uses_matches: bool = True) -> None:
        """`embeddings` is the policy's input table, which is only read. Some of its `states` set the inputs' scale."""
        super().__init__()
        width, key_width = embeddings.size(1), 2 * _KEY_HEADS * _HEAD_SIZE
        self._embeddings = embeddings.detach()
        self._uses_matches = uses_matches
        self.state_scale, self.token_scale = _Scale(states), _Scale(self._embeddings)

        def linear(inputs: int, outputs: int) -> nn.Linear:
            return nn.Linear(inputs, outputs, bias=False)

        self.state_in, self.token_in, self.match_state_in, self.match_token_in = (
            linear(width, width) for _ in range(4)
        )
        self.state_kv, self.token_kv = linear(width, key_width), linear(width, key_width)
        self.query, self.out = linear(width, _HEADS * _HEAD_SIZE), linear(_HEADS * _HEAD_SIZE, width)
        self.gate, self.up, self.down = linear(width, mlp_size), linear(width, mlp_size), linear(mlp_size, width)
        for layer in (self.out, self.down):
            nn.init.zeros_(layer.weight)
        self.kind_votes = nn.Parameter(2 * (torch.arange(KINDS) // 3).clamp(min=1).log())  # the length, squared
        self.kind_in = nn.Parameter(torch.zeros(KINDS, width))
        self.depth_in = nn.Parameter(torch.zeros(2, width))
        self.gain, self.bias = nn.Parameter(torch.full((width,), 0.5)), nn.Parameter(torch.zeros(width))
        self.trust = nn.Parameter(torch.zeros(width, 2))  # in the matches' states, and in their tokens
        self.first_trust = nn.Parameter(torch.full((2,), 0.5))

    def new_cache(self, rows: int, positions: int) -> Tensor:
        return self.gain.new_zeros(rows, positions, 2, _KEY_HEADS, _HEAD_SIZE)

    def remember(self, states: Tensor, tokens: Tensor, positions: Tensor) -> Tensor:
        """Returns the cache's entries for `positions`, from the policy's `states` there and the `tokens` after them."""
        both = self.state_kv(self.state_scale(states)) + self.token_kv(self.token_scale(self._embeddings[tokens]))
        keys, values = both.unflatten(1, (2, _KEY_HEADS, _HEAD_SIZE)).unbind(1)
        return torch.stack([_rotate(_norm(keys), positions), values], 1)

    def forward(
        self, queries: Queries, matches: Matches, cache: Tensor, vocabulary: Vocabulary
    ) -> tuple[Tensor, Tensor]:
        """Returns a guess at the policy's state after each query's token, and at its logits in `vocabulary`."""
        is_ignored = (matches.kinds == 0) | (not self._uses_matches)
        votes = self.kind_votes[matches.kinds].masked_fill(is_ignored, -torch.inf)
        shares = pad(votes, (0, 1)).softmax(1)[:, :-1]  # one vote is for no match
        total = shares.sum(1, keepdim=True)
        match_state = self.state_scale((shares[:, None] @ matches.states.float())[:, 0], total)
        match_token = embedding_bag(matches.tokens, self._embeddings, mode="sum", per_sample_weights=shares)

        x = self.state_in(self.state_scale(queries.states)) + self.depth_in[min(queries.depth, 1)]
        x = x + self.token_in(self.token_scale(self._embeddings[queries.tokens]))
        x = x + self.match_state_in(match_state) + self.match_token_in(self.token_scale(match_token, total))
        x = x + shares.new_zeros(len(x), KINDS).scatter_add(1, matches.kinds, shares) @ self.kind_in
        x = x + self._attend(_norm(x), queries, cache)
        normed = _norm(x)
        normed = _norm(x + self.down(silu(self.gate(normed)) * self.up(normed)))

        in_states, in_tokens = (0.1 * normed @ self.trust + self.first_trust).split(1, 1)
        scaled = normed * self.gain + self.bias + in_states * match_state
        states = scaled * self.state_scale.deviation + self.state_scale.mean
        columns = vocabulary.columns[matches.tokens]
        boosts = 4 * in_tokens * shares * (columns >= 0)
        return states, (states @ vocabulary.weights.T).scatter_add(1, columns.clamp(min=0), boosts)

    def _attend(self, x: Tensor, queries: Queries, cache: Tensor) -> Tensor:
        slots = torch.arange(len(x)) - torch.searchsorted(queries.rows, queries.rows)
        at, shape = (queries.rows, slots), (len(cache), int(slots.max()) + 1)
        asking = _rotate(_norm(self.query(x).unflatten(1, (_HEADS, _HEAD_SIZE))), queries.anchors + queries.depth)
        by_row = x.new_zeros(*shape, _HEADS, _HEAD_SIZE).index_put(at, asking).transpose(1, 2)
        anchors = queries.anchors.new_zeros(shape).index_put(at, queries.anchors)
        is_visible = torch.arange(cache.size(1)) <= anchors[:, None, :, None]
        keys, values = cache.permute(2, 0, 3, 1, 4)
        seen = scaled_dot_product_attention(by_row, keys, values, is_visible, scale=_ATTENTION_SCALE, enable_gqa=True)
        return self.out(seen.transpose(1, 2)[at].flatten(1))


def _norm(x: Tensor) -> Tensor:
    return rms_norm(x, x.shape[-1:], eps=1e-6)


def _rotate(x: Tensor, positions: Tensor) -> Tensor:
    angles = positions[:, None, None] * _ROTARY_BASE ** (-torch.arange(_ROTARY_PAIRS) / _ROTARY_PAIRS)
    first, second, rest = x.split([_ROTARY_PAIRS, _ROTARY_PAIRS, _HEAD_SIZE - 2 * _ROTARY_PAIRS], -1)
    cos, sin = angles.cos(), angles.sin()
    return torch.cat([first * cos - second * sin, second * cos + first * sin, rest], -1)
