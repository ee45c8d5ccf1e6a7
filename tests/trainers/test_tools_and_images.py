"""Rollouts of several turns, and prompts with images, through real vLLM."""

import numpy as np
import pytest
import torch
import trl
from datasets import Dataset
from PIL import ExifTags, Image
from tokenizers import Tokenizer, models
from transformers import (
    AutoConfig,
    AutoModelForImageTextToText,
    AutoProcessor,
    Gemma3ImageProcessor,
    Gemma3Processor,
    PreTrainedTokenizerFast,
)

from rollout import Prompt, RolloutConfig, RolloutSampler, Sampling
from rollout.images import ImageEncoder
from tests.helpers.images import picture
from tests.helpers.models import randomise, tiny_model, tiny_tokenizer
from tests.helpers.tools import ToolUser
from tests.helpers.training import GAP, build_trainer, logged

pytestmark = pytest.mark.cpu
VLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
RED, BLUE = (Image.new("RGB", (64, 24), colour) for colour in ("red", "blue"))
QUESTION = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "Which colour?"}]}]


@pytest.mark.parametrize("environment", [False, True])
def test_tool_turns_train_on_one_sync_and_within_the_budget(tmp_path, environment):
    user = ToolUser(turns=3)
    trainer = user.trainer(tmp_path, environment, top_p=0.9, use_vllm=True, max_steps=2)
    trainer.train()
    trainer.sampler.close()
    assert max(logged(trainer, "tools/call_frequency")) > 1
    assert max(logged(trainer, GAP)) < 1e-3
    assert user.syncs == 2
    first = min(length for length, _ in user.limits)
    assert len({limit for _, limit in user.limits}) > 3
    assert all(300 <= length - first + limit <= 301 for length, limit in user.limits)  # prompts differ by a digit


def processor():
    return AutoProcessor.from_pretrained(VLM, size={"longest_edge": 1024})  # the least that vLLM takes


def gap(model, vision, completion, image):
    text = vision.apply_chat_template(QUESTION, add_generation_prompt=True)
    inputs = vision(text=text, images=[image], return_tensors="pt")
    assert completion.prompt_token_ids == inputs.input_ids[0].tolist()
    ids = torch.tensor([completion.prompt_token_ids + completion.token_ids[:-1]])
    with torch.no_grad():
        logits = model(ids, pixel_values=inputs.pixel_values).logits[0, -len(completion.token_ids) :]
    expected = logits.log_softmax(-1)[range(len(logits)), completion.token_ids]
    return (expected - torch.tensor(completion.logprobs)).abs().max()


def test_a_real_vision_model_tells_images_apart_under_equal_text():
    model, vision = AutoModelForImageTextToText.from_pretrained(VLM, dtype=torch.float32), processor()
    engine = {"kv_cache_memory_bytes": 1 << 28, "max_num_batched_tokens": 512}  # vLLM runs that many as it starts
    with RolloutSampler(model, vision, RolloutConfig(max_model_len=1280, engine_kwargs=engine)) as sampler:
        rows = [Prompt(QUESTION, images=[image]) for image in (RED, BLUE, RED.copy())]
        red, blue, _ = sampler.generate(rows, Sampling(max_tokens=3, temperature=0))
        assert sampler.stats.unique_prompts == 2
        assert ("red" in red.text.lower(), "blue" in blue.text.lower()) == (True, True)
        assert gap(model, vision, blue, BLUE) < 1e-3
        with pytest.raises(ValueError, match="Row 0: the prompt has places for 1 images, but 2"):
            sampler.generate([Prompt(QUESTION, images=[RED, BLUE])])


def test_a_vision_model_trains_and_a_sync_forgets_encoded_images(tmp_path):
    config = AutoConfig.from_pretrained(VLM)
    small = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    config.vision_config.update(small)
    config.text_config.update(small | {"num_key_value_heads": 2, "head_dim": 32})
    model = randomise(AutoModelForImageTextToText.from_config(config, dtype=torch.float32), 0)
    rows = [{"prompt": [{"role": "user", "content": "Which colour?"}], "image": image} for image in (RED, BLUE)]
    options = {"processing_class": processor(), "train_dataset": Dataset.from_list(rows)}
    settings = {"vllm_max_model_length": 1280, "pad_to_multiple_of": 4}
    settings |= {"per_device_train_batch_size": 4, "num_generations": 2}
    trainer = build_trainer(tmp_path, model, trainer_options=options, **settings)
    prompts = [[{"role": "user", "content": [{"type": "image", "image": one.copy()}]}] for one in (RED, RED, BLUE)]
    ids, images = trainer._tokenize_prompts(prompts)
    assert (ids, images) == trl.GRPOTrainer._tokenize_prompts(trainer, prompts)
    assert images[0][0] is images[1][0]
    arrays = [[{"role": "user", "content": [{"type": "image", "image": np.array(RED)}]}] for _ in range(2)]
    found, shown = trainer._tokenize_prompts([*arrays, rows[0]["prompt"]])
    assert (found[:2], shown[2]) == (ids[:2], [])
    trainer.train()
    assert logged(trainer, "rollout/unique_prompts") == [2] * 3
    assert max(logged(trainer, GAP)) < 1e-3

    vision, sampler = options["processing_class"], trainer.sampler
    (before,) = sampler.generate([Prompt(QUESTION, images=[RED])], Sampling(max_tokens=3))
    with torch.no_grad():  # only what the image goes through
        model.model.connector.modality_projection.proj.weight.neg_()
    sampler.sync_weights()
    (after,) = sampler.generate([Prompt(before.prompt_token_ids, images=[RED])], Sampling(max_tokens=3))
    odd, tags = picture(64, 24, 0), Image.Exif()
    tags[ExifTags.Base.Orientation] = 3
    odd.info["exif"] = tags.tobytes()
    odd.putalpha(100)
    array = np.array(ImageEncoder(vision).pixels_of(odd))  # what becomes of transparency depends on the release
    Image.fromarray(array).save(file := str(tmp_path / "odd.png"))
    forms = [odd, file, array, torch.tensor(array).permute(2, 0, 1)]
    drawn = sampler.generate([Prompt(QUESTION, images=[one]) for one in forms], Sampling(max_tokens=3))
    sampler.close()
    assert sampler.stats.unique_prompts == 1
    assert gap(model, vision, drawn[0], odd) < 1e-3
    assert gap(model, vision, after, RED) < 1e-3
    assert gap(model, vision, before, RED) > 1e-2


@pytest.mark.parametrize("text", ["a\n{0}b", "a{0}\nb", "a{0}b", "{0}b{0}"], ids=repr)
def test_blank_lines_around_an_image_are_taken_back_out(text):
    vocabulary = {token: at for at, token in enumerate(["\n", "\n\n", "\n\n\n", "a", "b"])}
    pieces = Tokenizer(models.BPE(vocabulary, [("\n", "\n"), ("\n\n", "\n")]))
    marks = {"boi_token": "<start_of_image>", "eoi_token": "<end_of_image>", "image_token": "<image_soft_token>"}
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=pieces, pad_token="<pad>", extra_special_tokens=marks)
    encoder = ImageEncoder(Gemma3Processor(Gemma3ImageProcessor(), tokenizer, image_seq_length=4))
    images = [RED] * text.count("{0}")
    expanded, placeholders = encoder.encode_text(text.format("<start_of_image>"), images, add_special_tokens=False)
    assert encoder.collapse(expanded, images) == placeholders


def test_images_without_a_processor_are_refused():
    sampler = RolloutSampler(tiny_model(), tiny_tokenizer(), RolloutConfig(decoder="transformers"))
    with pytest.raises(ValueError, match=r"Row 1: .* processor"):
        sampler.generate(["a", Prompt("a", images=[RED])])
