"""Expanding bitsandbytes' 4-bit weights, eight of which make a 32-bit word.

A thread scales the table of their 16 values once for its block, and looks the weights up in registers. Looked up in
memory, the table would cost several times more than the weights.
"""

from functools import cache
from typing import Any

import torch
import triton
import triton.language as tl

from rollout.backends.resident.ops.kernels.ahead import Kernel
from rollout.backends.resident.ops.kernels.launch import gpu

_EXPANDED_LINES = 32
_EIGHT_WORDS, _EIGHT_HALVES = tl.constexpr((tl.int32,) * 8), tl.constexpr((tl.int16,) * 8)


def words_of(weight: Any) -> torch.Tensor:
    """Returns a `Params4bit` as `[columns, depth / 8]` words. The high half of a byte is the earlier weight."""
    return weight.data.view(weight.quant_state.shape[0], -1).view(torch.int32)


@cache
def table_of(quant_type: str) -> torch.Tensor:
    from bitsandbytes.functional import get_4bit_type

    return get_4bit_type(quant_type, device="cpu")


@cache
def scaling_code(quant_type: str, dtype: torch.dtype) -> str:
    """Returns PTX that multiplies the table by a scale ($8) and rounds it to `dtype`.

    $0 to $3 get the low bytes of its 16 values, and $4 to $7 their high bytes.
    """
    bits, kind = table_of(quant_type).view(torch.uint32).tolist(), "bf16" if dtype == torch.bfloat16 else "f16"
    lines = [f"mul.f32 v{at}, $8, 0f{value:08x};" for at, value in enumerate(bits)]
    lines += [f"cvt.rn.{kind}x2.f32 p{at}, v{2 * at + 1}, v{2 * at};" for at in range(8)]
    for first, picks in ((0, 0x6420), (4, 0x7531)):
        lines += [f"prmt.b32 ${first + at}, p{2 * at}, p{2 * at + 1}, {picks:#x};" for at in range(4)]
    return "\n".join(["{ .reg .b32 v<16>, p<8>;", *lines, "}"])


def _lookup_code() -> str:
    """Returns PTX that turns a word ($8) into its eight weights ($0 to $7), with a scaled table ($9 to $16).

    `prmt` picks four bytes out of eight, by the four lowest half-bytes of its last operand. So each byte of a value is
    looked up among the codes below 8 and among the others, and a third `prmt` takes the right side.
    """
    lines = [
        "{ .reg .b32 within, sides, below, above, low, high, pair;",
        "and.b32 within, $8, 0x77777777;",
        "shr.u32 sides, $8, 1;",
        "lop3.b32 sides, sides, 0x44444444, 0x32103210, 0xea;",  # and, then or
    ]
    for first in (0, 4):
        if first:
            lines += ["shr.u32 within, within, 16;", "shr.u32 sides, sides, 16;"]
        for name, at in (("low", 9), ("high", 13)):
            lines += [
                f"prmt.b32 below, ${at}, ${at + 1}, within;",
                f"prmt.b32 above, ${at + 2}, ${at + 3}, within;",
                f"prmt.b32 {name}, below, above, sides;",
            ]
        for at, picks in ((first, 0x4051), (first + 2, 0x6273)):
            lines += [f"prmt.b32 pair, low, high, {picks:#x};", f"mov.b32 {{${at}, ${at + 1}}}, pair;"]
    return "\n".join([*lines, "}"])


LOOKUP = tl.constexpr(_lookup_code())


def lookup(weight: Any, dtype: torch.dtype) -> dict[str, Any]:
    """Returns the launch arguments for a kernel that calls `expanded`. Triton's interpreter cannot run PTX."""
    kind = weight.quant_state.quant_type
    if gpu(weight.device).interpreted:
        return {"table": table_of(kind), "SCALING": None}
    return {"table": None, "SCALING": scaling_code(kind, dtype)}


def expand(weight: Any, scales: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    out = scales.new_empty(weight.quant_state.shape, dtype=dtype)
    words, pairs = words_of(weight), scales.view(torch.int32)
    grid = pairs.size(1), triton.cdiv(len(words), _EXPANDED_LINES)
    _expand[grid](words, pairs, out, len(words), words.size(1), LINES=_EXPANDED_LINES, **lookup(weight, dtype))
    return out


@triton.jit
def expanded(words, pairs, table, SCALING: tl.constexpr, DTYPE: tl.constexpr):
    """Returns the weights, `[lines, 128]`, of `[lines, 16]` words. `pairs`, `[lines, 1, 1]`, has two scales each."""
    words = tl.reshape(words, (words.shape[0], 2, 8))
    scales = (pairs >> tl.arange(0, 2)[None, :, None] * 16).to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32)
    scales = tl.broadcast_to(scales, words.shape)
    if SCALING is None:
        codes = words[:, :, :, None] >> (tl.arange(0, 8) ^ 1) * 4 & 15
        values = (tl.load(table + codes) * scales[:, :, :, None]).to(DTYPE)
    else:
        t = tl.inline_asm_elementwise(SCALING, "=r," * 8 + "f", [scales], _EIGHT_WORDS, is_pure=True, pack=1)
        inputs = [words, t[0], t[1], t[2], t[3], t[4], t[5], t[6], t[7]]
        a, b, c, d, e, f, g, h = tl.inline_asm_elementwise(
            LOOKUP, "=h," * 8 + "r," * 8 + "r", inputs, _EIGHT_HALVES, is_pure=True, pack=1
        )
        values = tl.join(tl.join(tl.join(a, e), tl.join(c, g)), tl.join(tl.join(b, f), tl.join(d, h)))
        values = values.to(DTYPE, bitcast=True)
    return tl.reshape(values, (words.shape[0], 128))


@triton.jit
def for_tensor_core(weights):
    """Reorders `[64, 128]` weights so that the tensor core asks each thread for just those that it has expanded.

    No weight moves between threads then. `reading_order` makes up for it.
    """
    return tl.reshape(tl.permute(tl.reshape(weights, (2, 4, 8, 4, 16, 2)), (1, 0, 2, 4, 3, 5)), (64, 128))


@triton.jit
def reading_order(lane, column):
    """Returns the order in which to read the inputs' 128 places, and the weights' 64 lines, for `for_tensor_core`."""
    lane = tl.max_contiguous(tl.multiple_of(lane // 2 % 4 * 32 + lane // 8 * 2 + lane % 2, 2), 2)
    return lane, column // 64 * 64 + column // 8 % 4 * 16 + column // 32 % 2 * 8 + column % 8


@Kernel
@triton.jit
def _expand(words, pairs, out, columns, WIDTH: tl.constexpr, table, LINES: tl.constexpr, SCALING: tl.constexpr):
    pair, line = tl.program_id(0), tl.program_id(1) * LINES + tl.arange(0, LINES)[:, None]
    word, place, inside = pair * 16 + tl.arange(0, 16)[None], pair * 128 + tl.arange(0, 128)[None], line < columns
    own_words = tl.load(words + line * WIDTH + word, inside & (word < WIDTH), 0)
    own_pairs = tl.load(pairs + line[:, :, None] * tl.num_programs(0) + pair, inside[:, :, None], 0)
    weights = expanded(own_words, own_pairs, table, SCALING, out.dtype.element_ty)
    tl.store(out + line * WIDTH * 8 + place, weights, inside & (place < WIDTH * 8))
