"""A resident decoder over a Transformers model's weights, with or without an engine."""

from array import array
from contextlib import contextmanager

import pytest
import torch

from rollout import RolloutConfig, RolloutSampler
from rollout.backends.resident.cache import Cache
from rollout.backends.resident.decoder import ResidentDecoder
from rollout.backends.resident.model import Model, Parts
from rollout.backends.resident.ops import plain
from rollout.backends.transformers import TransformersDecoder
from rollout.batching.groups import group_rows
from rollout.model.policy import Policy
from rollout.model.spec import ModelSpec
from rollout.prompts import EncodedRow
from tests.helpers.models import DEVICE, tiny_tokenizer

FUSED = {
    "qkv_proj": ("q_proj", "k_proj", "v_proj"),
    "gate_up_proj": ("gate_proj", "up_proj"),
    "in_proj_qkvz": ("in_proj_qkv", "in_proj_z"),
    "in_proj_ba": ("in_proj_b", "in_proj_a"),
}


def fused_weights(model):
    named = [*model.named_parameters(), *(pair for pair in model.named_buffers() if "layer_scalar" in pair[0])]
    if hasattr(model.base_model, "language_model"):
        named = [pair for pair in named if "language_model" in pair[0]]
    weights = {name.replace("language_model.", ""): weight for name, weight in named}
    for fused, parts in FUSED.items():
        for name in [name for name in weights if f".{parts[0]}." in name]:
            found = [weights.pop(other) for part in parts if (other := name.replace(parts[0], part)) in weights]
            weights[name.replace(parts[0], fused)] = torch.cat(found)
    return weights


def resident_decoder(model, max_rows=16, prefill_tokens=24, ops=plain, pages=400, page_size=4, speculation="auto"):
    config, spec = model.config.get_text_config(), ModelSpec.from_config(model.config)
    size = pages * page_size * spec.kv_bytes(model.dtype) + 2 * max_rows * spec.state_bytes
    memory = torch.full((size,), 255, dtype=torch.uint8, device=model.device)  # NaN, so that a stray read shows
    parts = Parts(
        config,
        fused_weights(model),
        Cache(spec, [memory], model.dtype, page_size, max_rows, pages * page_size),
        plain.scan,
        model.dtype,
    )
    length = min(config.max_position_embeddings, pages * page_size)
    resident = Model(ops, model, parts, length)
    return ResidentDecoder(resident, tiny_tokenizer(), None, prefill_tokens, speculation)


@contextmanager
def resident_sampler(model, processing_class, monkeypatch, kind=RolloutSampler):
    """It starts as a user's does, and is compared with the policy. A CPU is let in, with the plain operations.

    There the engine is also made to keep the weights that it would pack away.
    """
    from rollout.backends.vllm import backend, internals

    engine_kwargs = {"kv_cache_memory_bytes": 1 << 27, "enforce_eager": True}
    if DEVICE.type == "cpu":
        from vllm.model_executor.layers import utils

        pack = utils.dispatch_cpu_unquantized_gemm
        monkeypatch.setattr(utils, pack.__name__, lambda layer, remove_weight: pack(layer, False))
        monkeypatch.setattr(internals, "delta_rule", plain.scan)
        monkeypatch.setattr(backend, "why_not_resident", lambda *_: None)
        monkeypatch.setattr(backend, "resident_ops", lambda: plain)
    elif model.config.model_type == "gemma4_text":
        engine_kwargs["attention_backend"] = "TRITON_ATTN"  # its default needs CUTLASS's Python package
    config = RolloutConfig(max_model_len=512, engine_kwargs=engine_kwargs)
    with kind(model, processing_class, config) as sampler:
        assert sampler._core.backend.describe() == "Sampling with the resident decoder."
        yield sampler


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
        assert sample.logprobs == pytest.approx(reference.logprobs, abs=1e-3)


def reference(model, prompts, sampling, limits=None):
    return decode(TransformersDecoder(Policy(model), tiny_tokenizer()), prompts, sampling, limits)[0]
