"""Turns stored rows into the rows that the trainer takes: named as it expects, decoded and checked."""

import json
import logging
from collections.abc import Callable, Iterator, Mapping, MutableSequence
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import Any

from datasets import IterableDataset, concatenate_datasets
from tqdm.auto import tqdm

from recipes.data.files import Source
from recipes.data.images import check_tags, open_image, with_image_parts
from recipes.data.prompts import ROLES, Messages, ends_in_answer, read_prompt, without_answer
from recipes.data.split import prompt_key
from recipes.problems import Findings, suggest
from trainers.setup.constraints import cell_constraint

logger = logging.getLogger(__name__)

STREAM_ROWS_CHECKED = 1000
IMAGES = ("image", "images")
_RESERVED = ("prompts", "completions")  # TRL passes these beside the columns


@dataclass(frozen=True)
class DataNeeds:
    """The columns and the form of prompt that a run needs from its data."""

    prompt_column: str
    required: Mapping[str, str]
    """The other columns that must exist, each with the reason to give if it is missing."""
    optional: tuple[str, ...] = ()
    system_prompt: str | None = None
    as_chat: bool = False
    """Whether a plain prompt becomes a user's message."""
    schema_column: str | None = None
    environments: tuple[str, ...] = ()
    """The names that a row's `environment` column may hold. If this is empty, the column is not needed."""
    template_drops: Callable[[Messages, int], bool] | None = None
    """Whether the chat template silently leaves out the message at that index."""
    reset_columns: tuple[tuple[str, ...], ...] = ()
    """For each environment, the columns that its `reset` names, and for an agent those that it does."""


def prepare_rows(source: Source, needs: DataNeeds, keys: MutableSequence[int] | None = None) -> Any:
    """Returns the trainer's rows, or raises `ValueError` for bad ones. Only the start of a stream is checked.

    The key of each checked row's prompt is appended to `keys`.
    """
    source = _name_columns(source, needs)
    rows = source.rows
    streamed = isinstance(rows, IterableDataset)
    has_images = any(name in _columns(source) for name in IMAGES)
    decode = _Decoder(replace(needs, as_chat=needs.as_chat or has_images), source.encoded, source.folder, has_images)
    _check(source, needs, decode, keys)
    return rows.map(decode.row) if streamed else rows.with_transform(decode.batch)


def _columns(source: Source) -> list[str]:
    return source.rows.column_names or list(next(iter(source.rows), {}))


def _name_columns(source: Source, needs: DataNeeds) -> Source:
    """Give each wanted column the letter case that it is asked for in, and copy the prompts to `prompt`."""
    columns = _columns(source)
    problems = Findings()
    renamed = {}
    needed = {**needs.required, needs.prompt_column: "holds the prompts (`dataset_prompt_column` names another)"}
    wanted = [*needed, *needs.optional, *IMAGES]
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
        if name in columns and name == needs.prompt_column:
            renamed[name] = "prompt"
        elif name in columns:
            problems.append(f"{source.name} has a column `{name}`, a name that rewards already receive. Rename it.")
    problems.raise_any()

    rows = source.rows.rename_columns(renamed) if renamed else source.rows
    encoded = {renamed.get(name, name) for name in source.encoded}
    if (column := needs.prompt_column) not in ("prompt", *_RESERVED):
        encoded = encoded | {"prompt"} if column in encoded else encoded - {"prompt"}
        if isinstance(rows, IterableDataset):
            rows = rows.map(lambda row: {"prompt": row[column]})
        else:
            others = rows.remove_columns(["prompt"] if "prompt" in columns else [])
            rows = concatenate_datasets([others, rows.select_columns(column).rename_column(column, "prompt")], axis=1)
    return replace(source, rows=rows, encoded=frozenset(encoded))


@dataclass(frozen=True)
class _Decoder:
    """Decodes rows as they are read, so that Arrow never stores the result and cannot reshape it."""

    needs: DataNeeds
    encoded: frozenset[str]
    folder: Path
    has_images: bool

    def batch(self, batch: Mapping[str, list[Any]]) -> dict[str, list[Any]]:
        return {name: [self.value(name, value) for value in values] for name, values in batch.items()}

    def row(self, row: Mapping[str, Any]) -> dict[str, Any]:
        try:
            return {name: self.value(name, value) for name, value in row.items()}
        except ValueError as error:
            raise ValueError(f"In the streamed row {dict(row)!r:.200}, {error}") from error

    def value(self, name: str, value: Any) -> Any:
        text, value = value, self.stored(name, value)
        if name in self.encoded and name == self.needs.schema_column and isinstance(value, dict):
            return text
        if name == "prompt":
            return self._prompt(value)
        if name == "images":
            return [open_image(one, self.folder) for one in (value if isinstance(value, list) else [value]) if one]
        return open_image(value, self.folder) if name == "image" else value

    def stored(self, name: str, value: Any) -> Any:
        return json.loads(value) if name in self.encoded and value is not None else value

    def _prompt(self, stored: Any) -> Any:
        return self.for_model(self.question(read_prompt(stored)))

    def question(self, prompt: str | Messages) -> str | Messages:
        """Leaves out the answer that a chat ends in. Rewards still find it in the chat's own column."""
        if isinstance(prompt, str) or not ends_in_answer(prompt):
            return prompt
        if self.needs.prompt_column in ("prompt", *_RESERVED):
            raise ValueError(
                "the chat ends in the assistant's answer, which the model would read as part of its prompt. Remove it, "
                "or rename the column to `messages` and set `dataset_prompt_column`, which leaves the answer out. "
                'To have the model continue it, give that message `"prefix": true`.'
            )
        return without_answer(prompt)

    def for_model(self, prompt: str | Messages) -> str | Messages:
        if isinstance(prompt, str) and not self.needs.as_chat:
            return prompt
        messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        messages = with_image_parts(messages) if self.has_images else messages
        if self.needs.system_prompt and messages[0]["role"] != "system":
            return [{"role": "system", "content": self.needs.system_prompt}, *messages]
        return messages


def _check(source: Source, needs: DataNeeds, decode: _Decoder, keys: MutableSequence[int] | None) -> None:
    problems = Findings()
    first: dict[bool, int] = {}
    blank: dict[str, list[int]] = {}
    roles = {"system", "user", "assistant"}
    answered = 0
    episode = _episode_columns(source, needs)
    for at, row in _scan(source, [*needs.required, *episode]):
        try:
            whole = read_prompt(decode.stored("prompt", row["prompt"]))
            question = decode.question(whole)
            prompt = decode.for_model(question)
            if not isinstance(prompt, str):
                _check_roles(prompt, roles, needs, f"{source.name}, {source.locate(at)}")
            image = decode.value("image", row.get("image"))
            images = decode.value("images", row.get("images")) or ([image] if image else [])
            if decode.has_images:
                check_tags(question, len(images))
            if column := needs.schema_column:
                cell_constraint(decode.value(column, row[column]), column, at)
            if (known := needs.environments) and (own := decode.value("environment", row["environment"])) not in known:
                raise ValueError(f"`environment` is {own!r:.60}, not one of: {', '.join(known)}.")
        except ValueError as error:
            problems.add_row(f"{source.name}, {source.locate(at)}: {error}")
            continue
        first.setdefault(isinstance(prompt, str), at)
        answered += ends_in_answer(whole)
        if keys is not None:
            values = {name: decode.stored(name, row.get(name)) for name in episode}
            keys.append(prompt_key(question, images, {name: one for name, one in values.items() if one is not None}))
        for name in needs.required:
            if row.get(name) in (None, "") and name != needs.schema_column:
                blank.setdefault(name, [at, 0])[1] += 1
    if len(first) > 1:
        problems.append(
            f"{source.name}: {source.locate(first[True])} has a plain prompt, and {source.locate(first[False])} has "
            'chat messages. Set `system_prompt` ("" for none) to make them all chat.'
        )
    problems.raise_any()
    if not first:
        raise ValueError(f"{source.name} has no rows of data.")
    if answered:
        logger.warning(
            "%s: %d chats end in the assistant's answer, which is left out of their prompts. Rewards find it in `%s`.",
            source.name, answered, needs.prompt_column,
        )  # fmt: skip
    for name, (at, count) in blank.items():
        logger.warning("%s: `%s` is empty in %d of the rows, first in %s.", source.name, name, count, source.locate(at))


def _episode_columns(source: Source, needs: DataNeeds) -> set[str]:
    """Returns the columns that environments build prompts from. A `reset` that names no column may read any."""
    others = set(_columns(source)) - {"prompt", needs.prompt_column, *IMAGES}
    columns = {"environment"} if needs.environments else set()
    for named in needs.reset_columns:
        columns |= others.intersection(named) or others
    return columns


def _check_roles(messages: Messages, seen: set[str], needs: DataNeeds, place: str) -> None:
    """Tries each role that is not in `seen` on the chat template, and adds it there."""
    for at, message in enumerate(messages):
        role = message["role"]
        if role in seen:
            continue
        seen.add(role)
        if needs.template_drops and needs.template_drops(messages, at):
            raise ValueError(
                f"the chat template leaves out a message with the role {role!r:.40}. "
                "Use `system`, `user` or `assistant`, or set `chat_template`."
            )
        if role not in ROLES:
            logger.warning("%s: the role %.40r is none of %s.", place, role, ", ".join(sorted(ROLES)))


def _scan(source: Source, also: list[str]) -> Iterator[tuple[int, Mapping[str, Any]]]:
    rows = source.rows
    if isinstance(rows, IterableDataset):
        return enumerate(islice(rows, STREAM_ROWS_CHECKED))
    names = [name for name in rows.column_names if name in ("prompt", *IMAGES, *also)]
    batches = rows.select_columns(names).iter(16 if set(names) & set(IMAGES) else 1000)
    each = (dict(zip(batch, values, strict=True)) for batch in batches for values in zip(*batch.values(), strict=True))
    return enumerate(tqdm(each, "Checking rows", len(rows), False, unit=" rows", unit_scale=True, delay=1))
