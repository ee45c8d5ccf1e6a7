"""Finding which of the sampler's draws each token of a finished batch is, after tool turns or a `rollout_func`."""

from collections import defaultdict, deque
from collections.abc import Iterator

import numpy as np

from rollout import Completion, Sampling
from rollout.support import Support
from trainers.scoring import RowSupports
from trainers.seam import Call

Span = tuple[int, Completion, Sampling]  # where in the row's completion it starts


def find_spans(calls: list[Call], prompts: list[list[int]], completions: list[list[int]]) -> list[list[Span]]:
    """For each row, the sampler's completions that it holds. Equal ones are handed out in the order they were drawn."""
    drawn: dict[tuple[int, int], deque[tuple[Completion, Sampling]]] = defaultdict(deque)
    for call in calls:
        for completion in call.completions:
            drawn[len(completion.prompt_token_ids), completion.token_ids[0]].append((completion, call.sampling))

    def spans(prompt: list[int], tokens: list[int]) -> Iterator[Span]:
        whole, at = prompt + tokens, len(prompt)
        while at < len(whole):
            candidates = drawn.get((at, whole[at]), deque())
            for index, (completion, sampling) in enumerate(candidates):
                kept = whole[at : at + len(completion.token_ids)]  # the end of a last turn may have been cut off
                if kept == completion.token_ids[: len(kept)] and whole[:at] == completion.prompt_token_ids:
                    candidates.rotate(-index - 1)
                    yield at - len(prompt), completion, sampling
                    at += len(kept) - 1
                    break
            at += 1

    return [list(spans(list(prompt), list(tokens))) for prompt, tokens in zip(prompts, completions, strict=True)]


def row_supports(spans: list[list[Span]], completions: list[list[int]], constrained: bool) -> RowSupports:
    parts, rows, count = [Support.from_ids([np.zeros(1)])], [], 1  # never empty, even if this rank's rows are all free
    for row_spans, tokens in zip(spans, completions, strict=True):
        rows.append(np.full(len(tokens), -1))
        for start, completion, _ in row_spans:
            if isinstance(completion.support, Support):
                parts.append(completion.support[: len(tokens) - start])
                rows[-1][start : start + len(parts[-1])] = range(count, count := count + len(parts[-1]))
    return RowSupports(Support.join(parts), rows, constrained)
