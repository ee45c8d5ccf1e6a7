"""Prompts with images, and a tiny processor for them."""

import random

from datasets import Dataset
from PIL import Image
from transformers import Qwen2VLImageProcessor, Qwen2VLProcessor, Qwen2VLVideoProcessor

from tests.helpers.models import tiny_tokenizer
from tests.helpers.parity import scripted

TEMPLATE = (
    "{% for m in messages %}{% for part in m.content %}{{ part.text if part.type == 'text' else '<s><end></s>' }}"
    "{% endfor %}{% endfor %}:"
)


def processor():
    tokenizer = tiny_tokenizer()
    tokenizer.padding_side = "left"
    tokenizer.image_token, tokenizer.video_token = "<end>", "<pad>"
    tokenizer.image_token_id, tokenizer.video_token_id = 3, 999
    images = Qwen2VLImageProcessor(patch_size=4, min_pixels=64, max_pixels=1024)
    return Qwen2VLProcessor(images, tokenizer, Qwen2VLVideoProcessor(), chat_template=TEMPLATE)


def picture(width, height, seed):
    return Image.frombytes("RGB", (width, height), random.Random(seed).randbytes(3 * width * height))


def with_images(but=()):
    """A trainer's options. The prompts' texts are equal. Those numbered in `but` have no image."""
    first = picture(16, 24, 0)
    images = [[first], [first.transpose(Image.FLIP_TOP_BOTTOM)], [picture(24, 16, 1), first], [picture(32, 8, 2)]]
    images = [[] if row in but else own for row, own in enumerate(images)]
    data = Dataset.from_dict({"prompt": [[{"role": "user", "content": "what?"}]] * 4, "images": images})
    return {"train_dataset": data, "eval_dataset": None, "processing_class": processor()}


def rollout(prompts, trainer):
    options = {"tokenize": True, "return_dict": True}
    ids = [trainer.processing_class.apply_chat_template([one], **options)["input_ids"][0] for one in prompts]
    trainer = type("Text", (), {"state": trainer.state, "args": trainer.args, "processing_class": tiny_tokenizer()})
    return scripted()([str(len(one)) for one in ids], trainer) | {"prompt_ids": ids}
