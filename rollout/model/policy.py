"""The live model, seen through its wrappers."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import cached_property, lru_cache
from typing import Any

import torch

from rollout.model.modules import modules_of, parameters_of
from rollout.model.rotary import changes_with_length, longrope_switch
from rollout.model.spec import ModelSpec

# Wrappers that only hold a module, and the attribute that they hold it in.
_WRAPPERS = {
    "DistributedDataParallel": "module",
    "DeepSpeedEngine": "module",
    "OptimizedModule": "_orig_mod",
    "ActivationWrapper": "_checkpoint_wrapped_module",
}


def is_a(value: object, class_name: str) -> bool:
    """`isinstance` for a class of an optional package, without importing that package."""
    kind: type = type(value)
    return class_name in _class_names(kind)


@lru_cache(maxsize=1024)
def _class_names(kind: type) -> set[str]:
    return {base.__name__ for base in kind.__mro__}


def compute_dtype(states: torch.Tensor) -> torch.dtype:
    """Returns the type in which a matrix product of these would run now."""
    kind = states.device.type
    return torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else states.dtype


def unwrap(module: Any) -> Any:
    kind: type = type(module)
    wrappers = _WRAPPERS.keys() & _class_names(kind)
    return unwrap(getattr(module, _WRAPPERS[min(wrappers)])) if wrappers else module


class Policy:
    def __init__(self, model: Any) -> None:
        self.module = unwrap(model)
        """What to call for a forward pass, adapters included."""
        self.base: Any = unwrap(self.module.get_base_model()) if is_a(self.module, "PeftModel") else self.module
        """The Transformers model."""
        if not hasattr(self.base, "get_output_embeddings"):
            raise ValueError(f"`model` must be a loaded Transformers language model, not {type(model).__name__}.")
        self.config: Any = self.base.config
        if self.base.get_output_embeddings() is None or self.config.is_encoder_decoder:
            raise ValueError(f"{type(self.base).__name__} is not a causal language model with an output layer.")

    @property
    def architecture(self) -> Any:
        """The model's class, under any that FSDP or a user has derived from it."""
        classes = type(self.base).__mro__
        return next(base for base in classes if base.__module__.startswith(("transformers.", "transformers_modules.")))

    @property
    def device(self) -> torch.device:
        return self.base.get_input_embeddings().weight.device

    @property
    def dtype(self) -> torch.dtype:
        """The type that the model's body is in. A tied output layer or the adapters may be in another."""
        embeddings = {id(p) for p in self.base.get_input_embeddings().parameters()}
        body = (p for name, p in self.base.named_parameters() if ".lora_" not in name and id(p) not in embeddings)
        return next(p.dtype for p in body if p.is_floating_point())

    @property
    def is_tied(self) -> bool:
        return self.base.get_input_embeddings().weight is self.base.get_output_embeddings().weight

    @property
    def is_sharded(self) -> bool:
        """Whether reading a weight, and so a sync or a forward pass, is collective."""
        modules = modules_of(self.module)
        if any("FSDPModule" in _class_names(kind) for kind in set(map(type, modules))):
            return True
        return any(hasattr(parameter, "ds_id") for module in modules for parameter in module._parameters.values())

    @property
    def has_lora(self) -> bool:
        return any(is_a(module, "LoraLayer") for module in modules_of(self.module))

    @property
    def has_fp8_base(self) -> bool:
        return any(is_a(module, "Fp8Linear") or is_a(module, "Fp8Experts") for module in modules_of(self.module))

    @property
    def has_virtual_tokens(self) -> bool:
        """Prompt or prefix tuning, which adds its tokens again at each forward pass, cached or not."""
        return any(config.is_prompt_learning for config in getattr(self.module, "peft_config", {}).values())

    @property
    def cache_name(self) -> str:
        """Of the forward pass's argument and output that hold its KV cache. Transformers is renaming it."""
        return "cache" if self.forward_takes("cache") else "past_key_values"

    def forward_takes(self, argument: str) -> bool:
        return argument in inspect.signature(type(self.base).forward).parameters

    @property
    def rotary_depends_on_length(self) -> bool:
        """Whether the rotary frequencies change with the length of the batch."""
        rope = getattr(self.config.get_text_config(), "rope_parameters", None) or {}
        forms = [rope, *rope.values()]  # one for the model, or one for each layer type
        return any(isinstance(form, dict) and form.get("rope_type") in ("dynamic", "longrope") for form in forms)

    def changes_rotary_within(self, length: int) -> bool:
        """Under LongRoPE a row's logprobs then depend on the others in its batch, so no sampler can be exact."""
        switch = longrope_switch(self.config)
        return switch is not None and length > switch and changes_with_length(self.base)

    @property
    def autocast_dtype(self) -> torch.dtype | None:
        """Bfloat16, the coarsest, if the forward pass may round to 16 bits whatever the weights' type."""
        is_mixed = hasattr(self.module, "_original_forward") or torch.is_autocast_enabled(self.device.type)
        is_mixed |= self._needs_autocast
        return torch.bfloat16 if is_mixed or (self.is_sharded and self.device.type != "cpu") else None

    @property
    def _needs_autocast(self) -> bool:
        """FlashAttention takes only 16 bits, so a float32 model that has it is trained under autocast."""
        has_flash = "flash" in (self.config.get_text_config()._attn_implementation or "")
        return has_flash and self.dtype == torch.float32 and not torch.is_autocast_enabled(self.device.type)

    @cached_property
    def spec(self) -> ModelSpec:
        return ModelSpec.from_config(self.config)

    @contextmanager
    def evaluating(self, part: Any = None) -> Iterator[None]:
        """Turns dropout and gradient checkpointing off in `part`, or in the whole model, and afterwards back again."""
        # In evaluation on a CPU, bitsandbytes would repack its weight for good.
        modules = modules_of(self.module if part is None else part)
        training = [module for module in modules if module.training and not is_a(module, "Linear4bit")]
        _set_training(training, False)
        try:
            with torch.autocast(self.device.type, torch.bfloat16) if self._needs_autocast else nullcontext():
                yield
        finally:
            _set_training(training, True)

    def watch_weights(self) -> Callable[[], bool]:
        """Returns a function that says whether the same weights are still trained, and are as they are now."""
        trained = [one for one in parameters_of(self.module) if one.requires_grad]
        is_unchanged = watch_tensors(trained)
        return lambda: all(one.requires_grad for one in trained) and is_unchanged()

    def context_length(self, requested: int | None) -> int:
        """The most tokens that a row may reach: `requested`, or else all that the model has positions for."""
        text = self.config.get_text_config()
        limit = getattr(text, "max_position_embeddings", None)
        rope = getattr(text, "rope_parameters", None) or {}
        if limit and rope.get("rope_type") == "yarn":
            limit = max(limit, int(rope.get("original_max_position_embeddings", limit) * (rope["factor"] or 1)))
        if requested and limit and requested > limit:
            raise ValueError(f"`max_model_len` is {requested}, but the model has only {limit} positions.")
        return int(requested or limit or 32768)


def _set_training(modules: list[Any], is_training: bool) -> None:
    for module in modules:
        if "training" in (own := vars(module)):  # a module's own `__setattr__` takes ten times as long
            own["training"] = is_training
        else:
            module.training = is_training


def watch_tensors(tensors: list[torch.Tensor]) -> Callable[[], bool]:
    """Returns a function that says whether the tensors are still as they are now. It is cheap, and so it samples them.

    PyTorch counts most writes in place, but not those of a fused optimizer or through `.data`. Such an update is
    seen if it changes all trained tensors, or all frozen ones.
    """
    tensors = [one for one in tensors if not one.is_meta and not one.is_inference()]
    sampled = []
    for is_trained in (True, False):
        alike = [one for one in tensors if one.requires_grad == is_trained]
        sampled += alike[:: len(alike) // 6 + 1] + alike[-1:]

    def state() -> tuple[bytes, list[int]]:
        """The counts are read last, when the device has finished all that was queued."""
        starts = [one.data.flatten()[:256].view(torch.uint8).to(sampled[0].device) for one in sampled]
        return torch.cat(starts).cpu().numpy().tobytes() if starts else b"", [one._version for one in tensors]

    before = state()
    return lambda: state() == before
