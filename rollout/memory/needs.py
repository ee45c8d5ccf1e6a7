"""What training will take beyond what is allocated when the sampler is built."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace

import torch

from rollout.memory.sizes import bytes_of

Tensors = Callable[[], Iterable[torch.Tensor]]


@dataclass(frozen=True, kw_only=True)
class TrainingNeeds:
    """The memory that training will need, in bytes on one device. Trainers pass it as `RolloutConfig.reserve`."""

    optimizer: int = 0
    lasting: int = 0
    """Any other memory that stays allocated during rollouts. Negative if sharding has yet to shrink the weights."""
    images: int = 0
    """The pixels that the update holds: each prompt's, or those of each row of a micro-batch."""
    has_images: bool = False
    gradients: int = 0
    activations: int = 0
    preferred_activations: int = 0
    """What the update would take to run at full speed. `activations` is the least with which it only recomputes."""
    least_activations: int = 0
    """What it can do with if it also offloads and cuts its layers into chunks, or 0 if it cannot."""
    scoring: int = 0
    """The activations of evaluation, during which the sampler stays awake."""
    rows: int | None = None
    """The most rows in one call."""
    kv_tokens: int | None = None
    """The tokens that one call stores in the KV cache, with prompts shared."""
    row_tokens: int = 0
    """The longest prompt and completion together, where the trainer bounds them."""
    long_factors: bool | None = None
    """Under LongRoPE, whether the trainer fixes the policy to the long factors or to the short ones."""
    has_no_autocast: bool = False
    """True if the policy is known to compute with its weights as they are held, and not with 16-bit casts of them."""
    keeps_cache: bool = False
    """True if rows span several rollouts, so that a sampler that slept would have to recompute their KV cache."""
    optimizer_state: Tensors | None = None
    """Returns the optimizer's state, if it may be offloaded to the host during rollouts. Likewise `frozen_weights`."""
    frozen_weights: Tensors | None = None
    is_sharded: bool = False
    """True if FSDP or ZeRO-3 has sharded the policy, or will."""
    sharded_frozen: int = 0
    """Unsharded size of the frozen weights, if they are sharded. Where there is room, a sync keeps what it gathers."""
    is_guess: bool = False
    """True if these sizes are only a guess, in which case a job is not refused because of them."""

    @property
    def enough_activations(self) -> int:
        """With a third of what it prefers, the update has smaller passes, but recomputes little."""
        return max(self.activations, self.preferred_activations // 3)

    def within(self, room: int) -> "TrainingNeeds":
        """Returns a copy with the least activations, if the usual ones need more than `room`."""
        must_offload = self.least_activations and self.activations > room
        return replace(self, activations=self.least_activations) if must_offload else self

    def with_spare(self, spare: int) -> "TrainingNeeds":
        """Returns a copy whose activations get as much of `spare` as they can use. A part is left for fragmentation."""
        more = min(int(0.85 * spare), self.preferred_activations - self.activations)
        return replace(self, activations=self.activations + max(0, more))


def frozen_bytes(model: torch.nn.Module) -> int:
    """Returns the unsharded size of the frozen weights, in bytes."""
    return sum(getattr(p, "ds_numel", p.numel()) * p.element_size() for p in model.parameters() if not p.requires_grad)


def custom_loop_needs(model: torch.nn.Module, reserve: int | None, is_sharded: bool) -> TrainingNeeds:
    """Estimates the needs of a user's own loop. `reserve` goes to AdamW's state, then gradients, then activations."""
    local = [getattr(p, "ds_tensor", None) if hasattr(p, "ds_id") else p for p in model.parameters() if p.requires_grad]
    trained = bytes_of(p.to_local() if hasattr(p, "to_local") else p for p in local if p is not None)
    total = 4 * trained if reserve is None else reserve
    optimizer = min(total, 2 * trained)
    gradients = min(total - optimizer, trained)
    return TrainingNeeds(
        optimizer=optimizer,
        gradients=gradients,
        activations=total - optimizer - gradients,
        frozen_weights=None if is_sharded else lambda: [p for p in model.parameters() if not p.requires_grad],
        is_sharded=is_sharded,
        sharded_frozen=frozen_bytes(model) if is_sharded and reserve is not None else 0,
        is_guess=reserve is None,
    )
