"""Prefills newly admitted rows: computes their KV and recurrent state, in chunks of bounded size."""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch

from rollout.backends.resident.batch import ForwardBatch, Spans
from rollout.backends.resident.buffers import upload
from rollout.backends.resident.cache import PENDING, TAPS, State
from rollout.backends.resident.model import Model
from rollout.backends.resident.pages import PagePool
from rollout.backends.resident.prefill_graphs import MOST_SPANS, PrefillGraphs
from rollout.backends.resident.scheduler import Admission, PagedRow, Prefill
from rollout.backends.resident.segments import Tiling, plan_prefill
from rollout.backends.resident.vision import ImageLayout, Vision

_STATES_AT_ONCE = 64  # a chunk takes a copy of each of its rows' states
_MOST_REPLAYS = 4  # a longer prefill keeps the device busy without graphs


class _Span(NamedTuple):
    row: PagedRow
    start: int
    end: int
    layout: ImageLayout | None


def prefill(
    model: Model, vision: Vision | None, admission: Admission, pool: PagePool, tiling: Tiling, chunk_tokens: int,
    graphs: PrefillGraphs | None,
) -> None:  # fmt: skip
    """Runs an admission's prefills and copies.

    It needs no logits, as a row's last token goes in with its first step.
    """
    cache, device, prefills = model.cache, model.device, admission.prefills
    if cache.has_states:
        if new := [row.slot for row, start in prefills if not start]:
            cache.clear_states(upload(np.array(new), device))
        if kept := [(row.slot, start) for row, start in prefills if start]:
            states = [one for one in cache.of_layers if isinstance(one, State)]
            write_pending(states, upload(np.array(kept), device))

    def in_windows(pages: np.ndarray) -> torch.Tensor | None:
        return None if pool.window_pages is None else upload(pool.window_pages[pages], device)

    most_spans = _STATES_AT_ONCE if cache.has_states else chunk_tokens
    if graphs and _is_short(prefills, _MOST_REPLAYS * graphs.most_tokens):
        chunk_tokens, most_spans = graphs.most_tokens, MOST_SPANS
    else:
        graphs = None
    for spans in _chunks(_laid_out(prefills, vision), chunk_tokens, most_spans):
        starts, ends = np.array([(span.start, span.end) for span in spans]).T
        pages, tables = page_tables([span.row for span in spans])
        tokens = np.concatenate([row.tokens[start:end] for row, start, end, _ in spans])
        positions = np.concatenate([np.arange(start, end) for _, start, end, _ in spans])
        plan = plan_prefill(starts, ends, tables, tiling)
        arrays = [tokens, positions, np.repeat(tables, ends - starts), pages, plan]
        if graphs:
            graphs.run(arrays, None if pool.window_pages is None else pool.window_pages[pages])
            continue
        tokens_at, positions_at, tables_at, pages_at, segments = (upload(values, device) for values in arrays)
        batch = ForwardBatch(tokens_at, positions_at, tables_at, pages_at, segments, window_pages=in_windows(pages))
        if cache.has_states:
            slots = np.array([span.row.slot for span in spans])
            batch = batch._replace(
                spans=Spans(*(upload(a, device) for a in _scan_plan(slots, starts, ends, positions)))
            )
        has_images = any(span.layout for span in spans)
        model.forward(_with_images(batch, spans, model, vision) if vision and has_images else batch)

    if admission.copies:
        copies = np.array(admission.copies)
        cache.copy_pages(upload(copies, device), in_windows(copies))
    if cache.has_states and admission.forks:
        cache.fork_states(upload(np.array([(first.slot, fork.slot) for first, fork in admission.forks]), device))
    for first, fork in admission.forks:
        fork.shift = first.shift
    for row, start in prefills:
        row.job.prefill_tokens += row.stored - start
    for row in admission.rows:
        row.job.prefill_tokens += not row.logprobs  # its last prompt token


def write_pending(states: list[State], rows: torch.Tensor) -> None:
    """Writes the updates that steps have left pending into their matrices, as a prefill reads only those.

    `rows` is `[count, 2]`: a slot, and how many tokens its state has seen.
    """
    for some in rows.long().split(_STATES_AT_ONCE):
        slots, lengths = some.T.contiguous()
        # The ring's entries after the last token's are from its previous lap, and are in the matrix already.
        is_pending = torch.arange(PENDING, device=rows.device) <= (lengths[:, None] - 1) % PENDING
        for matrix, pending, _ in states:
            updates = pending[slots] * is_pending[:, None, :, None]
            keys, corrections, rest = updates.split(matrix.size(2), 3)
            log_decays = rest[..., :1].cumsum(2)
            whole = log_decays[:, :, -1:]
            matrix[slots] = matrix[slots].mul_(whole.exp()).add_(keys.mT @ (corrections * (whole - log_decays).exp()))
            pending.index_fill_(0, slots, 0)


def rehearse_prefill(model: Model, tokens: int) -> None:
    """For `compile_ahead`. It may spoil the state in the first slot, which a new row clears."""
    zeros, one = upload(np.zeros(tokens), model.device), np.zeros(1, int)
    spans = Spans(*(upload(part, model.device) for part in _scan_plan(one, one, one + tokens, np.arange(tokens))))
    model.forward(ForwardBatch(zeros, zeros, zeros, zeros, zeros[None], spans=spans))


def page_tables(rows: Sequence[PagedRow]) -> tuple[np.ndarray, np.ndarray]:
    """Returns the rows' page numbers end to end, and the index at which each row's begin."""
    counts = np.array([len(row.pages) for row in rows])
    return np.frombuffer(b"".join(row.pages for row in rows), np.int32), counts.cumsum() - counts


def _is_short(prefills: Sequence[Prefill], tokens: int) -> bool:
    return sum(row.stored - start for row, start in prefills) <= tokens and not any(row.images for row, _ in prefills)


def _laid_out(prefills: Sequence[Prefill], vision: Vision | None) -> Iterator[_Span]:
    """Yields each prefill with its images' layout.

    It is lazy, so that the host prepares the next images while the device works on the last.
    """
    for row, start in prefills:
        layout = None
        if row.images:
            assert vision
            layout = vision.lay_out(row.tokens[: row.prompt_length], row.images)
            row.shift = layout.shift
        yield _Span(row, start, row.stored, layout)


def _chunks(wholes: Iterable[_Span], chunk_tokens: int, most_spans: int) -> Iterator[list[_Span]]:
    spans: list[_Span] = []
    room = chunk_tokens
    for row, start, stored, layout in wholes:
        while start < stored:
            end = min(stored, start + room)
            spans.append(_Span(row, start, end, layout))
            room, start = room - (end - start), end
            if not room or len(spans) == most_spans:
                yield spans
                spans, room = [], chunk_tokens
    if spans:
        yield spans


def _scan_plan(slots: np.ndarray, starts: np.ndarray, ends: np.ndarray, positions: np.ndarray) -> list[np.ndarray]:
    """Returns the fields of `Spans`, as NumPy arrays."""
    spans, bounds = np.arange(len(slots)), np.append(0, (ends - starts).cumsum())

    def source(span: np.ndarray, position: np.ndarray) -> np.ndarray:
        in_chunk = len(slots) * TAPS + bounds[span] + position - starts[span]
        return np.where(position < starts[span], span * TAPS + position % TAPS, in_chunk)

    taps = source(np.repeat(spans, ends - starts), positions + np.arange(1 - TAPS, 1)[:, None])
    last = ends[:, None] - 1
    return [slots, bounds, taps, source(spans[:, None], last - (last - np.arange(TAPS)) % TAPS)]


def _with_images(batch: ForwardBatch, spans: list[_Span], model: Model, vision: Vision) -> ForwardBatch:
    """Adds image features to a batch. Each token gets its own rotary angles, and a shift from its position to them."""
    turns, places, shown, parts, offset = [], [], [], [], 0
    for row, start, end, layout in spans:
        turns.append(np.tile(np.arange(start, end) + row.shift, (3, 1)))
        if layout:
            in_prompt = layout.positions[:, start:end]
            turns[-1][:, : in_prompt.shape[1]] = in_prompt
            first, last = np.searchsorted(layout.places, [start, end])
            if first < last:
                places.append(layout.places[first:last] - start + offset)
                shown.append(layout.images)
                parts.append(slice(first, last))
        offset += end - start
    angles = model.angles_at(upload(np.concatenate(turns, 1), model.device))
    shifts = torch.arange(offset, dtype=torch.int32, device=model.device) - batch.positions
    batch = batch._replace(angles=angles, shifts=shifts)
    if not places:
        return batch
    features = [whole[part] for whole, part in zip(vision.features(shown), parts, strict=True)]
    levels = torch.cat(features).split(model.hidden_size, 1)
    return batch._replace(images=(upload(np.concatenate(places), model.device).long(), levels))
