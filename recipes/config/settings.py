"""Reads a recipe's YAML file and the command line into keys and untyped values. It imports nothing slow."""

import logging
import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any

import yaml

from recipes.data.text import read_lines
from recipes.problems import Findings, suggest

logger = logging.getLogger(__name__)

SHIPPED = Path(__file__).parents[1]
MAX_BYTES, MAX_DEPTH, MAX_VALUES = 1 << 20, 100, 100_000
_WORD = re.compile(r"yes|no|on|off|0\d+|\d+(:\d+)+", re.IGNORECASE)


@dataclass(frozen=True)
class Setting:
    value: Any
    """A scalar stays the text that was typed, since only its field's type can tell `no` from False and `007` from 7."""
    place: str
    words: tuple[str, ...] | None = None
    """The words after the flag, or None if the setting is not from the command line."""


class _Loader(yaml.SafeLoader):
    """Reads `1e-5` as a number, and dates and the items of `[yes, no, 007, 12:30]` as text, much as YAML 1.2 does."""

    def compose_node(self, parent: Any, index: Any) -> Any:
        """Keeps word-like scalars as text, and enforces the size limits.

        `index` is an item's index in a list, a value's key, or None for a key.
        """
        node: Any = super().compose_node(parent, index)
        if isinstance(node, yaml.ScalarNode):
            is_word = not isinstance(index, yaml.Node) or index.value == "const"
            if is_word and node.tag.endswith(("bool", "int")) and _WORD.fullmatch(node.value):
                node.tag = self.DEFAULT_SCALAR_TAG
            parts: list[Any] = []
        else:
            parts = node.value if isinstance(node, yaml.SequenceNode) else [*chain(*node.value)]
        # An alias counts as everything that it expands to. An alias inside its own anchor, which has no end mark yet,
        # would expand for ever.
        vars(node).update(
            size=1 + sum(part.size for part in parts), depth=max((part.depth + 1 for part in parts), default=0)
        )
        if not node.end_mark or vars(node)["size"] > MAX_VALUES or vars(node)["depth"] > MAX_DEPTH:
            raise RecursionError
        return node


_Loader.add_implicit_resolver("tag:yaml.org,2002:float", re.compile(r"[-+]?\d[\d.]*[eE][-+]?\d+$"), "+-0123456789")
_Loader.add_constructor("tag:yaml.org,2002:timestamp", lambda _, node: node.value)


def find_recipe(name: str) -> Path:
    for path in (Path(name).expanduser(), SHIPPED / f"{name}.yaml"):
        if path.is_file():
            return path
    shipped = sorted(path.stem for path in SHIPPED.glob("*.yaml"))
    nearby = [path.name for path in Path(name).parent.glob("*.y*ml")]
    raise ValueError(
        f"There is no recipe file {name!r}.{suggest(Path(name).name, shipped + nearby)} "
        f"The shipped recipes are: {', '.join(shipped)}."
    )


def read_flags(argv: list[str]) -> dict[str, Setting]:
    flags: dict[str, list[str]] = {}
    words = None
    for word in argv:
        if flag := re.fullmatch(r"--([A-Za-z][\w-]*)(?:=(.*))?", word, re.DOTALL):
            words = flags[flag[1].replace("-", "_")] = [] if flag[2] is None else [flag[2]]
        elif words is None:
            raise ValueError(f"{word!r} follows no flag. To run a recipe, write `--config {word}`.")
        else:
            words.append(word)
    return {
        key: Setting(given[0] if len(given) == 1 else given or "true", "the command line", tuple(given))
        for key, given in flags.items()
    }


def read_yaml(path: Path) -> dict[str, Setting]:
    if path.stat().st_size > MAX_BYTES:
        raise ValueError(f"{path} is larger than the limit of {MAX_BYTES} bytes for a recipe.")
    text = "".join(read_lines(path))
    try:
        return dict(_entries(path, _Loader(text)))
    except RecursionError:
        raise ValueError(f"{path} is past the limit of {MAX_DEPTH} levels of nesting or {MAX_VALUES} values.") from None
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        start = f" ({error.context} from line {error.context_mark.line + 1})" if error.context_mark else ""
        hint = " The file has no-break spaces, as text from a web page does. Retype them." if "\xa0" in text else ""
        raise ValueError(f"{path}, line {line}: not valid YAML: {error.problem}{start}.{hint}") from error
    except yaml.reader.ReaderError as error:
        line = text.count("\n", 0, error.position) + 1
        raise ValueError(f"{path}, line {line}: holds the control character {error.character:#x}.") from error


def _entries(path: Path, loader: _Loader) -> Iterator[tuple[str, Setting]]:
    root = loader.get_single_node()
    if not isinstance(root, yaml.MappingNode):
        raise ValueError(f"{path} must hold lines of `key: value`, with a space after the colon.")
    loader.flatten_mapping(root)
    seen = set()
    problems = Findings()
    for key_node, node in root.value:
        key = str(key_node.value)
        place = f"{path}, line {key_node.start_mark.line + 1}"
        if key in seen:
            logger.warning("%s: `%s` is given again, and this later value is used.", place, key)
        seen.add(key)
        with problems.catching(place):
            if "\xa0" in key:  # YAML does not count these as indentation
                raise ValueError("the key has no-break spaces, as text from a web page does. Retype them.")
            is_text = isinstance(node, yaml.ScalarNode) and not node.tag.endswith(":null") and node.tag[0] != "!"
            yield key, Setting(node.value if is_text else loader.construct_object(node, deep=True), place)
    problems.raise_any()
