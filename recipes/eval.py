"""Score a model with a recipe's data and rewards. Nothing is trained.

    volley eval --config RECIPE [--model MODEL] [--baseline MODEL] [--KEY VALUE ...]

  --config RECIPE       a YAML file, or the name of a shipped recipe
  --model MODEL         a model, checkpoint or adapter (default: the recipe's `model_name_or_path`)
  --baseline MODEL      a second one, to compare with on the same prompts
  --samples N           completions for each prompt (default: 8)
  --limit N             use only N prompts
  --pass_reward NAME    the reward that says whether a sample passes (default: the first)
  --pass_threshold X    the least score that passes (default: 1)
  --by COLUMN           also give the results for each value of this column of the data
  --check               check the settings, rewards and data, and stop before a model loads
  --KEY VALUE           any key of a recipe, such as `temperature` or `dataset_name`

It takes the held-out prompts, or the training prompts if there are none. Results go to `eval-N` in `output_dir`.
"""

from pathlib import Path

from recipes.config.command import run_command
from recipes.config.settings import Setting


def main(argv: list[str]) -> None:
    run_command(argv, __doc__, _evaluate)


def _evaluate(settings: dict[str, Setting], folder: Path, only_check: bool) -> None:
    from recipes.run.evaluation import evaluate

    evaluate(settings, folder, only_check)
