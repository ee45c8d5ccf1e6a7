"""Passes are sized by the memory budget, and not by the micro-batch. The gradient stays TRL's."""

import random

import pytest
import torch

from tests.helpers.models import random_prompt, tiny_model
from tests.helpers.parity import (
    LONG_PROMPTS,
    LOSSES,
    assert_same_training,
    by_row,
    compare,
    half_flat,
    largest_pass,
    run,
    scripted,
    with_lora,
)
from tests.helpers.training import GAP, logged
from trainers import GRPOTrainer
from trainers.packed.budget import Load
from trainers.packed.cutting import cut, largest_first, row_costs
from trainers.packed.packing import Rows

SMALL = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 8, "max_steps": 1}


@pytest.mark.parametrize("beta", [0, 0.1])
@pytest.mark.parametrize("loss_type", LOSSES)
def test_each_loss_matches_trl_in_fewer_passes(tmp_path, loss_type, beta):
    settings = {"loss_type": loss_type, "beta": beta, "rollout": scripted(tools=True), "trainer_options": LONG_PROMPTS}
    ours, stock = compare(tmp_path, reward=by_row, room=(110, 0), **settings, **SMALL)
    assert len(stock.tokens) == 8
    assert len(ours.tokens) >= 8 if loss_type == "bnpo" else len(ours.tokens) <= 4
    assert largest_pass(ours) <= 110


@pytest.mark.parametrize("loss_type", ["dapo", "grpo", "bnpo"])
def test_a_micro_batch_that_does_not_fit_takes_several_passes(tmp_path, loss_type):
    settings = {"loss_type": loss_type, "trainer_options": LONG_PROMPTS, "max_steps": 1}
    ours, stock = compare(tmp_path, reward=by_row, room=(80, 0), **settings)
    assert len(ours.tokens) > len(stock.tokens) == 2
    assert largest_pass(ours) <= 80


def test_passes_do_not_depend_on_the_micro_batch(tmp_path):
    settings = {"reward": by_row, "room": (110, 0), "trainer_options": LONG_PROMPTS, "max_steps": 1}
    runs = [
        run(tmp_path, per_device_train_batch_size=n, gradient_accumulation_steps=16 // n, **settings) for n in (1, 16)
    ]
    assert runs[0].tokens == runs[1].tokens


@pytest.mark.parametrize("settings", [{}, {"num_iterations": 2, "max_steps": 2}, {"steps_per_generation": 4}], ids=str)
def test_merged_passes_skip_flat_groups(tmp_path, settings):
    settings = SMALL | settings | {"loss_type": "grpo", "trainer_options": LONG_PROMPTS}
    ours, stock = compare(tmp_path, reward=half_flat, **settings)
    assert len(ours.tokens) < len(stock.tokens) / 2


@pytest.mark.parametrize("model", [tiny_model, lambda: with_lora(tiny_model())], ids=["full", "lora"])
def test_the_old_policy_and_the_reference_take_fewer_passes_too(tmp_path, model):
    def watch(trainer):
        def score(model, *args, **options):
            passes.append(torch.is_grad_enabled() if trainer.model.training else None)
            return real(model, *args, **options)

        real, trainer._update.scorer.score = trainer._update.scorer.score, score

    passes = []
    settings = SMALL | {"model": model, "beta": 0.1, "num_iterations": 2, "max_steps": 2}
    settings |= {"trainer_options": LONG_PROMPTS}
    assert_same_training(run(tmp_path, prepare=watch, room=(110, 0), **settings), run(tmp_path, stock=True, **settings))
    assert passes.count(False) == 2 * 4  # one for each group, where TRL takes two


def test_merged_passes_score_each_row_over_its_own_support(tmp_path):
    settings = SMALL | {"top_p": 0.7, "num_iterations": 2, "vllm_importance_sampling_correction": True}
    trainer = run(tmp_path, trainer_options=LONG_PROMPTS | {"rollout_func": None}, **settings)
    assert sum(rows == 1 for rows, _ in trainer.tokens) <= 2 * 4  # the others are the sampler's
    assert logged(trainer, GAP)[0] < 1e-3


def test_logged_means_are_trls_though_passes_differ_in_size(tmp_path):
    settings = SMALL | {"num_generations": 8, "beta": 0.1, "trainer_options": LONG_PROMPTS}
    ours, stock = compare(tmp_path, reward=by_row, rollout=of_equal_length, room=(105, 0), **settings)
    assert len(ours.tokens) == 4  # each group needs a long pass and a short one
    for name in ("kl", "entropy"):
        assert logged(ours, name) == pytest.approx(logged(stock, name), rel=1e-4)


def of_equal_length(prompts, trainer):
    completions = [random_prompt(8, row) for row in range(len(prompts))]
    return scripted()(prompts, trainer) | {"completion_ids": completions, "logprobs": [[-6.0] * 8] * len(prompts)}


def test_a_subclasss_scorer_gets_micro_batches_of_trls_size(tmp_path):
    def watch(trainer):
        def score(model, input_ids, *args, **kwargs):
            sizes.append(len(input_ids))
            return GRPOTrainer._get_per_token_logps_and_entropies(trainer, model, input_ids, *args, **kwargs)

        trainer._get_per_token_logps_and_entropies = score

    sizes = []
    run(tmp_path, reward=by_row, prepare=watch, trainer_options=LONG_PROMPTS, **SMALL)
    assert sizes == [2] * 8


def rows_of(prompts, completions):
    """`prompts` holds a token and a length for each row."""
    tokens, lengths = torch.tensor(prompts).T[:, :, None]
    prompt_mask = torch.arange(lengths.max()).flip(0) < lengths
    completion_mask = torch.arange(max(completions)) < torch.tensor(completions)[:, None]
    ids = torch.cat([tokens * prompt_mask, completion_mask], 1)
    return Rows.of(ids, torch.cat([prompt_mask, completion_mask], 1), max(completions))


def sizes_on(ranks, tokens, least_rows=1):
    costs = torch.stack([row_costs(rows, Load(1 / tokens)) for rows in ranks])
    return [span.stop - span.start for span in cut(costs, least_rows)]


@pytest.mark.parametrize(
    ("tokens", "least_rows", "expected"),
    [(2150, 1, [8, 8, 8]), (2200, 1, [16, 8]), (1055, 1, [5, 3] * 3), (10, 3, [3] * 8)],
)
def test_passes_end_with_a_group_where_they_can(tokens, least_rows, expected):
    assert sizes_on([rows_of([(row // 8, 1000) for row in range(24)], [10] * 24)], tokens, least_rows) == expected


def test_rows_that_one_rank_cannot_pack_count_with_their_padding():
    whole, holed = (rows_of([(1, 100)] * 6, [4] * 6) for _ in range(2))
    holed.mask[5, -2] = False
    assert sizes_on([whole], 350) == [6]
    assert sizes_on([whole, holed], 350) == [2] * 3


@pytest.mark.parametrize("seed", range(30))
def test_a_pass_fits_on_every_rank(seed):
    rng = random.Random(seed)
    total, tokens = rng.randint(1, 40), rng.randint(90, 400)
    ranks = [
        (sorted(rng.choices([(rng.randint(0, 2), rng.randint(1, 60)) for _ in range(4)], k=total)),
         [rng.randint(0, 30) for _ in range(total - 1)] + [30])
        for _ in range(rng.randint(1, 3))
    ]  # fmt: skip
    sizes = sizes_on([rows_of(*rank) for rank in ranks], tokens)
    assert sum(sizes) == total
    for prompts, completions in ranks:
        for span in torch.arange(total).split(sizes):
            packed = sum(length for _, length in {prompts[row] for row in span}) + sum(completions[row] for row in span)
            assert packed <= tokens


def test_the_largest_pass_comes_first():
    rows = Rows.padding([[1] * 30] * 2 + [[2] * 5] * 3, [[3] * 4] * 2 + [[3] * 20] * 3)
    passes = [slice(0, 2), slice(2, 3), slice(3, 5)]  # of 38, 25 and 45 tokens, with each prompt once
    assert largest_first(passes, rows) == [passes[2], passes[0], passes[1]]
