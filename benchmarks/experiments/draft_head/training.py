"""Teaches a head from the policy's hidden states on its own samples."""

from collections.abc import Iterator

import torch
from torch import Tensor, nn

from benchmarks.experiments.draft_head.head import DraftHead, Queries
from benchmarks.experiments.draft_head.optimizer import RotatedAdam
from benchmarks.experiments.draft_head.parallel import Batch
from benchmarks.experiments.draft_head.sampling import Group
from benchmarks.experiments.draft_head.vocabulary import Vocabulary

_ROWS_A_STEP = 4
_MATRIX_RATE, _OTHER_RATE = 2e-3, 2e-2
_WARM_STEPS, _FALLING_SHARE = 5, 0.7  # the rates rise, stay, and fall to 0 over this share of the steps
_COMMON_WORDS, _RANDOM_WORDS = 1024, 128  # a step's softmax is over these and the tokens of its rows
_ENTROPY_WEIGHT, _OVERLAP_WEIGHT, _STATE_WEIGHT = 0.1, 1.8, 6.0


def common_words(groups: list[Group], count: int) -> Tensor:
    """Returns the `count` tokens that were sampled most often."""
    tokens = torch.cat([group.tokens[:, group.prompt_length :].flatten() for group in groups])
    return tokens[tokens >= 0].bincount().argsort(descending=True, stable=True)[:count]


def loss_of(head: DraftHead, batch: Batch, vocabulary: Vocabulary) -> Tensor:
    """Sums over drafts. Each goes on to the next depth about as often as it would be accepted."""
    targets, losses = (batch.states @ vocabulary.weights.T).softmax(2), []

    def judge(queries: Queries, states: Tensor, logits: Tensor) -> Tensor:
        positions = queries.anchors + queries.depth + 1
        target, logprobs = targets[queries.rows, positions], logits.log_softmax(1)
        guess = logprobs.exp()
        entropy = -(target * logprobs).sum(1)
        overlap = torch.minimum(target, guess).sum(1) + 1e-4
        error = ((states - batch.states[queries.rows, positions]) / head.state_scale.deviation).square().mean(1)
        losses.append((_ENTROPY_WEIGHT * entropy - _OVERLAP_WEIGHT * overlap.log() + _STATE_WEIGHT * error).sum())
        drawn = torch.arange(len(logits)), vocabulary.columns[batch.tokens[queries.rows, positions + 1]]
        return torch.rand(len(logits)) * target[drawn] < guess[drawn]

    batch.draft(head, vocabulary, judge)
    return torch.stack(losses).sum()


def train(head: DraftHead, output: Tensor, groups: list[Group], passes: int) -> Iterator[int]:
    """Yields the number of each pass once it is done. `output` is the policy's output table."""
    members = [
        (group, row)
        for group in groups
        for row, length in enumerate(group.lengths)
        if length > group.prompt_length + 1  # a single token leaves nothing to draft
    ]
    common, steps = common_words(groups, _COMMON_WORDS), passes * -(-len(members) // _ROWS_A_STEP)
    matrices = [layer.weight for layer in head.children() if isinstance(layer, nn.Linear)]
    optimizers = [
        RotatedAdam(matrices, _MATRIX_RATE),
        torch.optim.Adam(head.parameters(recurse=False), _OTHER_RATE, betas=(0.9, 0.99)),
    ]

    def share_of_rate(step: int) -> float:
        return min((step + 1) / _WARM_STEPS, 1, (1 - step / steps) / _FALLING_SHARE)

    schedules = [torch.optim.lr_scheduler.LambdaLR(optimizer, share_of_rate) for optimizer in optimizers]
    for number in range(1, passes + 1):
        for chosen in torch.randperm(len(members)).split(_ROWS_A_STEP):
            batch = Batch([members[at] for at in chosen])
            words = torch.cat([common, torch.randint(len(output), (_RANDOM_WORDS,)), batch.tokens[batch.tokens >= 0]])
            loss_of(head, batch, Vocabulary(output, words)).backward()
            nn.utils.clip_grad_norm_(head.parameters(), 1000.0)  # about 1 for each draft
            for optimizer, schedule in zip(optimizers, schedules, strict=True):
                optimizer.step()
                schedule.step()
            head.zero_grad()
        yield number
