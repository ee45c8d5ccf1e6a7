"""A group's rows have the same images, which TRL would decode and process again for each of them."""

import copy
from functools import partial
from typing import Any

import torch
from datasets import Dataset
from transformers import BatchFeature
from transformers.image_utils import is_pil_image, make_flat_list_of_images

_FIELDS = ["pixel_values", "image_grid_thw"]


def with_each_row_read_once(data: Any, repeats: int) -> Any:
    """For a data loader, which asks for each row once for each generation, and for the whole batch `repeats` times."""
    # A transform may change a row at random, and then each generation has its own.
    if not isinstance(data, Dataset) or data.format["type"] or not data.features.keys() & {"image", "images"}:
        return data
    stand_in = copy.copy(data)
    stand_in.__getitems__ = _BatchReader(data, repeats)
    return stand_in


class _BatchReader:
    """TRL generates from the first of a batch's repeats, and does not look at the others."""

    def __init__(self, data: Dataset, repeats: int) -> None:
        self._data, self._repeats, self._left = data, repeats, 0
        self._indices: list[int] = []

    def __call__(self, indices: list[int]) -> list[Any]:
        if not self._left or indices != self._indices:
            distinct = list(dict.fromkeys(indices))
            read = dict(zip(distinct, self._data.__getitems__(distinct), strict=True))
            self._rows, self._indices, self._left = [copied(read[at]) for at in indices], indices, self._repeats
        self._left -= 1
        return self._rows


def copied(value: Any) -> Any:
    """An environment or a reward function may draw on its row's image. `deepcopy` takes several times as long."""
    if isinstance(value, dict):
        return {key: copied(item) for key, item in value.items()}
    if isinstance(value, list):
        return [copied(item) for item in value]
    if not is_pil_image(value):
        return value
    image = value.copy()
    image.format, image.filename = value.format, getattr(value, "filename", "")
    return image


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
