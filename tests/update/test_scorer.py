"""`PackedScorer` gives a loop of one's own the logprobs and gradients of one plain forward pass for each row."""

from dataclasses import replace

import pytest
import torch
from accelerate import Accelerator
from accelerate.state import AcceleratorState

from rollout import Completion, RolloutConfig, RolloutSampler, Sampling
from rollout.model.families import PACKED
from tests.helpers.customising import steering_hook
from tests.helpers.families import family_model
from tests.helpers.models import tiny_model, tiny_tokenizer
from tests.helpers.parity import watch_passes, with_lora, worst_error
from tests.helpers.scoring import assert_scores_as_plain, plain_gradients, ragged, scorer_gradients
from trainers import PackedScorer


@pytest.mark.parametrize("family", PACKED)
def test_each_packed_family_gets_its_own_logprobs_and_gradients(family):
    scorer = assert_scores_as_plain(family_model(family).train(), ragged())
    assert scorer.why_not_packed is None


@pytest.mark.parametrize("temperature", [1.0, 0.6])
@pytest.mark.parametrize("model", [tiny_model, lambda: with_lora(tiny_model())], ids=["full", "lora"])
def test_each_prompt_runs_once_wherever_its_rows_stand(model, temperature):
    model, completions, passes = model().train(), ragged(), []
    assert_scores_as_plain(model, completions, temperature=temperature)
    watch_passes(model, passes, [])
    list(PackedScorer(model).passes(completions))
    prompts = {tuple(one.prompt_token_ids) for one in completions}
    needed = sum(map(len, prompts)) + sum(len(one.token_ids) for one in completions)
    assert [rows for rows, _ in passes] == [1]
    assert passes[0][1] <= needed


@pytest.mark.parametrize("is_packed", [True, False])
def test_a_token_is_scored_among_those_that_it_was_drawn_from(is_packed):
    model = tiny_model()
    if not is_packed:
        steering_hook(model, None)
    with RolloutSampler(model, tiny_tokenizer(), RolloutConfig(decoder="transformers")) as sampler:
        completions = sampler.generate(["ab", "cde"], Sampling(max_tokens=6, top_p=0.7, temperature=0.8), n=3)
        completions += sampler.generate(["f"], Sampling(max_tokens=4, temperature=0.8))
    scorer = assert_scores_as_plain(model, completions, temperature=0.8)
    for scored in scorer.passes(completions, 0.8):
        drawn = [logprob for row in scored.rows for logprob in completions[row].logprobs]
        assert scored.logprobs[scored.mask].tolist() == pytest.approx(drawn, abs=1e-4)


def test_a_tools_tokens_are_attended_to_but_get_no_gradient():
    completions = ragged()
    masks = [[at % 3 != 1 for at in range(len(one.token_ids))] for one in completions[:-1]] + [None]
    assert_scores_as_plain(tiny_model(), completions, tool_masks=masks)


def test_a_teacher_is_scored_without_a_graph():
    with torch.no_grad():
        (scored,) = PackedScorer(model := tiny_model()).passes(completions := ragged())
    (trained,) = PackedScorer(model).passes(completions)
    assert not scored.logprobs.requires_grad
    torch.testing.assert_close(scored.logprobs, trained.logprobs.detach())


@pytest.mark.parametrize("why", ["family", "hook", "hook on the output layer", "later hook"])
def test_a_model_that_cannot_be_packed_gets_plain_passes_and_one_warning(caplog, why):
    model = family_model("gemma2") if why == "family" else tiny_model()
    scorer = PackedScorer(model)
    if why == "later hook":
        assert_scores_as_plain(model, ragged(), scorer)
    if why == "hook on the output layer":
        model.lm_head.register_forward_hook(lambda _, __, logits: logits / 2)
    elif why != "family":
        steering_hook(model, None)
    for _ in range(2):
        assert_scores_as_plain(model, ragged(), scorer)
    assert caplog.text.count(f"The passes are not packed, which is slower: {scorer.why_not_packed}.") == 1


@pytest.mark.parametrize("is_packed", [True, False])
def test_a_small_budget_makes_more_passes_with_the_same_sum(is_packed):
    model = tiny_model().train()
    if not is_packed:
        steering_hook(model, None)
    scorer = PackedScorer(model, memory_budget="1MiB")
    assert_scores_as_plain(model, ragged(), scorer)
    assert len(list(scorer.passes(ragged()))) > 3


@pytest.mark.parametrize("how", ["argument", "context", "accelerate"])
def test_mixed_precision_rounds_no_more_than_the_models_own_pass(how):
    model, completions = tiny_model().train(), ragged()
    exact = plain_gradients(model, completions)[0]
    with torch.autocast("cpu", torch.bfloat16):
        rounding = worst_error([plain_gradients(model, completions)[0]], [exact])
    AcceleratorState._reset_state(True)
    try:
        model = Accelerator(cpu=True, mixed_precision="bf16").prepare(model) if how == "accelerate" else model
        scorer = PackedScorer(model, autocast=torch.bfloat16 if how == "argument" else None)
        with torch.autocast("cpu", torch.bfloat16, enabled=how == "context"):
            found = scorer_gradients(model, scorer, completions)[0]
    finally:
        AcceleratorState._reset_state(True)
    assert scorer.why_not_packed is None
    assert rounding / 10 < worst_error([found], [exact]) < 1.5 * rounding


def test_passes_that_are_taken_outside_their_block_are_refused():
    with torch.no_grad():
        passes = PackedScorer(tiny_model()).passes(ragged())
    with pytest.raises(RuntimeError, match="runs only when it is taken"):
        next(passes)


def test_no_completions_make_no_pass():
    assert list(PackedScorer(tiny_model()).passes([])) == []


ROW = Completion([5, 6], [7, 8], [0.0, 0.0], "length")


@pytest.mark.parametrize(
    ("completions", "options", "message"),
    [
        (["text"], {}, "Row 0 must be a `Completion`, not str"),
        ([ROW, replace(ROW, token_ids=[])], {}, "Row 1 needs at least one token"),
        ([replace(ROW, token_ids=[7, 999])], {}, "outside the model's vocabulary of 260"),
        ([replace(ROW, support=[[7]])], {}, "has 2 tokens, but its support has 1"),
        ([replace(ROW, support=[None, [7]])], {}, "Token 1 of row 0 is not in its support"),
        ([ROW], {"tool_masks": torch.ones(1, 3)}, "has 2 tokens, but its tool mask has 3"),
        ([ROW], {"tool_masks": []}, "1 completions, but 0 `tool_masks`"),
        ([ROW], {"tool_masks": [[1]]}, "has 2 tokens, but its tool mask has 1"),
        ([ROW], {"temperature": 0}, "`temperature` must be above 0"),
    ],
)
def test_bad_input_is_refused_at_the_call(completions, options, message):
    with pytest.raises(ValueError, match=message):
        PackedScorer(tiny_model()).passes(completions, **options)
