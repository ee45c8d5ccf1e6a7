"""Images in prompts, for Qwen's models: their features, and the rotary positions of the tokens around them."""

from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from rollout.images import Images, joined_features
from rollout.model.policy import Policy
from rollout.prompts import Tokens


class ImageLayout(NamedTuple):
    """Where one prompt's image tokens are, with the prompt's rotary positions and image features."""

    places: np.ndarray  # the indices of the image tokens
    positions: np.ndarray  # [3, tokens]
    shift: int  # rotary position minus cache index, for the tokens after the prompt
    features: Callable[[], Tensor]  # [image tokens, levels * hidden size], encoded when first asked for


class Vision:
    def __init__(self, policy: Policy, image_processor: Any, device: torch.device, dtype: torch.dtype) -> None:
        """The policy's own encoder makes the features, which the decoder takes on `device` and in `dtype`."""
        self._policy, self._processor, self._device, self._dtype = policy, image_processor, device, dtype
        self._base = policy.base.base_model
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

    def _encode(self, pixels: Tensor, grids: Tensor) -> Tensor:
        encoder = self._base.visual
        device, is_mixed = next(encoder.parameters()).device, self._dtype != torch.float32
        with self._policy.evaluating(encoder), torch.autocast(device.type, self._dtype, is_mixed):
            encoded = self._base.get_image_features(pixels.to(device), grids.to(device), return_dict=True)
        levels = [encoded.pooler_output, *(encoded.get("deepstack_features") or [])]
        return torch.cat([joined_features(level).to(self._device, self._dtype) for level in levels], 1)
