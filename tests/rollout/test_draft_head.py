"""The draft head changes nothing that is drawn, and nothing of the policy. The loop runs its plain operations here."""

import copy
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from datasets import Dataset

from benchmarks.experiments.draft_head import replay
from benchmarks.experiments.draft_head.sampling import sample_groups
from rollout import RolloutConfig, RolloutSampler, Sampling
from rollout.backends.resident.ops import kernels, plain
from rollout.backends.resident.speculation.depth import Speculation, StepCost
from rollout.backends.resident.speculation.drafter import NgramDrafter
from rollout.backends.resident.speculation.head import learner as learning
from rollout.backends.resident.speculation.head.drafter import HeadDrafter
from rollout.backends.resident.speculation.head.learner import Learner
from rollout.backends.resident.speculation.head.network import Network, Parameters
from rollout.backends.resident.speculation.head.pace import Pace
from rollout.backends.resident.speculation.head.plain import KINDS, LENGTHS, STRETCHES
from rollout.backends.resident.speculation.head.vocabulary import Tables, fill, new_vocabulary
from rollout.backends.resident.speculation.text import GroupText
from rollout.draw import draw
from tests.helpers.families import family_model
from tests.helpers.models import DEVICE, random_prompt, tiny_model, tiny_tokenizer
from tests.helpers.resident import allow_resident, assert_same, decode, decoder_of, resident_decoder
from trainers import GRPOConfig, GRPOTrainer

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning", "ignore::DeprecationWarning")  # the interpreter's
WIDE = SimpleNamespace(**vars(plain) | {"tiling": lambda *args: plain.tiling(*args)._replace(shared_rows=9)})
FEW_WORDS = dict.fromkeys(range(5, 11), 12.0)


@pytest.fixture(autouse=True)
def _short_lessons(monkeypatch):
    """The oldest examples are soon overwritten, too."""
    for name, value in {"_KEPT": 200, "_LESSON": 64, "_FIRST_BATCH": 32, "_LAST_BATCH": 64}.items():
        monkeypatch.setattr(learning, name, value)


def accepted_in(samples):
    return sum(one.accepted_drafts for one in samples)


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("llama", {"temperature": 0.7, "top_p": 0.9, "stop": ["''"]}),
        ("gemma3_text", {"temperature": 0}),
        ("granite", {"top_logprobs": 2}),
    ],
)
def test_the_head_leaves_the_draws_of_a_seed_as_they_are(family, settings):
    model, sampling = family_model(family), Sampling(logit_bias=FEW_WORDS, **settings)
    prompts, limits = [random_prompt(9)] * 3 + [random_prompt(4, 1)] * 2, [70, 1, 50, 70, 9]
    expected, _ = decode(resident_decoder(model, speculation=False), prompts, sampling, limits)
    decoder = resident_decoder(model, ops=WIDE, max_rows=4, draft_head=True)
    with torch.inference_mode():
        found, _ = decode(decoder, prompts, sampling, limits)
    assert_same(found, expected)
    assert decoder._speculation.drafts.drafter == "head"
    assert accepted_in(found) > 0


def test_a_rows_examples_are_the_policys_states_and_the_matches_that_were_known_then():
    model, prompt = tiny_model(), random_prompt(6)
    decoder = resident_decoder(model, ops=WIDE, speculation=True, draft_head="auto")
    (sample,), _ = decode(decoder, [prompt], Sampling(logit_bias=FEW_WORDS), [60])
    count, kept, ids = decoder._learner.tokens, decoder._learner._kept, prompt + sample.token_ids
    assert count >= 16
    states = model.model(torch.tensor([ids])).last_hidden_state[0, 5 : 5 + count]
    torch.testing.assert_close(kept.states[:count].float(), states, rtol=0.01, atol=1e-3)
    assert (kept.tokens[:count].tolist(), kept.drawn[:count].tolist()) == (ids[5:][:count], ids[6:][:count])
    for at in range(count):
        own = ids[5 : 6 + at]

        def length(place, own=own):
            pairs = list(zip(own[place::-1], own[::-1], strict=False))[:8]
            return next((same for same, (first, second) in enumerate(pairs) if first != second), len(pairs))

        longest, place = max(((length(place), place) for place in range(at)), default=(0, 0))
        assert kept.matches[at, 1] == (own[place + 1] * LENGTHS + longest if longest else 0)


def test_it_learns_to_beat_ngrams_on_other_prompts():
    model = tiny_model(vocab_size=40).requires_grad_(False)
    prompts = [random_prompt(4, at, vocab=40) for at in range(14)]
    groups = sample_groups(model, prompts, torch.arange(56).view(14, 4), 40)
    tables, text = Tables(model.get_input_embeddings().weight, model.lm_head.weight), GroupText(model.device)
    head = HeadDrafter(plain, text, Learner(tables), tables, 4)
    replay.teach(head, groups[2:])
    tokens = sum(group.sampled for group in groups[:2])
    by_ngrams, by_head = (
        tokens / sum(replay.count_steps(replay.hits_of(drafter, group, 3)) for group in groups[:2])
        for drafter in (NgramDrafter(plain, text), head)
    )
    assert by_head > 1.3 * by_ngrams >= 1.3


def test_a_trainer_ends_with_the_same_weights_and_random_state(monkeypatch, tmp_path):
    allow_resident(monkeypatch)
    start, found = tiny_model(), {}
    for setting in (False, True):
        args = GRPOConfig(
            str(tmp_path), draft_head=setting, max_steps=2, num_generations=4, per_device_train_batch_size=4,
            max_completion_length=40, generation_kwargs={"ignore_eos": True}, learning_rate=1e-3, optim="sgd",
            use_vllm=True, use_cpu=DEVICE.type == "cpu", bf16=False, save_strategy="no", report_to="none",
            engine_kwargs={"kv_cache_memory_bytes": 1 << 22}, vllm_max_model_length=128,
        )  # fmt: skip
        trainer = GRPOTrainer(
            copy.deepcopy(start), lambda completion_ids, **_: [float(ids[-1] % 7) for ids in completion_ids], args,
            train_dataset=Dataset.from_dict({"prompt": ["ab", "cd"]}), processing_class=tiny_tokenizer(),
        )  # fmt: skip
        with trainer.sampler as sampler:
            trainer.train()
            assert (decoder_of(sampler)._speculation.drafts.drafter == "head") == setting
            found[setting] = trainer.model.state_dict(), torch.get_rng_state(), sampler.plan.demand.training.lasting
    torch.testing.assert_close(found[True][:2], found[False][:2], rtol=0, atol=1e-6)
    assert not found[True][0]["lm_head.weight"].equal(start.lm_head.weight)
    assert found[True][2] > found[False][2]


def test_the_decoder_takes_the_drafter_that_is_right_more_often_and_tries_the_other_seldom():
    rows = [SimpleNamespace(tokens=range(2000), matcher=None, job=SimpleNamespace(sampling=Sampling()))] * 8
    for rates, best in (
        ({"head": 0.6, "ngrams": 0.3}, "head"),
        ({"head": 0, "ngrams": 0.4}, "ngrams"),
        ({"head": 0, "ngrams": 0}, None),
    ):
        rng, speculation, used = np.random.default_rng(0), Speculation("auto", StepCost(28, 14 * 10**9, 57344), 9), []
        speculation.offer_head(10**8, insists=False)
        for _ in range(100):
            steps = speculation.choose(rows, np.full(8, 200), 64)
            right = rng.random((8, steps, speculation.drafts.width)) < rates.get(speculation.drafts.drafter, 0)
            right[..., 0] = True
            speculation.observe(right.cumprod(2) > 0)
            used += [speculation.drafts.drafter] * steps
        assert 0.92 < used[-2000:].count(best) / 2000 < 1


def test_teaching_takes_more_time_only_while_the_drafts_get_better():
    def shares(rate_after):
        pace, taught, found = Pace(10**7), 0, []
        for _ in range(30_000):
            pace.observe(np.stack([np.ones(1000, bool), np.arange(1000) < 1000 * rate_after(taught)], 1))
            taught += 1000 * pace.affords(1000, 4, 512, 0.1)
            found.append(pace.share)
        return max(found), found[-1]

    assert shares(lambda taught: 0) == shares(lambda taught: 0.06) == (0.005, 0.005)  # as with random weights
    most, last = shares(lambda taught: min(0.6, 0.3 + taught / 10**6))
    assert 0.04 < most < 0.05
    assert last <= most / 2


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: RolloutConfig(draft_head="on"), "`draft_head` must be"),
        (lambda: RolloutConfig(draft_head=True, speculation=False), "turns all drafts off"),
        (lambda: GRPOConfig(draft_head=True, decoder="engine", use_cpu=True), "`draft_head=True` needs the resident"),
        (lambda: GRPOConfig(draft_head="auto", vllm_mode="server", use_cpu=True), "`draft_head` cannot be honoured"),
        (
            lambda: RolloutSampler(family_model("qwen3_5_text"), tiny_tokenizer(), RolloutConfig(draft_head=True)),
            "`draft_head=True` cannot be honoured: a recurrent state",
        ),
    ],
)
def test_a_setting_that_cannot_be_honoured_is_refused_by_name(make, message):
    with pytest.raises(ValueError, match=message):
        make()


# The kernels, against their plain twins.


def random_matches(rows, vocab):
    return (torch.randint(vocab, (rows, STRETCHES)) * LENGTHS + torch.randint(9, (rows, STRETCHES))).int().to(DEVICE)


def test_matching():
    torch.manual_seed(0)
    text = torch.randint(-1, 4, (3000,), dtype=torch.int32)
    text[:8], text[-1] = -1, -1
    starts = torch.randint(8, 2900, (3, STRETCHES, 1))
    stretches = torch.cat([starts, starts + torch.randint(-9, 99, starts.shape)], 2).int()
    stretches[0, 0], stretches[0, 1] = torch.tensor([8, 2999]), 0
    contexts = torch.stack([text[2500:2511].clamp(min=0), text[40:51].clamp(min=0), torch.full((11,), -1)]).int()
    inputs = text.to(DEVICE), stretches.to(DEVICE), contexts.to(DEVICE)[:, 1:9]
    found = kernels.match_stretches(*inputs)
    assert found.equal(plain.match_stretches(*inputs))
    assert (found[:2].count_nonzero() > 16, found[2].count_nonzero()) == (True, 0)


@pytest.mark.parametrize("ops", [kernels, plain])
def test_the_network_drafts_as_it_is_trained(ops):
    torch.manual_seed(0)
    dtype = learning.DTYPE if DEVICE.type == "cuda" else torch.float16  # the interpreter has no bfloat16
    parameters = Parameters(*(torch.randn_like(part) / 8 for part in Parameters.new(64, DEVICE)))
    network = Network(*(part.to(dtype) for part in parameters.network()))
    clues, words = torch.randn(5, 192 + KINDS).to(DEVICE, dtype), (torch.randn(40, 64) / 8).to(DEVICE, dtype)
    for depth, residual in enumerate(network.residuals(3, 5)):
        states, trust = network(clues, depth)
        found = network.fused(ops, clues, residual, network.with_logits(words))
        expected = states, trust, states @ words.T
        torch.testing.assert_close(found, expected, rtol=0.03, atol=0.05)


def test_clues():
    torch.manual_seed(0)
    tokens = torch.tensor([[3, 0], [-1, 0], [49, 0]], dtype=torch.int32, device=DEVICE)[:, 0]
    inputs = torch.randn(50, 300).to(DEVICE).half(), torch.full((1,), 3.0, device=DEVICE), tokens, random_matches(3, 50)
    states = torch.randn(3, 308).to(DEVICE).half()[:, :300]
    found, expected = (ops.clues(states, *inputs) for ops in (kernels, plain))
    torch.testing.assert_close(found, expected, rtol=2e-3, atol=2e-3)


def test_a_guess_is_the_real_draw_where_the_head_knows_the_scores():
    torch.manual_seed(0)
    vocab, rows, ones = 9000, 12, torch.ones(8, device=DEVICE)
    tables = Tables(*torch.randn(2, vocab, 8).to(DEVICE))
    shares = torch.rand(vocab).index_fill_(0, torch.arange(2048, 4096), 0).to(DEVICE)  # one block has no word
    fill(vocabulary := new_vocabulary(tables, 700), tables, shares, 0.1 * ones, ones)
    logits, trust = (2 * torch.randn(rows, 708)).half().to(DEVICE)[:, 8:], torch.full((rows, 3), 4.0).to(DEVICE)[:, 1]
    matches = random_matches(rows, vocab)
    matches[:, 0] = vocabulary.words[:rows] * LENGTHS + 8
    seeds, positions = torch.randint(1 << 62, (rows, 2)).to(DEVICE)[:, 0], torch.arange(rows, device=DEVICE).int()
    whole = torch.full((rows, vocab), -torch.inf, device=DEVICE)
    whole[:, vocabulary.words] = learning.plain.scores_of(logits, trust, matches, vocabulary)
    expected = draw(whole, Sampling(temperature=0.5), seeds, positions + 2, None).tokens
    for ops in (kernels, plain):
        out = torch.zeros(rows, 3, dtype=torch.int32, device=DEVICE)
        ops.guess(logits, trust, matches, vocabulary, 2 * ones[:1], seeds, positions, 2, out[:, 1])
        assert out[:, 1].tolist() == expected.tolist()
        ops.guess(logits * torch.nan, trust, matches, vocabulary, ones[:1], seeds, positions, 2, out[:, 1])
        assert torch.isin(out[:, 1], vocabulary.words).all()
