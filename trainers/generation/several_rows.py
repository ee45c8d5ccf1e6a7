"""Episodes of several rows, as a `rollout_func` or an agent gives them. TRL gets one row for each episode.

For its logs and the rewards, that is the rows' completions end to end. For the loss, it is the rows folded into one.
So an episode has one reward and one advantage, and every normaliser and sequence-level term counts it once.
"""

from collections.abc import Mapping
from dataclasses import replace
from itertools import chain, islice
from typing import Any, NamedTuple

from rollout.model.check import Draw
from trainers.compat.phases import Generated
from trainers.generation.sampling_masks import Span
from trainers.packed.branches import fold

_KEYS = "prompt_ids", "completion_ids", "logprobs", "env_mask"


class EpisodeRows(NamedTuple):
    """Each field has a list for each row."""

    prompts: list[list[int]]
    completions: list[list[int]]
    logprobs: list[list[float]] | None
    masks: list[list[int]]


class FoldedIds(list[int]):
    """An episode's completion as the loss takes it."""

    joined: list[int]
    """Its rows' completions end to end."""


def without_folds(completion_ids: list[Any]) -> list[Any]:
    return [ids.joined if isinstance(ids, FoldedIds) else ids for ids in completion_ids]


def read_episodes(output: Any) -> list[EpisodeRows]:
    """Returns the episodes of what a `rollout_func` has returned, or none if no item is a list of rows."""
    if not isinstance(output, Mapping) or not output.keys() >= set(_KEYS[:3]):  # which TRL refuses
        return []
    if not any(map(_is_nested, output["completion_ids"])):
        return []
    count = len(output["completion_ids"])
    columns = [[None] * count if output.get(key) is None else output[key] for key in _KEYS]
    for key, column in zip(_KEYS, columns, strict=True):
        if len(column) != count:
            raise ValueError(f"`rollout_func` returned {len(column)} `{key}` for {count} episodes.")
    return [_read_episode(at, *items) for at, items in enumerate(zip(*columns, strict=True))]


def joined(episodes: list[EpisodeRows]) -> dict[str, Any]:
    """Returns what TRL expects of a `rollout_func`."""
    has_logprobs = all(one.logprobs for one in episodes)
    return {
        "prompt_ids": [one.prompts[0] for one in episodes],
        "completion_ids": [[*chain(*one.completions)] for one in episodes],
        "logprobs": [[*chain(*one.logprobs or ())] for one in episodes] if has_logprobs else None,
        "env_mask": [[*chain(*one.masks)] for one in episodes],
    }


def as_rows(episodes: list[EpisodeRows], generated: Generated) -> Generated:
    """Returns `generated` with the ids and the mask of every row of every episode."""
    if generated.completion_ids != [[*chain(*one.completions)] for one in episodes]:
        raise ValueError("A subclass's `_generate` has changed the completions, so their episodes' rows are unknown.")
    return generated._replace(
        prompt_ids=[ids for one in episodes for ids in one.prompts],
        completion_ids=[ids for one in episodes for ids in one.completions],
        tool_mask=[mask for one in episodes for mask in one.masks],
    )


def fold_episodes(
    episodes: list[EpisodeRows], generated: Generated, spans: list[list[Span]], is_recurrent: bool
) -> tuple[Generated, list[list[Span]]]:
    """Returns `generated` as the loss takes it, and the draws in each of its rows. `spans` are those of `as_rows`."""
    completions, masks, logprobs, folded_spans, of_rows = [], [], [], [], iter(spans)
    for episode, whole in zip(episodes, generated.completion_ids, strict=True):
        tokens, starts = fold(episode.prompts, episode.completions, is_recurrent)
        completions.append(ids := FoldedIds(tokens))
        ids.joined = whole
        masks.append(_placed(episode.masks, starts, 0))
        logprobs.append(_placed(episode.logprobs or [], starts, 0.0))
        rows = zip(starts, map(len, episode.completions), islice(of_rows, len(starts)), strict=True)
        folded_spans.append([(start + at, _cut(draw, length - at)) for start, length, own in rows for at, draw in own])
    folded = generated._replace(completion_ids=completions, tool_mask=masks, logprobs=generated.logprobs and logprobs)
    return folded, folded_spans


def _cut(draw: Draw, length: int) -> Draw:
    """A row may hold only the start of a draw, and the rest of its support must not reach into the next row."""
    support = draw.completion.support
    if not support or len(support) <= length:
        return draw
    return draw._replace(completion=replace(draw.completion, support=support[:length]))


def _placed(rows: list[list[Any]], starts: list[int], filler: Any) -> list[Any]:
    values: list[Any] = []
    for row, start in zip(rows, starts, strict=False):
        values += [filler] * (start - len(values)) + row
    return values


def _is_nested(ids: Any) -> bool:
    return len(ids) > 0 and isinstance(ids[0], list | tuple)


def _read_episode(at: int, *items: Any) -> EpisodeRows:
    subject = f"In episode {at} of what `rollout_func` returned"
    if not _is_nested(items[1]):
        items = tuple(None if item is None else [item] for item in items)
    count = len(items[1])
    for key, rows in zip(_KEYS, items, strict=True):
        if rows is not None and (len(rows) != count or not all(isinstance(row, list | tuple) for row in rows)):
            raise ValueError(
                f"{subject}, `completion_ids` has {count} rows, so `{key}` must be a list of as many lists."
            )
    prompts, completions, logprobs, masks = (rows and list(map(list, rows)) for rows in items)
    masks = masks or [[1] * len(ids) for ids in completions]
    for row, (prompt, ids) in enumerate(zip(prompts, completions, strict=True)):
        if not prompt or not ids or min(*prompt, *ids) < 0:
            raise ValueError(f"{subject}, row {row} needs a prompt and a completion, each of one token id or more.")
        for key, rows in {"logprobs": logprobs, "env_mask": masks}.items():
            if rows and len(rows[row]) != len(ids):
                raise ValueError(f"{subject}, row {row} has {len(ids)} tokens, but {len(rows[row])} in `{key}`.")
    return EpisodeRows(prompts, completions, logprobs, masks)
