"""Merge an adapter into its base model, and save a plain model that any tool can load."""

import argparse
from pathlib import Path

from recipes.config.command import showing_mistakes


def main(argv: list[str]) -> None:
    parser = argparse.ArgumentParser("volley export", description=__doc__, allow_abbrev=False)
    add = parser.add_argument
    add("run", metavar="RUN", help="a run's `output_dir`, one of its checkpoints, or any LoRA adapter")
    add("folder", metavar="FOLDER", type=Path, help="a new or empty folder for the model")
    add(
        "--dtype",
        choices=["auto", "bfloat16", "float16", "float32"],
        default="auto",
        help="by default the base's own type if that keeps the adapter's effect, and else float32",
    )
    add("--load_in_4bit", action="store_true", help="for a QLoRA adapter that the launcher did not train")
    add("--trust_remote_code", action="store_true", help="as in Transformers")
    args = parser.parse_args(argv)
    with showing_mistakes():
        from recipes.run.exporting import export

        export(**vars(args))
