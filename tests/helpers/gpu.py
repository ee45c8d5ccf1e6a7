"""Tiny bf16 models in real GPU engines."""

import copy
from contextlib import contextmanager

import pytest
import torch

from rollout import RolloutConfig, RolloutSampler, Sampling
from rollout.backends.resident.eligibility import why_no_fp8_on
from tests.helpers.models import DEVICE, gaps, random_prompt, tiny_model, tiny_tokenizer

SHAPE = {"hidden_size": 256, "intermediate_size": 512, "head_dim": 128, "max_position_embeddings": 50000}
RAGGED = [random_prompt(length) for length in (1, 64, 65, 300, 1111)]
BF16_GAP = 0.05  # mean. Reading one wrong page gives about 1 on these models.
needs_fp8 = pytest.mark.skipif(bool(why_no_fp8_on(DEVICE)), reason="this GPU has no FP8")


def free(max_tokens=40, engine=False, **settings):
    return Sampling(max_tokens=max_tokens, ignore_eos=True, extra={"min_tokens": 0} if engine else {}, **settings)


def gpu_model(family="llama", **overrides):
    return tiny_model(family, dtype=torch.bfloat16, device=DEVICE, **SHAPE | overrides)


def mean_gap(model, completions, temperature=1.0):
    """From the same weights computed in float32."""
    exact = copy.deepcopy(model).float()
    return gaps(exact, completions, temperature).mean().item()


@contextmanager
def sampling_from(model, decoder="resident", max_model_len=2048, **engine_kwargs):
    engine_kwargs = {"kv_cache_memory_bytes": 1 << 28} | engine_kwargs
    config = RolloutConfig(decoder=decoder, max_model_len=max_model_len, engine_kwargs=engine_kwargs)
    with RolloutSampler(model, tiny_tokenizer(), config) as sampler:
        yield sampler


def as_an_older_gpu(monkeypatch):
    """The resident decoder's kernels then launch one after another, and choose their tiles by timing them."""
    from rollout.backends.resident.ops.kernels import launch

    older = launch.gpu(DEVICE)._replace(hopper=False)
    monkeypatch.setattr(launch, "_describe", lambda _: older)
