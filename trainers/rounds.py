"""Making one batch from the groups of several rounds of sampling."""

from collections import defaultdict, deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch

from trainers.scoring import RowSupports


class Generated(NamedTuple):
    """What `GRPOTrainer._generate` returns. All but `extra_fields` have an item for each row, or none at all."""

    prompt_ids: Any
    completion_ids: Any
    tool_mask: Any
    completions: Any
    logprobs: Any
    sampling_mask: Any
    extra_fields: Any
    images: Any
    tool_images: Any


@dataclass
class Round:
    """A whole batch, sampled and scored. `rewards` and `flat` cover all ranks, and the rest this rank's rows."""

    inputs: list[dict[str, Any]]
    prompts: list[Any] = field(init=False)
    generated: Generated = field(init=False)
    supports: RowSupports | None = None
    extra_logs: dict[str, list[Any]] = field(init=False)
    rewards: torch.Tensor = field(init=False)
    flat: list[bool] = field(init=False)


def fill(flat: list[list[bool]], group_size: int, rows_per_rank: int) -> list[tuple[int, int]]:
    """For each group of the first round, the round and group that take its place, from `flat[round][group]`.

    A replacement has its rows on the same ranks as the group that it replaces, so that no row has to move.
    """

    def ranks(group: int) -> tuple[int, ...]:
        return tuple(row // rows_per_rank for row in range(group * group_size, (group + 1) * group_size))

    spare: dict[tuple[int, ...], deque[tuple[int, int]]] = defaultdict(deque)
    for at, groups in enumerate(flat[1:], start=1):
        for group, is_flat in enumerate(groups):
            if not is_flat:
                spare[ranks(group)].append((at, group))
    return [
        spare[ranks(group)].popleft() if is_flat and spare[ranks(group)] else (0, group)
        for group, is_flat in enumerate(flat[0])
    ]


class Replay:
    """The chosen groups, as if one round had given them."""

    def __init__(self, rounds: list[Round], sources: list[tuple[int, int]], group_size: int, rank: int) -> None:
        count = len(rounds[0].inputs)
        rows = [(at, group * group_size + member) for at, group in sources for member in range(group_size)]
        own = [(at, row - rank * count) for at, row in rows[rank * count : (rank + 1) * count]]

        def pick(columns: Sequence[Any]) -> Any:
            values = [columns[at][row] if columns[at] else None for at, row in own]
            return values if any(value is not None for value in values) else None

        self.rewards = torch.stack([rounds[at].rewards[row] for at, row in rows])
        self.inputs = pick([sampled.inputs for sampled in rounds])
        self.prompts = pick([sampled.prompts for sampled in rounds])
        names = {name for sampled in rounds for name in sampled.extra_logs}
        logs = {name: pick([sampled.extra_logs.get(name) for sampled in rounds]) for name in names}
        self.extra_logs = {name: values for name, values in logs.items() if values}

        # The extra fields of a `rollout_func` are for the reward functions, which have run.
        parts = zip(*(sampled.generated._replace(extra_fields=None) for sampled in rounds), strict=True)
        chosen = Generated(*map(pick, parts))
        if chosen.tool_mask:  # a `rollout_func` may give one in only some rounds
            pairs = zip(chosen.tool_mask, chosen.completion_ids, strict=True)
            chosen = chosen._replace(tool_mask=[mask or [1] * len(ids) for mask, ids in pairs])
        self.supports = _join_supports([sampled.supports for sampled in rounds], own)
        if self.supports:
            chosen = chosen._replace(sampling_mask=[[[row]] for row in range(count)])
        self.generated = chosen._replace(extra_fields={}, tool_images=chosen.tool_images or [])


def _join_supports(parts: list[RowSupports | None], rows: list[tuple[int, int]]) -> RowSupports | None:
    used = {at: part for at, _ in rows if (part := parts[at])}
    if not used:
        return None
    draws = [used[at].draws[row] if at in used else np.full(0, -1) for at, row in rows]
    draws = [np.where(own < 0, -1, own * len(parts) + at) for own, (at, _) in zip(draws, rows, strict=True)]
    support = _Interleaved({at: part.support for at, part in used.items()}, len(parts))
    return RowSupports(support, draws, any(part.constrained for part in used.values()))


@dataclass
class _Interleaved:
    """Draw `d` of round `r` is draw `d * rounds + r`."""

    supports: dict[int, Any]
    rounds: int

    def bitmasks(self, draws: np.ndarray, vocab: int, device: torch.device) -> torch.Tensor:
        dense = torch.zeros(len(draws), -(-vocab // 32), dtype=torch.int32, device=device)
        for at, support in self.supports.items():
            if len(found := np.flatnonzero(draws % self.rounds == at)):
                dense[torch.from_numpy(found)] = support.bitmasks(draws[found] // self.rounds, vocab, device)
        return dense
