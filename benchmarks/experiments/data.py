"""Reads questions from a dataset that the command line names."""

import argparse
from pathlib import Path

from datasets import load_dataset

_BUILDERS = {".jsonl": "json", ".json": "json", ".csv": "csv", ".parquet": "parquet"}


def add_data_arguments(parser: argparse.ArgumentParser, required: bool) -> None:
    add = parser.add_argument
    add("--data", required=required, help=f"a dataset's name or folder, or a file: {', '.join(_BUILDERS)}")
    add("--config", help="the dataset's configuration, which is `main` for openai/gsm8k")
    add("--split", default="train", help="a file has only `train`")
    add("--column", default="question", help="the column that holds the questions")


def read_questions(args: argparse.Namespace) -> list[str]:
    """Returns the questions in the dataset's order, each once."""
    if builder := _BUILDERS.get(Path(args.data).suffix):
        rows = load_dataset(builder, args.config, data_files=args.data, split=args.split)
    else:
        rows = load_dataset(args.data, args.config, split=args.split)
    if args.column not in rows.column_names:
        raise ValueError(f"{args.data} has no column `{args.column}`. Set --column to one of {rows.column_names}.")
    return list(dict.fromkeys(rows[args.column]))
