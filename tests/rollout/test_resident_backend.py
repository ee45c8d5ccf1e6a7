"""The resident decoder behind a sampler: its weights, its memory, its images, and an engine that starts later."""

import copy
import sys

import pytest
import torch

from rollout import Prompt, RolloutConfig, RolloutError, RolloutSampler, Sampling
from rollout.backends.resident.vision import Vision
from tests.helpers.families import family_model, gemma_3_with_processor
from tests.helpers.images import picture, processor
from tests.helpers.models import DEVICE, gaps, random_prompt, randomise, tiny_tokenizer
from tests.helpers.resident import allow_resident, decoder_of, resident_sampler

ON_GPU = DEVICE.type == "cuda"
FREE = {"max_tokens": 20, "ignore_eos": True, "logit_bias": dict.fromkeys(range(4), -100)}  # no marks of images


def model_of(family, **overrides):
    return family_model(family, torch.bfloat16 if ON_GPU else torch.float32, **overrides).to(DEVICE)


def limit(sampler):
    """Of the mean gap. Reading one wrong page gives about 1."""
    return 1e-4 if sampler._core.backend.dtype == torch.float32 else 0.06


@pytest.mark.parametrize(
    "family", ["gemma3", "gemma4_text", "granite", "olmo2", "olmo3", "phi3", "qwen3_5_text", "smollm3"]
)
def test_each_call_has_the_current_weights(family, monkeypatch):
    model, prompts = model_of(family), [random_prompt(length) for length in (1, 65, 150)]
    with resident_sampler(model, tiny_tokenizer(), monkeypatch) as sampler:
        for seed in (1, 2):
            completions = sampler.generate(prompts, Sampling(max_tokens=10, ignore_eos=True), n=2)
            assert sampler.stats.decoder == "resident"
            assert gaps(copy.deepcopy(model).float(), completions).mean() < limit(sampler)
            randomise(model, seed)


@pytest.mark.cpu
def test_an_engine_starts_for_the_calls_that_need_it_and_only_one_holds_memory(monkeypatch, caplog):
    monkeypatch.setattr("rollout.backends.vllm.backend.misreads_images", lambda _: False)  # as on a GPU
    model, vision = gemma_3_with_processor()
    with resident_sampler(model, vision, monkeypatch) as sampler:
        backend, prompt = sampler._core.backend, random_prompt(140)
        assert backend._engine is None
        for seed, decoder in enumerate(["engine", "engine", "resident", "engine", "resident"]):
            randomise(model, seed)
            extra = {"min_tokens": 0} if decoder == "engine" else {}
            completions = sampler.submit(prompt, Sampling(max_tokens=4, extra=extra), n=2).result(60)
            assert (sampler.stats.decoder, backend._built is None) == (decoder, decoder == "engine")
            assert gaps(model, completions).max() < 1e-3
        sampler.generate([Prompt("<start_of_image>", images=[picture(8, 8, 0)])], Sampling(**FREE))
        assert sampler.stats.decoder == "engine"
        with pytest.raises(ValueError, match="vLLM refused `extra`"):
            sampler.generate([prompt], Sampling(extra={"no_such_option": 1}))
    assert caplog.text.count("needs vLLM's engine, which now starts") == 1


@pytest.mark.cpu
def test_a_call_whose_engine_does_not_fit_names_the_setting_and_others_go_on(monkeypatch):
    allow_resident(monkeypatch)
    model, extra = model_of("llama"), Sampling(max_tokens=2, extra={"min_tokens": 0})
    with RolloutSampler(model, tiny_tokenizer(), RolloutConfig(max_model_len=64, reserve=0)) as sampler:
        monkeypatch.setattr("rollout.memory.sizes.budget_bytes", lambda *_: 1 << 20)
        with pytest.raises(ValueError, match=r'(?s)cannot start now. Set `decoder="engine"`.*The job needs'):
            sampler.generate([[5]], extra)
        assert gaps(model, sampler.generate([[5]], Sampling(max_tokens=2))).max() < 1e-3


def test_it_serves_where_vllm_is_not_installed(monkeypatch):
    monkeypatch.setitem(sys.modules, "vllm", None)  # so that it is not found, and importing it fails
    model = model_of("qwen3_5_text")
    with resident_sampler(model, tiny_tokenizer(), monkeypatch) as sampler:
        completions = sampler.generate([random_prompt(9)], Sampling(max_tokens=4))
        assert gaps(copy.deepcopy(model).float(), completions).mean() < limit(sampler)
        with pytest.raises(ValueError, match=r"needs vLLM\. Install"):
            sampler.generate([[5]], Sampling(extra={"min_tokens": 0}))


@pytest.mark.cpu
@pytest.mark.parametrize(
    ("decoder", "has_vllm", "then"),
    [("auto", True, "engine"), ("auto", False, "transformers"), ("resident", True, None)],
)
def test_a_resident_decoder_that_does_not_match_gives_way(decoder, has_vllm, then, monkeypatch, caplog):
    allow_resident(monkeypatch)
    monkeypatch.setattr("rollout.backends.resident.ops.plain.attend", lambda queries, *_: queries)
    if not has_vllm:
        monkeypatch.setitem(sys.modules, "vllm", None)
    model, config = model_of("llama"), RolloutConfig(decoder=decoder, max_model_len=256)
    if not then:
        with pytest.raises(RolloutError, match="resident decoder cannot serve this job: its logprobs"):
            RolloutSampler(model, tiny_tokenizer(), config)
        return
    with RolloutSampler(model, tiny_tokenizer(), config) as sampler:
        assert gaps(model, sampler.generate([random_prompt(9)], Sampling(max_tokens=4))).max() < 1e-3
        assert sampler.stats.decoder == then
    assert caplog.text.count("resident decoder cannot serve this job: its logprobs") == 1


@pytest.mark.gpu
def test_gemma_3_attends_both_ways_within_an_image(monkeypatch):
    (model, vision), text, image = gemma_3_with_processor(torch.bfloat16), "a<start_of_image>b", picture(16, 16, 0)
    marks = dict.fromkeys([model.config.image_token_id], -100)
    with resident_sampler(model.to(DEVICE), vision, monkeypatch) as sampler:
        drawn = sampler.generate([Prompt(text, images=[image])], Sampling(max_tokens=4, logit_bias=marks), n=16)
    exact, pixels = copy.deepcopy(model).float(), vision.image_processor([image], return_tensors="pt").pixel_values

    @torch.no_grad()
    def gap(one, both_ways):
        ids, count = torch.tensor([one.prompt_token_ids + one.token_ids], device=DEVICE), len(one.token_ids)
        kinds = (ids == model.config.image_token_id).long() * both_ways
        logits = exact(ids, pixels.to(DEVICE), token_type_ids=kinds).logits[0, -count - 1 : -1].cpu()
        logits[:, list(marks)] -= 100
        return (logits.log_softmax(1)[range(count), one.token_ids] - torch.tensor(one.logprobs)).abs().mean()

    right, causal = (sum(gap(one, both_ways) for one in drawn) / len(drawn) for both_ways in (True, False))
    assert right < min(0.06, causal)


def gap_with_images(model, completion, images):
    ids = torch.tensor([completion.prompt_token_ids + completion.token_ids], device=DEVICE)
    inputs = processor().image_processor(images=images, return_tensors="pt").to(DEVICE) if images else {}
    with torch.no_grad():
        model.base_model.rope_deltas = None
        logits = model(input_ids=ids, mm_token_type_ids=(ids == 3).int(), **inputs).logits[0].cpu()
    logits[:, :4] -= 100
    count = len(completion.token_ids)
    expected = logits[-count - 1 : -1].log_softmax(1)[range(count), completion.token_ids]
    return (expected - torch.tensor(completion.logprobs)).abs().mean()


@pytest.mark.parametrize("family", ["qwen2_5_vl", "qwen3_vl"])
def test_prompts_that_share_a_prefill_have_their_images_encoded_together(family, monkeypatch):
    encoded, encode = [], Vision._encode
    monkeypatch.setattr(Vision, "_encode", lambda *args: encoded.append(len(args[2])) or encode(*args))
    model, shown = model_of(family), [[picture(32, 32, 0)], [picture(16, 40, 1), picture(24, 8, 2)], [picture(8, 8, 3)]]
    prompts = [Prompt("<s><end></s>" * len(images) + "Say what it shows.", images=images) for images in shown]
    with resident_sampler(model, processor(), monkeypatch) as sampler:
        for most_patches, images_a_pass in [(10_000, [4]), (1, [1, 1, 2])]:
            monkeypatch.setattr("rollout.backends.resident.vision._MOST_PATCHES", most_patches)
            sampler.sync_weights()
            encoded.clear()
            completions, exact = sampler.generate(prompts, Sampling(**FREE)), copy.deepcopy(model).float()
            assert sorted(encoded) == images_a_pass
            assert max(map(gap_with_images, [exact] * 3, completions, shown)) < 1.5 * limit(sampler)


@pytest.mark.parametrize("family", ["qwen2_5_vl", "qwen3_vl", "qwen3_5"])
def test_images_are_encoded_once_and_never_share_cache_with_others(family, monkeypatch):
    encoded, encode = [], Vision._encode
    monkeypatch.setattr(Vision, "_encode", lambda *args: encoded.append(len(args[2])) or encode(*args))
    model, text = model_of(family), "Look: <s><end></s>" + "and say what it shows. " * 4
    shown = [[picture(32, 32, 0)], [picture(32, 32, 1)], [picture(16, 40, 2), picture(24, 8, 3)], []]
    contents = [text, text, text + "<s><end></s>!", "No image. " * 9]
    prompts = [Prompt(content, images=images) for content, images in zip(contents, shown, strict=True)]
    with resident_sampler(model, processor(), monkeypatch) as sampler:
        decoder_of(sampler)._prefill_tokens = 15  # so that chunks end inside images
        exact = copy.deepcopy(model).float()
        for call in ("cold", "with the pages of each image still cached"):
            completions = sampler.generate(prompts, Sampling(**FREE), n=2)
            assert sampler.stats.decoder == "resident"
            found = [gap_with_images(exact, one, shown[row // 2]) for row, one in enumerate(completions)]
            assert max(found) < 1.5 * limit(sampler)
            assert call != "cold" or sorted(encoded) == [1, 1, 2]
        draws = []
        sampler._core.record = lambda made, _: draws.extend(made)
        sampler.generate(prompts, Sampling(**FREE))
        check = sampler._core.logprob_check(None)
        for pair in (draws[1:3], draws[3:] + draws[:1]):  # two rows share a pass, with any images of their own
            assert check.run(pair).max() < 10 * limit(sampler)
        if family == "qwen3_5":  # a kept state goes on after its own image, and after no other
            chat = completions[0].prompt_token_ids + completions[0].token_ids + [9]
            for images, prefilled in [(shown[1], len(chat)), (shown[0], 2)]:
                (later,) = sampler.generate([Prompt(chat, images=images)], Sampling(**FREE))
                assert sampler.stats.prefill_tokens == prefilled
                assert gap_with_images(exact, later, images) < 1.5 * limit(sampler)
