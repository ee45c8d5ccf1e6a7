"""Decodes a sampled group again step by step. Each row goes as fast as its drafts allow, as in the decoder.

A drafter is handed a copy of the group that holds only what has been drawn so far.
"""

from array import array
from collections.abc import Callable
from dataclasses import replace
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from benchmarks.experiments.draft_head.head import DraftHead, Queries
from benchmarks.experiments.draft_head.matches import contexts_of, find_matches
from benchmarks.experiments.draft_head.parallel import DEPTH
from benchmarks.experiments.draft_head.sampling import Group
from benchmarks.experiments.draft_head.vocabulary import SHARPNESS, Vocabulary
from rollout.backends.resident.ops import plain
from rollout.backends.resident.speculation.drafter import Drafter

Propose = Callable[[Group, Tensor], Tensor]  # takes the group so far and its running rows, and returns `[rows, DEPTH]`


def so_far(group: Group, lengths: Tensor) -> Group:
    """Cuts the rows to `lengths`. The policy has not yet run on a row's last token."""
    width = int(lengths.max())
    left = lengths[:, None] - torch.arange(width)
    tokens = group.tokens[:, :width].masked_fill(left < 1, -1)
    states = group.states[:, :width].clone()
    states[left < 2] = 0
    return replace(group, lengths=lengths.clone(), tokens=tokens, states=states)


def count_steps(group: Group, propose: Propose) -> int:
    """Returns the steps that the rows take after the prefill, summed over the rows."""
    lengths, steps = torch.full_like(group.lengths, group.prompt_length + 1), 0
    while len(rows := (lengths < group.lengths).nonzero()[:, 0]):
        drafts = propose(so_far(group, lengths), rows)
        ahead, last = lengths[rows, None] + torch.arange(DEPTH), group.lengths[rows, None] - 1
        is_right = (drafts == group.tokens[rows[:, None], ahead.minimum(last)]) & (ahead < last)
        lengths[rows] += 1 + is_right.cumprod(1).sum(1)
        steps += len(rows)
    return steps


class HeadDrafter:
    """Drafts for one group, and keeps the head's cache from step to step."""

    def __init__(self, head: DraftHead, vocabulary: Vocabulary, rows: int, positions: int) -> None:
        self._head, self._vocabulary = head, vocabulary
        self._cache, self._cached = head.new_cache(rows, positions), torch.zeros(rows, 1, dtype=torch.long)

    @torch.no_grad()
    def __call__(self, group: Group, rows: Tensor) -> Tensor:
        self._remember(group)
        anchors, drafts = group.lengths[rows] - 2, []
        states, contexts = group.states[rows, anchors], contexts_of(group.tokens)[rows, anchors + 1]
        known = group.lengths.max().expand(len(rows))
        for depth in range(DEPTH):
            queries = Queries(depth, rows, anchors, states, contexts[:, 0])
            matches = find_matches(group, rows, contexts, known)
            states, logits = self._head(queries, matches, self._cache, self._vocabulary)
            drafts.append(self._vocabulary.draw(SHARPNESS * logits, group.seeds[rows], anchors + depth + 1))
            contexts = torch.cat([drafts[-1][:, None], contexts[:, :-1]], 1)
        return torch.stack(drafts, 1)

    def _remember(self, group: Group) -> None:
        every, cached = torch.arange(group.tokens.size(1)), group.lengths[:, None] - 1
        rows, positions = ((self._cached <= every) & (every < cached)).nonzero().unbind(1)
        states, tokens = group.states[rows, positions], group.tokens[rows, positions + 1]
        self._cache[rows, positions], self._cached = self._head.remember(states, tokens, positions), cached


class NgramDrafter:
    """Drafts with the decoder's own drafter."""

    def __init__(self) -> None:
        self._drafter = Drafter(plain, torch.device("cpu"))

    def __call__(self, group: Group, rows: Tensor) -> Tensor:
        texts = [array("i", row[row >= 0].tolist()) for row in group.tokens]
        running: list[Any] = [
            SimpleNamespace(tokens=texts[row], siblings=texts, prompt_length=group.prompt_length) for row in rows
        ]
        self._drafter.load(running, 1)
        positions = (group.lengths[rows, None] - 1).repeat(1, 1 + DEPTH).int()
        drafts = torch.zeros_like(positions)
        self._drafter.propose(drafts, positions, positions + DEPTH)
        return drafts.masked_fill(positions < 0, -1)[:, 1:]
