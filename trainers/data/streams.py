"""Reading a stream so that nothing but training consumes it. It may be a queue, which hands each row out only once.

A queue is not shuffled, as TRL's shuffle reads 1,000 rows ahead. It is recognised by calling its generator twice, which
misses one that begins with two equal tasks or is mixed with other streams. A stream of several shards that is shuffled,
or read by several ranks, is taken to be files, and its first row is read again.
"""

import copy
from collections import deque
from collections.abc import Iterator
from itertools import count, islice
from typing import Any, NamedTuple

import torch
from accelerate.data_loader import DataLoaderShard
from accelerate.utils import gather_object, send_to_device
from datasets import IterableDataset
from datasets.iterable_dataset import ExamplesIterable

from trainers.compat.batches import Examples
from trainers.compat.configs import micro_steps_per_batch, with_groups
from trainers.data.order import Place, batch_key, refuse, row_key
from trainers.setup.staleness import max_staleness

Example = dict[str, Any]


class Stream:
    """The user's stream. Rows that are looked at before training, as TRL's constructor does, are kept for training."""

    def __init__(self, data: IterableDataset, args: Any) -> None:
        self._data = data.map()  # a copy, whose epoch we may set
        self._held: Examples = []
        self._rest: Iterator[Example] | None = None
        self._is_training = False
        # Only `datasets` can shuffle several shards, or deal them out to ranks. They are files or lists, which can
        # be read again.
        self._keeps_rows = data.num_shards == 1 or (not args.shuffle_dataset and args.world_size == 1)
        self.dataset = IterableDataset(ExamplesIterable(self._numbered_rows, {})) if self._keeps_rows else data
        """What the trainer takes in place of `data`."""

    def first_row(self) -> Example:
        """It is empty if the stream is."""
        if self._keeps_rows:
            return next(iter(self.dataset), {})
        self._held = self._held or list(islice(self._data, 1))
        return self._held[0] if self._held else {}

    def is_queue(self) -> bool:
        """Whether its generator goes on when it is called again. Both rows that show this are kept for training."""
        if not self._keeps_rows or self._data.info.builder_name != "generator":
            return False
        first = self.first_row()
        if not first or not (again := next(iter(self._data), None)):
            return True
        if differs := row_key(again) != row_key(first):
            self._held.append(again)
        return differs

    def first_key(self) -> int:
        return row_key(self.first_row())

    def start_pass(self, number: int) -> bool:
        """The next reader of `dataset` consumes it. Returns whether it goes on with a pass that was begun earlier."""
        self._data.set_epoch(number)
        self._is_training = True
        return self._rest is not None

    def stop(self) -> None:
        self._data.set_epoch(0)
        self._is_training = False

    def _numbered_rows(self) -> Iterator[tuple[int, Example]]:
        held, rest = self._held, self._rest or iter(self._data)
        if self._is_training:
            self._held, self._rest = [], None
            yield from enumerate(held)
            yield from enumerate(rest, len(held))
            return
        self._rest = rest
        for at in count():
            if at == len(held):
                if (row := next(rest, None)) is None:
                    return
                held.append(row)
            yield at, copy.deepcopy(held[at])


class _Batch(NamedTuple):
    of_pass: int
    repeats: list[Examples]
    """TRL's loader gives each batch once for each of its micro-batches."""


class Feed:
    """The one reader of a stream's data loader. It reads a batch only when that is about to be sampled from.

    The training loop and `max_staleness` get the same batches, by number. Those that dynamic sampling takes as fresh
    prompts have no number, and go to nobody else. Every read is collective.
    """

    def __init__(self, loader: Any, stream: Stream | None, args: Any) -> None:
        self._loader, self._stream, self._args = loader, stream, with_groups(args)
        self._repeats = micro_steps_per_batch(self._args)
        self._pass: Iterator[Examples] = iter([])
        self._next_pass = 0
        self._batches: dict[int, _Batch] = {}
        self._numbered = self._read = self._micro_steps = 0
        self._keys: list[int] = []  # of every batch that this run, or the one that it resumes, has read
        self._fresh: set[int] = set()  # which of those dynamic sampling took
        self._place = Place()
        self.epoch: Iterator[Examples] = iter([])
        """The training loop's micro-batches. It ends with a pass over the stream."""
        self._first_key = stream.first_key() if stream else None
        self._checkpoint = ""

    def start_epoch(self) -> None:
        self.epoch = self._one_epoch()

    def numbered_from(self, first: int) -> Iterator[Examples | None]:
        """For reading ahead of the training loop. It gives None for as long as the stream is empty."""
        for number in count(first):
            while not (batch := self._get(number, may_start_pass=True)):
                yield None
            yield batch.repeats[0]

    def take_fresh(self) -> Examples | None:
        """The next batch that nobody has read, unless the stream is empty."""
        if not (batch := self._read_next(may_start_pass=True)):
            return None
        self._fresh.add(self._read - 1)
        return batch.repeats[0]

    def state(self) -> dict[str, Any]:
        place = list(self._place)
        return {"first_key": self._first_key, "keys": self._keys[:], "fresh": sorted(self._fresh), "place": place}

    def replay(self, checkpoint: str, place: Place, state: dict[str, Any] | None) -> int:
        """Reads up to where the checkpoint was saved. Returns how many micro-batches come before that place."""
        self._checkpoint = checkpoint
        if state:
            self._keys, self._fresh = state["keys"], set(state["fresh"])
        for _ in range(place.epoch):
            deque(self.epoch, maxlen=0)
            self.start_epoch()
        if sum(1 for _ in islice(self.epoch, place.micro_steps)) < place.micro_steps:
            refuse(checkpoint, "the stream now ends before the place that the run had reached")
        return self._micro_steps

    def close(self) -> None:
        self._pass, self.epoch = iter([]), iter([])
        if self._stream:
            self._stream.stop()

    def _one_epoch(self) -> Iterator[Examples]:
        batch = first = self._get(self._micro_steps // self._repeats, may_start_pass=True)
        while batch and first and batch.of_pass == first.of_pass:
            for rows in batch.repeats:
                self._micro_steps += 1
                self._place = Place(self._place.epoch, self._place.micro_steps + 1)
                yield rows
            number = self._micro_steps // self._repeats
            self._batches.pop(number - max_staleness(self._args) - 2, None)  # a resumed run's open groups are newer
            batch = self._get(number, may_start_pass=False)
        self._place = Place(self._place.epoch + 1, 0)

    def _get(self, number: int, may_start_pass: bool) -> _Batch | None:
        while self._numbered <= number:
            if not (batch := self._read_next(may_start_pass)):
                return None
            self._batches[self._numbered] = batch
            self._numbered += 1
        return self._batches[number]

    def _read_next(self, may_start_pass: bool) -> _Batch | None:
        """It passes over what dynamic sampling took before the checkpoint."""
        while True:
            repeats = list(islice(self._pass, self._repeats))
            if len(repeats) < self._repeats and may_start_pass:
                repeats = self._start_pass()
            if len(repeats) < self._repeats:
                return None
            self._compare(repeats[0])
            self._read += 1
            if self._read - 1 not in self._fresh:
                return _Batch(self._next_pass - 1, repeats)

    def _start_pass(self) -> list[Examples]:
        """Returns its first batch. A pass that has none does not count."""
        was_begun = self._stream is not None and self._stream.start_pass(self._next_pass)
        self._pass = _without_reading_ahead(self._loader, self._next_pass)
        repeats = list(islice(self._pass, self._repeats))
        if repeats:
            self._next_pass += 1
        elif was_begun:  # its generator may not see what has been added since
            return self._start_pass()
        return repeats

    def _compare(self, rows: Examples) -> None:
        size = self._args.num_generations
        first = -self._args.process_index * len(rows) % size  # of this rank's rows, the first that starts a group
        key = batch_key(gather_object([row_key(row) for row in rows[first::size]]))
        if self._read == len(self._keys):
            self._keys.append(key)
        elif key != self._keys[self._read]:
            refuse(self._checkpoint, f"batch {self._read + 1} of the stream has other rows than it had in that run")


def _without_reading_ahead(loader: Any, epoch: int) -> Iterator[Examples]:
    """Accelerate's loader stays one batch ahead, which the end of training would lose."""
    if hasattr(loader, "set_epoch"):
        loader.set_epoch(epoch)
    if not isinstance(loader, DataLoaderShard):
        return iter(loader)
    return (send_to_device(rows, loader.device) if loader.device else rows for rows in loader.base_dataloader)


class Unsharded(torch.utils.data.IterableDataset):
    """Hides a stream's shards from Accelerate, which then gives each rank its slice of every batch.

    With whole shards, a rank would take the copies that TRL makes of a batch for further slices, and so repeat some
    prompts and skip the rest.
    """

    def __init__(self, data: IterableDataset) -> None:
        self._data, self.set_epoch = data, data.set_epoch

    def __iter__(self) -> Iterator[Example]:
        return iter(self._data)
