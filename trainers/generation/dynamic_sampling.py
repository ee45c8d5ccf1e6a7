"""Dynamic sampling, as in DAPO: groups whose rewards are all equal are replaced with groups of fresh prompts.

Fresh prompts have a shuffled order of their own, even with `shuffle_dataset=False`, and do not advance the epoch. From
a stream they are its next rows. Flat groups that are left after the last round stay in the batch. The reference and
old-policy passes run only on the chosen rows, and an environment is reset once more after the last round.
"""

import itertools
import json
from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from datasets import Dataset

from trainers import metrics
from trainers.checkpoints.files import Writer
from trainers.compat.batches import Examples, MicroBatch, copied
from trainers.compat.phases import Generated, Phases, Scored
from trainers.compat.rewards import flat_groups, has_ended
from trainers.compat.state import metrics_of
from trainers.data.streams import Feed

_STATE_FILE, _STATE_FORMAT = "dynamic_sampling.json", 1


class DynamicSampling:
    def __init__(self, args: Any) -> None:
        self._args, self.is_on = args, bool(getattr(args, "dynamic_sampling", 0))
        self._fresh: Iterator[dict[str, Any]] | None = None
        self._prompts_drawn = 0

    def make_batch(
        self, trainer: Any, phases: Phases, inputs: Examples, data: Dataset | Feed
    ) -> tuple[MicroBatch, torch.Tensor]:
        """Collective. Samples until no group is flat or the rounds are used up. `inputs` become the chosen rows.

        Returns their batch, and all ranks' rewards.
        """
        args, columns, log = self._args, list(inputs[0]), metrics_of(trainer)
        rounds: list[Scored] = []
        flat: list[list[bool]] = []
        with metrics.as_one_rollout(log):
            rows: Examples | None = inputs
            while rows:
                rounds.append(phases.sample_and_score(rows))
                flat.append(flat_groups(trainer, rounds[-1].rewards).tolist())
                sources = fill(flat, args.num_generations, len(inputs))
                if len(rounds) > args.dynamic_sampling or not any(flat[at][group] for at, group in sources):
                    break
                # Fresh prompts are a stream's next ones, since a second reader could take rows from the first.
                rows = data.take_fresh() if isinstance(data, Feed) else self._fresh_rows(data, columns, len(inputs))
        chosen = _combine(rounds, sources, args.num_generations, args.process_index)
        _log_rounds(trainer, chosen, rounds)
        inputs[:] = chosen.inputs
        batch = phases.build_batch(chosen._replace(inputs=inputs), then=partial(trainer._clock.enter, "update"))
        return batch, chosen.rewards

    def writers(self) -> list[Writer]:
        if not (self._prompts_drawn and self._args.should_save):
            return []
        state = json.dumps({"format": _STATE_FORMAT, "prompts_drawn": self._prompts_drawn})
        return [lambda checkpoint: (checkpoint / _STATE_FILE).write_text(state)]

    def load(self, checkpoint: str | None) -> None:
        self._fresh, self._prompts_drawn = None, 0
        if checkpoint and (file := Path(checkpoint, _STATE_FILE)).exists():
            state = json.loads(file.read_text())
            if state["format"] != _STATE_FORMAT:
                raise ValueError(f"{file} has format {state['format']}, which needs a later release.")
            self._prompts_drawn = state["prompts_drawn"]

    def _fresh_rows(self, data: Dataset, columns: list[str], count: int) -> Examples:
        """This rank's share of a batch. Every rank reads the same rows."""
        self._fresh = self._fresh or itertools.islice(_shuffled(data, self._args.seed), self._prompts_drawn, None)
        size, start = self._args.num_generations, count * self._args.process_index
        prompts = list(itertools.islice(self._fresh, count * self._args.world_size // size))
        self._prompts_drawn += len(prompts)
        rows = (prompts[row // size] for row in range(start, start + count))
        return [{name: copied(row.get(name)) for name in columns} for row in rows]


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


def _combine(rounds: list[Scored], sources: list[tuple[int, int]], group_size: int, rank: int) -> Scored:
    count = len(rounds[0].inputs)
    rows = [(at, group * group_size + member) for at, group in sources for member in range(group_size)]
    own = [(at, row - rank * count) for at, row in rows[rank * count : (rank + 1) * count]]

    def pick(columns: Sequence[Any]) -> Any:
        values = [columns[at][row] if columns[at] else None for at, row in own]
        return values if any(value is not None for value in values) else None

    # The extra fields of a `rollout_func` are for the reward functions, which have run.
    parts = zip(*(sampled.generated._replace(extra_fields=None) for sampled in rounds), strict=True)
    chosen = Generated(*map(pick, parts))
    chosen = chosen._replace(extra_fields={})
    # A `rollout_func` may give either mask in only some rounds.
    if chosen.tool_mask:
        pairs = zip(chosen.tool_mask, chosen.completion_ids, strict=True)
        chosen = chosen._replace(tool_mask=[mask or [1] * len(ids) for mask, ids in pairs])
    if any(sampled.generated.sampling_mask for sampled in rounds):
        chosen = chosen._replace(sampling_mask=[mask or [[-1]] for mask in chosen.sampling_mask or [None] * count])
    names = {name for sampled in rounds for name in sampled.extra_logs}
    logs = {name: values for name in names if (values := pick([sampled.extra_logs.get(name) for sampled in rounds]))}
    inputs, prompts = pick([sampled.inputs for sampled in rounds]), pick([sampled.prompts for sampled in rounds])
    rewards = torch.stack([rounds[at].rewards[row] for at, row in rows])
    return Scored(inputs, prompts, chosen, logs, rewards)


def _log_rounds(trainer: Any, chosen: Scored, rounds: list[Scored]) -> None:
    log, rewards = metrics_of(trainer), rounds[0].rewards
    rewards = (rewards * trainer.reward_weights.to(rewards.device))[~rewards.isnan().all(1)].nansum(1)
    log["dynamic_sampling/sampled_reward"].append(rewards.mean().item())
    log["dynamic_sampling/discarded"].append(1 - 1 / len(rounds))
    log["dynamic_sampling/extra_rounds"].append(len(rounds) - 1)
    completions, tool_masks = chosen.generated.completion_ids, chosen.generated.tool_mask
    lengths = [sum(mask) for mask in tool_masks] if tool_masks else [len(ids) for ids in completions]
    own = torch.tensor([lengths, [has_ended(trainer, ids) for ids in completions]], device=trainer.accelerator.device)
    metrics.log_lengths(log, *trainer.accelerator.gather(own.T.contiguous()).float().T)


def _shuffled(data: Dataset, seed: int) -> Iterator[dict[str, Any]]:
    """The rows for ever, in other orders than the data loader's."""
    for epoch in itertools.count(1):
        yield from data.shuffle(seed=seed + (epoch << 32), keep_in_memory=True)
