"""Images in prompts, for Qwen's models: their features, and the rotary positions of the tokens around them."""

from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from rollout.images import Images
from rollout.prompts import Tokens


class ImageLayout(NamedTuple):
    """Where one prompt's image tokens are, with the prompt's rotary positions and image features."""

    places: np.ndarray  # the indices of the image tokens
    positions: np.ndarray  # [3, tokens]
    shift: int  # rotary position minus cache index, for the tokens after the prompt
    features: Callable[[], Tensor]  # [image tokens, levels * hidden size], encoded when first asked for


class Vision:
    def __init__(self, meta_model: Any, image_processor: Any, encode: Callable[[Tensor, Tensor], Tensor]) -> None:
        """`encode` turns the processor's `pixel_values` and `image_grid_thw` into image features."""
        self._base, self._processor, self._encode = meta_model.base_model, image_processor, encode
        self.forget()

    def forget(self) -> None:
        self._last: tuple[bytes, Tensor, Callable[[], Tensor]] | None = None

    def lay_out(self, prompt: Tokens, images: Images) -> ImageLayout:
        # Prompts with the same images come one after another.
        if not self._last or self._last[0] != images.digest:
            made = self._processor(images=list(images.pixels), return_tensors="pt")
            pixels, grids = made["pixel_values"], made["image_grid_thw"]
            self._last = images.digest, grids, cache(lambda: self._encode(pixels, grids))
        _, grids, features = self._last
        ids, config = torch.tensor([prompt]), self._base.config
        is_image = ids == config.image_token_id
        wanted = int(grids.prod(1).sum()) // config.vision_config.spatial_merge_size**2
        if (found := int(is_image.sum())) != wanted or is_image[0, -1]:
            raise ValueError(f"A prompt has {found} image tokens. Its images need {wanted}, and a token after them.")
        positions, shift = self._base.get_rope_index(ids, is_image.int(), image_grid_thw=grids)
        return ImageLayout(np.flatnonzero(is_image[0].numpy()), positions[:, 0].numpy(), int(shift), features)
