"""Expanding bitsandbytes' 4-bit weights, eight of which make a 32-bit word.

The table of their 16 values stays in registers. Looked up in memory, it costs several times more than the weights.
"""

from functools import cache
from typing import Any

import torch
import triton
import triton.language as tl

from rollout.backends.resident.ops.kernels.launch import gpu

_EXPANDED_LINES = 32
_EIGHT_HALVES = tl.constexpr((tl.float16,) * 8)


def words_of(weight: Any) -> torch.Tensor:
    """Returns a `Params4bit` as `[columns, depth / 8]` words. The high half of a byte is the earlier weight."""
    return weight.data.view(weight.quant_state.shape[0], -1).view(torch.int32)


@cache
def table_of(quant_type: str) -> torch.Tensor:
    from bitsandbytes.functional import get_4bit_type

    return get_4bit_type(quant_type, device="cpu").half()


@cache
def lookup_code(quant_type: str) -> str:
    """Returns PTX that turns a word ($8) into the float16 values of its eight weights ($0 to $7).

    `prmt` picks four bytes out of eight, by the four lowest half-bytes of its last operand. So the table is cut in
    four: the values' low bytes and their high bytes, each for the codes below 8 and for the others.
    """
    words = table_of(quant_type).view(torch.uint8).view(16, 2).T.flatten().view(torch.uint32).tolist()
    lines = [
        "{ .reg .b32 one, t<8>, within, sides, below, above, low, high, pair;",
        # The assembler cannot tell that this is 1. It would load a constant anew for each use.
        "mov.u32 one, %lanemask_le;",
        "and.b32 one, one, 1;",
        *(f"mul.lo.u32 t{at}, one, {word:#x};" for at, word in enumerate(words)),
        "and.b32 within, $8, 0x77777777;",
        "shr.u32 sides, $8, 1;",
        "and.b32 sides, sides, 0x44444444;",
        "or.b32 sides, sides, 0x32103210;",
    ]
    for first in (0, 4):
        if first:
            lines += ["shr.u32 within, within, 16;", "shr.u32 sides, sides, 16;"]
        for name, at in (("low", 0), ("high", 4)):
            lines += [
                f"prmt.b32 below, t{at}, t{at + 1}, within;",
                f"prmt.b32 above, t{at + 2}, t{at + 3}, within;",
                f"prmt.b32 {name}, below, above, sides;",
            ]
        for at, picks in ((first, 0x4051), (first + 2, 0x6273)):
            lines += [f"prmt.b32 pair, low, high, {picks:#x};", f"mov.b32 {{${at}, ${at + 1}}}, pair;"]
    return "\n".join([*lines, "}"])


def lookup(weight: Any) -> dict[str, Any]:
    """Returns the launch arguments for a kernel that calls `expanded`. Triton's interpreter cannot run PTX."""
    kind = weight.quant_state.quant_type
    if gpu(weight.device).interpreted:
        return {"table": table_of(kind), "LOOKUP": None}
    return {"table": None, "LOOKUP": lookup_code(kind)}


def expand(weight: Any, scales: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    out = scales.new_empty(weight.quant_state.shape, dtype=dtype)
    words, pairs = words_of(weight), scales.view(torch.int32)
    grid = pairs.size(1), triton.cdiv(len(words), _EXPANDED_LINES)
    _expand[grid](words, pairs, out, len(words), words.size(1), LINES=_EXPANDED_LINES, **lookup(weight))
    return out


@triton.jit
def expanded(words, pairs, table, LOOKUP: tl.constexpr):
    """Returns the float32 weights, `[lines, 128]`, of `[lines, 16]` words. `pairs` has each line's two scales."""
    if LOOKUP is None:
        a, b = tl.load(table + (words >> 4 & 15)), tl.load(table + (words & 15))
        c, d = tl.load(table + (words >> 12 & 15)), tl.load(table + (words >> 8 & 15))
        e, f = tl.load(table + (words >> 20 & 15)), tl.load(table + (words >> 16 & 15))
        g, h = tl.load(table + (words >> 28 & 15)), tl.load(table + (words >> 24 & 15))
    else:
        a, b, c, d, e, f, g, h = tl.inline_asm_elementwise(
            LOOKUP, "=h,=h,=h,=h,=h,=h,=h,=h,r", [words], _EIGHT_HALVES, is_pure=True, pack=1
        )
    values = tl.join(tl.join(tl.join(a, e), tl.join(c, g)), tl.join(tl.join(b, f), tl.join(d, h)))
    values = tl.reshape(values, (words.shape[0], 2, 64))
    scales = tl.reshape(tl.join(pairs.to(tl.int16), (pairs >> 16).to(tl.int16)), (words.shape[0], 2))
    scales = scales.to(tl.float16, bitcast=True).to(tl.float32)
    return tl.reshape(values.to(tl.float32) * scales[:, :, None], (words.shape[0], 128))


@triton.jit
def _expand(words, pairs, out, columns, WIDTH: tl.constexpr, table, LINES: tl.constexpr, LOOKUP: tl.constexpr):
    pair, line = tl.program_id(0), tl.program_id(1) * LINES + tl.arange(0, LINES)[:, None]
    word, place = pair * 16 + tl.arange(0, 16)[None], pair * 128 + tl.arange(0, 128)[None]
    own_words = tl.load(words + line * WIDTH + word, (line < columns) & (word < WIDTH), 0)
    own_pairs = tl.load(pairs + line * tl.num_programs(0) + pair, line < columns, 0)
    weights = expanded(own_words, own_pairs, table, LOOKUP)
    tl.store(out + line * WIDTH * 8 + place, weights, (line < columns) & (place < WIDTH * 8))
