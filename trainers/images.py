"""TRL gives the processor each row's images, twice. A group's rows have the same ones."""

import copy
from functools import partial
from typing import Any

import torch
from transformers import BatchFeature
from transformers.image_utils import make_flat_list_of_images

_FIELDS = ["pixel_values", "image_grid_thw"]


def with_each_image_once(processor: Any, device: torch.device) -> Any:
    """For Qwen's form of images, a copy that prepares an image once, and repeats its pixels on the device."""
    if getattr(getattr(processor, "image_processor", None), "model_input_names", None) != _FIELDS:
        return processor
    stand_in = copy.copy(processor)
    stand_in.image_processor = copy.copy(processor.image_processor)
    stand_in.image_processor.preprocess = partial(_preprocess, processor.image_processor, device)
    return stand_in


def _preprocess(image_processor: Any, device: torch.device, images: Any, **options: Any) -> BatchFeature:
    images = make_flat_list_of_images(images)
    distinct = {id(image): image for image in images}
    if len(distinct) == len(images):
        return image_processor(images, **options)
    made = image_processor(list(distinct.values()), **options | {"return_tensors": "pt"})
    pixels, grids = (made[name] for name in _FIELDS)
    of_image = dict(
        zip(distinct, zip(pixels.to(device).split(grids.prod(1).tolist()), grids, strict=True), strict=True)
    )
    parts, grids = zip(*(of_image[id(image)] for image in images), strict=True)
    return BatchFeature({"pixel_values": torch.cat(parts), "image_grid_thw": torch.stack(grids)})
