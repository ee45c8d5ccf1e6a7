"""The head in the decoder: it drafts inside a step's graph, and turns a burst's draws into examples."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rollout.backends.resident.queries import Queries
from rollout.backends.resident.scheduler import PagedRow
from rollout.backends.resident.speculation.drafter import Drafter
from rollout.backends.resident.speculation.head.learner import Examples, Learner
from rollout.backends.resident.speculation.head.network import DTYPE
from rollout.backends.resident.speculation.head.plain import STRETCHES
from rollout.backends.resident.speculation.head.vocabulary import DRAFT_WORDS, Tables, fill, new_vocabulary
from rollout.backends.resident.speculation.match import CONTEXT
from rollout.backends.resident.speculation.text import MAX_QUERIES, MAX_WIDTH, GroupText

_SHARPNESS = 1.25  # the head is less sure than the policy, so its best guess trusts its scores more than the noise
_GREEDY = 1e-3  # the temperature that stands in for 0


class HeadDrafter(Drafter):
    def __init__(self, ops: Any, text: GroupText, learner: Learner, tables: Tables, slots: int) -> None:
        super().__init__(ops, text)
        self._learner, self._tables, self._vocabulary = learner, tables, new_vocabulary(tables, DRAFT_WORDS)
        self._last = learner.network.with_logits(self._vocabulary.weights)
        with torch.device(text.tokens.device):
            # For each slot, the hidden state that drew its row's last token. The padding rows share one more.
            self._states = torch.zeros(slots + 1, tables.output.size(1), dtype=DTYPE)
            self._slots = torch.zeros(MAX_QUERIES, dtype=torch.long)
            self._stretches = torch.zeros(MAX_QUERIES, STRETCHES, 2, dtype=torch.int32)
            self._sharpness = torch.ones(1, dtype=torch.float32)
            self._around = torch.arange(1 - CONTEXT, MAX_WIDTH)  # a row's context, and room for its drafts
            self._starts = CONTEXT - 1 + len(self._around) * torch.arange(MAX_QUERIES)

    def admit(self, rows: Sequence[PagedRow]) -> None:
        """A new row's first drafts come from its tokens alone."""
        if rows:
            self._states.index_fill_(0, self._slots.new_tensor([row.slot for row in rows]), 0)

    def load(self, rows: Sequence[PagedRow], reach: int) -> None:
        text, learner, sampling = self._text, self._learner, rows[0].job.sampling
        text.load(rows, reach)
        self._stretches.copy_(torch.from_numpy(_stretches(text, MAX_QUERIES)))
        slots = [row.slot for row in rows] + [len(self._states) - 1] * (MAX_QUERIES - len(rows))
        self._slots.copy_(torch.tensor(slots))
        self._sharpness.fill_(_SHARPNESS / (sampling.temperature or _GREEDY))
        shares = learner.shares(text.tokens[: text.length])
        fill(self._vocabulary, self._tables, shares, learner.mean, learner.deviation)
        torch._foreach_copy_(self._last, learner.network.with_logits(self._vocabulary.weights))
        if sampling.logit_bias:
            bias = torch.zeros_like(shares)
            bias[list(sampling.logit_bias)] = bias.new_tensor(list(sampling.logit_bias.values()))
            self._vocabulary.bias.add_(bias[self._vocabulary.words])

    def propose(self, queries: Queries) -> None:
        (rows, width), (text, places), learner, ops = queries.tokens.shape, self.text, self._learner, self._ops
        found, seeds, positions = text[places[:rows, None] + self._around], queries.seeds, queries.positions
        states, vocabulary = self._states[self._slots[:rows]], self._vocabulary
        for depth, residual in enumerate(learner.network.residuals(width - 1, rows)):
            context, draft = found[:, depth : depth + CONTEXT], found[:, depth + CONTEXT]
            matches = ops.match_stretches(text, self._stretches[:rows], context)
            clues = ops.clues(states, self._tables.embeddings, learner.token_scale, context[:, -1], matches)
            states, trust, logits = learner.network.fused(ops, clues, residual, self._last)
            ops.guess(logits, trust, matches, vocabulary, self._sharpness, seeds[:, 0], positions[:, 0], depth, draft)
        ops.write_drafts(found.flatten(), self._starts[:rows], queries)

    def teach(self, rows: Sequence[PagedRow], counts: np.ndarray, states: Tensor) -> None:
        """`states` drew the last `counts` tokens of each row."""
        text, owners = self._text, np.repeat(np.arange(len(rows)), counts)
        if not len(owners):
            return
        text.load(rows, 0)
        later = counts.cumsum()[owners] - np.arange(len(owners)) - 1
        stretches = _stretches(text, len(rows))[owners]
        places = stretches[:, 1, 1] - 3 - later
        # At that time the row's later tokens were not known, nor about as many of each sibling's.
        stretches[:, 1:, 1] -= 3 + later[:, None].astype(np.int32)
        at, followers, known = (torch.from_numpy(part).to(states.device) for part in (places, later, stretches))
        contexts = text.tokens[at[:, None] + self._around[:CONTEXT]]
        matches = self._ops.match_stretches(text.tokens, known, contexts)
        examples = Examples(contexts[:, -1], matches, states, text.tokens[at + 1], followers)
        self._learner.add(examples, self._ops, self._tables)

    def remember(self, hidden: Tensor, lasts: Tensor) -> None:
        self._states.index_copy_(0, self._slots[: len(lasts)], self._learner.scaled(hidden[lasts]))


def _stretches(text: GroupText, rows: int) -> np.ndarray:
    """Returns where each row's prompt, its own completion and its siblings' start and end."""
    found = np.zeros((rows, STRETCHES, 2), np.int32)
    for members, edges in text.groups:
        spans = np.stack([edges[:-1], edges[1:]], 1)
        own = np.arange(len(spans) - len(members), len(spans))[:, None]
        others = np.arange(1, min(len(spans), STRETCHES) - 1)
        chosen = np.concatenate([0 * own, own, others + (others >= own)], 1)
        found[members, : chosen.shape[1]] = spans[chosen]
    return found
