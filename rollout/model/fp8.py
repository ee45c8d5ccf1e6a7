"""FP8 arithmetic, and a frozen linear layer that uses it in both the forward and the backward pass.

Each token, and each row of a weight, has one scale. `benchmarks/experiments/fp8.py` compares that with other choices.
"""

from typing import Any

import torch
from torch import Tensor, nn

from rollout.model.policy import compute_dtype

FP8 = torch.float8_e4m3fn
SOURCE = torch.bfloat16
"""A weight takes this type first, so that an export finds the run's FP8 base whichever type it loads the model in."""
LARGEST = 448.0
LEAST_SCALE = 1e-30  # for a row of zeros
MULTIPLE = 16  # of both sides of a weight, for the GPU's product
_PROJECTIONS = {
    "q_proj", "k_proj", "v_proj", "qkv_proj", "o_proj", "gate_proj", "up_proj", "gate_up_proj", "down_proj",
    "in_proj_qkv", "in_proj_z", "out_proj",
}  # fmt: skip


def is_quantizable(name: str, shape: torch.Size) -> bool:
    """Whether the weight of this name is one of a layer's large projections. All others stay as they are."""
    module, _, kind = name.rpartition(".")
    is_projection = kind == "weight" and module.rpartition(".")[2] in _PROJECTIONS
    return is_projection and all(side % MULTIPLE == 0 for side in shape)


def quantize(rows: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the matrix in FP8, and the float32 scale by which each of its rows is to be multiplied."""
    scales = (rows.abs().amax(1).float() / LARGEST).clamp(min=LEAST_SCALE)
    return (rows / scales[:, None]).to(FP8), scales


def saturated(values: Tensor) -> Tensor:
    """Rounds to FP8. A plain cast would make NaN of a number that is too large."""
    return values.clamp(-LARGEST, LARGEST).to(FP8)


def dequantize(weight: Tensor, scales: Tensor) -> Tensor:
    """Returns float32. `weight` is in FP8, or the bytes of that. A stack's scales broadcast to it."""
    return weight.view(FP8).float().mul_(scales[:, None] if scales.ndim == 1 else scales)


def product(inputs: Tensor, input_scales: Tensor, weight: Tensor, scales: Tensor, dtype: torch.dtype) -> Tensor:
    """Returns `inputs @ weight.T`, for two matrices as `quantize` returns them."""
    if inputs.is_cpu:
        with torch.autocast("cpu", enabled=False):
            outputs = inputs.float() @ weight.float().T * input_scales[:, None] * scales
    else:
        both = input_scales.view(-1, 1), scales.view(1, -1)
        outputs = torch._scaled_mm(inputs, weight.T, *both, out_dtype=torch.bfloat16, use_fast_accum=True)
    # Under `torch.compile`, an autograd function that ends in a cast to the same type gets a gradient of zero.
    return outputs if outputs.dtype == dtype else outputs.to(dtype)


class Fp8Linear(nn.Linear):
    """A layer that `quantize_layer` has changed. Transformers' own FP8 layers have no backward pass.

    Weight and scales are held as integers, which `model.to(dtype)` leaves alone. DDP would send a buffer in each pass.
    """

    scale_bits: nn.Parameter
    original_dtype: torch.dtype

    @property
    def weight_scales(self) -> Tensor:
        return self.scale_bits.view(torch.float32)

    def forward(self, states: Tensor) -> Tensor:
        dtype = compute_dtype(states)
        rows = _Product.apply(states.reshape(-1, self.in_features), self.weight, self.weight_scales, dtype)
        outputs = rows.view(*states.shape[:-1], self.out_features)
        return outputs if self.bias is None else outputs + self.bias.to(dtype)


@torch.no_grad()
def quantize_layer(layer: Any, device: torch.device) -> None:
    """Makes an `Fp8Linear` of a `Linear`, in place. Its weight ends up on `device`."""
    weight, scales = quantize(layer.weight.to(device, SOURCE))
    layer.original_dtype = layer.weight.dtype
    layer.weight = nn.Parameter(weight.view(torch.uint8).contiguous(), requires_grad=False)
    layer.scale_bits = nn.Parameter(scales.view(torch.int32), requires_grad=False)
    layer.__class__ = Fp8Linear


def dequantize_layer(layer: Any) -> None:
    """Makes a `Linear` of an `Fp8Linear` again, in place. Its weight keeps FP8's rounding."""
    weight = dequantize(layer.weight, layer.weight_scales).to(layer.original_dtype)
    layer.weight = nn.Parameter(weight, requires_grad=False)
    del layer.scale_bits, layer.original_dtype
    layer.__class__ = nn.Linear


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, scales: Tensor, dtype: torch.dtype) -> Tensor:
        ctx.save_for_backward(weight, scales)
        ctx.input_dtype = inputs.dtype
        return product(*quantize(inputs.contiguous()), weight.view(FP8), scales, dtype)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        """This product sums over the weight's rows, so their scales go into the gradient before it is quantised."""
        weight, scales = ctx.saved_tensors
        transposed = weight.T.contiguous().view(FP8)  # FP8 tensor cores read both sides along the sum
        scaled = quantize((gradient * scales).contiguous())
        return product(*scaled, transposed, scales.new_ones(len(transposed)), ctx.input_dtype), None, None, None
