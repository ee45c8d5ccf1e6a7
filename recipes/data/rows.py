"""Stored rows -> the rows that the trainer takes: named as it expects, decoded, and checked."""

import ast
import json
import logging
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import Any

from datasets import IterableDataset, concatenate_datasets
from PIL import Image
from tqdm.auto import tqdm

from recipes.data.files import Source
from recipes.problems import Findings, suggest
from trainers.constraints import cell_constraint

logger = logging.getLogger(__name__)

STREAM_ROWS_CHECKED = 1000
_IMAGES = ("image", "images")
_RESERVED = ("prompts", "completions")  # TRL passes these beside the columns
_ROLES = {"system", "developer", "user", "assistant", "tool"}
_WRITTEN_CHAT = re.compile(r"""\[\s*\{\s*["'](role|content)["']\s*:""")


@dataclass(frozen=True)
class Layout:
    """What the run asks of its data."""

    prompt_column: str
    needed: Mapping[str, str]
    """Other columns that must exist, each with who needs it."""
    optional: tuple[str, ...] = ()
    system_prompt: str | None = None
    as_chat: bool = False
    """Whether a plain prompt becomes a user's message."""
    schema_column: str | None = None
    environments: tuple[str, ...] = ()
    """If there are any, each row's `environment` names one."""


def prepare_rows(source: Source, layout: Layout) -> Any:
    """Raises `ValueError` for the rows that could not be trained on. Of a stream, only the start is checked."""
    source = _name_columns(source, layout)
    rows, streamed = source.rows, isinstance(source.rows, IterableDataset)
    pictures = any(name in _columns(source) for name in _IMAGES)
    decode = _Decoder(replace(layout, as_chat=layout.as_chat or pictures), source.encoded, source.folder)
    _check(source, layout, decode)
    return rows.map(decode.row) if streamed else rows.with_transform(decode.batch)


def _columns(source: Source) -> list[str]:
    return source.rows.column_names or list(next(iter(source.rows), {}))


def _name_columns(source: Source, layout: Layout) -> Source:
    """Give each wanted column the letter case that it is asked for in, and copy the prompts to `prompt`."""
    columns, problems, renamed = _columns(source), Findings(), {}
    needed = {**layout.needed, layout.prompt_column: "holds the prompts (`dataset_prompt_column` names another)"}
    wanted = [*needed, *layout.optional, *_IMAGES]
    for name in dict.fromkeys(wanted):
        alike = [column for column in columns if column.strip().lower() == name.lower() and column not in wanted]
        if name not in columns and len(alike) == 1:
            renamed[alike[0]] = name
        elif name not in columns and name in needed:
            problems.append(
                f"{source.name} has no column `{name}`, which {needed[name]}. "
                f"Its columns are: {', '.join(map(repr, columns))[:1000]}.{suggest(name, columns)}"
            )
    for name in _RESERVED:
        if name in columns and name == layout.prompt_column:
            renamed[name] = "prompt"
        elif name in columns:
            problems.append(f"{source.name} has a column `{name}`, a name that rewards already receive. Rename it.")
    problems.raise_any()

    rows = source.rows.rename_columns(renamed) if renamed else source.rows
    encoded = {renamed.get(name, name) for name in source.encoded}
    if (column := layout.prompt_column) not in ("prompt", *_RESERVED):
        encoded = encoded | {"prompt"} if column in encoded else encoded - {"prompt"}
        if isinstance(rows, IterableDataset):
            rows = rows.map(lambda row: {"prompt": row[column]})
        else:
            others = rows.remove_columns(["prompt"] if "prompt" in columns else [])
            rows = concatenate_datasets([others, rows.select_columns(column).rename_column(column, "prompt")], axis=1)
    return replace(source, rows=rows, encoded=frozenset(encoded))


@dataclass(frozen=True)
class _Decoder:
    """Runs as each row is taken, so that Arrow never holds, and never reshapes, its result."""

    layout: Layout
    encoded: frozenset[str]
    folder: Path

    def batch(self, batch: Mapping[str, list[Any]]) -> dict[str, list[Any]]:
        return {name: [self.value(name, value) for value in values] for name, values in batch.items()}

    def row(self, row: Mapping[str, Any]) -> dict[str, Any]:
        try:
            return {name: self.value(name, value) for name, value in row.items()}
        except ValueError as error:
            raise ValueError(f"In the streamed row {dict(row)!r:.200}, {error}") from error

    def value(self, name: str, value: Any) -> Any:
        if name in self.encoded and value is not None:
            text, value = value, json.loads(value)
            if name == self.layout.schema_column and isinstance(value, dict):
                return text
        if name == "prompt":
            return self._prompt(value)
        if name == "images":
            return [self._image(one) for one in (value if isinstance(value, list) else [value]) if one]
        return self._image(value) if name == "image" else value

    def _prompt(self, prompt: Any) -> Any:
        if isinstance(prompt, str) and _WRITTEN_CHAT.match(prompt):
            prompt = _read_chat(prompt)
        if not (prompt.strip() if isinstance(prompt, str) else prompt) and not isinstance(prompt, int | float):
            raise ValueError("the prompt is empty.")
        if isinstance(prompt, str):
            if not self.layout.as_chat:
                return prompt
            prompt = [{"role": "user", "content": prompt}]
        if not isinstance(prompt, list):
            raise ValueError(f"a prompt is text or a list of chat messages, not {prompt!r:.60}.")
        messages = [_message(message) for message in prompt]
        if self.layout.system_prompt and messages[0]["role"] != "system":
            messages.insert(0, {"role": "system", "content": self.layout.system_prompt})
        return messages

    def _image(self, image: Any) -> Any:
        if not image or not isinstance(image, str):
            return image or None
        try:
            with Image.open(self.folder / image) as file:
                return file.convert("RGB")
        except (OSError, Image.DecompressionBombError) as error:
            raise ValueError(f"the image {image!r:.200} cannot be opened: {error}") from error


def _read_chat(text: str) -> Any:
    """A table's cell holds messages as JSON or, from pandas, as Python writes them."""
    for read in (json.loads, ast.literal_eval):
        try:
            return read(text)
        except (ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
            pass
    raise ValueError("the prompt starts like a list of chat messages, but is not valid JSON.")


def _message(message: Any) -> dict[str, Any]:
    """Without the nulls that Arrow adds for the keys of other rows."""
    if not isinstance(message, dict) or not isinstance(message.get("role"), str):
        raise ValueError(f"a chat message has a 'role' and a 'content', unlike {message!r:.80}.")
    content = message.get("content")
    if isinstance(content, list) and all(isinstance(part, dict) and "type" in part for part in content):
        content = [_without_nulls(part) for part in content]
    elif not isinstance(content, str) and not (content is None and message.get("tool_calls")):
        raise ValueError(f"a message's 'content' is text or a list of typed parts, not {content!r:.60}.")
    return _without_nulls(message) | {"content": content or ""}


def _without_nulls(mapping: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in mapping.items() if value is not None}


def _check(source: Source, layout: Layout, decode: _Decoder) -> None:
    problems = Findings()
    first: dict[bool, int] = {}
    blank: dict[str, list[int]] = {}
    odd_role = None
    for at, row in _scan(source, list(layout.needed)):
        try:
            is_text = isinstance(prompt := decode.value("prompt", row["prompt"]), str)
            for name in _IMAGES:
                if name in row:
                    decode.value(name, row[name])
            if column := layout.schema_column:
                cell_constraint(decode.value(column, row[column]), column, at)
            if (known := layout.environments) and (own := decode.value("environment", row["environment"])) not in known:
                raise ValueError(f"`environment` is {own!r:.60}, not one of: {', '.join(known)}.")
        except ValueError as error:
            problems.add_row(f"{source.name}, {source.locate(at)}: {error}")
            continue
        first.setdefault(is_text, at)
        if not (is_text or odd_role) and (odd_role := {message["role"] for message in prompt} - _ROLES):
            logger.warning(
                "%s, %s: the role %.40r is none of %s. A chat template may silently leave out such a message.",
                source.name, source.locate(at), min(odd_role), ", ".join(sorted(_ROLES)),
            )  # fmt: skip
        for name in layout.needed:
            if row.get(name) in (None, "") and name != layout.schema_column:
                blank.setdefault(name, [at, 0])[1] += 1
    if len(first) > 1:
        problems.append(
            f"{source.name}: {source.locate(first[True])} has a plain prompt, and {source.locate(first[False])} has "
            'chat messages. Set `system_prompt` ("" for none) to make them all chat.'
        )
    problems.raise_any()
    if not first:
        raise ValueError(f"{source.name} has no rows of data.")
    for name, (at, count) in blank.items():
        logger.warning("%s: `%s` is empty in %d of the rows, first in %s.", source.name, name, count, source.locate(at))


def _scan(source: Source, also: list[str]) -> Iterator[tuple[int, Mapping[str, Any]]]:
    rows = source.rows
    if isinstance(rows, IterableDataset):
        return enumerate(islice(rows, STREAM_ROWS_CHECKED))
    names = [name for name in rows.column_names if name in ("prompt", *_IMAGES, *also)]
    batches = rows.select_columns(names).iter(16 if set(names) & set(_IMAGES) else 1000)
    each = (dict(zip(batch, values, strict=True)) for batch in batches for values in zip(*batch.values(), strict=True))
    return enumerate(tqdm(each, "Checking rows", len(rows), False, unit=" rows", unit_scale=True, delay=1))
