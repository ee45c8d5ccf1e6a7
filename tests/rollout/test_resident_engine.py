"""The resident decoder over a real engine's weights, memory and image encoder, for the families beyond Llama."""

import copy

import pytest
import torch

from rollout import Prompt, Sampling
from rollout.backends.vllm import internals
from tests.helpers.families import family_model, gemma_3_with_processor
from tests.helpers.images import picture, processor
from tests.helpers.models import DEVICE, gaps, random_prompt, randomise, tiny_tokenizer
from tests.helpers.resident import resident_sampler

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
def test_decoders_take_turns_on_the_current_weights(family, monkeypatch):
    model, prompts = model_of(family), [random_prompt(length) for length in (1, 65, 150)]
    with resident_sampler(model, tiny_tokenizer(), monkeypatch) as sampler:
        for seed, decoder in enumerate(["resident", "engine", "resident"]):
            extra = {"min_tokens": 0} if decoder == "engine" else {}
            completions = sampler.generate(prompts, Sampling(max_tokens=20, ignore_eos=True, extra=extra), n=3)
            assert sampler.stats.decoder == decoder
            assert gaps(copy.deepcopy(model).float(), completions).mean() < limit(sampler), decoder
            randomise(model, seed + 1)
            sampler.sync_weights()


@pytest.mark.cpu
def test_what_the_resident_decoder_cannot_serve_goes_to_the_engine_with_one_warning(monkeypatch, caplog):
    monkeypatch.setattr("rollout.backends.vllm.backend.misreads_images", lambda _: False)  # as on a GPU
    with resident_sampler(*gemma_3_with_processor(), monkeypatch) as sampler:
        sampler._core.backend._resident.longest_row, sampler._core.backend._expects_resident = 64, True
        prompts = [random_prompt(45), Prompt("<start_of_image>", images=[picture(8, 8, 0)]), random_prompt(44)]
        for prompt, decoder in zip(prompts, ["engine", "engine", "resident"], strict=True):
            sampler.generate([prompt], Sampling(**FREE))
            assert sampler.stats.decoder == decoder
    assert caplog.text.count("Sampling with the engine decoder, as a row of over 64 tokens") == 1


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


@pytest.mark.parametrize("family", ["qwen2_5_vl", "qwen3_vl", "qwen3_5"])
def test_images_are_encoded_once_and_never_share_cache_with_others(family, monkeypatch):
    encoded, encode = [], internals.encode_images
    monkeypatch.setattr(internals, "encode_images", lambda *args: encoded.append(len(args[2])) or encode(*args))
    model, text = model_of(family), "Look: <s><end></s>" + "and say what it shows. " * 4
    shown = [[picture(32, 32, 0)], [picture(32, 32, 1)], [picture(16, 40, 2), picture(24, 8, 3)], []]
    contents = [text, text, text + "<s><end></s>!", "No image. " * 9]
    prompts = [Prompt(content, images=images) for content, images in zip(contents, shown, strict=True)]
    with resident_sampler(model, processor(), monkeypatch) as sampler:
        sampler._core.backend._resident._prefill_tokens = 15  # so that chunks end inside images
        exact = copy.deepcopy(model).float()
        for call in ("cold", "with the pages of each image still cached"):
            completions = sampler.generate(prompts, Sampling(**FREE), n=2)
            assert sampler.stats.decoder == "resident"
            found = [gap_with_images(exact, one, shown[row // 2]) for row, one in enumerate(completions)]
            assert max(found) < 1.5 * limit(sampler)
            assert call != "cold" or sorted(encoded) == [1, 1, 2]
