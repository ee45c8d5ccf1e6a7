"""The resident decoder over a Transformers model's weights: alone, or behind a sampler."""

from array import array
from contextlib import contextmanager

import pytest
import torch

from rollout import RolloutConfig, RolloutSampler
from rollout.backends.resident import backend, eligibility
from rollout.backends.resident.cache import Cache, CacheSize
from rollout.backends.resident.decoder import ResidentDecoder
from rollout.backends.resident.model import Model
from rollout.backends.resident.ops import plain
from rollout.backends.resident.weights import Layout, Weights, derived_bytes
from rollout.backends.transformers import TransformersDecoder
from rollout.batching.groups import group_rows
from rollout.model.policy import Policy
from rollout.model.weights import WeightStream
from rollout.prompts import EncodedRow
from tests.helpers.models import DEVICE, tiny_tokenizer


def resident_decoder(
    model,
    max_rows=16,
    prefill_tokens=24,
    ops=plain,
    pages=400,
    page_size=4,
    speculation="auto",
    window_pages=0,
    graph_tokens=0,
):
    """With pages and chunks far smaller than a sampler's, so that short rows meet all their edges."""
    policy = Policy(model)
    stream, spec, dtype = WeightStream(policy), policy.spec, policy.dtype

    def nans(size):  # so that a stray read shows
        return torch.full((size,), 255, dtype=torch.uint8, device=policy.device)

    found = {weight.name: weight for weight in stream.find()}
    entries = Layout(stream, dtype, policy.device).entries(found, is_sharded=False, merges=False)
    weights = Weights(entries, found, nans(derived_bytes(entries)))
    weights.refresh(stream, ops)
    size = CacheSize(page_size, max_rows, pages, window_pages)
    cache = Cache(spec, size, dtype, nans(pages * page_size * spec.kv_bytes(dtype) + 2 * max_rows * spec.state_bytes))
    config = policy.config.get_text_config()
    length = min(config.max_position_embeddings, size.longest_row)
    resident = Model(ops, stream.meta_model, config, weights.by_name, cache, length, dtype)
    return ResidentDecoder(resident, tiny_tokenizer(), None, prefill_tokens, speculation, graph_tokens)


def allow_resident(monkeypatch):
    """Lets a CPU in, with the plain operations."""
    if DEVICE.type == "cpu":
        monkeypatch.setattr(eligibility, "resident_device", lambda _: DEVICE)
        monkeypatch.setattr(backend, "resident_ops", lambda: plain)


@contextmanager
def resident_sampler(model, processing_class, monkeypatch, kind=RolloutSampler, max_model_len=512, **engine_kwargs):
    """It starts as a user's does, and is compared with the policy."""
    allow_resident(monkeypatch)
    engine_kwargs = {"kv_cache_memory_bytes": 1 << 27, "enforce_eager": True} | engine_kwargs
    if DEVICE.type == "cuda" and model.config.model_type == "gemma4_text":
        engine_kwargs["attention_backend"] = "TRITON_ATTN"  # vLLM's default needs CUTLASS's Python package
    with kind(
        model, processing_class, RolloutConfig(max_model_len=max_model_len, engine_kwargs=engine_kwargs)
    ) as sampler:
        assert sampler._core.backend.describe() == "Sampling with the resident decoder."
        yield sampler


def fp8_sampler(model, quantization="fp8", max_model_len=512, cache_bytes=1 << 22, **settings):
    """On a CPU, call `allow_resident` first."""
    settings |= {"max_model_len": max_model_len, "engine_kwargs": {"kv_cache_memory_bytes": cache_bytes}}
    return RolloutSampler(model, tiny_tokenizer(), RolloutConfig(quantization=quantization, **settings))


def decoder_of(sampler):
    return sampler._core.backend._built.decoder


def decode(decoder, prompts, sampling, limits=None, seed=0):
    """The samples in row order, and the number of tokens prefilled."""
    limits = limits or [sampling.max_tokens] * len(prompts)
    groups, _ = group_rows(
        [EncodedRow(array("i", p), limit) for p, limit in zip(prompts, limits, strict=True)], seed, False
    )
    job = decoder.decode(groups, sampling)
    assert sorted(job.samples) == list(range(len(prompts)))
    return [job.samples[row] for row in range(len(prompts))], job.prefill_tokens


def assert_same(samples, expected):
    for sample, reference in zip(samples, expected, strict=True):
        assert sample.token_ids == reference.token_ids
        assert sample.finish_reason == reference.finish_reason
        assert sample.support == reference.support
        assert list(map(list, sample.top_logprobs or [])) == list(map(list, reference.top_logprobs or []))
        assert sample.logprobs == pytest.approx(reference.logprobs, abs=1e-3)


def reference(model, prompts, sampling, limits=None):
    return decode(TransformersDecoder(Policy(model), tiny_tokenizer()), prompts, sampling, limits)[0]
