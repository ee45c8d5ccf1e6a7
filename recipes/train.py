"""Train a model with GRPO.

    volley train --config RECIPE [--check] [--KEY VALUE ...]
    accelerate launch --config_file FILE -m recipes.train --config RECIPE ...

  --config RECIPE  a YAML file, or the name of a shipped recipe (`volley recipes` lists them)
  --check          check the settings, rewards and data, and stop before the model loads
  --KEY VALUE      any key of a recipe, over the file's. A list is several words, and a mapping is JSON.

The keys are those of TRL's GRPO script and of `trainers.GRPOConfig`. Start with these:

  model_name_or_path     a model on the hub or a folder, or an adapter to train further
  dataset_name           a JSONL, JSON, CSV, TSV or Parquet file, a folder, a dataset on the hub, or file.py:function
  dataset_prompt_column  the column of the prompts, if it is not `prompt`
  dataset_encoding       the encoding of text files that are not Unicode, such as cp1252
  system_prompt          also makes plain prompts chat messages; "" adds no system message
  reward_funcs           names, dotted paths or file.py:function
  environment_factory    a dotted path or file.py:Class; its methods are the model's tools
  rollout_func           a dotted path or file.py:function, which samples in place of the trainer
  agent_func             a dotted path or file.py:function, which plays an episode with an OpenAI client
  trainer                grpo or rloo
  token_loss_func        a dotted path or file.py:function, which gives each token's loss
  callbacks              dotted paths or file.py:Class, each a TrainerCallback
  test_split_size        rows, or a share, to hold out and evaluate on
  output_dir             where the model, metrics and plot go
  resume_from_checkpoint true for the last whole checkpoint, auto for that or else a new run, or a folder
"""

import sys
from pathlib import Path

from recipes.config.command import run_command
from recipes.config.settings import Setting


def main(argv: list[str]) -> None:
    run_command(argv, __doc__, _train)


def _train(settings: dict[str, Setting], folder: Path, only_check: bool) -> None:
    from recipes.run.checks import prepare

    run = prepare(settings, folder)
    if only_check:
        rows = [len(part) if hasattr(part, "__len__") else "streamed" for part in (run.train, run.test or [])]
        print(f"No problems found. Rows to train on: {rows[0]}. Rows held out: {rows[1]}.")
        print(f"The first prompt: {next(iter(run.train))['prompt']!r:.500}")
        if run.checkpoint:
            print(f"It would resume from {run.checkpoint}.")
    elif reason := run.config.why_no_training:
        print(f"Nothing is trained, because {reason}. `volley eval` scores a model.")
    else:
        from recipes.run.training import train

        train(run)


if __name__ == "__main__":
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]  # prompts may be in any script
    main(sys.argv[1:])
