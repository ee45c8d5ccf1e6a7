"""The images of a batch's rows, as Qwen's processors give them. TRL holds a copy for each row."""

from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from trl.trainer.utils import split_pixel_values_by_grid

IMAGE_KEYS = {"pixel_values", "image_grid_thw", "num_images", "mm_token_type_ids"}


@dataclass(eq=False)
class Images:
    """All of one row's. Rows with equal images hold the same object."""

    number: int
    pixel_values: Tensor
    grids: Tensor


def are_in_prompts(batch: dict[str, Any], width: int) -> bool:
    """Whether the batch has images of this form, all before the prompts' last tokens. `width` is the completions'."""
    if any(batch.get(key) is None for key in IMAGE_KEYS):
        return False
    kinds = batch["mm_token_type_ids"]
    return not kinds[:, -width - 1 :].any() and int(kinds.max()) == 1


def images_of(batches: list[dict[str, Any]]) -> list[Images | None]:
    """For each row of each batch."""
    split = [split_pixel_values_by_grid(batch) for batch in batches]
    rows = [row for batch in split for row in zip(batch["pixel_values"], batch["image_grid_thw"], strict=True)]
    sums = torch.stack([pixels.sum(dtype=torch.float64) for pixels, _ in rows]).tolist()
    alike: dict[float, list[Images]] = defaultdict(list)
    found: list[Images | None] = []
    for row, (pixels, grids) in enumerate(rows):
        candidates = alike[round(sums[row])]
        same = next((one for one in candidates if one.grids.equal(grids) and one.pixel_values.equal(pixels)), None)
        if not same:
            candidates.append(same := Images(row, pixels, grids))
        found.append(same if len(grids) else None)
    return found


def trains_encoder(model: Any) -> bool:
    """Or any other weight outside the language model."""
    language = {id(one) for part in (model.get_decoder(), model.get_output_embeddings()) for one in part.parameters()}
    return any(one.requires_grad and id(one) not in language for one in model.parameters())
