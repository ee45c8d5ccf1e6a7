"""Counts right drafts at every token of a group whose rows go in step, as `acceptance.hits_of` does for n-grams.

Each row gets a string with a digit for each token but its first, which the prefill draws.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from benchmarks.experiments import acceptance
from benchmarks.experiments.draft_head.head import DraftHead, Queries
from benchmarks.experiments.draft_head.parallel import Batch
from benchmarks.experiments.draft_head.sampling import Group
from benchmarks.experiments.draft_head.vocabulary import SHARPNESS, Vocabulary

Draw = Callable[[Tensor, Tensor, Tensor], Tensor]  # takes logits, rows and positions, and returns tokens


def ngram_hits(group: Group) -> list[str]:
    start = group.prompt_length
    answers = [row[start:length].tolist() for row, length in zip(group.tokens, group.lengths, strict=True)]
    return [digits[1:] for digits in acceptance.hits_of(group.tokens[0, :start].tolist(), answers)]


@torch.no_grad()
def head_hits(head: DraftHead, group: Group, vocabulary: Vocabulary, draw: Draw | None = None) -> list[str]:
    """The drafts use the noise of the real draw, unless `draw` replaces it."""
    size, hits = len(group.tokens), torch.zeros_like(group.tokens)

    def judge(queries: Queries, _: Tensor, logits: Tensor) -> Tensor:
        rows, positions = queries.rows, queries.anchors + queries.depth + 1
        if draw:
            drafts = draw(SHARPNESS * logits, rows, positions)
        else:
            drafts = vocabulary.draw(SHARPNESS * logits, group.seeds[rows], positions)
        # A right guess at the last token saves no step.
        is_right = (drafts == group.tokens[rows, positions + 1]) & (positions + 2 < group.lengths[rows])
        hits[rows, queries.anchors + 2] += is_right
        return is_right

    Batch([(group, row) for row in range(size)]).draft(head, vocabulary, judge)
    return ["".join(map(str, hits[row, group.prompt_length + 1 : group.lengths[row]].tolist())) for row in range(size)]


@torch.no_grad()
def with_noise_for_each_token(group: Group, output: Tensor, vocabulary: Vocabulary) -> Draw:
    """Returns the draw of a decoder that had independent Gumbel noise for each token, and gave the same samples.

    In a race of exponential clocks, the winner's time does not depend on who won. The others need a fresh time more.
    """
    noise = torch.zeros(*group.tokens.shape, len(vocabulary.words))
    for row, length in enumerate(group.lengths.tolist()):
        span = slice(group.prompt_length, length - 1)
        chances = (group.states[row, span].float() @ output.T).softmax(1)[:, vocabulary.words]
        has_lost = vocabulary.words != group.tokens[row, 1:][span, None]
        times = chances * torch.empty(len(chances), 1).exponential_()
        noise[row, span] = -(times + has_lost * torch.empty_like(times).exponential_()).log()
    return lambda logits, rows, positions: vocabulary.words[(logits + noise[rows, positions]).argmax(1)]
