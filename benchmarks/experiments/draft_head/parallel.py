"""Drafts from every position of finished rows at once, as if a group's rows had gone in step.

A draft matters only if those before it were right. So it can take the sampled tokens as its input.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from benchmarks.experiments.draft_head.head import DraftHead, Queries
from benchmarks.experiments.draft_head.matches import Matches, contexts_of, find_matches
from benchmarks.experiments.draft_head.sampling import Group
from benchmarks.experiments.draft_head.vocabulary import Vocabulary

DEPTH = 4
# Takes queries, and the states and logits that the head guessed. Returns which drafts are followed by another.
Judge = Callable[[Queries, Tensor, Tensor], Tensor]


class Batch:
    def __init__(self, members: Sequence[tuple[Group, int]]) -> None:
        """A member is a group and one of its rows."""
        self._members = members
        self.prompt_lengths = torch.tensor([group.prompt_length for group, _ in members])
        self.lengths = torch.stack([group.lengths[row] for group, row in members])
        self.tokens = pad_sequence([group.tokens[row] for group, row in members], batch_first=True, padding_value=-1)
        self.states = pad_sequence([group.states[row] for group, row in members], batch_first=True).float()

    def draft(self, head: DraftHead, vocabulary: Vocabulary, judge: Judge) -> None:
        """Calls `judge` once for each depth. A row's first token comes from the prefill, and is not drafted."""
        rows, anchors = (torch.arange(self.tokens.size(1)) + 2 < self.lengths[:, None]).nonzero().unbind(1)
        states = self.states[rows, anchors]
        entries = head.remember(states, self.tokens[rows, anchors + 1], anchors)
        cache = head.new_cache(*self.tokens.shape).index_put((rows, anchors), entries)
        goes_on = anchors + 1 >= self.prompt_lengths[rows]
        for depth in range(DEPTH):
            if not goes_on.any():
                return
            rows, anchors, states = rows[goes_on], anchors[goes_on], states[goes_on]
            queries = Queries(depth, rows, anchors, states, self.tokens[rows, anchors + depth + 1])
            states, logits = head(queries, self._matches(queries), cache, vocabulary)
            goes_on = judge(queries, states, logits) & (anchors + depth + 3 < self.lengths[rows])

    def _matches(self, queries: Queries) -> Matches:
        contexts, found = contexts_of(self.tokens), []
        for at, (group, row) in enumerate(self._members):
            anchors = queries.anchors[queries.rows == at]
            own, known = torch.full_like(anchors, row), anchors + 2
            found.append(find_matches(group, own, contexts[at, anchors + queries.depth + 1], known))
        return Matches(*map(torch.cat, zip(*found, strict=True)))
