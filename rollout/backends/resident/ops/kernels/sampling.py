"""`rollout.draw` as kernels. Scores are recomputed from the logits wherever they are needed, and never stored."""

import torch
import triton
import triton.language as tl

from rollout import draw as reference
from rollout.backends.resident.batch import DrawInputs
from rollout.backends.resident.ops.kernels.ahead import Kernel
from rollout.config import is_filtered

_GAMMA, _MIX_1, _MIX_2 = (tl.constexpr(c % (1 << 64)) for c in (reference.GAMMA, reference.MIX_1, reference.MIX_2))
_INF = tl.constexpr(float("inf"))


def draw(logits: torch.Tensor, inputs: DrawInputs) -> reference.Draws:
    rows, vocab = logits.shape
    blocks, greedy = triton.cdiv(vocab, reference.BLOCK), inputs.sampling.temperature == 0
    source = logits, inputs.settings, inputs.bias, inputs.seen, inputs.slots, inputs.masks
    cutoffs, support = None, None
    if is_filtered(inputs.sampling):
        cutoffs = logits.new_empty(rows, dtype=torch.float32)
        support = logits.new_empty(rows, triton.cdiv(vocab, 32), dtype=torch.int32)
        _find_cutoff[(rows,)](*source, inputs.positions, cutoffs, vocab, 8192, num_warps=16)
    summaries = logits.new_empty(rows, blocks, 2, dtype=torch.float32)
    tokens, logprobs = logits.new_empty(rows, dtype=torch.long), logits.new_empty(rows, dtype=torch.float32)
    _summarise[rows, blocks](*source, cutoffs, summaries, support, vocab, reference.BLOCK, num_warps=2)
    _pick[(rows,)](
        *source, cutoffs, summaries, inputs.seeds, inputs.positions, tokens, logprobs,
        vocab, reference.BLOCK, blocks, triton.next_power_of_2(blocks), greedy, num_warps=8,
    )  # fmt: skip
    return reference.Draws(tokens, logprobs, inputs.masks if support is None else support)


@triton.jit
def _scores(logits, settings, bias, seen, slots, masks, cutoffs, token, VOCAB: tl.constexpr):
    row, inside = tl.program_id(0), token < VOCAB
    scores = tl.load(logits + row * VOCAB + token, inside, -_INF).to(tl.float32)
    if masks is not None:
        allowed = tl.load(masks + row * tl.cdiv(VOCAB, 32) + token // 32, inside, 0)
        scores = tl.where((allowed >> token % 32 & 1) == 1, scores, -_INF)
    if bias is not None:
        scores += tl.load(bias + token, inside, 0.0)
    if seen is not None:
        words = tl.load(seen + tl.load(slots + row) * tl.cdiv(VOCAB, 32) + token // 32, inside, 0)
        penalty = tl.load(settings + 1)
        scores = tl.where((words >> token % 32 & 1) == 1, scores * tl.where(scores > 0, 1 / penalty, penalty), scores)
    scores *= tl.load(settings)
    if cutoffs is not None:
        # Compiled into another kernel, the same score could round another way, so a tie gets one bit of slack.
        cutoff = tl.load(cutoffs + row)
        scores = tl.where(scores < cutoff - tl.abs(cutoff) * 1.2e-7, -_INF, scores)
    return scores


@triton.jit
def _tally(
    logits,
    settings,
    bias,
    seen,
    slots,
    masks,
    pivot,
    top,
    VOCAB: tl.constexpr,
    BLOCK: tl.constexpr,
    BY_MASS: tl.constexpr,
):
    """Returns the count or mass of the scores from `pivot` up, the least of those, and the greatest of the others."""
    total, least, greatest = (
        tl.zeros((BLOCK,), tl.float32),
        tl.full((BLOCK,), _INF, tl.float32),
        tl.full((BLOCK,), -_INF, tl.float32),
    )
    for at in tl.range(0, VOCAB, BLOCK, loop_unroll_factor=2):
        scores = _scores(logits, settings, bias, seen, slots, masks, None, at + tl.arange(0, BLOCK), VOCAB)
        kept = scores >= pivot
        total += tl.where(kept, tl.exp(scores - top) if BY_MASS else 1.0, 0.0)
        least, greatest = (
            tl.minimum(least, tl.where(kept, scores, _INF)),
            tl.maximum(greatest, tl.where(kept, -_INF, scores)),
        )
    return tl.sum(total), tl.min(least), tl.max(greatest)


@triton.jit
def _bisect(
    logits,
    settings,
    bias,
    seen,
    slots,
    masks,
    low,
    top,
    goal,
    VOCAB: tl.constexpr,
    BLOCK: tl.constexpr,
    BY_MASS: tl.constexpr,
):
    """Returns the greatest score whose tally reaches `goal`.

    Both bounds move to real scores, so the answer is exact.
    """
    high, rounds = top, 0
    while (low < high) & (rounds < 300):  # enough for any floats; about ten are usual
        middle = low / 2 + high / 2
        pivot = tl.where(middle > low, middle, high)
        total, least, greatest = _tally(logits, settings, bias, seen, slots, masks, pivot, top, VOCAB, BLOCK, BY_MASS)
        low, high, rounds = tl.where(total >= goal, least, low), tl.where(total >= goal, high, greatest), rounds + 1
    return low


@Kernel
@triton.jit
def _find_cutoff(
    logits, settings, bias, seen, slots, masks, positions, cutoffs, VOCAB: tl.constexpr, BLOCK: tl.constexpr
):
    log_min_p, top_k, top_p = tl.load(settings + 2), tl.load(settings + 3), tl.load(settings + 4)
    log_min_p_last = tl.load(settings + 5)
    cutoff = _INF
    if tl.load(positions + tl.program_id(0)) >= 0:
        _, _, top = _tally(logits, settings, bias, seen, slots, masks, _INF, 0.0, VOCAB, BLOCK, False)
        floor = tl.maximum(top + log_min_p, -3e38)
        mass, cutoff, _ = _tally(logits, settings, bias, seen, slots, masks, floor, top, VOCAB, BLOCK, True)
        if top_k > 0:
            cutoff = _bisect(logits, settings, bias, seen, slots, masks, cutoff, top, top_k, VOCAB, BLOCK, False)
            if top_p < 1:
                mass, _, _ = _tally(logits, settings, bias, seen, slots, masks, cutoff, top, VOCAB, BLOCK, True)
        if top_p < 1:
            cutoff = _bisect(logits, settings, bias, seen, slots, masks, cutoff, top, top_p * mass, VOCAB, BLOCK, True)
        cutoff = tl.where(top + log_min_p_last > cutoff, top + log_min_p_last, cutoff)
    tl.store(cutoffs + tl.program_id(0), tl.minimum(cutoff, 3e38))


@Kernel
@triton.jit
def _summarise(
    logits, settings, bias, seen, slots, masks, cutoffs, summaries, support, VOCAB: tl.constexpr, BLOCK: tl.constexpr
):
    """Stores each block's greatest score and log mass, and its part of the support's bitmask."""
    row, block = tl.program_id(0), tl.program_id(1)
    scores = _scores(logits, settings, bias, seen, slots, masks, cutoffs, block * BLOCK + tl.arange(0, BLOCK), VOCAB)
    top = tl.maximum(tl.max(scores), -3e38)
    summary = summaries + 2 * (row * tl.num_programs(1) + block)
    tl.store(summary, top)
    tl.store(summary + 1, top + tl.log(tl.sum(tl.exp(scores - top))))
    if support is not None:
        bits = tl.reshape((scores > -_INF).to(tl.int32), (BLOCK // 32, 32)) << tl.arange(0, 32)[None]
        word, words = block * (BLOCK // 32) + tl.arange(0, BLOCK // 32), tl.cdiv(VOCAB, 32)
        tl.store(support + row * words + word, tl.sum(bits, 1), word < words)


@triton.jit
def _gumbel(seed, position, index):
    state = seed.to(tl.uint64) + ((position.to(tl.int64) << 16) + index).to(tl.uint64) * _GAMMA
    state = (state ^ (state >> 30)) * _MIX_1
    state = (state ^ (state >> 27)) * _MIX_2
    uniform = tl.minimum(((state >> 24).to(tl.float32) + 0.5) * 2.0**-40, 1 - 2.0**-24)
    # -log(1 - u), by its series where the subtraction would lose the digits that decide the winner
    series = uniform * (1 + uniform * (1 / 2 + uniform * (1 / 3 + uniform / 4)))
    return -tl.log(tl.where(uniform < 0.02, series, -tl.log(1 - uniform)))


@Kernel
@triton.jit
def _pick(
    logits, settings, bias, seen, slots, masks, cutoffs, summaries, seeds, positions, tokens, logprobs,
    VOCAB: tl.constexpr, BLOCK: tl.constexpr, BLOCKS: tl.constexpr, PADDED: tl.constexpr, GREEDY: tl.constexpr,
):  # fmt: skip
    row, block, lane = tl.program_id(0), tl.arange(0, PADDED), tl.arange(0, BLOCK)
    seed, position = tl.load(seeds + row), tl.load(positions + row)
    summary = summaries + 2 * (row * BLOCKS + block)
    tops, masses = tl.load(summary, block < BLOCKS, -_INF), tl.load(summary + 1, block < BLOCKS, -_INF)
    start = tl.argmax(tops if GREEDY else masses + _gumbel(seed, position, BLOCK + block), 0) * BLOCK
    scores = _scores(logits, settings, bias, seen, slots, masks, cutoffs, start + lane, VOCAB)
    winner = tl.argmax(scores if GREEDY else scores + _gumbel(seed, position, lane), 0)
    token, top = tl.minimum(start + winner, VOCAB - 1), tl.max(masses)  # NaN logits must still give a valid id
    tl.store(tokens + row, token)
    tl.store(logprobs + row, tl.sum(tl.where(lane == winner, scores, 0.0)) - top - tl.log(tl.sum(tl.exp(masses - top))))
    if seen is not None:
        word = seen + tl.load(slots + row) * tl.cdiv(VOCAB, 32) + token // 32
        tl.atomic_or(word, 1 << token % 32, position >= 0)
