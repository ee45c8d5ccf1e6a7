"""TRL's batches, which are dicts of padded rows."""

from collections.abc import Callable
from typing import Any

import torch
from transformers.image_utils import is_pil_image
from trl.trainer.utils import permute_sequence_dict

from rollout.images import are_equal

Examples = list[dict[str, Any]]
"""Rows of the dataset, each repeated for its group."""
MicroBatch = dict[str, Any]


def padded(batch: MicroBatch) -> tuple[torch.Tensor, torch.Tensor, int]:
    """The ids and the mask of whole rows, and the width of the completions."""
    ids, mask = (torch.cat([batch[f"prompt_{part}"], batch[f"completion_{part}"]], 1) for part in ("ids", "mask"))
    return ids, mask, batch["completion_ids"].size(1)


def join(batches: list[MicroBatch]) -> MicroBatch:
    """Without the images, which reach the model in the packed row."""
    return {key: _join(key, [batch[key] for batch in batches]) for key in batches[0] if key != "images"}


def _join(key: str, parts: list[Any]) -> Any:
    if isinstance(parts[0], list):
        return [item for part in parts for item in part]
    if len(parts) == 1 or parts[0] is None or parts[0].ndim == 0:
        return parts[0]
    # TRL has trimmed each micro-batch to its own longest completion, and each rank has its own longest prompt.
    widest = [max(sizes) for sizes in zip(*(part.shape[1:] for part in parts), strict=True)]
    joined = parts[0].new_full((sum(map(len, parts)), *widest), -1 if key == "sampling_mask" else 0)
    for rows, part in zip(joined.split(list(map(len, parts))), parts, strict=True):
        columns = (slice(-size, None) if key.startswith("prompt_") else slice(size) for size in part.shape[1:])
        rows[:, *columns] = part
    return joined


def select(batch: MicroBatch, rows: Any) -> MicroBatch:
    return permute_sequence_dict(batch, torch.as_tensor(rows))


def loss_mask(batch: MicroBatch) -> torch.Tensor:
    """Marks the completions' tokens that the loss counts, which leaves out those of tools."""
    return batch["completion_mask"] * batch.get("tool_mask", 1)


def copied(value: Any) -> Any:
    """An environment or a reward function may draw on its row's image. `deepcopy` takes several times as long."""

    def copy(original: Any) -> Any:
        image = original.copy()
        image.format, image.filename = original.format, getattr(original, "filename", "")
        return image

    return _map_images(copy, value)


def with_shared_images(value: Any) -> Any:
    """Makes equal images one object, which is then quick to compare, and which `deepcopy` copies once."""
    known: list[tuple[Any, Any]] = []

    def share(image: Any) -> Any:
        content = image.mode, image.size, image.getpalette(), image.tobytes(), image.info
        if (found := next((one for one in reversed(known) if are_equal(one[0], content)), None)) is None:
            known.append(found := (content, image))
        return found[1]

    return _map_images(share, value)


def _map_images(function: Callable[[Any], Any], value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _map_images(function, item) for key, item in value.items()}
    if isinstance(value, list):
        return [_map_images(function, item) for item in value]
    if isinstance(value, str) or not is_pil_image(value):  # the first test is far quicker
        return value
    return function(value)
