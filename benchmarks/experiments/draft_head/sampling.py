"""Samples groups with the decoder's own draw, and keeps the policy's last hidden states on the way."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface

from rollout import Sampling
from rollout.draw import BLOCK, draw


@dataclass
class Group:
    """A prompt and its completions. Each row has the prompt, then its completion, then padding."""

    prompt_length: int
    lengths: Tensor  # [rows], with the prompt
    seeds: Tensor  # [rows]
    tokens: Tensor  # [rows, positions], padded with -1
    states: Tensor  # [rows, positions, hidden]; the state and the noise at a position drew the token after it

    @property
    def sampled(self) -> int:
        return int((self.lengths - self.prompt_length).sum())


class _Cache:
    """Keys and values that are allocated once, with one copy of each prompt's. The running rows come first.

    Transformers' own cache copies them all in every step, which takes much of a CPU's time.
    """

    def __init__(self, config: Any, prompts: list[list[int]], size: int, max_tokens: int) -> None:
        lengths = torch.tensor(list(map(len, prompts)))
        layers, heads, longest = config.num_hidden_layers, config.num_key_value_heads, int(lengths.max())
        self._shared = torch.zeros(layers, 2, len(prompts), heads, longest, config.head_dim)
        self._own = torch.zeros(layers, 2, len(prompts) * size, heads, max_tokens, config.head_dim)
        self._padding = torch.where(torch.arange(longest) < lengths[:, None, None, None], 0.0, -torch.inf)
        self._size, self._steps = size, 0
        self.rows = torch.arange(len(prompts) * size)

    def prefill(self, prompt: int, layer: int, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        self._shared[layer, :, prompt, :, : key.size(2)] = torch.cat([key, value])
        return scaled_dot_product_attention(query, key, value, is_causal=True, enable_gqa=True)

    def decode(self, layer: int, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        own, shared = self._own[layer, :, : len(query), :, : self._steps], self._shared[layer]
        own[:, :, :, -1:] = torch.stack([key, value])
        scaled = query.reshape(len(query), key.size(1), -1, query.size(3)) * query.size(3) ** -0.5
        scores = [self._by_row(self._by_prompt(scaled) @ shared[0].mT + self._padding), scaled @ own[0].mT]
        on_shared, on_own = torch.cat(scores, -1).softmax(-1).split([shared.size(3), self._steps], -1)
        return (self._by_row(self._by_prompt(on_shared) @ shared[1]) + on_own @ own[1]).reshape(query.shape)

    def advance(self, goes_on: Tensor) -> None:
        """Starts a step. The last rows move into the slots of those that ended."""
        order = torch.arange(int(goes_on.sum()))
        holes = order[~goes_on[: len(order)]]
        order[holes] = goes_on.nonzero()[len(order) - len(holes) :, 0]
        for hole in holes:
            self._own[:, :, hole, :, : self._steps] = self._own[:, :, order[hole], :, : self._steps]
        self.rows = self.rows[order]
        self._steps += 1

    def _by_prompt(self, values: Tensor) -> Tensor:
        """Turns `[running rows, heads, queries, width]` into `[prompts, heads, size * queries, width]`."""
        spread = values.new_zeros(self._shared.size(2), values.size(1), self._size, *values.shape[2:])
        spread[self.rows // self._size, :, self.rows % self._size] = values
        return spread.flatten(2, 3)

    def _by_row(self, values: Tensor) -> Tensor:
        return values.unflatten(2, (self._size, -1))[self.rows // self._size, :, self.rows % self._size]


def _attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, mask: None, attend: Callable[..., Tensor], **_: Any
) -> tuple[Tensor, None]:
    return attend(module.layer_idx, query.float(), key.float(), value.float()).transpose(1, 2).to(query.dtype), None


AttentionInterface.register("draft_head_samples", _attention)


@torch.no_grad()
def sample_groups(model: Any, prompts: list[list[int]], seeds: Tensor, max_tokens: int) -> list[Group]:
    """Samples at temperature 1 from a Llama, whose attention it replaces. `seeds` is `[prompts, rows]`."""
    model.set_attn_implementation("draft_head_samples")
    size = seeds.size(1)
    spans = [slice(at * size, (at + 1) * size) for at in range(len(prompts))]
    lengths = torch.tensor(list(map(len, prompts))).repeat_interleave(size)
    cache = _Cache(model.config, prompts, size, max_tokens)
    tokens = torch.full((len(lengths), int(lengths.max()) + max_tokens), -1)
    states = torch.zeros(*tokens.shape, model.config.hidden_size, dtype=model.dtype)

    def run(ids: Tensor, positions: Tensor | None, attend: Callable[..., Tensor]) -> Tensor:
        return model.model(ids, position_ids=positions, use_cache=False, attend=attend).last_hidden_state

    for at, (prompt, span) in enumerate(zip(prompts, spans, strict=True)):
        tokens[span, : len(prompt)] = torch.tensor(prompt)
        states[span, : len(prompt)] = run(torch.tensor([prompt]), None, partial(cache.prefill, at))

    for count in range(max_tokens):
        rows, last = cache.rows, lengths[cache.rows] - 1
        if count:
            states[rows, last] = run(tokens[rows, last][:, None], last[:, None], cache.decode)[:, 0]
        # A CPU is faster with a part of the output table at a time.
        logits = torch.cat([states[rows, last] @ part.T for part in model.lm_head.weight.split(BLOCK)], 1)
        drawn = draw(logits, Sampling(), seeds.flatten()[rows], last, None).tokens
        tokens[rows, last + 1] = drawn
        lengths[rows] += 1
        cache.advance(drawn != model.config.eos_token_id)
        if not len(cache.rows):
            break

    groups = []
    for prompt, span, own_seeds in zip(prompts, spans, seeds, strict=True):
        part = span, slice(int(lengths[span].max()))
        groups.append(Group(len(prompt), lengths[span], own_seeds, tokens[part].clone(), states[part].clone()))
    return groups
