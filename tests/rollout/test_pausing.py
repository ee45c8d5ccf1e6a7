"""Pausing a call and going on with it after a sync, through all three decoders."""

import copy

import pytest
import torch

from rollout import Constraint, Prompt, RolloutConfig, Sampling
from rollout.managed import ManagedSampler
from rollout.memory.needs import TrainingNeeds
from tests.helpers.families import family_model
from tests.helpers.models import gaps, policy_logprobs, random_prompt, randomise, tiny_model, tiny_tokenizer
from tests.helpers.resident import decoder_of, resident_sampler

pytestmark = pytest.mark.cpu
PROMPT = random_prompt(300)  # over two of the engine's blocks, and four of the resident decoder's pages


class Managed(ManagedSampler):
    def __init__(self, *args):
        super().__init__(*args, self.needs)

    def needs(self):
        return TrainingNeeds()


@pytest.fixture(scope="module", params=["resident", "engine", "transformers"])
def shared(request):
    model = tiny_model()
    with pytest.MonkeyPatch.context() as monkeypatch:
        if request.param == "resident":
            opened = resident_sampler(model, tiny_tokenizer(), monkeypatch, Managed)
        else:
            opened = Managed(model, tiny_tokenizer(), RolloutConfig(decoder=request.param, max_model_len=512))
        with opened as sampler:
            yield model, sampler, request.param


def prepare(sampler, rows, stream=0, **settings):
    sampler.default_sampling = Sampling(**{"max_tokens": 70, "ignore_eos": True} | settings)
    return sampler.prepare(rows, stream)


def rollout(sampler, *calls, tokens=None):
    """Under a new sync, until the calls end, or else for as long as another row takes to draw some tokens."""
    sampler.next_version()
    with sampler.rollout(True, lambda *_: None), sampler.running(calls) as decode:
        if tokens:
            sampler.generate([Prompt([5], max_tokens=tokens)], Sampling(**vars(calls[0].sampling)))
        else:
            decode(1000)
    assert sampler._core.batch.is_idle


@pytest.mark.parametrize("settings", [{}, {"top_p": 0.9, "temperature": 0.8}, {"top_k": 5}])
def test_a_call_that_is_paused_again_and_again_draws_as_if_it_were_not(shared, settings):
    model, sampler, decoder = shared
    rows = [Prompt(PROMPT)] * 2 + [Prompt(PROMPT[:9], max_tokens=limit) for limit in (1, 40)]
    call, pauses = prepare(sampler, rows, **settings), 0
    while not call.job.is_done:
        before = {row: progress.token_ids for row, progress in call.job.paused.items()}
        rollout(sampler, call, tokens=14)
        drawn = call.job.paused | call.job.samples
        assert all(drawn[row].token_ids[: len(tokens)] == tokens for row, tokens in before.items())
        pauses += 1
    completions = call.completions()
    assert pauses > 2
    assert [len(one.token_ids) for one in completions] == [70, 70, 1, 40]
    assert all(len(one.support) == len(one.token_ids) for one in completions if settings)
    assert gaps(model, completions, settings.get("temperature", 1)).max() < 1e-3
    if decoder != "engine":  # whose noise does not follow from a token's position
        rollout(sampler, unbroken := prepare(sampler, rows, **settings))
        assert [one.token_ids for one in unbroken.completions()] == [one.token_ids for one in completions]


def test_a_row_does_not_repeat_its_noise_after_a_pause(shared):
    """Between two tokens of equal chance, the noise alone decides."""
    model, sampler, _ = shared
    weights = copy.deepcopy(model.state_dict())
    model.model.norm.weight.data.zero_()
    call = prepare(sampler, [Prompt([5])], logit_bias={7: 100, 8: 100})
    rollout(sampler, call, tokens=24)
    first = call.job.paused[0].token_ids
    rollout(sampler, call)
    model.load_state_dict(weights)
    assert call.completions()[0].token_ids[len(first) :][:20] != first[:20]


@pytest.mark.parametrize("loses_cache", [False, True])
def test_paused_rows_keep_their_cache_while_it_lasts_and_new_rows_never_read_it(shared, loses_cache):
    model, sampler, decoder = shared
    old, call = copy.deepcopy(model), prepare(sampler, [Prompt(PROMPT)] * 2)
    rollout(sampler, call, tokens=10)
    drawn, call.job.prefill_tokens = len(call.job.paused[0].token_ids), 0
    randomise(model, 1 + loses_cache)
    if loses_cache and decoder != "transformers":  # as in a sleep
        decoder_of(sampler).reset() if decoder == "resident" else sampler._core.backend._engine.reset_caches()
    rollout(sampler, call, new := prepare(sampler, [Prompt(PROMPT), Prompt(PROMPT[:200])], stream=1))

    assert gaps(model, new.completions()).max() < 1e-3
    carried = call.completions()[0]
    under_old, under_new = (policy_logprobs(one, PROMPT, carried.token_ids) for one in (old, model))
    torch.testing.assert_close(torch.tensor(carried.logprobs[:drawn]), under_old[:drawn], atol=1e-3, rtol=0)
    recomputes = loses_cache or decoder == "transformers"
    assert ((torch.tensor(carried.logprobs) - under_new)[drawn:].abs().max() < 1e-3) == recomputes
    assert (call.job.prefill_tokens >= len(PROMPT)) == recomputes


@pytest.mark.parametrize("has_paused_rows", [False, True], ids=["cleared", "salted"])
def test_a_kept_state_ends_with_its_weights(has_paused_rows, monkeypatch):
    model, sampling = family_model("qwen3_5_text"), Sampling(max_tokens=2, ignore_eos=True)
    with resident_sampler(model, tiny_tokenizer(), monkeypatch, Managed) as sampler:
        sampler._core.backend.has_paused_rows, chat, prefilled = has_paused_rows, PROMPT[:9], []
        for seed in (1, 2):
            randomise(model, seed)
            with sampler.rollout(True, lambda *_: None):
                for _ in range(2):
                    (completion,) = sampler.generate([chat], sampling)
                    assert gaps(model, [completion]).max() < 1e-3
                    chat = chat + completion.token_ids
                    prefilled.append(sampler.stats.prefill_tokens)
    assert prefilled == [9, 1, 13, 1]


def test_a_stop_string_that_a_pause_cuts_in_two_still_ends_the_row(shared):
    _, sampler, _ = shared
    letter = tiny_tokenizer().convert_tokens_to_ids("a")
    call = prepare(sampler, [Prompt([5])], logit_bias={letter: 100}, stop=["a" * 45], top_logprobs=1)
    rollout(sampler, call, tokens=10)
    assert 0 < len(call.job.paused[0].token_ids) < 45
    rollout(sampler, call)
    (completion,) = call.completions()
    assert (completion.token_ids, len(completion.logprobs), completion.finish_reason) == ([letter] * 45, 45, "stop")
    assert (completion.stop_string, list(map(list, completion.top_logprobs))) == ("a" * 45, [[letter]] * 45)


def test_a_constraint_holds_across_a_pause_or_is_refused(shared):
    model, sampler, decoder = shared
    schema = {"type": "string", "minLength": 40, "maxLength": 45}
    rows = [Prompt([5], constraint=rule) for rule in (Constraint(regex="[a-c]{30}[0-9]{20}"), Constraint(json=schema))]
    if decoder == "engine":
        with pytest.raises(ValueError, match="`max_staleness` cannot be honoured with a constraint"):
            prepare(sampler, rows, ignore_eos=False)
        return
    call = prepare(sampler, rows, ignore_eos=False, max_tokens=300)
    rollout(sampler, call, tokens=10)
    assert len(call.job.paused) == 2
    rollout(sampler, call)
    rollout(sampler, unbroken := prepare(sampler, rows, ignore_eos=False, max_tokens=300))
    assert [one.text for one in call.completions()] == [one.text for one in unbroken.completions()]
    assert [one.finish_reason for one in call.completions()] == ["stop"] * 2
    assert gaps(model, call.completions()).max() < 1e-3
