"""Random linear layers in each of the forms that the resident decoder reads."""

import torch

from rollout.backends.resident.linear import Adapter, Linear, four_bit_scales
from rollout.model.fp8 import quantize
from tests.helpers.models import DEVICE


def random_linear(widths, depth, dtype, rank=0, bits=None):
    def weight(columns, depth):
        return (torch.randn(columns, depth) * depth**-0.5).to(DEVICE, dtype)

    pieces, scales, fp8_scales = tuple(weight(width, depth) for width in widths), None, None
    if bits == "fp8":
        rounded, fp8_scales = quantize(torch.cat(pieces))
        pieces = tuple(piece.clone() for piece in rounded.view(torch.uint8).split(list(widths)))
    elif bits:
        from bitsandbytes.nn import Params4bit

        pieces = tuple(Params4bit(piece, quant_type=bits).to(DEVICE) for piece in pieces)
        scales = torch.cat(list(map(four_bit_scales, pieces))).half()
    adapter = Adapter(weight(len(widths) * rank, depth), weight(sum(widths), rank)) if rank else None
    return Linear(pieces, adapter, scales, fp8_scales, torch.zeros(1, dtype=torch.int32, device=DEVICE))
