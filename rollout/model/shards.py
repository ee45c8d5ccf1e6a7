"""Gathers the weights that FSDP2 or ZeRO-3 has sharded, many in each collective."""

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from rollout.model.policy import is_a

BUCKET_BYTES = 256 << 20  # of gathered weights in one collective. A larger weight goes alone.
_ALIGNMENT = 16


class Shard(NamedTuple):
    """One rank's part of a weight.

    FSDP2 and ZeRO-3 both cut its elements into runs of one `size`, in rank order. The last run may be shorter.
    """

    local: torch.Tensor  # flat, and possibly offloaded to the host
    size: int
    shape: torch.Size
    dtype: torch.dtype  # the type in which it is sent
    group: Any
    device: torch.device

    @property
    def sent_bytes(self) -> int:
        return math.ceil(self.size * self.dtype.itemsize / _ALIGNMENT) * _ALIGNMENT


def shard_of(weight: Any, dtype: torch.dtype | None = None) -> Shard | None:
    """Returns this rank's shard of a weight.

    Returns None if the weight is unsharded, quantised, on a disk, or cut along two axes.
    """
    if is_a(weight, "DTensor"):
        mesh = weight.device_mesh
        cuts = [one for one in weight.placements if not one.is_replicate()]
        if len(cuts) != 1 or type(cuts[0]) is not dist.tensor.Shard or cuts[0].dim:
            return None
        local, shape = weight.detach().to_local(), weight.shape
        group = mesh.get_group(weight.placements.index(cuts[0]))
        size = math.ceil(shape[0] / group.size()) * shape[1:].numel()
        device = torch.device(mesh.device_type)
    elif hasattr(weight, "ds_id"):
        local, shape, group, device = weight.ds_tensor, weight.ds_shape, weight.ds_process_group, weight.device
        if is_a(weight, "Params4bit") or local.dtype != weight.dtype or local.final_location == "nvme":
            return None
        size, group = local.ds_numel, group or dist.group.WORLD
    else:
        return None
    dtype = dtype if dtype and local.is_floating_point() else local.dtype
    return Shard(local.detach().flatten(), size, shape, dtype, group, device)


def gathered(shards: Iterable[Shard]) -> Iterator[torch.Tensor]:
    """Yields the unsharded weights in order.

    It is collective: a bucket is gathered when its first weight is asked for.
    """
    bucket: list[Shard] = []
    size = 0
    for shard in shards:
        size += (whole := shard.sent_bytes * shard.group.size())
        if bucket and (size > BUCKET_BYTES or shard.group is not bucket[0].group):
            yield from _gather(bucket)
            bucket, size = [], whole
        bucket.append(shard)
    if bucket:
        yield from _gather(bucket)


def _gather(bucket: list[Shard]) -> Iterator[torch.Tensor]:
    """Gathers one bucket as bytes, so that weights of several types can go together."""
    group, sizes = bucket[0].group, [shard.sent_bytes for shard in bucket]
    own = torch.empty(sum(sizes), dtype=torch.uint8, device=bucket[0].device)
    for shard, room in zip(bucket, own.split(sizes), strict=True):
        room.view(shard.dtype)[: len(shard.local)] = shard.local
    dist.all_gather_into_tensor(ranks := own.new_empty(group.size() * len(own)), own, group)
    for shard, runs in zip(bucket, ranks.view(group.size(), -1).split(sizes, 1), strict=True):
        yield runs.view(shard.dtype)[:, : shard.size].flatten()[: shard.shape.numel()].view(shard.shape)


def have_changed(pairs: Sequence[tuple[Shard, torch.Tensor]]) -> list[bool]:
    """Returns, for each weight, whether any rank's shard differs from an earlier unsharded copy. It is collective."""

    def differs(shard: Shard, whole: torch.Tensor) -> torch.Tensor:
        kept = whole.flatten()[shard.group.rank() * shard.size :][: shard.size]
        return (shard.local[: len(kept)].to(kept.device, shard.dtype) != kept).any()

    if not pairs:
        return []
    dist.all_reduce(ranks := torch.stack([differs(*pair) for pair in pairs]).int())
    return ranks.bool().tolist()
