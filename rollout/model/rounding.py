"""How far rounding alone moves a model's logprobs, measured on that model. The logprob checks' limits follow."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from rollout.model.modules import modules_of
from rollout.model.policy import Policy, is_a

_LIKELIEST = 16  # tokens at each position, on which rounding is measured
# The multiples of it that a mean gap may reach: for a token that the policy was unsure of, and by chance.
_UNSURE, _CHANCE = 2.0, 2.5
# In nats a token. Float32 moves a logprob by about 1e-5, so there is nothing to measure.
FLOAT32_LIMIT = 1e-3
CEILINGS = {torch.float16: 0.05, torch.bfloat16: 0.25}
APPROXIMATE_LIMIT = 0.5  # in FP8, or where two passes do not compute quite the same model


def coarsest(dtypes: list[torch.dtype | None], device: torch.device) -> torch.dtype:
    """The type that sets the limit. On a GPU, float32 attention and products may round as float16 does."""
    if torch.bfloat16 in dtypes:
        return torch.bfloat16
    return torch.float16 if torch.float16 in dtypes or device.type != "cpu" else torch.float32


def four_bit_dtypes(policy: Policy) -> set[torch.dtype | None]:
    """Returns the types that its 4-bit weights are expanded to, and multiplied in."""
    layers = [module for module in modules_of(policy.module) if is_a(module, "Linear4bit")]
    layers = [layer for layer in layers if not is_a(layer, "BaseTunerLayer")]  # PEFT's wrapper has the same name
    states = (getattr(layer.weight, "quant_state", None) for layer in layers)
    return {layer.compute_dtype for layer in layers} | {state.dtype for state in states if state}


def measure(policy: Policy, dtype: torch.dtype, logits: Callable[[], Tensor]) -> Tensor:
    """For each position, the mean change in its likeliest tokens' logprobs when the policy's roundings fall otherwise.

    `logits` runs the policy, and returns `[positions, vocabulary]`. It is called twice.
    """
    plain = logits().float().log_softmax(-1)
    with _rounding_otherwise(policy, dtype):
        moved = logits().float().log_softmax(-1)
    likeliest = plain.topk(min(_LIKELIEST, plain.size(1)))
    return (moved.gather(1, likeliest.indices) - likeliest.values).abs().nan_to_num(posinf=0).mean(1).cpu()


def limit(dtype: torch.dtype, rounding: float, logprobs: Tensor, has_fp8: bool = False) -> float:
    """The most that rounding explains of the mean gap on tokens with these logprobs. `rounding` is `measure`'s mean.

    A token's logprob moves in proportion to the probability of all the others, so a sure token's hardly does.
    """
    unsure = float((1 - logprobs.exp()).nan_to_num(1).mean())
    # Rows that begin alike repeat a token and its error, which then does not average out.
    repeats = logprobs.unique(return_counts=True)[1].float()
    derived = rounding * (_UNSURE * unsure + _CHANCE * float(repeats.norm() / repeats.sum()))
    return min(max(derived, FLOAT32_LIMIT), APPROXIMATE_LIMIT if has_fp8 else CEILINGS.get(dtype, FLOAT32_LIMIT))


@contextmanager
def _rounding_otherwise(policy: Policy, dtype: torch.dtype) -> Iterator[None]:
    """Inside, each module's output is rounded to `dtype` again, after a nudge of up to half of that type's precision.

    Unlike a pass in float32, this needs no second copy of a weight, and so works on a sharded or quantised model.
    """
    generators: dict[torch.device, torch.Generator] = {}

    def nudged(values: Any) -> Any:
        if not (torch.is_tensor(values) and values.is_floating_point()):
            return values
        if values.device not in generators:
            generators[values.device] = torch.Generator(values.device).manual_seed(0)
        step = torch.finfo(dtype).eps / 2
        factors = torch.empty_like(values, dtype=torch.float32)
        return (
            factors.uniform_(1 - step, 1 + step, generator=generators[values.device]).mul_(values).to(dtype).to(values)
        )

    with ExitStack() as stack:
        for module in _computing_modules(policy.base):
            stack.enter_context(module.register_forward_hook(lambda _, __, output: nudged(output)))
            # `model.bfloat16()` and DeepSpeed round the rotary frequencies too, which a decoder does not.
            for name, buffer in list(module._buffers.items()):
                if "inv_freq" in name and buffer is not None and buffer.itemsize == 2:
                    stack.callback(partial(module._buffers.__setitem__, name, buffer))
                    module._buffers[name] = nudged(buffer)
        yield


def _computing_modules(module: Any) -> Iterator[Any]:
    """Those without children. A layer with an adapter counts as one."""
    if is_a(module, "BaseTunerLayer") or not module._modules:
        yield module
        return
    for child in module.children():
        yield from _computing_modules(child)
