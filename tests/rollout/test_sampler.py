"""The sampler's contract, through real vLLM and without it. In float32 on the CPU, so the bounds are tight."""

import logging
import pickle
import random

import numpy as np
import pytest
import torch
from scipy.stats import chisquare

from rollout import Prompt, RolloutConfig, RolloutError, RolloutSampler, Sampling
from rollout.draw import draw
from rollout.support import unpack
from tests.helpers.models import (
    BOS,
    END_OF_TURN,
    EOS,
    completion_logits,
    gaps,
    random_prompt,
    randomise,
    tiny_model,
    tiny_tokenizer,
)

pytestmark = pytest.mark.cpu
A, B, C = (random_prompt(length) for length in (5, 150, 9))  # B spans more than one cache block
FREE = Sampling(max_tokens=8, ignore_eos=True)
LONGEST = 200


@pytest.fixture(scope="module", params=["engine", "transformers"])
def shared(request):
    model = tiny_model()
    model.generation_config.eos_token_id = [EOS, END_OF_TURN]
    config = RolloutConfig(decoder=request.param, max_model_len=LONGEST, chat_template_kwargs={"mark": "!"})
    with RolloutSampler(model, tiny_tokenizer(), config) as sampler:
        yield model, sampler, request.param, sampler.state_dict()


@pytest.fixture
def model(shared):
    return shared[0]


@pytest.fixture
def sampler(shared):
    model, sampler, _, start = shared
    randomise(model, 0)
    sampler.sync_weights()
    sampler.load_state_dict(start)
    return sampler


def tokens_of(completions):
    return [tuple(completion.token_ids) for completion in completions]


@pytest.mark.parametrize("rows", [[A, A, A, A], [A, B, C], [A, B, A, C, C, B, A], [A] * 6 + [B] * 2, [B]])
def test_each_row_gets_its_own_completion_in_order(shared, sampler, model, rows):
    completions = sampler.generate(rows, FREE)
    assert [completion.prompt_token_ids for completion in completions] == rows
    assert len(set(tokens_of(completions))) == len(rows)
    assert gaps(model, completions).max() < 1e-3
    stats = sampler.stats
    assert (stats.rows, stats.unique_prompts, stats.decoder) == (len(rows), len(set(map(tuple, rows))), shared[2])
    assert (stats.prompt_tokens, stats.completion_tokens) == (sum(map(len, rows)), 8 * len(rows))


def test_n_gives_adjacent_completions_for_each_row(sampler):
    completions = sampler.generate([A, C, A], FREE, n=2)
    assert [completion.prompt_token_ids for completion in completions] == [A, A, C, C, A, A]
    assert len(set(tokens_of(completions))) == 6


def test_an_empty_batch(sampler):
    assert sampler.generate([]) == []
    assert sampler.stats.rows == 0


def test_each_group_reaches_the_model_once_in_first_seen_order(shared, sampler, model, monkeypatch):
    if shared[2] == "engine":
        llm, requests = sampler._core.backend._engine.llm, []
        real = llm.enqueue
        monkeypatch.setattr(llm, "enqueue", lambda *args, **kwargs: requests.append(args) or real(*args, **kwargs))
        sampler.generate([C, A, C, C, A, B], FREE)
        ((prompts, params),) = requests
        assert [(p["prompt_token_ids"], s.n) for p, s in zip(prompts, params, strict=True)] == [(C, 3), (A, 2), (B, 1)]
    else:
        shapes = []
        with model.model.embed_tokens.register_forward_hook(lambda _, args, __: shapes.append(tuple(args[0].shape))):
            sampler.generate([C, A, C, C, A, B], FREE)
        assert shapes == [(3, len(B))] + [(6, 1)] * 7


def test_samples_that_end_at_different_times_all_come_back(sampler, model):
    completions = sampler.generate([A], Sampling(max_tokens=12, logit_bias={EOS: 4.0}), n=16)
    assert len({len(completion.token_ids) for completion in completions}) > 3
    for completion in completions:
        stopped = completion.token_ids[-1] in (EOS, END_OF_TURN)
        assert completion.finish_reason == ("stop" if stopped else "length")
        assert stopped or len(completion.token_ids) == 12
        assert EOS not in completion.token_ids[:-1]
        assert len(completion.logprobs) == len(completion.token_ids)


def test_greedy_groups_equal_generate(sampler, model):
    completions = sampler.generate([A, B, A, Prompt(A, max_tokens=3)], Sampling(max_tokens=10, temperature=0), n=2)
    for completion, limit in zip(completions, [10] * 6 + [3] * 2, strict=True):
        prompt = torch.tensor([completion.prompt_token_ids])
        expected = model.generate(prompt, do_sample=False, max_new_tokens=limit)[0, prompt.shape[1] :]
        assert completion.token_ids == expected.tolist()
    assert gaps(model, completions).max() < 1e-3
    assert completions[0].token_ids is not completions[1].token_ids


def test_logprobs_follow_the_temperature(sampler, model):
    completions = sampler.generate([A, B], Sampling(max_tokens=8, temperature=0.6), n=3)
    assert gaps(model, completions, temperature=0.6).max() < 1e-3


def test_a_sync_leaves_nothing_of_the_old_weights_in_the_prefix_cache(sampler, model):
    before = sampler.generate([B], FREE, n=2)
    randomise(model, 1)
    sampler.sync_weights()
    assert gaps(model, before).mean() > 0.5
    assert gaps(model, sampler.generate([B], FREE, n=2)).max() < 1e-3


def test_a_seed_repeats_a_run_and_no_two_calls_or_seeds_share_a_stream(sampler):
    start = pickle.loads(pickle.dumps(sampler.state_dict()))
    first, second = (tokens_of(sampler.generate([A], FREE, n=8)) for _ in range(2))
    sampler.load_state_dict(start)
    assert [tokens_of(sampler.generate([A], FREE, n=8)) for _ in range(2)] == [first, second]
    sampler.load_state_dict(start | {"seed": 1})
    assert len({*first, *second, *tokens_of(sampler.generate([A], FREE, n=8))}) == 24


def test_saved_state_of_format_1_opens(sampler):
    sampler.load_state_dict({"format": 1, "seed": 7, "calls": 12})
    sampler.generate([A], FREE)
    assert sampler.state_dict() == {"format": 1, "seed": 7, "calls": 13}
    with pytest.raises(ValueError, match="format 1"):
        sampler.load_state_dict({"format": 2, "seed": 7, "calls": 12})


def test_the_callers_random_state_neither_matters_nor_changes(sampler):
    results, start = [], sampler.state_dict()
    for seed in (1, 2):
        random.seed(seed), np.random.seed(seed), torch.manual_seed(seed)
        expected = random.random(), np.random.rand(), torch.rand(1)
        random.seed(seed), np.random.seed(seed), torch.manual_seed(seed)
        sampler.load_state_dict(start)
        results.append(tokens_of(sampler.generate([A], FREE, n=2)))
        assert (random.random(), np.random.rand(), torch.rand(1)) == expected
    assert results[0] == results[1]


def test_draws_follow_the_policys_distribution(sampler, model):
    completions = sampler.generate([A], Sampling(max_tokens=1, top_k=6, temperature=0.8), n=1000)
    top = (completion_logits(model, A, [0])[0].double() / 0.8).topk(6)
    counts = np.bincount([completion.token_ids[0] for completion in completions], minlength=260)[top.indices]
    assert chisquare(counts, top.values.softmax(0).numpy() * 1000).pvalue > 1e-3


@pytest.mark.parametrize(
    "settings", [{"top_k": 5}, {"top_p": 0.5}, {"top_p": 0.95}, {"min_p": 0.2}, {"top_k": 99, "top_p": 0.9}], ids=str
)
def test_a_filtered_draw_carries_its_exact_support(sampler, model, settings):
    sampling = Sampling(max_tokens=4, temperature=0.9, **settings)
    completions = sampler.generate([A, B], sampling, n=2)
    assert gaps(model, completions, 0.9).max() < 1e-3
    for completion in completions:
        logits = completion_logits(model, completion.prompt_token_ids, completion.token_ids)
        zeros = torch.zeros(len(logits), dtype=torch.long)
        allowed = unpack(draw(logits, sampling, zeros, zeros, None).support, 260)
        assert list(completion.support) == [row.nonzero()[:, 0].tolist() for row in allowed]


def test_an_engine_that_cannot_put_min_p_last_says_so(shared, sampler):
    sampling = Sampling(max_tokens=2, top_p=0.5, min_p=0.1, min_p_last=True)
    if shared[2] == "engine":
        with pytest.raises(ValueError, match="logits_processors"):
            sampler.generate([A], sampling)
    else:
        assert sampler.generate([A], sampling)[0].support


def test_repetition_penalty_and_bias(sampler, model):
    (completion,) = sampler.generate([B], Sampling(max_tokens=8, repetition_penalty=1.5, logit_bias={9: 2.0}))
    for at, logits in enumerate(completion_logits(model, B, completion.token_ids)):
        logits[9] += 2.0
        for token in set(B + completion.token_ids[:at]):
            logits[token] *= 1 / 1.5 if logits[token] > 0 else 1.5
        assert completion.logprobs[at] == pytest.approx(
            logits.log_softmax(0)[completion.token_ids[at]].item(), abs=1e-3
        )


@pytest.mark.parametrize(
    ("token", "settings", "expected"),
    [
        (END_OF_TURN, {}, (1, "stop")),  # the model's second EOS id
        (END_OF_TURN, {"stop_token_ids": [50]}, (1, "stop")),  # a caller's ids add to the model's
        (EOS, {"ignore_eos": True}, (4, "length")),
        (50, {"stop_token_ids": [50], "ignore_eos": True}, (1, "stop")),
        (EOS, {"max_tokens": 1}, (1, "stop")),
    ],
)
def test_stop_tokens_are_kept_and_named(sampler, token, settings, expected):
    (completion,) = sampler.generate([A], Sampling(**{"max_tokens": 4, "logit_bias": {token: 100}} | settings))
    assert (completion.token_ids, completion.finish_reason) == ([token] * expected[0], expected[1])
    assert "<" not in completion.text


def test_a_stop_string_ends_a_completion_but_is_not_looked_for_in_the_prompt(sampler):
    x, y = tiny_tokenizer().convert_tokens_to_ids(["x", "y"])
    completions = sampler.generate(["xyxyx"], Sampling(max_tokens=60, stop="xyx", logit_bias={x: 50, y: 50}), n=8)
    assert any(completion.finish_reason == "stop" for completion in completions)
    for completion in completions:
        expected = len(completion.text) - 3 if completion.finish_reason == "stop" else -1
        assert completion.text.find("xyx") == expected


def test_text_and_chat_get_exactly_one_bos(sampler):
    text, chat, ids = sampler.generate(["héllo", [{"role": "user", "content": "hi"}], torch.tensor(A)], FREE)
    tokenizer = tiny_tokenizer()
    assert tokenizer.decode(text.prompt_token_ids) == "<s>héllo"
    assert tokenizer.decode(chat.prompt_token_ids) == "<s>user:hi<end>assistant!"
    assert sampler.generate(["<s>héllo"], FREE)[0].prompt_token_ids == text.prompt_token_ids
    assert ids.prompt_token_ids == A
    assert BOS not in ids.prompt_token_ids


def test_a_completion_ends_at_the_context_limit(sampler):
    completions = sampler.generate([random_prompt(LONGEST - 1), random_prompt(LONGEST - 3)], FREE)
    assert [(len(c.token_ids), c.finish_reason) for c in completions] == [(1, "length"), (3, "length")]


def test_nan_raises_with_the_row_and_position(sampler, model):
    with torch.no_grad():
        model.model.layers[1].mlp.down_proj.weight[3, 3] = torch.nan
    sampler.sync_weights()
    with pytest.raises(RolloutError, match=r"row 0 .* position 0"):
        sampler.generate([A], FREE, n=2)
    randomise(model, 0)
    sampler.sync_weights()
    assert gaps(model, sampler.generate([A, B], FREE)).max() < 1e-3


@pytest.mark.parametrize(
    ("rows", "options", "message"),
    [
        ([A, []], {}, "Row 1: the prompt is empty"),
        ([A, random_prompt(LONGEST)], {}, f"Row 1: the prompt has {LONGEST} tokens"),
        ([A, A, [5, 260]], {}, "Row 2: token id 260"),
        ([[-1]], {}, "Row 0: token id -1"),
        ([[1.5]], {}, "Row 0: token ids must be whole"),
        ([None], {}, "Row 0: a row is token ids"),
        (["a\ud800"], {}, "Row 0: .*surrogate"),
        (A, {}, "Row 0: a row is token ids"),
        ([[{"content": "hi"}]], {}, "Row 0: each chat message"),
        ([[{"role": "user"}]], {}, "Row 0: the user message has no 'content'"),
        ([[{"role": "user", "content": [{"type": "video", "video": "a.mp4"}]}]], {}, "Row 0: .* but 'video'"),
        ("hello", {}, "must be a list of rows"),
        ([A], {"n": 0}, "`n`"),
        ([A], {"n": 10**9}, "The limit is"),
        ([A], {"sampling": {"max_tokens": 3}}, "`sampling`"),
        ([A], {"sampling": Sampling(stop_token_ids=[260])}, "`stop_token_ids`"),
        ([A], {"sampling": Sampling(logit_bias={999: 1})}, "`logit_bias`"),
        ([A], {"sampling": Sampling(extra={"min_tokns": 2})}, "min_tokns"),
    ],
)
def test_bad_input_is_named_and_costs_nothing(sampler, rows, options, message):
    state = sampler.state_dict()
    with pytest.raises(ValueError, match=message):
        sampler.generate(rows, **options)
    assert sampler.state_dict() == state
    assert len(sampler.generate([A], FREE)) == 1


def test_an_interrupted_call_leaves_nothing_behind(shared, sampler, model):
    from rollout.backends.vllm.internals import model_of

    def interrupt(*_):
        raise KeyboardInterrupt

    running = model_of(sampler._core.backend._engine.llm) if shared[2] == "engine" else model
    with running.register_forward_pre_hook(interrupt), pytest.raises(KeyboardInterrupt):
        sampler.generate([B, C], FREE, n=3)
    completions = sampler.generate([B], FREE)
    assert gaps(model, completions).max() < 1e-3
    sampler.sync_weights()


def test_the_policy_keeps_its_training_mode(sampler, model):
    model.train()
    model.model.layers[0].eval()
    sampler.generate([A], FREE)
    assert (model.training, model.model.layers[0].training, model.model.layers[1].training) == (True, False, True)
    model.eval()


def test_extra_reaches_vllm_whose_warnings_still_show(shared, sampler):
    if shared[2] == "transformers":
        with pytest.raises(ValueError, match="needs vLLM"):
            sampler.generate([A], Sampling(extra={"min_tokens": 3}))
        return
    (completion,) = sampler.generate([A], Sampling(logit_bias={EOS: 100}, extra={"min_tokens": 3}))
    assert len(completion.token_ids) == 4
    short, _ = sampler.generate([Prompt(A, max_tokens=2), A], Sampling(top_p=0.99, extra={"min_tokens": 3}))
    assert (len(short.token_ids), short.support) == (2, None)
    assert logging.getLogger("vllm").getEffectiveLevel() == logging.WARNING
