"""The draft head with its kernels, and with its drafts and its lessons in CUDA graphs."""

import pytest
import torch

from rollout import RolloutConfig, RolloutSampler, Sampling
from tests.helpers.families import family_model
from tests.helpers.models import DEVICE, policy_logprobs, random_prompt, tiny_tokenizer
from tests.helpers.resident import decoder_of

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("sleeps", [False, True])
def test_it_learns_and_a_seed_repeats_its_drafts(sleeps):
    model, runs = family_model("qwen3", torch.bfloat16, device=DEVICE), []
    engine_kwargs = {"kv_cache_memory_bytes": 1 << 27, "enable_sleep_mode": sleeps}
    config = RolloutConfig(draft_head=True, max_model_len=512, engine_kwargs=engine_kwargs)
    for _ in range(2):
        with RolloutSampler(model, tiny_tokenizer(), config) as sampler:
            accepted = []
            for call in range(12):
                completions = sampler.generate([random_prompt(9, call)], Sampling(ignore_eos=True), n=16)
                accepted.append(sampler.stats.accepted_drafts / sampler.stats.completion_tokens)
            assert decoder_of(sampler)._speculation.drafts.drafter == "head"
        runs.append((accepted, completions))
    assert runs[0] == runs[1]
    assert accepted[-1] > accepted[0] + 0.1
    one = completions[0]
    gaps = policy_logprobs(model, one.prompt_token_ids, one.token_ids).cpu() - torch.tensor(one.logprobs)
    assert gaps.abs().mean() < 0.03
