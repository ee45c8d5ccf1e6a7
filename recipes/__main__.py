"""volley train --config RECIPE   train a model
volley eval --config RECIPE    score a model, checkpoint or adapter
volley export RUN FOLDER       merge an adapter into a plain model
volley recipes                 list the shipped recipes and Accelerate configs
volley NAME                    print the path of one of those

Each command has a --help. `python -m recipes` is the same as `volley`.
"""

import io
import signal
import sys
from importlib import metadata
from pathlib import Path

from recipes import eval as evaluation
from recipes import export, train
from recipes.config.settings import SHIPPED
from recipes.problems import suggest

_COMMANDS = {"train": train.main, "eval": evaluation.main, "export": export.main}


def shipped_files() -> dict[str, dict[str, Path]]:
    # A wheel holds the accelerate configs inside the package, and a checkout beside it.
    packaged = SHIPPED / "accelerate_configs"
    folders = {
        "Recipes": SHIPPED,
        "Accelerate configs": packaged if packaged.is_dir() else SHIPPED.parent / packaged.name,
    }
    return {kind: {path.stem: path for path in sorted(folder.glob("*.yaml"))} for kind, folder in folders.items()}


def main(argv: list[str]) -> None:
    kinds = shipped_files()
    files = {name: path for kind in kinds.values() for name, path in kind.items()}
    if not argv or argv[0] in ("-h", "--help"):
        for kind, names in kinds.items():
            print(f"{kind}: {', '.join(names)}")
        print(f"\n{__doc__}", end="")
    elif argv[0] == "--version":
        print(metadata.version("volley-grpo"))
    elif argv[0] in _COMMANDS:
        _COMMANDS[argv[0]](argv[1:])
    elif argv[0] == "recipes":
        width = max(map(len, kinds["Recipes"])) + 2
        for name, path in kinds["Recipes"].items():
            print(f"{name:<{width}}{path.read_text(encoding='utf-8').splitlines()[0].removeprefix('# ')}")
        print(f"\nAccelerate configs: {', '.join(kinds['Accelerate configs'])}")
    elif (name := " ".join(argv)) in files:
        print(files[name])
    else:
        hint = suggest(argv[0], [*_COMMANDS, "recipes", *files])
        sys.exit(f"error: {name!r} is no command, and is not shipped.{hint} The names are: {', '.join(files)}.")


def console() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):  # a notebook's is not
        sys.stdout.reconfigure(errors="backslashreplace")  # prompts may be in any script
    try:
        main(sys.argv[1:])
    except KeyboardInterrupt:
        advice = " `--resume_from_checkpoint auto` goes on from the last checkpoint, if `save_steps` has made one."
        print(f"\nInterrupted.{advice if sys.argv[1] == 'train' else ''}", file=sys.stderr)
        sys.exit(128 + signal.SIGINT)


if __name__ == "__main__":
    console()
