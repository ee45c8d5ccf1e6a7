"""Which tokens each draw of a batch could have been, under top-k, top-p, min-p or a constraint.

TRL carries these sets as dense ids, `[rows, tokens, widest set]`, which top-p alone makes far too large. So the sets
stay here, and TRL's `sampling_mask` holds only each row's number, which it carries through its shuffle to the scorer.
"""

from collections import defaultdict, deque
from collections.abc import Iterator
from itertools import count
from typing import Any

import torch

from rollout.model.check import Draw
from rollout.support import Support
from trainers.compat.head import scored_vocab_size

Span = tuple[int, Draw]  # where in the row's completion it starts


def find_spans(draws: list[Draw], prompts: list[list[int]], completions: list[list[int]]) -> list[list[Span]]:
    """For each row, the draws that it holds, found by their tokens. The longest wins, and equal ones go in order."""
    by_start: dict[tuple[int, int], deque[Draw]] = defaultdict(deque)
    for draw in draws:
        by_start[len(draw.completion.prompt_token_ids), draw.completion.token_ids[0]].append(draw)

    def spans(prompt: list[int], tokens: list[int]) -> Iterator[Span]:
        whole, at = prompt + tokens, len(prompt)
        while at < len(whole):
            candidates, best, length = by_start.get((at, whole[at]), deque()), 0, 0
            for index, draw in enumerate(candidates):
                drawn = draw.completion.token_ids
                if at + length == len(whole):
                    break
                if len(drawn) > length and drawn[length] == whole[at + length]:
                    kept = whole[at : at + len(drawn)]  # the end of a last turn may have been cut off
                    if kept == drawn[: len(kept)] and whole[:at] == draw.completion.prompt_token_ids:
                        best, length = index, len(kept)
            if length:
                yield at - len(prompt), candidates[best]
                candidates.rotate(-best - 1)
            at += length or 1

    return [list(spans(list(prompt), list(tokens))) for prompt, tokens in zip(prompts, completions, strict=True)]


def needs_masks(draws: list[Draw], uses_importance_ratio: bool) -> bool:
    """A constraint is always scored over what it allowed. Top-k, top-p and min-p are only for the ratio's sake."""
    return any(draw.completion.support and (uses_importance_ratio or draw.request.constraint) for draw in draws)


class SamplingMasks:
    """Of the latest batch of each mode: evaluation can come between two uses of one training batch."""

    def __init__(self, vocab_size: int) -> None:
        self._anything, self._numbers = Support.everything(1, vocab_size), count()
        self._rows: dict[str, dict[int, Support]] = {"train": {}, "eval": {}}
        self.constrained = False
        """If so, entropy is that of the allowed tokens too, so that a forced token carries no gradient."""

    @classmethod
    def for_model(cls, model: Any) -> "SamplingMasks":
        text = model.config.get_text_config()
        return cls(scored_vocab_size(text) or text.vocab_size)

    def clear(self, mode: str) -> None:
        self._rows[mode].clear()

    def add(self, mode: str, spans: list[list[Span]], completions: list[list[int]]) -> list[list[list[int]]]:
        """Returns the rows' `sampling_mask`. A token that was not drawn, such as a tool's, could have been any."""
        rows = {}
        for row_spans, tokens in zip(spans, completions, strict=True):
            parts, at = [], 0
            for start, (completion, request, *_) in row_spans:
                if isinstance(completion.support, Support):
                    parts += [*[self._anything] * (start - at), completion.support]
                    at = start + len(completion.support)
                    self.constrained |= request.constraint is not None
            rows[next(self._numbers)] = Support.join(parts + [self._anything] * (len(tokens) - at))
        self._rows[mode] |= rows
        return [[[row]] for row in rows]

    def export(self, sampling_mask: torch.Tensor) -> tuple[dict[int, Support], bool] | None:
        """What another rank must `adopt` to train on these rows."""
        rows = self._rows["train"]
        return {row: rows[row] for row in sampling_mask[:, 0, 0].tolist() if row in rows}, self.constrained

    def adopt(self, sampling_mask: torch.Tensor, rows: dict[int, Support], constrained: bool) -> None:
        """Gives another rank's rows numbers of this one's, in place."""
        numbers = {row: next(self._numbers) for row in sampling_mask[:, 0, 0].tolist()} | {-1: -1}
        sampling_mask[:, 0, 0].apply_(numbers.get)
        self._rows["train"] |= {numbers[row]: support for row, support in rows.items()}
        self.constrained |= constrained

    def find(self, sampling_mask: torch.Tensor, scored: torch.Tensor) -> Support:
        """The sets of the tokens that `scored` marks, row by row. A row numbered -1 has no mask."""
        numbers, rows = sampling_mask[:, -1, 0].tolist(), self._rows["train"] | self._rows["eval"]
        if set(numbers) - rows.keys() - {-1}:
            raise ValueError(
                "A row of an earlier batch cannot be scored: its sampling masks are gone. To train on old rows, as a "
                "replay buffer does, sample without a constraint, and without top-k, top-p and min-p or the ratio."
            )
        return Support.join(
            rows[row][at : at + 1] if row >= 0 else self._anything
            for row, marks in zip(numbers, scored.cpu(), strict=True)
            for at in marks.nonzero()[:, 0].tolist()
        )


class DenseMasks(SamplingMasks):
    """TRL's own, as a vLLM server gives them."""

    def export(self, sampling_mask: torch.Tensor) -> None:
        return None

    def find(self, sampling_mask: torch.Tensor, scored: torch.Tensor) -> Support:
        return Support.from_ids(
            [ids[ids >= 0] for ids in sampling_mask[scored].cpu().numpy()] or [torch.zeros(1).numpy()]
        )
