"""Train a model with GRPO.

    python -m recipes.train --config RECIPE [--check] [--KEY VALUE ...]
    accelerate launch --config_file FILE -m recipes.train --config RECIPE ...

  --config RECIPE  a YAML file, or the name of a shipped recipe (`python -m recipes` lists them)
  --check          check the settings, rewards and data, and stop before the model loads
  --KEY VALUE      any key of a recipe, over the file's. A list is several words, and a mapping is JSON.

The keys are those of TRL's GRPO script and of `trainers.GRPOConfig`. Start with these:

  model_name_or_path     a model on the hub, or a folder
  dataset_name           a JSONL, JSON, CSV, TSV or Parquet file, a folder, or a dataset on the hub
  dataset_prompt_column  the column of the prompts, if it is not `prompt`
  system_prompt          also makes plain prompts chat messages; "" adds no system message
  reward_funcs           names, dotted paths or file.py:function
  environment_factory    a dotted path or file.py:Class; its methods are the model's tools
  rollout_func           a dotted path or file.py:function, which samples in place of the trainer
  test_split_size        rows, or a share, to hold out and evaluate on
  output_dir             where the model, metrics and plot go
"""

import logging
import os
import sys
from pathlib import Path

from recipes.problems import Problems
from recipes.settings import Setting, find_recipe, read_flags, read_yaml


def main(argv: list[str]) -> None:
    if not argv or {"-h", "--help"} & set(argv):
        print(__doc__)
        return
    _set_up_logging()
    try:
        flags = read_flags(argv)
        if (only_check := flags.pop("check", None)) and only_check.words:
            raise ValueError("`--check` takes no value.")
        settings, folder = _read_recipe(flags.pop("config", None))
        # This takes seconds, and some of what it imports reads the environment that the recipe has just set.
        from recipes.checks import prepare

        run = prepare({key: settings[key] for key in settings if key not in flags} | flags, folder)
        if only_check:
            rows = [len(part) if hasattr(part, "__len__") else "streamed" for part in (run.train, run.test or [])]
            print(f"No problems found. Rows to train on: {rows[0]}. Rows held out: {rows[1]}.")
            print(f"The first prompt: {next(iter(run.train))['prompt']!r:.500}")
        else:
            from recipes.training import train

            train(run)
    except (ValueError, OSError) as error:
        if os.environ.get("TRANSFORMERS_VERBOSITY") == "debug":
            raise
        sys.exit("\n".join(f"error: {line}" for line in (error.args if isinstance(error, Problems) else [error])))


def _read_recipe(config: Setting | None) -> tuple[dict[str, Setting], Path]:
    if config and len(config.words or ()) != 1:
        raise ValueError("`--config` takes one recipe.")
    if not config:
        return {}, Path()
    settings = read_yaml(path := find_recipe(config.value))
    if env := settings.pop("env", None):
        if not isinstance(env.value, dict):
            raise ValueError(f"{env.place}: `env` must be a mapping of names to values.")
        os.environ.update({str(name): str(value) for name, value in env.value.items()})
    return settings, path.parent


def _set_up_logging() -> None:
    logging.basicConfig(format="%(message)s")
    first = os.environ.get("RANK", "0") == "0"  # every rank runs the checks, and finds the same
    logging.getLogger("recipes").setLevel(logging.INFO if first else logging.ERROR)
    for name in ("torch.utils.cpp_extension", "DeepSpeed"):
        logging.getLogger(name).addFilter(_is_news)


def _is_news(record: logging.LogRecord) -> bool:
    """On a machine without a GPU, these libraries say so when they are imported."""
    return not str(record.msg).startswith(("No CUDA runtime", "Setting accelerator to CPU"))


if __name__ == "__main__":
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]  # prompts may be in any script
    main(sys.argv[1:])
