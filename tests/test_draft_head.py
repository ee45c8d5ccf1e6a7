"""The draft head's experiment: its samples are the decoder's, and its drafts use only what a decoder would have."""

from dataclasses import replace

import pytest
import torch

from benchmarks.experiments.acceptance import tokens_per_step
from benchmarks.experiments.draft_head.head import DraftHead
from benchmarks.experiments.draft_head.hits import head_hits
from benchmarks.experiments.draft_head.parallel import DEPTH, Batch
from benchmarks.experiments.draft_head.replay import HeadDrafter, count_steps, so_far
from benchmarks.experiments.draft_head.sampling import sample_groups
from benchmarks.experiments.draft_head.training import train
from benchmarks.experiments.draft_head.vocabulary import Vocabulary
from rollout import Sampling
from rollout.draw import BLOCK, draw
from tests.helpers.models import random_prompt, randomise, tiny_model

WORDS, ROWS = 12, 4  # few words, so that matches and right drafts are common


@pytest.fixture(scope="module")
def policy():
    return tiny_model(vocab_size=WORDS).requires_grad_(False)


@pytest.fixture(scope="module")
def groups():
    prompts = [random_prompt(3 + at, vocab=WORDS) for at in range(8)]
    seeds = torch.randint(1 << 62, (len(prompts), ROWS), generator=torch.Generator().manual_seed(0))
    return sample_groups(tiny_model(vocab_size=WORDS), prompts, seeds, 24)


@pytest.fixture(scope="module")
def group(groups):
    return max(groups, key=lambda one: one.sampled)


@pytest.fixture(scope="module")
def vocabulary(policy):
    return Vocabulary(policy.lm_head.weight, torch.arange(WORDS))


def new_head(policy, group):
    torch.manual_seed(0)
    return DraftHead(policy.lm_head.weight, group.states[0, : group.lengths[0] - 1], mlp_size=32)


@pytest.fixture
def head(policy, group):
    """No weight is zero, so every input shows in the logits."""
    return randomise(new_head(policy, group), 0).requires_grad_(False)


def parallel_logits(head, group, vocabulary):
    """Returns the logits of every draft, by its row, anchor and depth."""
    found = {}

    def judge(queries, states, logits):
        for row, anchor, values in zip(queries.rows.tolist(), queries.anchors.tolist(), logits, strict=True):
            found[row, anchor, queries.depth] = values
        return torch.ones(len(logits), dtype=torch.bool)

    Batch([(group, row) for row in range(ROWS)]).draft(head, vocabulary, judge)
    return found


def test_samples_are_the_draws_of_a_plain_forward_pass(policy, groups):
    assert len({int(length) - group.prompt_length for group in groups for length in group.lengths}) > 3
    for group in groups:
        for tokens, states, length, seed in zip(group.tokens, group.states, group.lengths, group.seeds, strict=True):
            plain = policy.model(tokens[None, : length - 1]).last_hidden_state[0]
            drawn = draw(policy.lm_head(plain), Sampling(), seed.expand(len(plain)), torch.arange(len(plain)), None)
            assert torch.equal(drawn.tokens[group.prompt_length - 1 :], tokens[group.prompt_length : length])
            torch.testing.assert_close(states[: length - 1].float(), plain, rtol=0.01, atol=1e-4)


def test_a_draw_among_some_words_is_the_real_draw_without_the_others():
    torch.manual_seed(0)
    size = 3 * BLOCK + 5
    vocabulary = Vocabulary(torch.zeros(size, 1), torch.randint(size, (300,)))
    logits, seeds, positions = torch.randn(64, len(vocabulary.words)), torch.randint(1 << 62, (64,)), torch.arange(64)
    whole = torch.full((64, size), -torch.inf).index_copy(1, vocabulary.words, logits)
    assert torch.equal(
        vocabulary.draw(logits, seeds, positions), draw(whole, Sampling(), seeds, positions, None).tokens
    )


def test_the_parallel_form_cannot_see_the_future(head, group, vocabulary):
    anchor, before = group.prompt_length + 6, parallel_logits(head, group, vocabulary)
    row = int(group.lengths.argmax())
    for depth in range(DEPTH):
        tokens, states = group.tokens.clone(), group.states.clone()
        is_future = (torch.arange(tokens.size(1)) > anchor + 1) & (tokens >= 0)
        is_future[row, : anchor + depth + 2] = False  # these stand for the drafts before this one
        tokens[is_future] = (tokens[is_future] + 1) % WORDS
        states[:, anchor + 1 :] *= -1
        after = parallel_logits(head, replace(group, tokens=tokens, states=states), vocabulary)
        torch.testing.assert_close(after[row, anchor, depth], before[row, anchor, depth])
        assert not torch.allclose(after[row, anchor + 1, depth], before[row, anchor + 1, depth], atol=0.01)


def test_drafting_step_by_step_equals_the_parallel_form(policy, groups, group, vocabulary):
    head = new_head(policy, group)
    list(train(head, policy.lm_head.weight, groups, 2))
    head.requires_grad_(False)
    expected, hits = parallel_logits(head, group, vocabulary), head_hits(head, group, vocabulary)
    drafter, logits, depths = HeadDrafter(head, vocabulary, *group.tokens.shape), [], set()
    head.register_forward_hook(lambda module, inputs, outputs: logits.append(outputs[1]))
    for known in range(group.prompt_length + 1, int(group.lengths.max())):
        rows = (group.lengths > known).nonzero()[:, 0]
        drafts = drafter(so_far(group, group.lengths.clamp(max=known)), rows).tolist()
        for at, row in enumerate(rows.tolist()):
            truth = group.tokens[row, known : group.lengths[row] - 1].tolist()
            right = [*(draft == token for draft, token in zip(drafts[at], truth, strict=False)), False].index(False)
            assert hits[row][known - group.prompt_length - 1] == str(right)
            for depth in range(min(right + 1, DEPTH)):
                torch.testing.assert_close(
                    logits[depth - DEPTH][at], expected[row, known - 2, depth], atol=1e-4, rtol=0
                )
                depths.add(depth)
    assert depths == set(range(DEPTH))


def test_the_replay_shows_only_the_past_and_counts_only_equal_drafts(group):
    def right_twice(shown, rows):
        for row, length in enumerate(shown.lengths):
            assert (shown.tokens[row, length:] == -1).all()
            assert not shown.states[row, length - 1 :].any()
        ahead = (shown.lengths[rows, None] + torch.arange(DEPTH)).clamp(max=group.tokens.size(1) - 1)
        return group.tokens[rows[:, None], ahead] + torch.tensor([0, 0, 1, 0])

    after_first = group.lengths - group.prompt_length - 1
    assert count_steps(group, right_twice) == ((after_first + 2) // 3).sum()


def test_training_gains_tokens_on_other_prompts_and_leaves_the_policy_alone(groups, vocabulary):
    policy = tiny_model(vocab_size=WORDS)
    head = new_head(policy, groups[0])

    def gained():
        return tokens_per_step([row for group in groups[6:] for row in head_hits(head, group, vocabulary)], DEPTH)

    before = gained()
    list(train(head, policy.lm_head.weight, groups[:6], 4))
    assert gained() > before + 0.1
    assert all(parameter.grad is None for parameter in policy.parameters())
