"""Moves scored rows between ranks, so that each has about as many tokens to run.

The ranks' gradients are averaged, and a row's weight in the loss is the same on any of them. So the gradient stays as
it was. TRL has logged the rewards and completions by now, in their own order.
"""

from collections.abc import Callable
from hashlib import blake2b
from itertools import count
from typing import Any, NamedTuple

import numpy as np
import torch

from rollout.ranks.link import Link
from trainers.compat.batches import MicroBatch, join, padded, select
from trainers.generation.sampling_masks import SamplingMasks
from trainers.packed.budget import PASS_COST, Load
from trainers.packed.packing import Rows
from trainers.update.balance import GroupCost, Part, RowCost, share_out


class RankLoad(NamedTuple):
    """What a rank tells the others of its batch."""

    signature: Any  # rows move only if it is equal on all ranks, and not None
    shares: Load
    groups: dict[tuple[bytes, int], list[tuple[int, int]]]  # a prompt's digest and length: each row's place and length


class Assignment(NamedTuple):
    batch: MicroBatch  # this rank's rows, and then those that it has received
    parts: list[list[int]]  # for each pass, the rows that this rank runs. It may have none.
    sizes: list[list[int]]  # for each pass, how many each rank runs


def exchange(
    link: Link, batch: MicroBatch, active: list[bool], masks: SamplingMasks, shares: Load, least: int, most: int | None
) -> Assignment | None:
    """Balances the `active` rows over the ranks, in `least` to `most` passes.

    It is collective, and returns None if the rows cannot move.
    """
    batch = {key: value for key, value in batch.items() if torch.is_tensor(value)}  # TRL's loss reads no others
    loads = link.all_gather(_rank_load(batch, active, shares))
    if any(load.signature is None or load.signature != loads[0].signature for load in loads):
        return None
    tightest = Load(*np.max([load.shares for load in loads], 0).tolist())
    parts = share_out(_groups(loads, tightest), link.size, least, most, PASS_COST * sum(tightest))
    places = {(link.rank, place): place for place in range(len(active))}
    if any(row.rank != rank for rank, own in enumerate(parts) for part in own for row in part.rows):
        leaving = [_places(own, link.rank) if rank != link.rank else [] for rank, own in enumerate(parts)]
        payloads = link.all_to_all([_payload(batch, rows, masks) if rows else None for rows in leaving])
        senders = [rank for rank, payload in enumerate(payloads) if payload]
        arrived = [(rank, place) for rank in senders for place in _places(parts[link.rank], rank)]
        places |= zip(arrived, count(len(active)), strict=False)
        batch = join([batch, *(_unpack_payload(payloads[rank], masks, batch["prompt_ids"].device) for rank in senders)])
    own = [[places[row.rank, row.place] for row in part.rows] for part in parts[link.rank]]
    return Assignment(batch, own, [[len(part.rows) for part in one_pass] for one_pass in zip(*parts, strict=True)])


def gather_uneven(gather: Callable[[Any], Any], sizes: list[int], rank: int, values: Any) -> Any:
    """Gathers per-row values from ranks with different numbers of rows.

    TRL's loss gathers such values for its metrics, and would need as many rows on every rank.
    """
    if getattr(values, "shape", None) != (sizes[rank],):
        return gather(values)
    ranks = gather(torch.nn.functional.pad(values, (0, max(sizes) - len(values)))).view(len(sizes), -1)
    return torch.cat([own[:size] for own, size in zip(ranks, sizes, strict=True)])


def _rank_load(batch: MicroBatch, active: list[bool], shares: Load) -> RankLoad:
    rows = Rows.of(*padded(batch))
    groups: dict[tuple[bytes, int], list[tuple[int, int]]] = {}
    for place, (prompt, length) in enumerate(zip(rows.prompts, rows.completion_lengths.tolist(), strict=True)):
        if active[place]:
            key = blake2b(prompt.tobytes(), digest_size=8).digest(), len(prompt)
            groups.setdefault(key, []).append((place, length))
    # A subclass may have given each rank a normaliser of its own, or columns that cannot be padded.
    signature = {
        key: (value.dtype, value.ndim, len(value)) if value.ndim else value.item() for key, value in batch.items()
    }
    widths = {value.size(1) for key, value in batch.items() if value.ndim > 1 and not key.startswith("prompt_")}
    return RankLoad(signature if rows.can_pack and len(widths) == 1 else None, shares, groups)


def _groups(loads: list[RankLoad], shares: Load) -> list[GroupCost]:
    """Returns the costs of all ranks' groups. A group that was sampled on several ranks is merged into one."""
    groups: dict[tuple[bytes, int], GroupCost] = {}
    for rank, load in enumerate(loads):
        for (digest, prompt), rows in load.groups.items():
            group = groups.setdefault((digest, prompt), GroupCost(prompt * sum(shares), []))
            group.rows.extend(
                RowCost(length * sum(shares) + prompt * shares.keys, rank, place) for place, length in rows
            )
    return list(groups.values())


def _places(parts: list[Part], rank: int) -> list[int]:
    """Returns the indices of the rows in `parts` that `rank` has sampled."""
    return [row.place for part in parts for row in part.rows if row.rank == rank]


def _payload(batch: MicroBatch, places: list[int], masks: SamplingMasks) -> tuple[MicroBatch, Any]:
    rows = {key: value.cpu() for key, value in select(batch, places).items()}
    return rows, masks.export(rows["sampling_mask"]) if "sampling_mask" in rows else None


def _unpack_payload(payload: tuple[MicroBatch, Any], masks: SamplingMasks, device: torch.device) -> MicroBatch:
    rows, sets = payload
    if sets:
        masks.adopt(rows["sampling_mask"], *sets)
    return {key: value.to(device) for key, value in rows.items()}
