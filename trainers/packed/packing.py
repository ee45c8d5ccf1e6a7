"""Laying rows out as one row without padding, which holds each of their prompts once.

    prompts      a b c | a b c | d e          packed      a b   d   c 1   c 3 4   e
    completions  1 2   | 3 4 5 | 6            predicts    - -   -   1 2   3 4 5   6

A prompt's last token goes with each completion, because it predicts another token for each. A row may be
an episode of several, whose later parts continue other tokens than the one before them (`branches.py`).
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from trainers.packed.attention import Segments
from trainers.packed.branches import branches
from trainers.packed.images import Pixels


class Rows(NamedTuple):
    """Padded rows, on the host."""

    ids: np.ndarray
    mask: np.ndarray
    width: int  # of the completions, which are the last columns
    images: np.ndarray | None = None  # each row's `Pixels`, or None

    @classmethod
    def of(cls, ids: torch.Tensor, mask: torch.Tensor, width: int, images: list[Pixels | None] | None = None) -> "Rows":
        return cls(ids.cpu().numpy(), mask.cpu().numpy().astype(bool), width, np.array(images) if images else None)

    @classmethod
    def padding(cls, prompts: Sequence[Sequence[int]], completions: Sequence[Sequence[int]]) -> "Rows":
        """Pads the prompts on the left and the completions on the right, as TRL does."""
        first, width = max(map(len, prompts)), max(map(len, completions))
        ids = np.zeros((len(prompts), first + width), dtype=np.int64)
        mask = np.zeros(ids.shape, dtype=bool)
        for row, (prompt, completion) in enumerate(zip(prompts, completions, strict=True)):
            own = slice(first - len(prompt), first + len(completion))
            ids[row, own], mask[row, own] = [*prompt, *completion], True
        return cls(ids, mask, width)

    def select(self, rows: Any) -> "Rows":
        return Rows(self.ids[rows], self.mask[rows], self.width, None if self.images is None else self.images[rows])

    @property
    def prompts(self) -> list[np.ndarray]:
        return [ids[mask] for ids, mask in zip(self.ids[:, : -self.width], self.mask[:, : -self.width], strict=True)]

    def prompt_keys(self, end: int | None = None) -> list[tuple[int, bytes]]:
        """Equal for rows that can share their prompts up to `end`."""
        images = [None] * len(self.ids) if self.images is None else self.images
        return [(own.number if own else -1, ids[:end].tobytes()) for own, ids in zip(images, self.prompts, strict=True)]

    @property
    def completion_lengths(self) -> np.ndarray:
        return self.mask[:, -self.width :].sum(1)

    @property
    def can_pack(self) -> bool:
        """Whether each is a prompt padded on the left, then a completion padded on the right, as TRL's own are."""
        first, steps = self.mask.shape[1] - self.width, np.diff(self.mask.astype(np.int8))
        ends_meet = first and self.mask[:, first - 1].all()
        return bool(ends_meet and (steps[:, : first - 1] >= 0).all() and (steps[:, first - 1 :] <= 0).all())


class PackedBatch(NamedTuple):
    """The prompts come first, and then the completions."""

    ids: torch.Tensor
    positions: torch.Tensor
    segments: Segments
    predictors: torch.Tensor | slice  # the tokens that predict the targets
    targets: torch.Tensor
    places: torch.Tensor  # of the targets, in the rows' flattened completions
    shared_tokens: int  # prompt tokens that did not have to be run again
    copies: torch.Tensor | None  # how many of the rows' tokens each stands for
    images: list[tuple[slice, Pixels]]  # with the tokens of their prompt


def pack(rows: Rows, device: torch.device, counts_copies: bool = False) -> PackedBatch | None:
    """`counts_copies` is for a loss over all tokens, so it also keeps those that predict nothing."""
    if not rows.can_pack:
        return None
    ids: list[np.ndarray] = []
    keys: list[np.ndarray] = []
    unfolded: list[np.ndarray] = []  # the places of each plain row's tokens
    nothing = np.arange(0)

    def add(tokens: np.ndarray, behind: np.ndarray) -> np.ndarray:
        seen = np.concatenate([behind, sum(map(len, ids)) + np.arange(len(tokens))])
        if len(tokens):
            ids.append(tokens)
            keys.append(seen)
        return seen

    def add_completion(tokens: np.ndarray, prompt: np.ndarray) -> np.ndarray:
        places = prompt
        for own, context in branches(tokens, len(prompt)):
            seen = add(tokens[own], places[context])
            unfolded.append(seen[:-1] if own.stop < len(tokens) else seen)  # without the mark
            places = np.concatenate([places, seen[len(context) :]])
        return places

    lengths, first = rows.completion_lengths + counts_copies, rows.ids.shape[1] - rows.width
    prompts = {row: prompt[:-1] for row, prompt in enumerate(rows.prompts) if lengths[row]}
    prompt_keys = rows.prompt_keys(-1)
    distinct = {prompt_keys[row]: row for row in prompts}
    seen = {key: add(prompts[row], nothing) for key, row in distinct.items()}
    paths = [add_completion(rows.ids[row, first - 1 :][: lengths[row]], seen[prompt_keys[row]]) for row in prompts]
    shown = {} if rows.images is None else {key: rows.images[row] for key, row in distinct.items()}
    if not ids:  # every row is masked, but other ranks wait for this one's forward and backward passes
        add(rows.ids[0, :1], nothing)

    def on_device(values: np.ndarray) -> torch.Tensor:
        return torch.from_numpy(values).to(device)

    positions = [np.arange(len(all_seen) - len(own), len(all_seen)) for own, all_seen in zip(ids, keys, strict=True)]
    predictors: torch.Tensor | slice = slice(sum(map(len, ids)) - int(lengths.sum()), None)
    if counts_copies:
        predictors = on_device(np.concatenate([path[-length:-1] for path, length in zip(paths, lengths, strict=True)]))
    return PackedBatch(
        on_device(np.concatenate(ids).clip(0)[None]),
        on_device(np.concatenate(positions)[None]),
        Segments([len(own) for own in ids], keys, device),
        predictors,
        on_device(rows.ids[:, first:][rows.mask[:, first:]].clip(0)),
        on_device(np.flatnonzero(rows.mask[:, first:])),
        sum(map(len, prompts.values())) - sum(map(len, seen.values())),
        on_device(np.bincount(np.concatenate(unfolded))) if counts_copies else None,
        [(slice(seen[key][0], seen[key][-1] + 1), images) for key, images in shown.items() if images],
    )
