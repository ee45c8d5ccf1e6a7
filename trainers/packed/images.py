"""The images of a batch's rows, as pixels in Qwen's form. TRL would make them anew for each row of each pass."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

_QWEN_INPUTS = {"pixel_values", "image_grid_thw", "mm_token_type_ids"}
RowImages = Sequence[Any] | None
ImageInputs = Callable[[Sequence[RowImages], Tensor], dict[str, Tensor]]
"""TRL's `_get_image_inputs`, which takes rows' images and token ids."""


@dataclass(eq=False)
class Pixels:
    """All of one row's. Rows with equal images hold the same object."""

    number: int
    pixel_values: Tensor
    grids: Tensor


class ImageReader:
    """Makes the pixels of each row's images once for a batch, however many rows and scoring calls use them."""

    def __init__(self, image_inputs: ImageInputs, image_token: int) -> None:
        self.image_inputs, self._image_token = image_inputs, image_token
        # Each entry holds its images too, so that no other object can get their ids.
        self._by_identity: dict[tuple[int, ...], tuple[RowImages, Pixels | None]] = {}
        self._by_sum: dict[int, list[Pixels]] = defaultdict(list)

    def can_read(self, rows: Sequence[RowImages], ids: Tensor, width: int) -> bool:
        """Whether all images are of Qwen's form, and before the prompts' last tokens. `width` is the completions'."""
        if (ids[:, -width - 1 :] == self._image_token).any():
            return False
        return all(self._read(images, ids) for images in rows if images)

    def read(self, rows: Sequence[RowImages], ids: Tensor) -> list[Pixels | None]:
        """None for a row without images."""
        return [self._read(images, ids) if images else None for images in rows]

    def clear(self) -> None:
        self._by_identity.clear()
        self._by_sum.clear()

    def _read(self, images: Sequence[Any], ids: Tensor) -> Pixels | None:
        key = tuple(map(id, images))
        if key not in self._by_identity:
            inputs = self.image_inputs([images], ids[:1])
            is_known = inputs.keys() == _QWEN_INPUTS
            found = self._shared(inputs["pixel_values"], inputs["image_grid_thw"]) if is_known else None
            self._by_identity[key] = images, found
        return self._by_identity[key][1]

    def _shared(self, pixels: Tensor, grids: Tensor) -> Pixels:
        candidates = self._by_sum[round(float(pixels.sum(dtype=torch.float64)))]
        for one in candidates:
            if one.grids.equal(grids) and one.pixel_values.equal(pixels):
                return one
        candidates.append(Pixels(len(self._by_identity), pixels, grids))
        return candidates[-1]


def trains_encoder(model: Any) -> bool:
    """Or any other weight outside the language model."""
    language = {id(one) for part in (model.get_decoder(), model.get_output_embeddings()) for one in part.parameters()}
    return any(one.requires_grad and id(one) not in language for one in model.parameters())
