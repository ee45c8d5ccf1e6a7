"""python -m recipes train --config RECIPE   train a model (the same as `python -m recipes.train`)
python -m recipes eval --config RECIPE    score a model, checkpoint or adapter
python -m recipes NAME                    print the path of a shipped file
"""

import sys
from pathlib import Path

from recipes import eval as evaluation
from recipes import train
from recipes.config.settings import SHIPPED
from recipes.problems import suggest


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
    elif command := {"train": train, "eval": evaluation}.get(argv[0]):
        command.main(argv[1:])
    elif (name := " ".join(argv)) in files:
        print(files[name])
    else:
        sys.exit(f"error: {name!r} is not shipped.{suggest(name, files)} The names are: {', '.join(files)}.")


if __name__ == "__main__":
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]  # prompts may be in any script
    main(sys.argv[1:])
