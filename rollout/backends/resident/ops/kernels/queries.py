"""`resident.queries` as kernels. In PyTorch they are dozens of launches in each step."""

import triton
import triton.language as tl
from torch import Tensor

from rollout.backends.resident.ops.kernels.ahead import Kernel
from rollout.backends.resident.queries import Queries, Record, Text
from rollout.backends.resident.speculation.drafter import MAX_WIDTH

_ROWS = 128  # at a time


def write_drafts(source: Tensor, starts: Tensor, queries: Queries) -> None:
    tokens, positions, last = queries
    rows, width = tokens.shape
    _write_drafts[(triton.cdiv(rows, _ROWS),)](source, starts, tokens, positions, last, rows, width, _ROWS, MAX_WIDTH)


def advance(
    drawn: Tensor, logprobs: Tensor, is_no_stop: Tensor, queries: Queries, record: Record, text: Text | None
) -> None:
    tokens, positions, last = queries
    rows, width = tokens.shape
    shape = (8 * _ROWS, 1) if width == 1 else (_ROWS, MAX_WIDTH)
    _advance[(1,)](
        drawn, logprobs, is_no_stop, tokens, positions, last, *record, *(text or (None, None)),
        rows, width, record.tokens.size(1), *shape, num_warps=8,
    )  # fmt: skip


@Kernel
@triton.jit(do_not_specialize=["rows", "width"])
def _write_drafts(source, starts, tokens, positions, last, rows, width, ROWS: tl.constexpr, WIDTH: tl.constexpr):
    row, column = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None], tl.arange(0, WIDTH)[None]
    is_draft, first = (row < rows) & (column > 0) & (column < width), row * width
    drafts = tl.load(source + tl.load(starts + row, row < rows, 0) + column, is_draft, 0)
    gap = tl.min(tl.where(drafts < 0, column, WIDTH), 1, keep_dims=True)
    position = tl.load(positions + first, row < rows, -1)
    is_void = (position < 0) | (column >= gap) | (position + column > tl.load(last + first, row < rows, 0))
    tl.store(tokens + first + column, tl.maximum(drafts, 0), is_draft)
    tl.store(positions + first + column, tl.where(is_void, -1, position + column), is_draft)


@Kernel
@triton.jit(do_not_specialize=["rows", "width", "stride"])
def _advance(
    draws, logprobs, is_no_stop, tokens, positions, last, step, kept_tokens, kept_logprobs, kept_positions,
    text, places, rows, width, stride, ROWS: tl.constexpr, WIDTH: tl.constexpr,
):  # fmt: skip
    """It is one program, so that `step` moves on only once every row has read it."""
    number, column = tl.load(step), tl.arange(0, WIDTH)[None]
    for start in range(0, rows, ROWS):
        row = start + tl.arange(0, ROWS)[:, None]
        at, inside = row * width + column, (row < rows) & (column < width)
        has_next = inside & (column + 1 < width)
        drawn, position = tl.load(draws + at, inside, 0), tl.load(positions + at, inside, -1)
        goes_on = (position >= 0) & (position < tl.load(last + at, inside, 0)) & (tl.load(is_no_stop + drawn) != 0)
        is_right = goes_on & (drawn == tl.load(tokens + at + 1, has_next, -1))
        is_right &= tl.load(positions + at + 1, has_next, -1) >= 0
        right = tl.min(tl.where(is_right, WIDTH, column), 1, keep_dims=True)
        kept = tl.where(column <= right, position, -1)
        token = tl.sum(tl.where(column == right, drawn, 0), 1, keep_dims=True)
        following = tl.max(tl.where((column == right) & goes_on, position + 1, -1), 1, keep_dims=True)
        if text is not None:
            place = tl.load(places + row, row < rows, 0)
        tl.debug_barrier()  # all threads have read what the stores replace

        tl.store(kept_tokens + number * stride + at, drawn, inside)
        tl.store(kept_logprobs + number * stride + at, tl.load(logprobs + at, inside, 0.0), inside)
        tl.store(kept_positions + number * stride + at, kept, inside)
        if text is not None:
            tl.store(text + place + column + 1, drawn, kept >= 0)
            tl.store(places + row, tl.where(following >= 0, place + right + 1, 0), row < rows)
        tl.store(tokens + at, token, inside)
        tl.store(positions + at, following, inside)
    tl.store(step, number + 1)
