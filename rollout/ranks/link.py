"""Sending Python objects between ranks."""

import pickle
from functools import cache
from typing import Any

import torch
import torch.distributed as dist


class Link:
    """Collectives for Python objects.

    They go through the hosts, as NCCL would take device memory for each pair of ranks.
    """

    def __init__(self) -> None:
        self.rank, self.size = dist.get_rank(), dist.get_world_size()

    def all_gather(self, own: Any) -> list[Any]:
        gathered = [None] * self.size
        dist.all_gather_object(gathered, own, group=_host_group(dist.group.WORLD))
        return gathered

    def all_to_all(self, outgoing: list[Any]) -> list[Any]:
        """Takes an object for each rank, and returns one from each."""
        group = _host_group(dist.group.WORLD)
        pickles = [pickle.dumps(one) for one in outgoing]
        sent_sizes = torch.tensor([len(one) for one in pickles])
        dist.all_to_all_single(sizes := torch.empty_like(sent_sizes), sent_sizes, group=group)
        sent = torch.frombuffer(bytearray().join(pickles), dtype=torch.uint8)
        received = sent.new_empty(int(sizes.sum()))
        dist.all_to_all_single(received, sent, sizes.tolist(), sent_sizes.tolist(), group=group)
        return [pickle.loads(one.numpy().data) for one in received.split(sizes.tolist())]


@cache
def _host_group(world: Any) -> Any:
    return dist.new_group(backend="gloo")
