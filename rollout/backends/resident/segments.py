"""Attention as a list of segments: some adjacent queries against one stretch of stored keys.

In a decode step, rows with a common prefix are the queries of one segment, so the prefix is read once for all
of them. Each row has a further segment for its own tokens. Long stretches are cut up until the GPU is full, and
each piece leaves a partial result that is merged afterwards.
"""

from typing import NamedTuple

import numpy as np

# The columns of a segment table.
FIRST, COUNT, TABLE, START, END, PARTIAL = range(6)
COLUMNS = 6
Heads = list[tuple[int, int, int]]  # for each attention layer: its query heads, its KV heads, and their size


class Tiling(NamedTuple):
    """The sizes in which attention is best cut into segments on a device."""

    shared_rows: int  # the most queries in one segment of a step
    prefill_tokens: int  # the most queries in one prefill segment
    shared_segments: int  # how many of each kind fill the device
    own_segments: int
    min_piece: int  # tokens; a shorter piece costs more to merge than it saves
    min_shared: int  # tokens; a shorter prefix is cheaper to read again for each row

    def capacity(self, queries: int, width: int = 1) -> tuple[int, int]:
        """Returns the most segments and partial results that a step can have, with `width` queries for each row."""
        own = self.own_segments * self.waves(queries)
        segments = self.shared_segments + queries // 2 + own + queries
        return segments, self.shared_segments * min(self.shared_rows, queries) + own * width + 2 * queries

    def waves(self, rows: int) -> int:
        """Returns how many times over to fill the device with segments.

        More rows than fill it are cut finer, or it would wait for the few that are left over or longest.
        """
        return 3 if rows > self.own_segments else 1


class StepPlan(NamedTuple):
    segments: np.ndarray  # [segments, COLUMNS]
    partials: np.ndarray  # [queries, 2]: where each query's partial results start, and how many it has


def plan_step(
    common: np.ndarray,
    lengths: np.ndarray,
    tables: np.ndarray,
    tiling: Tiling,
    page_size: int,
    width: int = 1,
    passed: np.ndarray | None = None,
) -> StepPlan:
    """Plans the attention segments of a decode step, in which each row has `width` adjacent queries.

    `common[i]` is the length of the prefix that row i shares with row i - 1, and `lengths[i]` the most keys it will
    have. A prefix is read from the pages of the row that has `passed` fewest, which every window reaches.
    """
    first, count, prefix = _runs(common.tolist(), tiling._replace(shared_rows=tiling.shared_rows // width)).T
    row_prefix = np.repeat(prefix, count)
    rows, waves = np.arange(len(lengths)), tiling.waves(len(lengths))
    shared_pieces = _pieces(prefix, tiling.shared_segments, tiling.min_piece)
    own_pieces = _pieces(lengths - row_prefix, waves * tiling.own_segments, waves * tiling.min_piece)
    before_own = np.repeat(shared_pieces, count)
    total = np.repeat(before_own + own_pieces, width)
    owners = first if passed is None else np.minimum.reduceat(passed * len(rows) + rows, first) % len(rows)
    shared = _cut(first, count, tables[owners], 0 * prefix, prefix, 0 * prefix, shared_pieces, page_size)
    own = _cut(rows, 1 + 0 * rows, tables, row_prefix, lengths, before_own, own_pieces, page_size)
    segments = np.concatenate([shared, own])
    segments[:, [FIRST, COUNT]] *= width
    return StepPlan(segments, np.stack([total.cumsum() - total, total], 1))


def plan_prefill(starts: np.ndarray, ends: np.ndarray, tables: np.ndarray, tiling: Tiling) -> np.ndarray:
    """Plans the attention segments of a prefill.

    Sequence i has queries for positions `starts[i]` to `ends[i]`, packed after those of the sequences before it.
    """
    sequence, index = _spread(-(-(ends - starts) // tiling.prefill_tokens))
    position = starts[sequence] + index * tiling.prefill_tokens
    count = np.minimum(tiling.prefill_tokens, ends[sequence] - position)
    segments = np.stack([count.cumsum() - count, count, tables[sequence], 0 * count, position + count, 0 * count], 1)
    return _longest_first(segments)


def _runs(common: list[int], tiling: Tiling) -> np.ndarray:
    """Split the rows into runs `(first, count, prefix)`. A run takes the next row while that saves more reads."""
    runs: list[list[int]] = []
    for row, overlap in enumerate(common):
        if runs and overlap >= tiling.min_shared:
            first, count, prefix = runs[-1]
            joint = overlap if count == 1 else min(prefix, overlap)
            if count < tiling.shared_rows and joint * count > prefix * (count - 1):
                runs[-1] = [first, count + 1, joint]
                continue
        runs.append([row, 1, 0])
    return np.array(runs)


def _pieces(spans: np.ndarray, wanted: int, min_piece: int) -> np.ndarray:
    piece = max(min_piece, -(-spans.sum() // wanted))
    return np.where(spans > 0, np.maximum(1, spans // piece), 0)


def _cut(
    first: np.ndarray,
    count: np.ndarray,
    table: np.ndarray,
    start: np.ndarray,
    end: np.ndarray,
    partial: np.ndarray,
    pieces: np.ndarray,
    page_size: int,
) -> np.ndarray:
    """Cut each stretch into nearly equal pieces, at page boundaries."""
    source, index = _spread(pieces)
    start, end, pieces = start[source], end[source], pieces[source]
    first_page, pages = start // page_size, -(-end // page_size) - start // page_size
    low, high = (np.clip((first_page + pages * at // pieces) * page_size, start, end) for at in (index, index + 1))
    return _longest_first(
        np.stack([first[source], count[source], table[source], low, high, partial[source] + index], 1)
    )


def _spread(counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Expands source i into `counts[i]` items. Returns each item's source, and its index within that source."""
    source = np.repeat(np.arange(len(counts)), counts)
    return source, np.arange(len(source)) - (counts.cumsum() - counts)[source]


def _longest_first(segments: np.ndarray) -> np.ndarray:
    return segments[np.argsort(segments[:, START] - segments[:, END], kind="stable")]
