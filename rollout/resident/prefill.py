"""Computing the KV of newly admitted rows, in chunks of bounded size."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch

from rollout.resident.batch import ForwardBatch
from rollout.resident.model import Model
from rollout.resident.scheduler import PagedRow, Prefill
from rollout.resident.segments import Tiling, plan_prefill


class _Span(NamedTuple):
    row: PagedRow
    start: int
    end: int


def prefill(model: Model, prefills: Sequence[Prefill], tiling: Tiling, chunk_tokens: int) -> int:
    """Returns the number of tokens computed. No logits are needed: a row's last token goes in with its first step."""
    for spans in _chunks(prefills, chunk_tokens):
        starts, ends = np.array([(span.start, span.end) for span in spans]).T
        pages, tables = page_tables([span.row for span in spans])
        tokens = np.concatenate([row.tokens[start:end] for row, start, end in spans])
        positions = np.concatenate([np.arange(start, end) for _, start, end in spans])
        arrays = tokens, positions, np.repeat(tables, ends - starts), pages, plan_prefill(starts, ends, tables, tiling)
        tokens_at, positions_at, tables_at, pages_at, segments = (upload(values, model.device) for values in arrays)
        model.forward(ForwardBatch(tokens_at, positions_at, tables_at, pages_at, segments))
    return sum(row.stored - start for row, start in prefills)


def page_tables(rows: Sequence[PagedRow]) -> tuple[np.ndarray, np.ndarray]:
    """The rows' page numbers end to end, and where each row's begin."""
    counts = np.array([len(row.pages) for row in rows])
    return np.frombuffer(b"".join(row.pages for row in rows), np.int32), counts.cumsum() - counts


def upload(values: np.ndarray, device: torch.device) -> torch.Tensor:
    """As int32, without waiting for the device."""
    tensor = torch.from_numpy(values.astype(np.int32))
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor


def _chunks(prefills: Sequence[Prefill], chunk_tokens: int) -> Iterator[list[_Span]]:
    spans: list[_Span] = []
    room = chunk_tokens
    for row, start in prefills:
        while start < row.stored:
            end = min(row.stored, start + room)
            spans.append(_Span(row, start, end))
            room, start = room - (end - start), end
            if not room:
                yield spans
                spans, room = [], chunk_tokens
    if spans:
        yield spans
