"""Checks that stop training before it learns from wrong data."""

import json
import zlib
from typing import Any

from accelerate.utils import gather_object

from rollout import RolloutError

# Mean gap in nats. Rounding gives 0.01 to 0.06, and a model with other weights gives several nats.
_PLAINLY_OTHER_WEIGHTS = 0.5


def check_groups(inputs: list[dict[str, Any]], group_size: int) -> None:
    """Collective. Advantages compare adjacent rows over all ranks, so those must share a prompt."""
    texts = [json.dumps(row.get("prompt"), default=lambda part: type(part).__name__) for row in inputs]
    keys = gather_object([zlib.crc32(text.encode()) for text in texts])
    for row, key in enumerate(keys):
        if key != keys[first := row - row % group_size]:
            raise ValueError(
                f"Rows {first} and {row} of the batch are in one group but have different prompts, so their rewards "
                f"cannot be compared. The data loader must give each prompt {group_size} times running, unchanged."
            )


def check_logprob_gap(gap: float, temperature: float) -> None:
    """`gap` compares the sampler with the policy as it was when it sampled, so off-policy steps do not widen it."""
    if gap > _PLAINLY_OTHER_WEIGHTS / min(temperature, 1):
        raise RolloutError(
            f"The sampler's logprobs differ from the policy's by {gap:.2f} on average, far more than rounding gives. "
            "The engine holds other weights, or computes another model. If your code changes weights outside an "
            "optimizer step, call `trainer.sampler.sync_weights()` afterwards. If the model has strong dropout, set "
            "`disable_dropout=True`."
        )
