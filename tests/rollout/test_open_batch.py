"""`submit`, `stream`, and `generate` from many threads, through all three decoders."""

import asyncio
import copy
import dataclasses
import gc
import os
import random
import signal
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor, wait
from itertools import count

import pytest
import torch

from rollout import Constraint, Prompt, RolloutConfig, RolloutError, RolloutSampler, Sampling
from tests.helpers.models import EOS, completion_logits, gaps, random_prompt, randomise, tiny_model, tiny_tokenizer
from tests.helpers.resident import decoder_of, resident_sampler
from tests.helpers.training import build_trainer, logged

pytestmark = pytest.mark.cpu
POISON, WAIT = 200, 30
PROMPTS = [[token for token in random_prompt(length) if token != POISON] for length in (3, 9, 70, 140)]
START = {"format": 1, "seed": 0, "calls": 0}


def free(max_tokens=8, **settings):
    return Sampling(max_tokens=max_tokens, ignore_eos=True, logit_bias={POISON: -100}, **settings)


def exact(max_tokens=8, **settings):
    return Sampling(max_tokens=max_tokens, ignore_eos=True, **settings)


def tokens(completions):
    return [completion.token_ids for completion in completions]


@pytest.fixture(scope="module", params=["resident", "engine", "transformers"])
def shared(request):
    model = tiny_model(tie_word_embeddings=False)
    with pytest.MonkeyPatch.context() as monkeypatch:
        if request.param == "resident":
            opened = resident_sampler(model, tiny_tokenizer(), monkeypatch)
        else:
            opened = RolloutSampler(model, tiny_tokenizer(), RolloutConfig(decoder=request.param, max_model_len=512))
        with opened as sampler:
            yield model, sampler, request.param


@pytest.fixture
def model(shared):
    return shared[0]


@pytest.fixture
def sampler(shared):
    model, sampler, name = shared
    randomise(model, 0)
    sampler.sync_weights()
    sampler.load_state_dict(START)
    yield sampler
    sampler._core.batch.settle()
    assert not sampler._core.holds
    if name == "resident":
        pool = decoder_of(sampler)._pool
        assert pool.free == pool.pages
    if name == "engine":
        assert not sampler._core.backend._engine.llm.llm_engine.has_unfinished_requests()


def test_requests_that_are_open_together_draw_what_each_would_alone(sampler):
    settings = [
        exact(20), exact(5, temperature=0), exact(20, top_k=5), exact(9, repetition_penalty=1.5), free(20, stop=["a"]),
        Sampling(max_tokens=6, constraint=Constraint(regex="[xy]{4}")), exact(3), exact(20, temperature=0.5),
    ]  # fmt: skip
    calls = list(zip(PROMPTS * 2, settings, strict=True))
    alone = [sampler.generate([prompt], sampling, n=2) for prompt, sampling in calls]
    sampler.load_state_dict(START)
    futures = [sampler.submit(prompt, sampling, n=2) for prompt, sampling in calls]
    for future, expected in zip(futures, alone, strict=True):
        for found, wanted in zip(future.result(WAIT), expected, strict=True):
            assert (found.token_ids, found.support) == (wanted.token_ids, wanted.support)
            assert found.logprobs == pytest.approx(wanted.logprobs, abs=1e-3)


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"temperature": 0},
        {"temperature": 0.7, "repetition_penalty": 1.5, "logit_bias": {7: 3.0}},
        {"top_k": 3},
        {"top_p": 0.9, "stop": ["a", "b", "c"]},
        {"constraint": Constraint(regex="[xy]{9}")},
    ],
    ids=str,
)
def test_top_logprobs_are_the_likeliest_of_the_distribution_that_was_drawn_from(sampler, model, settings):
    sampling = Sampling(max_tokens=8, top_logprobs=5, **settings)
    asked = sampler.generate(PROMPTS[:2], sampling, n=2)
    sampler.load_state_dict(START)
    unasked = sampler.generate(PROMPTS[:2], dataclasses.replace(sampling, top_logprobs=0), n=2)
    assert (tokens(unasked), unasked[0].top_logprobs) == (tokens(asked), None)
    for one in asked:
        assert len(one.top_logprobs) == len(one.token_ids)
        for at, scores in enumerate(completion_logits(model, one.prompt_token_ids, one.token_ids)):
            scores[7] += sampling.logit_bias.get(7, 0)
            seen, penalty = list({*one.prompt_token_ids, *one.token_ids[:at]}), sampling.repetition_penalty
            scores[seen] = torch.where(scores[seen] > 0, scores[seen] / penalty, scores[seen] * penalty)
            allowed = torch.tensor(one.support[at] if one.support else range(len(scores)))
            expected = (scores[allowed] / (sampling.temperature or 1)).log_softmax(0).topk(min(5, len(allowed)))
            assert list(one.top_logprobs[at]) == allowed[expected.indices].tolist()
            assert list(one.top_logprobs[at].values()) == pytest.approx(expected.values.tolist(), abs=1e-3)


def test_a_completion_names_the_stop_string_that_ended_it(sampler):
    letters = dict.fromkeys(tiny_tokenizer().convert_tokens_to_ids(list("abc")), 100)
    completions = sampler.generate(["a"], Sampling(max_tokens=4, logit_bias=letters, stop=["aa", "bc", "cab"]), n=24)
    assert {one.stop_string for one in completions} > {None, "aa"}
    for one in completions:
        assert one.text.endswith(one.stop_string) if one.finish_reason == "stop" else one.stop_string is None
    assert sampler.generate(["a"], Sampling(logit_bias={EOS: 100}, stop=["a"]))[0].stop_string is None


def test_threads_get_right_and_independent_completions(sampler, model):
    model.train()
    with ThreadPoolExecutor(6) as pool:
        results = list(pool.map(lambda row: sampler.generate([PROMPTS[row % 2]], exact(12), n=2), range(12)))
    assert all(module.training for module in model.modules())
    model.eval()
    completions = [completion for result in results for completion in result]
    assert [one.prompt_token_ids for one in completions] == [PROMPTS[row // 2 % 2] for row in range(24)]
    assert len(set(map(tuple, tokens(completions)))) == 24
    assert gaps(model, completions).max() < 1e-3


def test_a_short_request_overtakes_a_long_one_and_asyncio_can_await_it(sampler):
    async def main():
        long = sampler.submit(PROMPTS[0], exact(400))
        (short,) = await asyncio.wrap_future(sampler.submit(PROMPTS[1], exact(2)))
        assert long.cancel()
        return short, long

    short, long = asyncio.run(main())
    assert len(short.token_ids) == 2
    assert not wait([long], WAIT).not_done


def test_stream_gives_the_completions_of_generate_as_they_end(sampler):
    rows = [Prompt(prompt, max_tokens=limit) for prompt, limit in zip(PROMPTS, (60, 2, 30, 2), strict=True)]
    expected = tokens(sampler.generate(rows, exact(), n=2))
    sampler.load_state_dict(START)
    streamed = list(sampler.stream(rows, exact(), n=2))
    assert [index for index, _ in streamed][2:] == [2, 0]
    assert [ids for _, pair in sorted(streamed, key=lambda pair: pair[0]) for ids in tokens(pair)] == expected
    assert sampler.stats.rows == 8
    assert [len(pair) for _, pair in sampler.stream([PROMPTS[0]] * 2, exact(temperature=0), n=3)] == [3, 3]
    assert list(sampler.stream([])) == []


def test_leaving_a_stream_aborts_the_rest(sampler):
    before = sampler.stats
    for index, _ in sampler.stream([Prompt(PROMPTS[0], max_tokens=400), Prompt(PROMPTS[1], max_tokens=1)], exact()):
        assert index == 1
        break
    assert sampler._core.batch.is_idle
    assert sampler.stats is before
    with pytest.raises(ValueError, match="Row 0"):
        sampler.stream([[]])


def test_an_error_in_one_request_leaves_the_others_alone(sampler, model):
    with torch.no_grad():
        model.model.embed_tokens.weight[POISON] = torch.nan
    sampler.sync_weights()
    prompts = [*PROMPTS[:2], [5, POISON, 7], *PROMPTS[2:]]
    futures = [sampler.submit(prompt, free(20)) for prompt in prompts]
    with pytest.raises(RolloutError, match="NaN"):
        futures.pop(2).result(WAIT)
    found = [tokens(future.result(WAIT)) for future in futures]
    for call, prompt, ids in zip((0, 1, 3, 4), PROMPTS, found, strict=True):
        sampler.load_state_dict(START | {"calls": call})
        assert tokens(sampler.generate([prompt], free(20))) == ids


def test_ctrl_c_ends_only_the_call_that_it_interrupts(sampler, model):
    futures = []

    def meanwhile():
        futures.append(sampler.submit(PROMPTS[1], exact(30)))
        os.kill(os.getpid(), signal.SIGINT)

    def keep_generating():
        threading.Timer(0.15, meanwhile).start()
        while True:
            sampler.generate([PROMPTS[0]], exact(400), n=4)

    for _ in range(5):
        with pytest.raises(KeyboardInterrupt):
            keep_generating()
        assert gaps(model, futures[-1].result(WAIT) + sampler.generate(PROMPTS[:1], exact())).max() < 1e-3
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


@pytest.mark.parametrize("seed", range(3))
def test_no_order_of_submit_cancel_and_sync_loses_a_row_or_mixes_weights(shared, sampler, model, seed):
    rng, weights, opened = random.Random(seed), copy.deepcopy(model), []
    for _ in range(30):
        if (move := rng.random()) < 0.7:
            prompt, n = rng.choice(PROMPTS), rng.randint(1, 3)
            opened.append((sampler.submit(prompt, exact(rng.choice([6, 20])), n=n), prompt, n, weights))
        elif opened and move < 0.9:
            rng.choice(opened[-4:])[0].cancel()
        else:
            if shared[2] != "engine":  # they read the model itself, and would start again on its new weights
                wait([future for future, *_ in opened], WAIT)
            weights = copy.deepcopy(randomise(model, rng.randrange(1000)))
            sampler.sync_weights()
    assert not wait([future for future, *_ in opened], WAIT).not_done
    drawn = []
    for future, prompt, n, weights in opened:
        if not future.cancelled():
            assert [completion.prompt_token_ids for completion in future.result()] == [prompt] * n
            assert gaps(weights, future.result()).max() < 1e-3
            drawn += [tuple(ids[:6]) for ids in tokens(future.result())]
    assert len(set(drawn)) == len(drawn) > 10


@pytest.mark.parametrize("shared", ["resident"], indirect=True)
def test_an_equal_prompt_that_comes_later_is_not_prefilled_again(sampler):
    first = sampler.submit(PROMPTS[3], exact(400))
    sampler.submit(PROMPTS[0], exact(1)).result(WAIT)
    sampler.submit(PROMPTS[3], exact(1)).result(WAIT)
    assert first.cancel()
    assert sampler.stats.prefill_tokens <= 64


class TestWithoutAnEngine:
    @pytest.fixture
    def opened(self):
        model = tiny_model()
        with RolloutSampler(model, tiny_tokenizer(), RolloutConfig(decoder="transformers")) as sampler:
            yield model, sampler

    def test_closing_fails_what_is_open(self, opened):
        futures = [opened[1].submit(prompt, exact(350)) for prompt in PROMPTS]
        opened[1].close()
        assert all("closed while" in str(future.exception(WAIT)) for future in futures)
        with pytest.raises(RolloutError, match="is closed"):
            opened[1].submit(PROMPTS[0])

    def test_weights_that_change_under_a_request_fail_it(self, opened):
        model, sampler = opened
        optimizer, passes = torch.optim.AdamW(model.parameters(), fused=True), count()  # which PyTorch does not count
        for weight in model.parameters():
            weight.grad = torch.ones_like(weight)
        model.register_forward_hook(lambda *_: optimizer.step() if next(passes) % 10 == 5 else None)
        with pytest.raises(RolloutError, match="weights changed"):
            sampler.submit(PROMPTS[0], exact(20)).result(WAIT)
        with pytest.raises(RolloutError, match="weights changed"):
            sampler.generate(PROMPTS[:1], exact(20))

    @pytest.mark.parametrize("can_reset", [True, False])
    def test_a_step_that_fails_with_several_calls_open_gives_its_cause(self, opened, caplog, monkeypatch, can_reset):
        (model, sampler), failures = opened, [RuntimeError("the first cause")]

        def fail_once(*_):
            if len(sampler._core.batch._active) > 1 and failures:
                raise failures.pop()

        model.register_forward_hook(fail_once)
        if not can_reset:
            monkeypatch.setattr(sampler._core.backend._decoder, "reset", lambda: 1 / 0)
        futures = [sampler.submit(prompt, exact(200)) for prompt in PROMPTS[:2]]
        errors = [future.exception(WAIT) for future in futures]
        assert "2 calls open, so they start again, at most 1 at a time. RuntimeError: the first cause" in caplog.text
        if can_reset:
            assert [len(future.result()[0].token_ids) for future in futures] == [200, 200]
        else:
            assert all(str(error) == "the first cause" and "ZeroDivision" in error.__notes__[0] for error in errors)

    def test_a_sync_returns_though_callbacks_keep_submitting(self, opened):
        stop, ended = threading.Event(), threading.Semaphore(0)

        def again(_=None):
            if stop.is_set():
                return ended.release()
            opened[1].submit(PROMPTS[0], exact(random.randint(1, 20))).add_done_callback(again)

        for _ in range(4):
            again()
        opened[1].sync_weights()
        stop.set()
        assert all(ended.acquire(timeout=WAIT) for _ in range(4))

    def test_rows_may_wait_for_other_calls_and_callbacks_for_the_callers_lock(self, opened):
        sampler, lock, threads = opened[1], threading.Lock(), []

        def note(_):
            with lock:
                threads.append(threading.current_thread())

        futures = [sampler.submit(prompt, exact(30)) for prompt in PROMPTS]
        assert len(sampler.generate((future.result(WAIT)[0].token_ids for future in futures), exact())) == 4
        with lock:
            (future := sampler.submit(PROMPTS[0], exact(100))).add_done_callback(note)
            sampler.generate(PROMPTS[:1], exact(200))
        sampler.submit(PROMPTS[0], exact(1)).result(WAIT)
        assert future.done()
        assert [thread.name for thread in threads] == ["volley-decode"]

    def test_a_stream_that_was_never_read_can_be_closed_and_a_future_keeps_no_sampler(self):
        sampler = RolloutSampler(tiny_model(), tiny_tokenizer(), RolloutConfig(decoder="transformers"))
        sampler.stream(PROMPTS, exact(350)).close()
        assert sampler._core.batch.is_idle
        assert not sampler.stats.rows
        (future := sampler.submit(PROMPTS[0], exact(1))).result(WAIT)
        for thread in [thread for thread in threading.enumerate() if thread.name == "volley-decode"]:
            thread.join(WAIT)
        dropped = weakref.ref(sampler)
        del sampler
        gc.collect()
        assert future.done()
        assert dropped() is None

    def test_a_callback_can_submit_the_next_turn(self, opened):
        turns, done = [], threading.Event()

        def next_turn(future):
            turns.append(future.result()[0])
            if len(turns) == 3:
                return done.set()
            opened[1].submit(turns[-1].prompt_token_ids + turns[-1].token_ids, exact(4)).add_done_callback(next_turn)

        opened[1].submit(PROMPTS[0], exact(4)).add_done_callback(next_turn)
        assert done.wait(WAIT)
        assert [len(turn.prompt_token_ids) for turn in turns] == [3, 7, 11]

    def test_a_trainer_checks_and_trains_on_what_a_rollout_func_submits(self, tmp_path):
        def rollout(prompts, trainer):
            found = [future.result()[0] for future in [trainer.sampler.submit(prompt) for prompt in prompts]]
            names = {"prompt_ids": "prompt_token_ids", "completion_ids": "token_ids", "logprobs": "logprobs"}
            return {key: [getattr(one, name) for one in found] for key, name in names.items()}

        trainer = build_trainer(tmp_path, trainer_options={"rollout_func": rollout}, decoder="transformers", top_k=20)
        trainer.train()
        assert max(logged(trainer, "rollout/logprob_gap")) < 1e-3
        assert min(logged(trainer, "grad_norm")) > 0
