"""Folding an episode of several rows into one row of a batch, which holds each shared prefix once.

    rows      a b c | 1 2         folded    a b c | 1 2 * d 3 4
              a b d | 3 4

The mark `*` is a negative id. It says which earlier token the *branch* after it continues: here `b`. So TRL shuffles,
weighs and saves an episode as it does any row, and only the scorer has to know. The loss counts neither a mark nor the
token after it, whose logprobs mean nothing.
"""

from bisect import bisect
from collections.abc import Iterator, Sequence
from itertools import pairwise

import numpy as np

_MARK = -101  # less the number of tokens up to the one that is continued. As a label, -100 would mean padding.


def fold(
    prompts: Sequence[list[int]], completions: Sequence[list[int]], is_recurrent: bool
) -> tuple[list[int], list[int]]:
    """Returns the completion that follows `prompts[0]`, and where each of `completions` starts in it.

    A recurrent model can fork its state only where a prompt's shared part ends, so its rows share that or nothing.
    """
    folded, starts = [*prompts[0], *completions[0]], [0]
    earlier = [(folded[:], np.arange(len(folded)))]  # each row with its tokens' places, sorted
    for prompt, completion in zip(prompts[1:], completions[1:], strict=True):
        tokens = [*prompt, *completion]
        at = bisect(earlier, tokens, key=lambda row: row[0])
        if is_recurrent:
            stem = prompts[0][:-1]
            shared = np.arange(len(stem) if _common_length(stem, prompt[:-1]) == len(stem) else 0)
        else:  # the row that has most in common with this one is sorted next to it
            neighbours = earlier[max(at - 1, 0) : at + 1]
            shared = max((places[: _common_length(other, prompt[:-1])] for other, places in neighbours), key=len)
        folded.append(_MARK - (int(shared[-1]) + 1 if len(shared) else 0))
        own = tokens[len(shared) :]
        earlier.insert(at, (tokens, np.r_[shared, len(folded) : len(folded) + len(own)]))
        folded += own
        starts.append(len(folded) - len(completion) - len(prompts[0]))
    return folded[len(prompts[0]) :], starts


def branches(tokens: np.ndarray, before: int = 0) -> Iterator[tuple[slice, np.ndarray]]:
    """Yields each branch of `tokens`, with the places of the tokens that it follows. A branch ends with the next mark.

    Places count from the start of the row, which has so many tokens `before` these.
    """
    bounds = [0, *(np.flatnonzero(tokens < 0) + 1).tolist(), len(tokens)]
    paths: list[np.ndarray] = []
    for start, end in pairwise(bounds):
        context = np.arange(before)
        if start:
            kept = _MARK - tokens[start - 1]
            continued = paths[max(bisect(bounds, kept - 1 - before) - 1, 0)]
            context = continued[continued < kept]
        paths.append(np.concatenate([context, np.arange(before + start, before + end)]))
        yield slice(start, end), context


def unfold(ids: np.ndarray, mask: np.ndarray, width: int) -> tuple[list[np.ndarray], list[np.ndarray], np.ndarray]:
    """Returns a plain prompt and completion for each branch of padded rows, and marks those completions' tokens."""
    prompts, completions, is_kept = [], [], np.zeros((len(ids), width), dtype=bool)
    for row, tokens in enumerate(own[is_token] for own, is_token in zip(ids, mask, strict=True)):
        prompt_length = mask[row, :-width].sum()
        for own, context in branches(tokens):
            start, end = own.start + 1 if own.start else prompt_length, own.stop - (own.stop < len(tokens))
            prompts.append(np.concatenate([tokens[context], tokens[own.start : start]]))
            completions.append(tokens[start:end])
            is_kept[row, start - prompt_length : end - prompt_length] = True
    return prompts, completions, is_kept


def _common_length(one: list[int], other: list[int]) -> int:
    length = min(len(one), len(other))
    differences = np.flatnonzero(np.array(one[:length]) != np.array(other[:length]))
    return int(differences[0]) if len(differences) else length
