"""A run's place in its data, and the record that shows whether that place still means the same prompts."""

import json
import math
import zlib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

import numpy as np
import torch
from datasets import Dataset, Value

from trainers.compat.configs import micro_steps_per_batch, with_groups

_FILE, _FORMAT = "data_order.pt", 1


class Place(NamedTuple):
    epoch: int = 0
    micro_steps: int = 0
    """How many of that epoch's micro-batches have been trained on."""


def refuse(checkpoint: str | Path, reason: str) -> NoReturn:
    raise ValueError(
        f"{checkpoint} cannot be resumed at its place in the data, because {reason}. Some prompts would be trained on "
        "twice, and others never. Resume with the data and settings of that run. Or set `ignore_data_skip=True`, "
        "which keeps the weights and the optimizer, and reads the data from its start."
    )


def row_key(row: Mapping[str, Any]) -> int:
    """A checksum of the prompt and the plain columns, since tasks that share a prompt differ only in those."""
    plain = {name: value for name, value in row.items() if isinstance(value, str | int | float)}
    return _checksum(plain | {"prompt": _without_system(row.get("prompt"))})


def batch_key(row_keys: Iterable[int]) -> int:
    return _checksum(list(row_keys))


def table_keys(data: Dataset) -> torch.Tensor:
    """For each row, a checksum of its prompt and its `row_key`. No transform is applied, as one may be random."""
    columns = [name for name, kind in data.features.items() if name == "prompt" or isinstance(kind, Value)]
    tables = data.with_format("arrow").select_columns(columns or data.column_names).iter(256)
    rows = (row for table in tables for row in table.to_pylist())
    keys = (key for row in rows for key in (_checksum(_without_system(row.get("prompt", row))), row_key(row)))
    return torch.from_numpy(np.fromiter(keys, np.uint32).view(np.int32)).view(-1, 2)


def _without_system(prompt: Any) -> Any:
    """A system message says nothing of which row this is."""
    if not isinstance(prompt, list):
        return prompt
    return [part for part in prompt if not (isinstance(part, dict) and part.get("role") == "system")]


def _checksum(value: Any) -> int:
    return zlib.crc32(json.dumps(value, default=lambda part: type(part).__name__, sort_keys=True).encode())


def layout(args: Any, data: Any) -> dict[str, Any]:
    """The settings that decide which prompts a step gets, by the words that a refusal uses for them."""
    args = with_groups(args)
    found = {
        "the number of prompts in a batch": args.generation_batch_size // args.num_generations,
        "the number of steps that a batch lasts": micro_steps_per_batch(args) / args.gradient_accumulation_steps,
        "`shuffle_dataset`": bool(args.shuffle_dataset),
        "the kind of dataset": "a table" if isinstance(data, Dataset) else "a stream",
    }
    if args.shuffle_dataset:
        found["`seed`"] = args.seed
    return found


def save(checkpoint: Path, args: Any, data: Any, order: dict[str, Any]) -> None:
    """`order` has the `table_keys` of a table as "rows", or the state of a stream's `Feed` as "stream"."""
    own = {"format": _FORMAT, "layout": layout(args, data), "accumulation": args.gradient_accumulation_steps}
    torch.save(own | order, checkpoint / _FILE)


def load(checkpoint: Path) -> dict[str, Any] | None:
    """None for a checkpoint that has no record, such as TRL's."""
    if not (file := checkpoint / _FILE).exists():
        return None
    record = torch.load(file, weights_only=True)
    if record["format"] != _FORMAT:
        raise ValueError(f"{file} has format {record['format']}, which needs a later release.")
    return record


def place_in_table(checkpoint: Path, state: dict[str, Any], args: Any, data: Dataset, epoch_length: int) -> Place:
    """`state` is the checkpoint's `trainer_state.json`, and `epoch_length` is in micro-batches."""
    epoch, accumulation = state["epoch"], args.gradient_accumulation_steps
    place = Place(int(epoch), round(epoch % 1 * epoch_length))
    if record := load(checkpoint):
        rows = table_keys(data)
        # One batch of equal rows stands in for the data where an environment makes the prompts.
        is_placeholder = "rows" in record and len(torch.cat([rows, record["rows"]]).unique(dim=0)) == 1
        if not (is_placeholder and place.micro_steps == 0):
            _check_layout(checkpoint, record, args, data)
            _check_rows(checkpoint, record["rows"], rows)
    else:
        epochs, steps = divmod(state["global_step"], max(1, math.ceil(epoch_length / accumulation)))
        if place != (epochs, steps * accumulation):
            refuse(checkpoint, "an epoch now has another number of steps, so the data or the batch size has changed")
    return place


def place_in_stream(checkpoint: Path, state: dict[str, Any], args: Any, data: Any, first_key: int | None) -> Place:
    """The stream's further rows are compared as its `Feed` reads them again."""
    accumulation = args.gradient_accumulation_steps
    if not (record := load(checkpoint)):  # Transformers counts a pass over a stream as `max_steps` long
        passes = max(0, math.ceil(state["epoch"]) - 1)
        return Place(passes, round((state["epoch"] - passes) * state["max_steps"] * accumulation))
    _check_layout(checkpoint, record, args, data)
    if first_key != record["stream"]["first_key"]:
        refuse(checkpoint, "the stream now starts with another row, as a queue or a random stream does")
    epoch, micro_steps = record["stream"]["place"]
    return Place(epoch, micro_steps * accumulation // record["accumulation"])


def _check_layout(checkpoint: Path, record: dict[str, Any], args: Any, data: Any) -> None:
    for name, value in layout(args, data).items():
        if value != (saved := record["layout"].get(name)):
            refuse(checkpoint, f"{name} was {saved}, and now it is {value}")


def _check_rows(checkpoint: Path, saved: torch.Tensor, rows: torch.Tensor) -> None:
    """Some prompts may have been corrected where they stand, which moves no row."""
    if len(saved) != len(rows):
        refuse(checkpoint, f"the training data had {len(saved)} rows, and now it has {len(rows)}")
    for before, now in zip(saved.T, rows.T, strict=True):
        changed = (before != now).nonzero()[:, 0]
        if torch.isin(now[changed], before[changed]).any():
            refuse(checkpoint, f"rows of the training data have moved, from row {changed[0]} on")
    others = int((saved[:, 0] != rows[:, 0]).sum())
    if 2 * others > len(rows):
        refuse(checkpoint, f"{others} of the {len(rows)} rows of the training data have other prompts")
