"""The resident decoder on a GPU, against vLLM's engine and Transformers."""

import copy
import dataclasses
import json
import logging

import jsonschema
import numpy as np
import pytest
import torch
from scipy.stats import chisquare

from rollout import Constraint, Prompt, RolloutError, Sampling
from rollout.backends.resident.layers import ResidualNorm
from tests.helpers.families import family_model
from tests.helpers.four_bit import in_four_bits
from tests.helpers.gpu import BF16_GAP, RAGGED, as_an_older_gpu, free, gpu_model, mean_gap, needs_fp8, sampling_from
from tests.helpers.launching import train_quickstart
from tests.helpers.linear import random_linear
from tests.helpers.models import EOS, completion_logits, gaps, random_prompt, randomise
from tests.helpers.parity import with_lora
from tests.helpers.resident import decoder_of
from tests.helpers.schemas import SCHEMAS

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize(
    ("family", "overrides"),
    [
        ("llama", {"head_dim": 64, "num_key_value_heads": 4}),
        ("qwen2", {"hidden_size": 896, "num_attention_heads": 7, "num_key_value_heads": 1}),
        ("qwen3", {"tie_word_embeddings": False}),
        ("mistral", {"sliding_window": None, "tie_word_embeddings": False}),
    ],
)
def test_decoders_take_turns_and_agree_with_transformers(family, overrides):
    model = gpu_model(family, **overrides)
    with sampling_from(model, "auto") as sampler:
        for seed in (1, 2):  # the engine starts at its first call, and the two then take turns
            found = {}
            for engine in (False, True, False):
                completions = sampler.generate(RAGGED, free(engine=engine, temperature=0.8), n=5)
                found[sampler.stats.decoder] = mean_gap(model, completions, 0.8)
                assert found[sampler.stats.decoder] < BF16_GAP
            assert found["resident"] <= 1.25 * found["engine"]
            randomise(model, seed)
            sampler.sync_weights()


@pytest.mark.parametrize("bits", [16, 4])
def test_an_unmerged_adapter_is_as_close_to_the_policy_as_the_engines_merged_one(bits, tmp_path):
    gpu_model("qwen3").save_pretrained(tmp_path)
    model = with_lora(in_four_bits(tmp_path, torch.bfloat16) if bits == 4 else gpu_model("qwen3")).eval()
    with sampling_from(model, "auto") as sampler:
        on_the_engine = gaps(model, sampler.generate(RAGGED, free(engine=True), n=4)).mean()
        for n in (1, 6, 12, 24, 60):  # each takes other kernels
            assert gaps(model, sampler.generate(RAGGED, free(), n=n)[:: max(1, n // 4)]).mean() < 1.25 * on_the_engine
            assert sampler.stats.decoder == "resident"
        assert not any(one.copy for one in sampler._core.backend._built.weights.entries if one.is_linear)


@pytest.mark.parametrize("bits", [16, 4])
def test_a_merged_copy_is_nearly_as_close_to_the_policy_as_the_unmerged_adapter(bits, tmp_path, monkeypatch):
    gpu_model("qwen3").save_pretrained(tmp_path)
    model, found = with_lora(in_four_bits(tmp_path, torch.bfloat16) if bits == 4 else gpu_model("qwen3")).eval(), []
    for merges in (False, True):
        monkeypatch.setattr("rollout.backends.resident.backend._pays_to_merge", lambda *_, merges=merges: merges)
        with sampling_from(model) as sampler:
            found.append(gaps(model, sampler.generate(RAGGED, free(), n=4)).mean())
            assert sampler._core.backend.plan.merges == merges
    assert found[1] < 1.5 * found[0] < BF16_GAP


@pytest.mark.parametrize("bits", [16, 4])
def test_an_older_gpus_kernels_match_and_a_seed_repeats_there(bits, tmp_path, monkeypatch):
    as_an_older_gpu(monkeypatch)
    gpu_model().save_pretrained(tmp_path)
    model, runs = with_lora(in_four_bits(tmp_path, torch.bfloat16) if bits == 4 else gpu_model()).eval(), []
    for _ in range(2):
        monkeypatch.setattr("rollout.backends.resident.ops.kernels.tuning._chosen", {})  # as in a new process
        with sampling_from(model) as sampler:
            runs.append(sampler.generate(RAGGED, free(), n=3))
    assert runs[0] == runs[1]
    assert gaps(model, runs[0]).mean() < BF16_GAP


def test_rows_go_on_after_the_pages_behind_their_window_have_been_used_again():
    model = gpu_model("gemma3_text", sliding_window=100, layer_types=["sliding_attention", "full_attention"])
    with sampling_from(model, max_model_len=4096, kv_cache_memory_bytes=1 << 25) as sampler:
        completions = sampler.generate(RAGGED[2:], free(1000), n=8)
        size = sampler._core.backend._cache_size
        assert 0 < size.window_pages * size.page_size < sampler.stats.completion_tokens / 2
        assert mean_gap(model, completions[::4]) < BF16_GAP


@pytest.mark.parametrize(("bits", "rows"), [(None, 16), ("nf4", 16), pytest.param("fp8", 256, marks=needs_fp8)])
def test_kernels_that_overlap_give_the_bits_of_those_that_take_turns(bits, rows, monkeypatch):
    """A race would show only now and then, and not in a mean gap. So would one for an adapter's first product."""
    from rollout.backends.resident.ops import kernels

    gate_up, down = (
        random_linear([2048] * 2, 1024, torch.bfloat16, 16, bits),
        random_linear([1024], 2048, torch.bfloat16, 64, bits),
    )
    first, norm = (
        torch.randn(1, rows, 1024, device="cuda"),
        ResidualNorm(torch.ones(1024, device="cuda"), 1e-6, torch.bfloat16),
    )

    def layers():
        update, residual = first, torch.zeros_like(first[0])
        for _ in range(40):
            update = kernels.project(kernels.gate(kernels.add_norm(update, residual, norm), gate_up, False), down)
        return residual

    layers()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        overlapped = layers()
    for module in (kernels.matmul, kernels.layers, kernels.fp8):
        monkeypatch.setattr(module, "overlap", lambda _: {"OVERLAP": False})
    expected = layers()
    for _ in range(200):
        graph.replay()
        assert overlapped.equal(expected)


class TestOneSampler:
    @pytest.fixture(scope="class")
    @classmethod
    def shared(cls):
        model = gpu_model("qwen3", vocab_size=5000)
        with sampling_from(model, "auto", 49152, hf_overrides={"head_dtype": "float32"}) as sampler:
            sampler.generate([[5]], free(1))
            assert sampler.stats.decoder == "resident"
            yield model, sampler

    @pytest.mark.parametrize("settings", [{}, {"temperature": 0.7, "top_k": 50, "top_p": 0.9}], ids=str)
    def test_draws_follow_the_exact_distribution(self, shared, settings):
        model, sampler = shared
        completions = sampler.generate([RAGGED[2]], free(1, **settings), n=40000)
        tokens, first, counts = np.unique([c.token_ids[0] for c in completions], return_index=True, return_counts=True)
        stated = np.exp([completions[at].logprobs[0] for at in first])
        common = stated * 40000 >= 20  # the rest are pooled
        observed, expected = counts[common], stated[common] * 40000
        if not common.all():
            observed, expected = (
                np.append(observed, 40000 - observed.sum()),
                np.append(expected, 40000 - expected.sum()),
            )
        assert chisquare(observed, expected * 40000 / expected.sum()).pvalue > 1e-4
        logits = completion_logits(copy.deepcopy(model).float(), RAGGED[2], [0])[0] / settings.get("temperature", 1)
        support = list(completions[0].support[0]) if settings else list(range(5000))
        exact = torch.zeros(5000).index_copy(0, torch.tensor(support), logits[support].softmax(0))
        assert np.abs(np.log(stated) - exact[tokens].log().numpy()).mean() < BF16_GAP
        assert not settings or stated.sum() == pytest.approx(1, abs=1e-3)

    def test_a_float32_head_reaches_the_decoder(self, shared):
        shared[1].generate([[5]], free(1))
        assert decoder_of(shared[1])._model.logits_dtype == torch.float32

    @pytest.mark.parametrize("engine", [False, True])
    def test_filters_carry_their_support(self, shared, engine, monkeypatch):
        model, sampler = shared
        if engine:  # not by way of `extra`, under which a support is unknown
            monkeypatch.setattr(sampler._core.backend, "need_of_engine", lambda *_: "This test")
        completions = sampler.generate(RAGGED, free(top_p=0.5, min_p=0.02), n=2)
        assert sampler.stats.decoder == ("engine" if engine else "resident")
        assert mean_gap(model, completions) < BF16_GAP

    def test_greedy_with_bias_and_penalty_is_the_engines(self, shared):
        settings = {"temperature": 0, "repetition_penalty": 1.5, "logit_bias": {7: 3.0}}
        prompts = [random_prompt(30, seed, 5000) for seed in range(40)]
        ours, engines = (shared[1].generate(prompts, free(3, engine, **settings)) for engine in (False, True))
        same = [(a, b) for a, b in zip(ours, engines, strict=True) if a.token_ids == b.token_ids]
        assert len(same) >= 32  # rounding decides a near tie either way
        assert np.abs([np.subtract(a.logprobs, b.logprobs) for a, b in same]).mean() < BF16_GAP

    def test_top_logprobs_hold_the_drawn_token_with_its_logprob(self, shared):
        for settings in ({"top_k": 4}, {"top_k": 4, "repetition_penalty": 1.4, "logit_bias": {7: 3.0}}):
            for one in shared[1].generate(RAGGED, free(top_logprobs=20, **settings), n=9):
                found = [top[token] for top, token in zip(one.top_logprobs, one.token_ids, strict=True)]
                assert found == pytest.approx(one.logprobs, abs=1e-4)
                assert list(map(sorted, one.top_logprobs)) == list(one.support)

    def test_stops_and_seeds(self, shared):
        _, sampler = shared
        state, sampling = sampler.state_dict(), Sampling(max_tokens=50, logit_bias={EOS: 4.5})
        sampler.sync_weights()  # a warm prefix cache changes the shapes of the prefill, and so its rounding
        first = sampler.generate(RAGGED, sampling, n=16)
        assert {c.finish_reason for c in first} == {"stop", "length"}
        assert all(
            EOS not in c.token_ids[:-1] and (c.token_ids[-1] == EOS) == (c.finish_reason == "stop") for c in first
        )
        sampler.sync_weights()
        sampler.load_state_dict(state)
        assert sampler.generate(RAGGED, sampling, n=16) == first

    @pytest.mark.parametrize(("n", "settings"), [(1, {}), (3, {"top_k": 3}), (12, {}), (25, {"temperature": 1.2})])
    def test_drafted_tokens_have_the_policys_logprobs(self, shared, n, settings, monkeypatch):
        model, sampler = shared
        sampler.generate([[5]], free(1))  # after an engine's turn, this builds the decoder again
        monkeypatch.setattr(decoder_of(sampler)._speculation, "_insists", True)  # too small a model to gain
        bias = {5: 17.0, 6: 14.0, 7: 13.0}  # so that many drafts are right
        completions = sampler.generate(RAGGED, free(150, logit_bias=bias, **settings), n=n)
        assert sampler.stats.accepted_drafts > sampler.stats.completion_tokens / 10
        exact, added = copy.deepcopy(model).float(), torch.zeros(5000)
        added[list(bias)] = torch.tensor(list(bias.values()))
        for one in completions[::n]:
            scores = (completion_logits(exact, one.prompt_token_ids, one.token_ids) + added) / settings.get(
                "temperature", 1
            )
            for at, allowed in enumerate(one.support or []):
                scores[at] = torch.full((5000,), -torch.inf).index_copy(0, torch.tensor(allowed), scores[at, allowed])
            gap = scores.log_softmax(1)[range(150), one.token_ids] - torch.tensor(one.logprobs)
            assert gap.abs().mean() < BF16_GAP

    def test_4096_rows_that_do_not_fit_at_once(self, shared):
        model, sampler = shared
        rows = [Prompt(random_prompt(100 + row // 64), max_tokens=1 + row * 37 % 300) for row in range(4096)]
        completions = sampler.generate(rows, free())
        assert [len(c.token_ids) for c in completions] == [row.max_tokens for row in rows]
        assert mean_gap(model, completions[::61]) < BF16_GAP

    def test_a_32k_prompt_with_a_16k_completion(self, shared):
        model, sampler = shared
        completions = sampler.generate([random_prompt(32768)], free(16384), n=2)
        assert [len(c.token_ids) for c in completions] == [16384] * 2
        with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.FLASH_ATTENTION):
            assert gaps(model, completions[:1]).mean() < BF16_GAP

    def test_a_later_turn_reuses_its_history(self, shared):
        model, sampler = shared
        first = sampler.generate(RAGGED[3:], free(200), n=12)
        second = sampler.generate([c.prompt_token_ids + c.token_ids + [9] * 10 for c in first], free())
        assert sampler.stats.prefill_tokens <= 24 * (64 + 10)
        assert mean_gap(model, second) < BF16_GAP

    def test_constrained_rows_are_valid_and_carry_their_sets(self, shared):
        model, sampler = shared
        rows = [Prompt(RAGGED[2], constraint=Constraint(json=schema)) for schema in SCHEMAS] + [RAGGED[1]]
        for settings in ({}, {"top_p": 0.9}, {"engine": True}):
            sampling = dataclasses.replace(free(100, **settings), ignore_eos=False)
            completions = sampler.generate(rows, sampling, n=2)
            finished = [(row // 2, c.text) for row, c in enumerate(completions[:-2]) if c.finish_reason == "stop"]
            assert len(finished) > 80
            for row, text in finished:
                jsonschema.validate(json.loads(text), SCHEMAS[row])
            assert mean_gap(model, completions[::3]) < BF16_GAP

    def test_the_checksum_catches_a_missing_shard(self, shared):
        from rollout.backends.vllm.loading import load_in_place

        _, sampler = shared
        with sampler.awake():
            sampler.generate([[5]], free(1, engine=True))
            backend = sampler._core.backend._engine
            partial = [one for one in backend._weights if "0.self_attn.k_proj" not in one[0]]
            with pytest.raises(RolloutError, match="checksum"):
                load_in_place(backend._engine.llm, partial)

    def test_nan_raises_and_a_sync_recovers(self, shared):
        model, sampler = shared
        with torch.no_grad():
            model.model.layers[0].mlp.down_proj.weight[0, 0] = torch.nan
        sampler.sync_weights()
        with pytest.raises(RolloutError, match=r"row \d .* position 0"):
            sampler.generate(RAGGED, free())
        randomise(model, 0)
        sampler.sync_weights()
        for engine in (False, True):
            assert mean_gap(model, sampler.generate(RAGGED, free(engine=engine))) < BF16_GAP


def test_a_sync_of_unchanged_experts_changes_nothing():
    """Some kernels rearrange the experts, and a raw load would write the checkpoint's layout over theirs."""
    model = gpu_model("qwen3_moe", num_experts=4, num_experts_per_tok=4, moe_intermediate_size=128)
    with sampling_from(model, "engine", enforce_eager=True) as sampler:
        before = sampler.generate(RAGGED, free(temperature=0))
        sampler.sync_weights()
        assert sampler.generate(RAGGED, free(temperature=0)) == before
        randomise(model, 1)
        sampler.sync_weights()
        assert mean_gap(model, sampler.generate(RAGGED, free())) < BF16_GAP


@pytest.mark.parametrize(("family", "kv_bytes"), [("lfm2", 1 << 21), ("qwen3_5_text", 1 << 25)])
def test_a_cache_that_holds_fewer_states_than_the_default_number_of_rows(family, kv_bytes):
    model = family_model(family, torch.bfloat16, head_dim=64, hidden_size=256, conv_dim=256, block_dim=256).cuda()
    graphs = {"mode": 0, "cudagraph_mode": "FULL_DECODE_ONLY"}
    with sampling_from(model, "engine", 256, kv_cache_memory_bytes=kv_bytes, compilation_config=graphs) as sampler:
        assert sampler._core.backend._engine.llm.llm_engine.vllm_config.cache_config.num_gpu_blocks < 512
        assert mean_gap(model, sampler.generate(RAGGED[1:3], free(), n=40)) < BF16_GAP


def test_a_model_that_does_not_qualify_falls_back_with_the_reason(caplog):
    model = gpu_model("llama", mlp_bias=True)
    with caplog.at_level(logging.INFO, "rollout"), sampling_from(model, "auto", enforce_eager=True) as sampler:
        assert mean_gap(model, sampler.generate(RAGGED, free())) < BF16_GAP
        assert sampler.stats.decoder == "engine"
    assert caplog.text.count("the model sets `mlp_bias`") == 1


def test_the_launcher_trains_through_the_resident_decoder(tmp_path):
    output, rise = train_quickstart(tmp_path, "single_gpu")
    print(output[-3000:])
    assert "Sampling with the resident decoder" in output
    assert rise > 0.2
