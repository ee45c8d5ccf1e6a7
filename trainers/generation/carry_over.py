"""Carrying stragglers over: more groups are open than a batch holds, and a batch is made of those that have ended.

No token is older than `max_staleness` when its batch is first trained on: a step waits for a group that would pass it.
A group keeps the prompt and the sampling settings that it started with, and is scored in the step that trains on it.
Each token keeps the logprob that it was drawn with, so the ratio holds whether a paused row's cache is kept or
recomputed. It does not correct for the earlier text having come from older weights. Speculation lets a row get further
before it is paused, so a run repeats only with the same `speculation`.
"""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import count, islice
from pathlib import Path
from typing import Any

import torch
from accelerate import skip_first_batches
from accelerate.utils import gather_object
from transformers import TrainerState

from rollout import Prompt
from rollout.managed import ManagedSampler
from rollout.model.check import Draw
from trainers.checkpoints.files import Writer
from trainers.compat.batches import Examples
from trainers.compat.configs import micro_steps_per_batch
from trainers.generation import open_groups
from trainers.generation.open_groups import OpenGroup
from trainers.generation.record import Finished
from trainers.metrics import Metrics, summed_counts
from trainers.setup.staleness import Schedule, max_staleness

_MOST_PASSES = 64  # of the decoder, between two looks at what has ended
_STARTED_AGAIN = (
    "Some groups of the checkpoint are sampled again from their start, because their prompts or the sampling settings "
    "are not those that they were saved with."
)
_NOT_SAVED = (
    "With `save_only_model`, a checkpoint lacks the groups that `max_staleness` carries over. "
    "A run that resumes from it may skip some prompts, and repeat others."
)
GroupRows = tuple[Examples, list[Prompt]]
"""Its rows of the dataset, and of the sampler."""
Batches = Callable[[int], Iterator[Examples | None]]
"""Reads the training batches from a number on. It gives None for as long as a stream is empty."""


class CarryOver:
    """The groups that this rank has started and not yet trained on. Batches are numbered from the start of training."""

    def __init__(self, args: Any, warn: Callable[[str], None]) -> None:
        self._args, self._warn = args, warn
        if max_staleness(args) and args.save_only_model:
            warn(_NOT_SAVED)
        self.clear()

    def clear(self) -> None:
        self._open: list[OpenGroup] = []  # oldest first
        self._taken: list[OpenGroup] = []  # the latest batch
        self._coming: Iterator[GroupRows | None] | None = None
        self._groups_read = 0
        self._saved: dict[int, dict[str, Any]] = {}  # a checkpoint's groups, until their rows are read
        self._checkable: list[Draw] = []
        self._drawn_tokens = 0

    def top_up(
        self, sampler: ManagedSampler, state: TrainerState, first_batch: int, batches: Batches,
        rows_of: Callable[[Examples], list[Prompt]],
    ) -> None:  # fmt: skip
        """Collective, inside a rollout. Starts further groups, but no more than training has steps for.

        `first_batch` is the number of the first that this call of `train` samples.
        """
        schedule = Schedule.of(self._args)
        now, end = state.global_step // schedule.steps_per_batch, -(-state.max_steps // schedule.steps_per_batch)
        wanted = min(schedule.open_groups, max(1, end - now) * schedule.groups_per_batch)
        # Starting a data loader draws from the generator that TRL shuffles with, and a resumed run starts more of them.
        with torch.random.fork_rng([]):
            self._coming = self._coming or self._start_reading(sampler, first_batch, batches, rows_of)
            for group in islice(self._coming, max(0, wanted - len(self._open))):
                if not group:
                    break
                inputs, rows = group
                call = sampler.prepare(rows, stream := sampler.take_stream())
                self._open.append(OpenGroup(self._groups_read, inputs, call, stream, now + schedule.max_age))
                self._groups_read += 1

    def finish_a_batch(self, sampler: ManagedSampler, step: int) -> None:
        """Collective, inside a rollout. A rank that has its batch decodes on until all have, or it would only wait."""
        schedule = Schedule.of(self._args)
        now, passes = step // schedule.steps_per_batch, min(_MOST_PASSES, 1 + sampler.default_sampling.max_tokens // 16)
        with self.running(sampler, step) as decode:
            while not all(gather_object([bool(next_batch(self._open, schedule.groups_per_batch, now))])):
                decode(passes)
        self._taken = next_batch(self._open, schedule.groups_per_batch, now)
        self._open = [group for group in self._open if group not in self._taken]

    @contextmanager
    def running(self, sampler: ManagedSampler, step: int) -> Iterator[Callable[[int], None]]:
        """`ManagedSampler.running` for the open groups, with a record of what they draw."""
        before = [group.drawn() for group in self._open]
        with sampler.running([group.call for group in self._open]) as decode:
            yield decode
        self._checkable = []
        for group, earlier in zip(self._open, before, strict=True):
            self._drawn_tokens += group.count_new_tokens(step)
            self._checkable += group.on_policy_draws(earlier, sampler.cache_salt, sampler.default_sampling)

    def hand_over(self, sampler: ManagedSampler, step: int, log: Metrics) -> tuple[Examples, Finished]:
        """Collective, after the rollout. Logs the batch, and returns its rows of the dataset and their completions."""
        ages = Counter[int]()
        for group in self._taken:
            ages.update({step - drawn_at: tokens for drawn_at, tokens in group.tokens_by_step.items()})
        ranks = gather_object([(ages, sum(not group.has_ended for group in self._open), self._drawn_tokens)])
        ages, self._drawn_tokens = sum((own for own, *_ in ranks), Counter[int]()), 0
        log["staleness/mean"].append(sum(age * tokens for age, tokens in ages.items()) / ages.total())
        log["staleness/max"].append(max(ages))
        log["staleness/unfinished_groups"].append(sum(unfinished for _, unfinished, _ in ranks))
        log["staleness/drawn_tokens"].append(sum(drawn for *_, drawn in ranks))

        calls = [group.call for group in self._taken]
        counts: Any = summed_counts(call.stats("", {}) for call in calls)
        stats = sampler.take_stats(counts)
        finished = Finished([draw for call in calls for draw in call.draws()], stats, self._checkable)
        return [row for group in self._taken for row in group.inputs], finished

    def writers(self, step: int, needs_batch: bool) -> list[Writer]:
        """`needs_batch` says that a resumed run will have to make the latest batch again."""
        now = step // Schedule.of(self._args).steps_per_batch if self._taken else 0
        groups = [*(replace(group, deadline=now) for group in self._taken if needs_batch), *self._open]
        if not (groups or self._saved):
            return []
        saved = open_groups.Saved(self._groups_read, self._drawn_tokens, self._saved)
        return [open_groups.writer(self._args, saved, groups)]

    def check(self, checkpoint: Path) -> None:
        """Raises `ValueError` if the checkpoint's groups could not go on under these settings."""
        open_groups.load(checkpoint, self._args)

    def load(self, checkpoint: str | None) -> None:
        self.clear()
        if checkpoint and not self._args.ignore_data_skip:
            self._groups_read, self._drawn_tokens, self._saved = open_groups.load(checkpoint, self._args)

    def _start_reading(
        self, sampler: ManagedSampler, first_batch: int, batches: Batches, rows_of: Callable[[Examples], list[Prompt]]
    ) -> Iterator[GroupRows | None]:
        """The coming groups. Reading them is collective.

        A checkpoint holds no prompts. They are read again, from the oldest batch that any rank has a group of.
        """
        size = Schedule.of(self._args).groups_per_batch
        first = min(gather_object(list(self._saved)), default=first_batch * size) // size
        coming = _groups(batches(first), rows_of, self._args.num_generations)
        self._groups_read, restored = max(self._groups_read, first * size), {}
        for number, group in zip(range(first * size, self._groups_read), coming, strict=False):
            if not group:
                raise ValueError("The stream now ends before the groups that the checkpoint had started.")
            inputs, rows = group
            if state := self._saved.get(number):
                call = sampler.prepare(rows, state["stream"])
                restored[number] = OpenGroup(number, inputs, call, state["stream"], state["deadline"])
                if not restored[number].restore(state, sampler.cache_salt):
                    self._warn(_STARTED_AGAIN)
        self._open, self._saved = [restored[number] for number in self._saved], {}
        return coming


def next_batch(groups: list[OpenGroup], size: int, now: int) -> list[OpenGroup]:
    """The oldest that have ended. None while they are too few, or later batches could not take the rest in time."""
    ended = [group for group in groups if group.has_ended][:size]
    left = (group for group in groups if group not in ended)
    is_in_time = all(now + 1 + place // size <= group.deadline for place, group in enumerate(left))
    return ended if len(ended) == size and is_in_time else []


def _groups(
    batches: Iterator[Examples | None], rows_of: Callable[[Examples], list[Prompt]], size: int
) -> Iterator[GroupRows | None]:
    for inputs in batches:
        if inputs is None:
            yield None
            continue
        rows = rows_of(inputs)
        for at in range(0, len(inputs), size):
            yield inputs[at : at + size], rows[at : at + size]


def training_batches(trainer: Any, first: int) -> Iterator[Examples | None]:
    """Reads the trainer's batches from a number on."""
    if trainer._feed:
        return trainer._feed.numbered_from(first)
    return table_batches(trainer.get_train_dataloader(), micro_steps_per_batch(trainer.args), first)


def table_batches(loader: Any, repeats: int, first: int) -> Iterator[Examples]:
    """The batches of an unbroken run, from number `first` on. TRL's loader gives each `repeats` times running."""
    start, skipped = divmod(first * repeats, len(loader))
    for epoch in count(start):
        loader.set_epoch(epoch)  # before skipping, after which it would not reach the sampler on several ranks
        rest = skip_first_batches(loader, skipped) if epoch == start and skipped else loader
        yield from islice(rest, 0, None, repeats)
