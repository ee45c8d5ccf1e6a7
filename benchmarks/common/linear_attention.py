"""Fast kernels for the Gated DeltaNets in TRL's update, where Transformers would run them in plain PyTorch."""

import sys
from contextlib import suppress
from functools import lru_cache
from importlib.util import find_spec
from typing import Any

import torch
import transformers
from torch import Tensor

from trainers.packed.compiler import CompileFailed, Compiler
from trainers.packed.delta_tree import Tree, why_no_kernels

compiler = Compiler("TRL's scan", is_on=True)


def speed_up(config: Any) -> str:
    """For the rest of the process. Returns what the model now runs."""
    module, text = sys.modules[getattr(transformers, config.architectures[0]).__module__], config.get_text_config()
    if reason := why_no_kernels(text, torch.device("cuda" if torch.cuda.is_available() else "cpu"), torch.bfloat16):
        return f"plain PyTorch, as {reason}"
    scan, convolution = "flash-linear-attention", "causal-conv1d"
    if not _fla_trains(module, text):
        vars(module)["torch_chunk_gated_delta_rule"], scan = scan_rows, "the kernels of Volley's update"
    if not find_spec("causal_conv1d"):
        vars(module)["causal_conv1d_fn"], convolution = convolve_rows, "the kernels of Volley's update"
    return f"{scan} for the scan, and {convolution} for the convolution"


def _fla_trains(module: Any, config: Any) -> bool:
    """On Hopper, its backward pass needs TileLang or Triton 3.7.1."""
    if not find_spec("fla"):
        return False
    shape = 1, 256, config.linear_num_value_heads, config.linear_key_head_dim
    states = torch.zeros(shape, dtype=torch.bfloat16, device="cuda", requires_grad=True)
    gates = {"g": states[..., 0].float(), "beta": states[..., 0], "use_qk_l2norm_in_kernel": True}
    try:
        module.torch_chunk_gated_delta_rule(states, states, states, **gates)[0].sum().backward()
    except RuntimeError:
        return False
    return hasattr(sys.modules.get("fla.ops.gated_delta_rule"), "chunk_gated_delta_rule")


def scan_rows(query: Tensor, key: Tensor, value: Tensor, g: Tensor, beta: Tensor, **options: Any) -> tuple[Any, None]:
    assert not options["output_final_state"], "it is for scoring whole rows, without a cache"
    tree = _rows(*value.shape[:2], 4, value.device)
    inputs = [one.flatten(0, 1)[None].clone() for one in (query, key, value, g, beta)]  # a view's base is not dynamic
    with suppress(CompileFailed):
        if compiler.is_on:
            output = compiler.run(Tree.scan, tree.varying + [(one, 1) for one in inputs], tree, *inputs)
            return output.view_as(value), None
    return tree.scan(*inputs).view_as(value), None


def convolve_rows(mixed: Tensor, weight: Tensor, *_: Any, **__: Any) -> Tensor:
    """Of `[rows, channels, tokens]`."""
    rows, channels, length = mixed.shape
    tree = _rows(rows, length, weight.size(1), mixed.device)
    return tree.convolve(mixed.mT.reshape(1, -1, channels), weight[:, None]).view(rows, length, channels).mT


@lru_cache(4)
def _rows(count: int, length: int, taps: int, device: torch.device) -> Tree:
    return Tree(torch.arange(count + 1) * length, [-1] * count, taps, device)
