"""`speculation.head.plain` as kernels: one before the head's products, one for their inputs, and one after them."""

import triton
import triton.language as tl
from torch import Tensor

from rollout.backends.resident.ops.kernels.ahead import Kernel
from rollout.backends.resident.ops.kernels.launch import overlap, wait_for_inputs
from rollout.backends.resident.ops.kernels.sampling import gumbel
from rollout.backends.resident.speculation.head.plain import KINDS, LENGTHS, STRETCHES, Vocabulary
from rollout.backends.resident.speculation.match import CONTEXT
from rollout.draw import BLOCK

_STRETCHES, _LENGTHS, _KINDS, _CONTEXT, _BLOCK = map(tl.constexpr, (STRETCHES, LENGTHS, KINDS, CONTEXT, BLOCK))
_INF = tl.constexpr(float("inf"))


def match_stretches(text: Tensor, stretches: Tensor, contexts: Tensor) -> Tensor:
    matches = text.new_empty(len(contexts), STRETCHES)
    _match_stretches[len(contexts), STRETCHES](
        text, stretches, contexts, contexts.stride(0), matches, 1024, **overlap(text.device)
    )
    return matches


def clues(states: Tensor, embeddings: Tensor, scale: Tensor, tokens: Tensor, matches: Tensor) -> Tensor:
    rows, width = states.shape
    out = states.new_empty(rows, 3 * width + KINDS)
    _clues[rows, triton.cdiv(width, 256)](
        states, embeddings, scale, tokens, matches, out, states.stride(0), tokens.stride(0), width, 256,
        **overlap(out.device),
    )  # fmt: skip
    return out


def guess(
    logits: Tensor, trust: Tensor, matches: Tensor, vocabulary: Vocabulary, sharpness: Tensor, seeds: Tensor,
    positions: Tensor, depth: int, out: Tensor,
) -> None:  # fmt: skip
    (rows, size), blocks = logits.shape, len(vocabulary.block_starts) - 1
    _guess[(rows,)](
        logits, trust, matches, vocabulary.words, vocabulary.bias, vocabulary.block_starts, sharpness, seeds, positions,
        out, depth, logits.stride(0), trust.stride(0), seeds.stride(0), positions.stride(0), out.stride(0),
        size, triton.next_power_of_2(size), blocks, triton.next_power_of_2(blocks), num_warps=16, **overlap(out.device),
    )  # fmt: skip


@Kernel
@triton.jit(do_not_specialize=["stride"], do_not_specialize_on_alignment=["contexts"])
def _match_stretches(text, stretches, contexts, stride, matches, BLOCK: tl.constexpr, OVERLAP: tl.constexpr):
    wait_for_inputs(OVERLAP)
    which = tl.program_id(0) * _STRETCHES + tl.program_id(1)
    latest = contexts + tl.program_id(0) * stride + _CONTEXT - 1
    token = tl.load(latest)
    end = tl.where(token < 0, 0, tl.load(stretches + 2 * which + 1))
    best = tl.zeros((BLOCK,), tl.int32)
    for start in range(tl.load(stretches + 2 * which), end, BLOCK):
        at = start + tl.arange(0, BLOCK)
        is_match = (tl.load(text + at, at < end, -1) == token) & (tl.load(text + at + 1, at < end, -1) >= 0)
        length, so_far = is_match.to(tl.int32), is_match
        for back in tl.static_range(1, _CONTEXT):
            wanted = tl.load(latest - back)
            so_far &= (tl.load(text + at - back, is_match, -1) == wanted) & (wanted >= 0)
            length += so_far.to(tl.int32)
        best = tl.maximum(best, tl.where(is_match, length << 24 | at, 0))
    rank = tl.max(best)
    tl.store(matches + which, tl.load(text + (rank & (1 << 24) - 1) + 1, rank > 0, 0) * _LENGTHS + (rank >> 24))


@Kernel
@triton.jit(do_not_specialize=["state_stride", "stride"], do_not_specialize_on_alignment=["tokens"])
def _clues(
    states, embeddings, scale, tokens, matches, out, state_stride, stride,
    WIDTH: tl.constexpr, BLOCK: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    row, column = tl.program_id(0), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside, stretch, line = column < WIDTH, tl.arange(0, _STRETCHES), out + row * (3 * WIDTH + _KINDS) + WIDTH
    wait_for_inputs(OVERLAP)
    state = tl.load(states + row * state_stride + column, inside)
    found = tl.load(matches + row * _STRETCHES + stretch)
    lengths = found % _LENGTHS
    votes = (lengths * lengths).to(tl.float32)
    shares = (votes / (tl.sum(votes) + 1))[:, None]
    token = tl.maximum(tl.load(tokens + row * stride), 0).to(tl.int64)
    own = tl.load(embeddings + token * WIDTH + column, inside).to(tl.float32)
    suggested = tl.load(embeddings + (found // _LENGTHS).to(tl.int64)[:, None] * WIDTH + column[None], inside[None])
    tl.store(line - WIDTH + column, state, inside)
    tl.store(line + column, own * tl.load(scale), inside)
    tl.store(line + WIDTH + column, tl.sum(suggested.to(tl.float32) * shares, 0) * tl.load(scale), inside)
    if tl.program_id(1) == 0:
        kind = tl.arange(0, _KINDS)
        is_of_kind = (3 * lengths + tl.minimum(stretch, 2))[:, None] == kind[None]
        tl.store(line + 2 * WIDTH + kind, tl.sum(tl.where(is_of_kind, shares, 0.0), 0))


@Kernel
@triton.jit(
    do_not_specialize=["depth", "stride", "trust_stride", "seed_stride", "position_stride", "out_stride"],
    do_not_specialize_on_alignment=["logits", "out"],
)
def _guess(
    logits, trust, matches, words, bias, block_starts, sharpness, seeds, positions, out, depth,
    stride, trust_stride, seed_stride, position_stride, out_stride,
    SIZE: tl.constexpr, PADDED: tl.constexpr, BLOCKS: tl.constexpr, PADDED_BLOCKS: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    row, lane, block = tl.program_id(0), tl.arange(0, PADDED), tl.arange(0, PADDED_BLOCKS)
    word = tl.load(words + lane, lane < SIZE, -1)
    votes, total = tl.zeros((PADDED,), tl.int32), 1
    wait_for_inputs(OVERLAP)
    for stretch in tl.static_range(_STRETCHES):
        found = tl.load(matches + row * _STRETCHES + stretch)
        own_votes = (found % _LENGTHS) * (found % _LENGTHS)
        votes += tl.where(word == found // _LENGTHS, own_votes, 0)
        total += own_votes
    scores = tl.load(logits + row * stride + lane, lane < SIZE, -_INF).to(tl.float32)
    scores += tl.load(bias + lane, lane < SIZE, 0.0)
    scores += votes * (tl.load(trust + row * trust_stride).to(tl.float32) / total)
    scores *= tl.load(sharpness)

    # A block's words are side by side, so its mass is the difference of two running sums.
    sums = tl.cumsum(tl.exp(scores - tl.max(scores)), 0)
    start, end = tl.load(block_starts + block, block < BLOCKS, 0), tl.load(block_starts + block + 1, block < BLOCKS, 0)
    before = tl.where(start > 0, tl.gather(sums, tl.maximum(start - 1, 0), 0), 0.0)
    masses = tl.where(end > start, tl.maximum(tl.gather(sums, tl.maximum(end - 1, 0), 0) - before, 0.0), 0.0)
    seed, position = tl.load(seeds + row * seed_stride), tl.load(positions + row * position_stride) + depth
    chosen = tl.argmax(tl.log(masses) + gumbel(seed, position, _BLOCK + block), 0)
    noisy = tl.where(word // _BLOCK == chosen, scores + gumbel(seed, position, word % _BLOCK), -_INF)
    tl.store(out + row * out_stride, tl.load(words + tl.minimum(tl.argmax(noisy, 0), SIZE - 1)))
