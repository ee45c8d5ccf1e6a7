"""Finding what a user has changed in a model's code. A fast path computes the stock model, so it would bypass that.

Only code from a known library counts as stock. Each function returns the first change that it finds, as a clause for a
message, or None.
"""

import dis
import re
import sys
import sysconfig
import weakref
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache, partial
from importlib import metadata
from pathlib import Path
from types import CodeType, FunctionType, MethodType
from typing import Any

import torch
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.masking_utils import ALL_MASK_ATTENTION_FUNCTIONS
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from rollout.model.modules import modules_of
from rollout.model.policy import Policy, is_a, unwrap

# `transformers_modules` holds a checkpoint's own code, which defines its architecture.
_MODEL_CODE = ("transformers.models.", "transformers.integrations.sdpa_attention", "transformers_modules.")
_KNOWN_PACKAGES = {
    "torch", "transformers", "transformers_modules", "accelerate", "deepspeed", "peft", "trl", "bitsandbytes",
    # Kernels that compute the same function, and what model code imports.
    "kernels", "liger_kernel", "flash_attn", "fla", "causal_conv1d", "mamba_ssm", "einops", "numpy",
    "wandb",  # whose hooks only watch
    *sys.stdlib_module_names,
}  # fmt: skip
_OUR_LAYERS = ("rollout.model.experts", "rollout.model.fp8", "rollout.model.fp8_base", "rollout.model.fp8_experts")
FORWARD_HOOKS = ("_forward_pre_hooks", "_forward_hooks")
BACKWARD_HOOKS = ("_backward_pre_hooks", "_backward_hooks")
_OUR_HOOKS = weakref.WeakSet[Callable[..., None]]()
# Attributes that do not change what a module computes for a sampler, or that follow from its weights.
_NO_CONSTANTS = re.compile(
    r"^_|^p$|drop|^training$|checkpointing|cached|inplace|_features$|num_embeddings|vocab_size|padding_idx"
)
_LARGEST_CONSTANT = 4096  # numbers in a buffer. Larger ones are masks or tables that follow from the small ones.


def is_known(function: Any) -> bool:
    """Whether a function, and all that it wraps, comes from a known library or from one of our layers."""
    packages = (home.partition(".")[0] for home in homes(function) if home not in _OUR_LAYERS)
    return all(_is_library(name, getattr(sys.modules.get(name), "__file__", None)) for name in packages)


def homes(function: Any) -> Iterator[str]:
    """The module that defines a function, and that of each one that it wraps.

    A wrapper may take on the `__module__` of what it wraps, but it keeps its own globals.
    """
    while function is not None:
        if isinstance(function, partial):
            yield from (home for bound in function.args if isinstance(bound, FunctionType) for home in homes(bound))
            function = function.func
            continue
        function = getattr(function, "__func__", function)
        is_python = isinstance(function, FunctionType)
        yield function.__globals__.get("__name__", "") if is_python else type(function).__module__
        function = getattr(function, "__wrapped__", None)


def changes_no_value(hook: Callable[..., None]) -> Callable[..., None]:
    """Marks a hook of our own, so that it is not taken for a user's."""
    _OUR_HOOKS.add(hook)
    return hook


def users_hooks(module: Any, kinds: tuple[str, ...]) -> list[Any]:
    """Libraries have hooks too, by which they gather weights or capture outputs."""
    own = vars(module)
    return [hook for kind in kinds if own[kind] for hook in own[kind].values() if _is_users(hook)]


def find_hook(policy: Policy, kinds: tuple[str, ...], but_on: Any = None) -> str | None:
    for kind in kinds:
        if any(map(_is_users, getattr(torch.nn.modules.module, f"_global{kind}").values())):
            return "a hook is registered for all modules"
    for module in modules_of(policy.module):
        if module is not but_on and users_hooks(module, kinds):
            return f"{_label_of(policy, module)} has a {'backward' if kinds == BACKWARD_HOOKS else 'forward'} hook"
    return None


def find_own_code(policy: Policy) -> str | None:
    """Looks for a module of a user's class, a replaced method or function, and a user's attention function."""
    for name, function in vars(torch.nn.functional).items():
        if name[0].islower() and isinstance(function, FunctionType | partial) and not is_known(function):
            return f"`torch.nn.functional.{name}` is replaced"
    methods: dict[type, set[str]] = {}
    has_hub_kernels = getattr(policy.base, "use_kernels", False)
    configs: dict[str, Any] = {}
    for module in modules_of(policy.module):
        if (kind := type(module)) not in methods:
            reached = list(_reached(kind, {"forward": kind.forward, "__call__": kind.__call__}))
            if own := next((called for called, function in reached if not is_known(function)), None):
                return f"{_label_of(policy, module)} ({kind.__name__}) runs a `{own}` that is not the library's"
            # Accelerate's wrappers keep what they have replaced under names of their own.
            methods[kind] = {"_old_forward", "_original_forward", *(called for called, _ in reached)}
        if has_hub_kernels and hasattr(kind, "kernel_layer_name"):
            continue
        for method in vars(module).keys() & methods[kind]:
            if not _is_stock_method(vars(module)[method], kind, method):
                return f"{_label_of(policy, module)} has its `{method}` replaced"
        if isinstance(config := vars(module).get("config"), PreTrainedConfig):
            configs[config._attn_implementation] = config
    own = next((name for name, config in configs.items() if _has_own_attention(config)), None)
    return own and f"the attention function `{own}` is not Transformers' own"


def find_other_module(policy: Policy, stock: Any) -> str | None:
    """Looks for a module or a constant that is not as in `stock`, the model that the policy's config builds."""
    for name, live, built in _pairs(policy.base, stock):
        if not isinstance(live, type(built)) and not _is_equivalent(live, built):
            return f"{_label(name)} is a {type(live).__name__}, where the config builds a {type(built).__name__}"
        for constant, value in vars(built).items() if not isinstance(built, PreTrainedModel) else ():
            is_constant = isinstance(value, int | float) or constant == "sliding_window"
            if is_constant and getattr(live, constant, value) != value and not _NO_CONSTANTS.search(constant):
                return f"{_label(name)} has `{constant}={getattr(live, constant)}`, where the config gives {value}"
        for constant in built._non_persistent_buffers_set:
            # Such frequencies change with the length of a batch, and `original_inv_freq` is compared in their place.
            varies = constant == "inv_freq" and vars(built).get("rope_type") in ("dynamic", "longrope")
            if not varies and _differs(getattr(live, constant, None), built._buffers[constant]):
                return f"{_label(name)} has another `{constant}` than the config gives"
    return None


def fill_constants(stock: Any) -> None:
    """Gives a model on the meta device those buffers that no checkpoint holds, such as its rotary frequencies."""
    for module in stock.modules():
        for name in module._non_persistent_buffers_set:
            buffer = module._buffers[name]
            if buffer is not None and buffer.is_floating_point() and buffer.numel() <= _LARGEST_CONSTANT:
                module._buffers[name] = torch.full(buffer.shape, torch.nan, device="cpu")
    with torch.random.fork_rng([]):
        stock.initialize_weights()


def _differs(live: Any, built: Any) -> bool:
    """Casting a model to 16 bits rounds its buffers, which is no change."""
    if not torch.is_tensor(live) or built is None or live.is_meta or built.is_meta or built.isnan().any():
        return False
    found = live.float().cpu()
    roundings = (built.to(dtype).float() for dtype in (torch.float32, torch.bfloat16, torch.float16))
    return found.shape != built.shape or not any(torch.allclose(found, one, atol=0) for one in roundings)


@cache
def _is_library(package: str, file: str | None) -> bool:
    """A user's own module may have the name of a known one, such as `kernels.py`."""
    if package not in _KNOWN_PACKAGES:
        return False
    if package in sys.stdlib_module_names:
        return file is None or Path(file).is_relative_to(sysconfig.get_path("stdlib"))
    is_installed = package == "transformers_modules" or any(metadata.distributions(name=package))
    return is_installed or package in metadata.packages_distributions()


def _label(name: str) -> str:
    return f"module `{name.removeprefix('base_model.model.')}`" if name else "the model"


def _label_of(policy: Policy, module: Any) -> str:
    return _label(next(name for name, one in policy.module.named_modules() if one is module))


def _is_users(hook: Any) -> bool:
    """Many LoRA scripts have a hook that only calls `requires_grad_`, which changes no value."""
    if is_known(hook) or any(hook is ours for ours in _OUR_HOOKS):
        return False
    code = getattr(hook, "__code__", None)
    if code is None or code.co_names != ("requires_grad_",) or code.co_freevars or False in code.co_consts:
        return True
    return any(step.opname.startswith(("BINARY", "UNARY")) for step in dis.get_instructions(code))


def _is_stock_method(method: Any, kind: type, method_name: str) -> bool:
    """A library may wrap a method, or replace it with its own. A bare function of PyTorch's is a user's choice."""
    reached = [getattr(function, "__func__", function) for _, function in _reached(type(None), {"": method})]
    packages = {home.partition(".")[0] for function in reached for home in homes(function)}
    owns = [vars(base).get(name) for base in kind.__mro__ for name in ("forward", method_name)]
    wraps_own = any(function is own for function in reached for own in owns)
    return all(map(is_known, reached)) and (wraps_own or not packages <= {"torch", "builtins"})


def _reached(kind: type, start: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    """These functions, and those that they may call: the methods of `kind` and the globals that model code names.

    A library's stand-in, such as TRL's fused output layer, holds the function that it has replaced in its closure.
    """
    waiting, seen = list(start.items()), {}
    while waiting:
        name, function = waiting.pop()
        if id(function) in seen:
            continue
        seen[id(function)] = function
        yield name, function
        # The `kernels` package turns some functions into modules.
        function = type(function).forward if isinstance(function, torch.nn.Module) else function
        waiting += [(name, held) for held in _held_by(getattr(function, "__func__", function))]
        if isinstance(function, FunctionType) and function.__globals__["__name__"].startswith(_MODEL_CODE):
            for used in _names(function.__code__):
                found = getattr(kind, used, None), function.__globals__.get(used)
                waiting += [(used, one) for one in found if isinstance(one, FunctionType | partial | torch.nn.Module)]


def _held_by(function: Any) -> list[Any]:
    held = [getattr(function, "__wrapped__", None)]
    for cell in getattr(function, "__closure__", None) or ():
        with suppress(ValueError):  # the cell is empty
            held.append(cell.cell_contents)
    return [one for one in held if isinstance(one, FunctionType | MethodType | partial)]


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for inner in code.co_consts:  # such as a comprehension
        if isinstance(inner, CodeType):
            yield from _names(inner)


def _has_own_attention(config: Any) -> bool:
    name = config._attn_implementation
    functions = [table[name] for table in (ALL_ATTENTION_FUNCTIONS, ALL_MASK_ATTENTION_FUNCTIONS) if name in table]
    return not all(is_known(one) for function in functions for _, one in _reached(type(None), {name: function}))


def _pairs(live: Any, built: Any) -> Iterator[tuple[str, Any, Any]]:
    """Each module of `built`, with the one that the policy has in its place, inside any adapters and wrappers."""
    waiting = [("", live, built)]
    while waiting:
        name, live, built = waiting.pop()
        if type(live) is not type(built):
            live = unwrap(live)
            while is_a(live, "BaseTunerLayer") or is_a(live, "AuxiliaryTrainingWrapper"):
                live = unwrap(live.base_layer if is_a(live, "BaseTunerLayer") else live.original_module)
        yield name, live, built
        for key, child in reversed(built._modules.items()):
            # A sync names the weights of one that is missing.
            if child is not None and (own := getattr(live, key, None)) is not None:
                waiting.append((f"{name}.{key}".removeprefix("."), own, child))


def _is_equivalent(live: Any, built: Any) -> bool:
    """Transformers puts a kernel's or a quantiser's class in place of its own, and a dropout does nothing here."""
    is_kernel = type(live).__module__.startswith(("liger_kernel.", "bitsandbytes."))
    is_in_fp8 = is_a(live, "Fp8Experts") and live.original_class is type(built)
    return is_kernel or is_in_fp8 or all(isinstance(one, torch.nn.Dropout | torch.nn.Identity) for one in (live, built))
