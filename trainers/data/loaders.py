"""What stands in for the user's data, in the trainer's constructor and in its data loaders."""

from typing import Any

from datasets import IterableDataset

from trainers.compat.arguments import Arguments
from trainers.compat.configs import is_distillation, micro_steps_per_batch, with_groups
from trainers.data.repeats import with_each_row_read_once
from trainers.data.streams import Stream, Unsharded
from trainers.setup.constraints import check_constrained_run
from trainers.setup.settings import added


def hold_stream(arguments: Arguments) -> Stream | None:
    """If the training data among a constructor's arguments is a stream, a `Stream` takes its place there."""
    config, data = arguments.config, arguments["train_dataset"]
    if config is None or not isinstance(data, IterableDataset):
        return None
    check_constrained_run(added(config, "constraint_column"), None, None, data)  # its columns are known only here
    stream = Stream(data, config)
    arguments["train_dataset"] = stream.dataset
    return stream


def keep_queue_in_order(trainer: Any, stream: Stream | None) -> None:
    """To shuffle a stream, TRL reads 1,000 rows ahead. A queue would lose those that are left at the end."""
    if trainer.shuffle_dataset and stream and stream.is_queue():
        trainer.shuffle_dataset = False
        trainer.accelerator.print("The stream gives other rows each time that it is read, so it is not shuffled.")


def for_loader(dataset: Any, args: Any, is_training: bool | None) -> Any:
    repeats = micro_steps_per_batch(with_groups(args)) if is_training else 1
    if isinstance(dataset, IterableDataset):
        return Unsharded(dataset) if args.world_size > 1 and repeats > 1 else dataset
    if args.remove_unused_columns or is_distillation(args):  # for the first, the loader makes another dataset
        return dataset
    return with_each_row_read_once(dataset, repeats)
