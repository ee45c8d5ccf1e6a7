"""Drafts change nothing that is drawn. The loop runs its plain operations here, in float32."""

import json
import random
from array import array
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from benchmarks.common.replay import replaying
from benchmarks.experiments import acceptance
from rollout import RolloutConfig, RolloutError, RolloutSampler, Sampling
from rollout.backends.resident.ops import plain
from rollout.backends.resident.speculation.depth import Speculation, StepCost
from rollout.batching.calls import Call
from rollout.batching.groups import Group, Job, Member, group_rows
from rollout.prompts import EncodedRow
from tests.helpers.families import family_model
from tests.helpers.models import policy_logprobs, random_prompt, tiny_model, tiny_tokenizer
from tests.helpers.resident import assert_same, decode, resident_decoder
from trainers import GRPOConfig
from trainers.generation.open_groups import OpenGroup
from trainers.setup.settings import translate

A, B, C, RARE = tiny_tokenizer().convert_tokens_to_ids(list("abcz"))
REPETITIVE = {A: 14.0, B: 12.0, C: 11.0, RARE: 9.0}  # so that many drafts are right, and many are not
WIDE = SimpleNamespace(**vars(plain) | {"tiling": lambda *args: plain.tiling(*args)._replace(shared_rows=9)})
SETTINGS = [
    {},
    {"temperature": 0},
    {"temperature": 0.6, "top_k": 3},
    {"top_p": 0.9, "stop_token_ids": [RARE]},
    {"min_p": 0.02, "stop": ["cc", "abab"]},
    {"stop_token_ids": [C, RARE], "stop": ["bb"]},
]


def job_of(decoder, prompts, sampling, limits):
    requests = [EncodedRow(array("i", prompt), limit) for prompt, limit in zip(prompts, limits, strict=True)]
    return decoder.decode(group_rows(requests, 0, False)[0], sampling)


def accepted_in(job):
    return sum(sample.accepted_drafts for sample in job.samples.values())


@pytest.mark.parametrize("seed", range(len(SETTINGS) + 2))
def test_drafts_leave_the_draws_of_a_seed_as_they_are(seed):
    rng = random.Random(seed)
    model = family_model(["llama", "qwen3", "gemma3_text", "gemma4_text"][seed % 4])
    distinct = [random_prompt(9) + random_prompt(rng.randint(1, 9), at) for at in range(rng.randint(1, 3))]
    prompts = rng.choices(distinct, k=rng.randint(3, 7))
    limits = [50, 37] + [rng.choice([1, 2, 9, 30]) for _ in prompts[2:]]
    sampling = Sampling(logit_bias=REPETITIVE, top_logprobs=seed % 3, **SETTINGS[seed % len(SETTINGS)])
    options = {"ops": rng.choice([plain, WIDE]), "max_rows": rng.choice([2, 16]), "pages": rng.choice([24, 400])}
    expected, drafted = (
        job_of(resident_decoder(model, speculation=setting, **options), prompts, sampling, limits)
        for setting in (False, rng.choice([True, "auto"]))
    )
    assert_same(*([job.samples[row] for row in range(len(prompts))] for job in (drafted, expected)))
    assert accepted_in(drafted) > accepted_in(expected) == 0


def test_a_call_leaves_no_rejected_draft_in_the_cache_for_the_next_turn():
    model, prompts, found = tiny_model(), [random_prompt(10)] * 3, []
    sampling = Sampling(max_tokens=23, logit_bias=REPETITIVE)
    for decoder in (resident_decoder(model, ops=WIDE, speculation=setting) for setting in (True, False)):
        first, _ = decode(decoder, prompts, sampling)
        turns = [prompt + one.token_ids + [9] for prompt, one in zip(prompts, first, strict=True)]
        second, prefilled = decode(decoder, turns, sampling)
        assert prefilled == 3 * 2
        found.append(second)
    assert_same(*found)


def test_a_loop_is_drafted_many_tokens_at_a_time():
    decoder = resident_decoder(tiny_model(), ops=WIDE)
    job = job_of(decoder, [[A] * 12], Sampling(logit_bias={A: 100}), [200])
    assert job.samples[0].token_ids == [A] * 200
    assert 200 / (200 - accepted_in(job)) > 4


def test_drafts_past_a_stop_string_are_not_counted():
    decoder = resident_decoder(tiny_model(), ops=WIDE, speculation=True)
    job = job_of(decoder, [[A] * 12], Sampling(logit_bias={A: 100}, stop=["aaa"]), [200])
    assert (job.samples[0].token_ids, accepted_in(job)) == ([A] * 3, 1)


def test_greedy_copies_count_the_drafts_of_their_tokens():
    requests, sampling = [EncodedRow(array("i", [A] * 12), 20)] * 3, Sampling(temperature=0, logit_bias={A: 100})
    groups, sources = group_rows(requests, 0, True)
    job = resident_decoder(tiny_model(), speculation=True).decode(groups, sampling)
    assert Call(requests, sampling, job, sources, str, {}).stats("", {}).accepted_drafts == 3 * accepted_in(job) > 0


def test_a_row_from_a_checkpoint_keeps_its_count_and_drafts_from_siblings_that_have_ended():
    def open_group():  # with one seed, so that the row that runs first foretells the other
        job = Job([Group(array("i", random_prompt(9)), [Member(0, 100, 1), Member(1, 100, 1)])], Sampling())
        return OpenGroup(0, [], Call([], job.sampling, job, [0, 1], str, {}), 0, 0)

    saved, resumed, decoder = open_group(), open_group(), resident_decoder(tiny_model(), 1, ops=WIDE, speculation=True)
    decoder.add(job := saved.call.job)
    while not job.finished:
        decoder.step()
    decoder._steps = 8  # a quiet batch's burst would take the second row to its end
    decoder.step()
    decoder.pause(job)
    assert resumed.restore(saved.state(), b"")
    assert resumed.drawn()[1].accepted_drafts == (before := job.paused[1].accepted_drafts) > 0
    decoder.add(job := resumed.call.job)
    while not job.is_done:
        decoder.step()
    assert job.samples[1].token_ids == job.samples[0].token_ids
    assert job.samples[1].accepted_drafts > max(70, before + 20)


def test_nan_names_its_place_and_comes_only_from_a_token_that_was_drawn():
    model = tiny_model(tie_word_embeddings=False)
    with torch.no_grad():
        model.model.embed_tokens.weight[0] = torch.nan  # what stands in for a draft where nothing matches
    decoder = resident_decoder(model, speculation=True)
    samples, _ = decode(decoder, [random_prompt(5)] * 2, Sampling(max_tokens=9, logit_bias={0: -100}))
    assert [len(one.token_ids) for one in samples] == [9, 9]
    with pytest.raises(RolloutError, match=r"row 0 .* position 1"):
        decode(decoder, [random_prompt(5)], Sampling(max_tokens=9, logit_bias={0: 100}))


@pytest.mark.parametrize(("family", "settings"), [("llama", {"repetition_penalty": 1.1}), ("qwen3_5_text", {})])
def test_what_cannot_take_a_draft_back_goes_without(family, settings):
    decoder = resident_decoder(family_model(family))
    job = job_of(decoder, [[A] * 12], Sampling(logit_bias={A: 100}, **settings), [20])
    assert (job.samples[0].token_ids, accepted_in(job)) == ([A] * 20, 0)


def test_the_recorded_hits_are_those_of_this_drafter():
    prompt, answers = json.loads(acceptance.ANSWERS.read_text())[0].values()
    recorded = json.loads(acceptance.HITS.read_text())[: len(answers)]
    found = acceptance.hits_of(prompt, [answer[:48] for answer in answers])
    assert [one[:32] for one in found] == [one[:32] for one in recorded]
    assert acceptance.tokens_per_step(["0300700000"], 3) == 10 / 7


@pytest.mark.parametrize(("hits", "accepted"), [("1", 20), ("0", 0)])
def test_replayed_hits_are_accepted_with_the_policys_logprobs(hits, accepted):
    model, prompt = tiny_model(), random_prompt(9)
    decoder = replaying(resident_decoder(model, ops=WIDE, speculation=True), [hits])
    job = job_of(decoder, [prompt], Sampling(), [40])
    assert accepted_in(job) == accepted
    expected = policy_logprobs(model, prompt, job.samples[0].token_ids).tolist()
    assert job.samples[0].logprobs == pytest.approx(expected, abs=1e-3)


COST_AT_7B = StepCost(28, 14 * 10**9, 57344)


def widths_chosen(rows, rate, bursts=40, cost=COST_AT_7B):
    """The width of each step, when each draft is right with the chance `rate`."""
    rng, speculation, widths = np.random.default_rng(0), Speculation("auto", cost, 9), []
    batch = [SimpleNamespace(tokens=range(2000), matcher=None, job=SimpleNamespace(sampling=Sampling()))] * rows
    for _ in range(bursts):
        steps = speculation.choose(batch, np.full(rows, 200), min(64, max(16, rows)))
        right = rng.random((rows, steps, speculation.width)) < rate
        right[..., 0] = True
        speculation.observe(right.cumprod(2) > 0)
        widths += [speculation.width] * steps
    return np.array(widths)


def test_fewer_rows_and_better_drafts_bring_longer_drafts():
    usual = [np.median(widths_chosen(rows, 0.45)) for rows in (4, 16, 64, 128, 129)]
    assert usual == sorted(usual, reverse=True)
    assert (usual[0] >= 4, usual[-2:]) == (True, [2, 1])
    assert np.median(widths_chosen(32, 0.9)) > np.median(widths_chosen(32, 0.3)) > 1


def test_a_tiny_model_drafts_only_if_many_drafts_are_right_as_drafting_doubles_its_step():
    tiny = StepCost(4, 8 * 10**6, 2048)
    assert [np.median(widths_chosen(8, rate, cost=tiny)) for rate in (0.4, 0.8)] == [1, 8]


@pytest.mark.parametrize("rows", [8, 32, 128])
def test_drafts_that_are_never_right_are_tried_again_but_seldom(rows):
    assert 0 < (widths_chosen(rows, 0, bursts=200)[-1500:] > 1).mean() < 0.04


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: RolloutConfig(speculation="on"), "`speculation` must be"),
        (lambda: GRPOConfig(speculation="on", use_cpu=True), "`speculation` must be"),
        (lambda: GRPOConfig(speculation=True, decoder="engine", use_cpu=True), "needs the resident decoder"),
        (lambda: GRPOConfig(speculation=True, use_vllm=False, use_cpu=True), "needs the resident decoder"),
        (lambda: GRPOConfig(speculation=False, vllm_mode="server", use_cpu=True), "`speculation` cannot be honoured"),
    ],
)
def test_a_setting_that_cannot_be_honoured_is_refused_by_name(make, message):
    with pytest.raises(ValueError, match=message):
        make()


@pytest.mark.cpu
@pytest.mark.parametrize(("family", "reason"), [("llama", "NVIDIA GPU"), ("qwen3_5_text", "recurrent state")])
def test_insisting_is_refused_where_nothing_can_draft(family, reason):
    with pytest.raises(ValueError, match=f"`speculation=True` cannot be honoured: .*{reason}"):
        RolloutSampler(family_model(family), tiny_tokenizer(), RolloutConfig(speculation=True))


def test_a_trainers_setting_reaches_the_sampler_as_a_flag_too():
    given = ["auto", False, "false", "True"]
    found = [translate(GRPOConfig(speculation=value, use_cpu=True)).config.speculation for value in given]
    assert found == ["auto", False, False, True]
