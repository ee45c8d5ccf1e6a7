"""A recipe's YAML file and the command line -> arguments."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from trl import ModelConfig, ScriptArguments, TrlParser

from trainers import GRPOConfig

SHIPPED = Path(__file__).parent


@dataclass
class RecipeArguments(ScriptArguments):
    reward_funcs: list[str] = field(default_factory=list, metadata={"help": "Rewards, by name or dotted path."})


def find_recipe(name: str) -> Path:
    for path in (Path(name), SHIPPED / f"{name}.yaml"):
        if path.is_file():
            return path
    shipped = ", ".join(sorted(path.stem for path in SHIPPED.glob("*.yaml")))
    raise ValueError(f"There is no recipe file {name!r}. The shipped recipes are: {shipped}.")


def parse(argv: list[str]) -> tuple[RecipeArguments, Any, Any]:
    """A flag overrides the file's key of the same name."""
    argv = [part for word in argv for part in (word.split("=", 1) if word.startswith("--config=") else [word])]
    if "--config" in argv[:-1]:
        at = argv.index("--config") + 1
        argv[at] = str(find_recipe(argv[at]))
    return TrlParser((RecipeArguments, GRPOConfig, ModelConfig), prog="recipes.train").parse_args_and_config(argv)
