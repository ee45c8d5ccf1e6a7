"""`python -m recipes` lists the shipped recipes and accelerate configs. With a name, it prints that file's path."""

import sys
from pathlib import Path

from recipes.problems import suggest
from recipes.settings import SHIPPED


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
        print("`python -m recipes NAME` prints a file's path. To train: `python -m recipes.train --config quickstart`.")
    elif (name := " ".join(argv).removesuffix(".yaml")) in files:
        print(files[name])
    else:
        sys.exit(f"error: {name!r} is not shipped.{suggest(name, files)} The names are: {', '.join(files)}.")


if __name__ == "__main__":
    main(sys.argv[1:])
