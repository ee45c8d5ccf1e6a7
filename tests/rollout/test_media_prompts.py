"""A prompt whose media the sampler would drop is refused by name."""

import numpy as np
import pytest
from PIL import Image
from transformers import Qwen2VLImageProcessor, Qwen3VLProcessor, Qwen3VLVideoProcessor

from rollout import Prompt, Sampling
from rollout.prompts import PromptEncoder
from tests.helpers.models import tiny_tokenizer

MARKS = ["<|image_pad|>", "<|video_pad|>", "<|vision_start|>", "<|vision_end|>"]
TEMPLATE = (
    "{% for m in messages %}{% for part in m.content %}{{ part.text if part.type == 'text' else "
    "'<|vision_start|><|' + part.type + '_pad|><|vision_end|>' }}{% endfor %}{% endfor %}"
)
IMAGE, VIDEO = Image.new("RGB", (16, 16)), np.zeros((2, 16, 16, 3), np.uint8)


@pytest.fixture(scope="module")
def processor():
    tokenizer = tiny_tokenizer()
    tokenizer.add_tokens(MARKS, special_tokens=True)
    images = Qwen2VLImageProcessor(patch_size=4, min_pixels=64, max_pixels=1024)
    videos = Qwen3VLVideoProcessor(patch_size=4, size={"shortest_edge": 64, "longest_edge": 1024})
    return Qwen3VLProcessor(images, tokenizer, videos, chat_template=TEMPLATE)


def encode(processor, row):
    return PromptEncoder(processor, {}, 264, 512).encode_rows(["hi", row], Sampling())[1]


def chat(**part):
    return [{"role": "user", "content": [part, {"type": "text", "text": "What is this?"}]}]


@pytest.mark.parametrize("kind", ["video", "audio", "image_url"])
def test_a_part_of_another_kind_is_named(processor, kind):
    with pytest.raises(ValueError, match=f"Row 1: .* not text or image, but '{kind}'"):
        encode(processor, chat(type=kind, **{kind: VIDEO}))


def test_a_video_is_refused_once_it_has_become_text_or_token_ids(processor):
    text = processor.apply_chat_template(chat(type="video", video=VIDEO))
    (ids,) = processor(text=[text], videos=[VIDEO], do_sample_frames=False)["input_ids"]
    for row in (text, ids):
        with pytest.raises(ValueError, match="Row 1: the prompt holds video tokens"):
            encode(processor, row)


def test_an_image_must_come_with_its_place(processor):
    request = encode(processor, chat(type="image", image=IMAGE))
    assert encode(processor, Prompt(chat(type="image"), images=[IMAGE])).tokens == request.tokens
    with pytest.raises(ValueError, match="an image part has no 'image'"):
        encode(processor, chat(type="image", path="cat.png"))
    with pytest.raises(ValueError, match="but not the image"):
        encode(processor, request.tokens.tolist())
