"""What the commands share: reading the recipe and the flags, and showing a mistake without a traceback."""

import logging
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from recipes.config.settings import Setting, find_recipe, read_flags, read_yaml
from recipes.problems import Problems, printable


def run_command(argv: list[str], usage: str | None, command: Callable[[dict[str, Setting], Path, bool], None]) -> None:
    """Parses `argv`, then calls `command` with the settings, the recipe's folder, and whether `--check` was given.

    `command` should make its slow imports itself, because some read environment variables that the recipe may set.
    """
    if not argv or {"-h", "--help"} & set(argv):
        print(usage)
        return
    with showing_mistakes():
        flags = read_flags(argv)
        if (only_check := flags.pop("check", None)) and only_check.words:
            raise ValueError("`--check` takes no value.")
        settings, folder = _read_recipe(flags.pop("config", None))
        command({key: settings[key] for key in settings if key not in flags} | flags, folder, bool(only_check))


@contextmanager
def showing_mistakes() -> Iterator[None]:
    _set_up_logging()
    try:
        yield
    except (ValueError, OSError) as error:
        if os.environ.get("TRANSFORMERS_VERBOSITY") == "debug":
            raise
        lines = error.args if isinstance(error, Problems) else [error]
        sys.exit(printable("\n".join(f"error: {line}" for line in lines)))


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
        logging.getLogger(name).addFilter(_is_worth_showing)


def _is_worth_showing(record: logging.LogRecord) -> bool:
    """Filters out the notices that these libraries print on import when there is no GPU."""
    return not str(record.msg).startswith(("No CUDA runtime", "Setting accelerator to CPU"))
