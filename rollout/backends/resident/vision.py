"""Images in prompts, for Qwen's models: their features, and the rotary positions of the tokens around them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from rollout.images import Images, joined_features
from rollout.model.policy import Policy
from rollout.prompts import Tokens

_MOST_PATCHES = 16384  # that several prompts' images are joined up to. Their activations stay within a prefill's.


@dataclass(eq=False)
class PromptImages:
    pixels: Tensor
    grids: Tensor
    tokens: int
    features: Tensor | None = None  # [tokens, levels * hidden size], once they have been encoded


class ImageLayout(NamedTuple):
    """Where one prompt's image tokens are, with the prompt's rotary positions and its images."""

    places: np.ndarray  # the indices of the image tokens
    positions: np.ndarray  # [3, tokens]
    shift: int  # rotary position minus cache index, for the tokens after the prompt
    images: PromptImages


class Vision:
    def __init__(self, policy: Policy, image_processor: Any, device: torch.device, dtype: torch.dtype) -> None:
        """The policy's own encoder makes the features, which the decoder takes on `device` and in `dtype`."""
        self._policy, self._processor, self._device, self._dtype = policy, image_processor, device, dtype
        self._base = policy.base.base_model
        self.forget()

    def forget(self) -> None:
        self._last: tuple[bytes, PromptImages] | None = None

    def lay_out(self, prompt: Tokens, images: Images) -> ImageLayout:
        # Prompts with the same images come one after another.
        if not self._last or self._last[0] != images.digest:
            made = self._processor(images=list(images.pixels), return_tensors="pt")
            pixels, grids = made["pixel_values"], made["image_grid_thw"]
            tokens = int(grids.prod(1).sum()) // self._base.config.vision_config.spatial_merge_size**2
            self._last = images.digest, PromptImages(pixels, grids, tokens)
        shown, ids = self._last[1], torch.tensor([prompt])
        is_image, wanted = ids == self._base.config.image_token_id, shown.tokens
        if (found := int(is_image.sum())) != wanted or is_image[0, -1]:
            raise ValueError(f"A prompt has {found} image tokens. Its images need {wanted}, and a token after them.")
        positions, shift = self._base.get_rope_index(ids, is_image.int(), image_grid_thw=shown.grids)
        return ImageLayout(np.flatnonzero(is_image[0].numpy()), positions[:, 0].numpy(), int(shift), shown)

    def features(self, wanted: Sequence[PromptImages]) -> list[Tensor]:
        """Encodes those that are new, several in a pass, since a pass over one image waits for the host."""
        waiting = [one for one in dict.fromkeys(wanted) if one.features is None]
        while waiting:
            patches = np.cumsum([len(one.pixels) for one in waiting])
            count = max(1, int(np.searchsorted(patches, _MOST_PATCHES, "right")))
            some, waiting = waiting[:count], waiting[count:]
            encoded = self._encode(torch.cat([one.pixels for one in some]), torch.cat([one.grids for one in some]))
            for one, features in zip(some, encoded.split([one.tokens for one in some]), strict=True):
                one.features = features
        return [one.features for one in wanted if one.features is not None]

    def _encode(self, pixels: Tensor, grids: Tensor) -> Tensor:
        encoder = self._base.visual
        device, is_mixed = next(encoder.parameters()).device, self._dtype != torch.float32
        with self._policy.evaluating(encoder), torch.autocast(device.type, self._dtype, is_mixed):
            encoded = self._base.get_image_features(pixels.to(device), grids.to(device), return_dict=True)
        levels = [encoded.pooler_output, *(encoded.get("deepstack_features") or [])]
        return torch.cat([joined_features(level).to(self._device, self._dtype) for level in levels], 1)
