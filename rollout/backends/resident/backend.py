"""The resident decoder as a backend. It reads the policy's own weights, owns its KV cache, and starts no engine."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from importlib import import_module
from typing import Any

import torch

from rollout.backends import planning
from rollout.backends.base import (
    TRIAL_PROMPTS,
    decoder_dtype,
    new_cache_salt,
    stock_weights,
    trial_draws,
    why_not_stock,
)
from rollout.backends.resident.cache import Cache, fit_cache
from rollout.backends.resident.decoder import PAGE_SIZE, ResidentDecoder
from rollout.backends.resident.eligibility import logits_dtype
from rollout.backends.resident.launching import on_device
from rollout.backends.resident.model import Model
from rollout.backends.resident.speculation.drafter import most_queries
from rollout.backends.resident.vision import Vision
from rollout.backends.resident.watch import WeightWatch
from rollout.backends.resident.weights import Entry, Found, Layout, Weights, derived_bytes
from rollout.batching.groups import Decoder
from rollout.config import RolloutConfig, Sampling
from rollout.errors import ModelNotServed, ResidentFails, RolloutError
from rollout.images import media_bans
from rollout.memory.block import Block
from rollout.memory.needs import Tensors, TrainingNeeds
from rollout.memory.offload import HostOffload
from rollout.memory.plan import Plan
from rollout.model.check import LogprobCheck
from rollout.model.families import family_of
from rollout.model.fp8_base import quantize_base
from rollout.model.policy import Policy
from rollout.model.rotary import FixedRotary
from rollout.model.rounding import four_bit_dtypes
from rollout.prompts import EncodedRow

_FUSED_ROWS = 64  # with more, a step is bound by arithmetic, and is faster on a merged 16-bit copy
_FUSED_TOKENS = 512  # in a longer row, an adapter's own kernels cost more than merging it does


def resident_ops() -> Any:
    """Returns the Triton kernels, which are slow to import and only a GPU can run."""
    return import_module("rollout.backends.resident.ops.kernels")


class ResidentBackend:
    version: int | None = None
    has_paused_rows, cache_salt = False, b""

    def __init__(self, policy: Policy, processing_class: Any, config: RolloutConfig, device: torch.device) -> None:
        self._policy, self._processing_class, self._config, self.device = policy, processing_class, config, device
        self.dtype = dtype = decoder_dtype(policy, device, config.engine_kwargs.get("dtype", "auto"))
        self._weights = stream = stock_weights(policy)
        if config.quantization and policy.has_lora:
            quantize_base(policy, policy.device)
        self._layout = Layout(stream, dtype, device, copies_to_fp8=bool(config.quantization) and not policy.has_lora)
        self._prefill_tokens = planning.prefill_tokens(policy.spec, dtype)
        # A recurrent layer's prefill has no fixed shapes, and 4-bit weights would be expanded again for each chunk.
        self._graph_tokens = 0 if policy.spec.state_bytes or four_bit_dtypes(policy) else self._prefill_tokens // 8

        self.plan = plan = self._plan_memory()
        needs = plan.demand.training
        self._why_no_images = _why_no_images(policy, processing_class, needs)
        if needs.has_images and self._why_no_images:
            raise ResidentFails(self._why_no_images)
        row, share = planning.longest_row(policy, config, needs), planning.window_share(policy, config, needs)
        rows, kv_dtype = planning.step_rows(needs), planning.kv_dtype(config, dtype)
        self._cache_size = fit_cache(policy.spec, plan.kv_bytes, dtype, PAGE_SIZE, rows, row, share, kv_dtype)
        self.max_model_len = planning.fit_length(policy, config, needs, self._cache_size.longest_row)
        self._rotary = FixedRotary(
            policy.base, stream.config, self.max_model_len, needs.long_factors, config.max_model_len
        )
        stream.merges_into = stream.rounds_to = dtype
        stream.keeps_small_steps = needs.has_no_autocast
        stream.keeps_frozen = bool(plan.kept_frozen)
        self.moves_policy = plan.placement.moves_frozen
        self._offload, self._not_read = HostOffload(), partial(_not_read, policy, dtype, policy.module.parameters)
        self._built: _Built | None = None

    @property
    def sleeps(self) -> bool:
        return self.plan.placement.sleeps

    def need_of_engine(self, sampling: Sampling, requests: Sequence[EncodedRow]) -> str | None:
        """Returns what in a call only vLLM's engine can serve."""
        if sampling.extra:
            return f"`extra` ({', '.join(sampling.extra)})"
        if self._why_no_images and any(request.images for request in requests):
            return "An image for this model"
        return None

    def check(self, sampling: Sampling, requests: Sequence[EncodedRow]) -> None:
        self._rotary.warn_if_too_long(len(one.tokens) + one.max_tokens for one in requests)

    def describe(self) -> str:
        has_fp8_weights = self._config.quantization or self._policy.has_fp8_base
        parts = {"weights": has_fp8_weights, "KV cache": self._config.kv_cache_dtype == "fp8"}
        in_fp8 = " and ".join(filter(parts.get, parts))
        return f"Sampling with the resident decoder{in_fp8 and f', with its {in_fp8} in FP8'}."

    def why_not_served(self) -> str | None:
        return why_not_stock(self._policy, self._weights)

    def compare(self, check: LogprobCheck) -> None:
        try:
            draws = trial_draws(self._load(keeps_cache=False), check, self.max_model_len)
        except Exception as error:  # a missing C compiler, say, or a GPU that cannot run a kernel
            raise ResidentFails(f"it failed ({type(error).__name__}: {error})") from error
        finally:
            self.version = None  # the caller may change the weights before its first call
            self.sleep()  # the policy may need the room
        if not self._rotary.is_approximate and (reason := check.why_they_differ(draws)):
            raise ResidentFails(reason)

    def load_weights(self, version: int) -> None:
        self.version = None
        self._load(keeps_cache=self.has_paused_rows and not self.sleeps)
        self.version = version

    def check_can_pause(self, sampling: Sampling, requests: Sequence[EncodedRow]) -> None:
        pass

    def decoder_key(self, sampling: Sampling, requests: Sequence[EncodedRow]) -> object:
        return "resident"

    def decoder_for(self, sampling: Sampling, requests: Sequence[EncodedRow]) -> Decoder:
        built = self._built
        watch = built.decoder.watch if built else None
        if not built or not built.is_loaded or (watch and watch.is_rearranged()):
            return self._load(keeps_cache=False)
        if watch and watch.has_changed():  # it keeps to the adapters that were on at the sync
            return self._load(keeps_cache=False, found=built.weights.found)
        return built.decoder

    def sleep(self) -> None:
        if self.sleeps:
            self.version = None
            self.give_up_memory()

    def give_up_memory(self) -> None:
        """Frees the cache and all that is derived from the weights. The graphs are kept if the plan is to sleep."""
        try:
            if self._built and self.plan.placement.sleeps:
                self._built.is_loaded = False
                self._built.block.sleep()
            else:
                self._drop()
        finally:
            self._offload.restore()

    def close(self) -> None:
        try:
            self._drop()
        finally:
            self._offload.restore()

    def _plan_memory(self) -> Plan:
        policy, needs = self._policy, planning.training_needs(self._policy, self._config)
        try:
            found = self._find()
        except RolloutError as error:
            raise ModelNotServed(str(error)) from error
        lean, merged = (self._layout.entries(found, needs.is_sharded, one) for one in (False, True))
        if needs.frozen_weights:
            needs = replace(needs, frozen_weights=partial(_not_read, policy, self.dtype, needs.frozen_weights))
        footprint = planning.Footprint(
            weights=derived_bytes(lean),
            faster_weights=derived_bytes(merged) if _pays_to_merge(merged, needs) else 0,
            logit_rows=most_queries(planning.step_rows(needs)),
            prefill_tokens=self._prefill_tokens,
            graph_tokens=self._graph_tokens,
            window_share=planning.window_share(policy, self._config, needs),
        )
        return planning.plan_memory(policy, self._config, needs, self.device, self.dtype, footprint)

    def _find(self) -> Found:
        return {weight.name: weight for weight in self._weights.find()}

    @torch.inference_mode(False)  # the first call may come in inference mode, and later ones outside it
    def _load(self, keeps_cache: bool, found: Found | None = None) -> ResidentDecoder:
        """Collective under sharding. It builds the decoder again if the weights are no longer where its graphs look."""
        policy, is_sharded = self._policy, self._policy.is_sharded
        planning.make_room(self.plan, self._not_read, self.device, self._offload)
        found = found or self._find()
        entries = self._layout.entries(found, is_sharded, self.plan.merges)
        if not self._built or self._built.weights.entries != entries:
            self._drop()
            self._built = self._build(entries, found)
        built = self._built
        keeps_cache, built.is_loaded = keeps_cache and built.is_loaded, False
        built.block.wake(self.plan.demand.budget)
        # Reading a sharded model is collective, so open requests go on with its copy.
        built.decoder.watch = None if is_sharded else WeightWatch(policy, built.weights)
        built.weights.found = found
        with on_device(self.device):
            built.weights.refresh(self._weights, resident_ops())
        if keeps_cache:
            self.cache_salt = new_cache_salt()
            built.decoder.forget_images()  # their features are cached by their pixels alone, with no salt
        else:
            built.decoder.reset()
        built.is_loaded = True
        return built.decoder

    def _build(self, entries: list[Entry], found: Found) -> "_Built":
        policy, processor, size = self._policy, self._processing_class, derived_bytes(entries)
        block = Block(size + self.plan.kv_bytes, self.device, self.plan.placement.sleeps)
        weights = Weights(entries, found, block.bytes[:size])
        model = Model(
            resident_ops(),
            self._weights.meta_model,
            self._rotary.config.get_text_config(),
            weights.by_name,
            Cache(policy.spec, self._cache_size, self.dtype, block.bytes[size:]),
            self.max_model_len,
            logits_dtype(self._config.engine_kwargs, self.dtype),
        )
        vision = None if self._why_no_images else Vision(policy, processor.image_processor, self.device, self.dtype)
        tokenizer = getattr(processor, "tokenizer", processor)
        speculation = self._config.speculation
        decoder = ResidentDecoder(model, tokenizer, vision, self._prefill_tokens, speculation, self._graph_tokens)
        rows = 1, self.plan.demand.training.rows or 1  # of the trial, and of a trainer's batch
        decoder.compile_ahead(Sampling(logit_bias=media_bans(policy.config)), sum(TRIAL_PROMPTS), rows)
        return _Built(block, weights, decoder)

    def _drop(self) -> None:
        built, self._built = self._built, None
        if built:
            built.block.free()  # a traceback may keep the rest alive


@dataclass
class _Built:
    block: Block
    weights: Weights
    decoder: ResidentDecoder
    is_loaded: bool = False


def _pays_to_merge(entries: list[Entry], needs: TrainingNeeds) -> bool:
    merged = [entry for entry in entries if entry.merged]
    is_long = needs.row_tokens > _FUSED_TOKENS and not any(entry.scales for entry in merged)
    return bool(merged) and ((needs.rows or 0) > _FUSED_ROWS or is_long)


def _why_no_images(policy: Policy, processing_class: Any, needs: TrainingNeeds) -> str | None:
    if not family_of(policy.config).takes_images or not hasattr(processing_class, "image_processor"):
        return "it takes images only for Qwen's models"
    return "it cannot run the image encoder of a sharded model" if needs.is_sharded else None


def _not_read(policy: Policy, dtype: torch.dtype, weights: Tensors) -> list[torch.Tensor]:
    """Returns those that may be moved: other models' weights, and the policy's that the decoder copies."""
    encoder = getattr(policy.base.base_model, "visual", None)
    read = {id(one) for one in policy.module.parameters() if one.dtype == dtype or not one.is_floating_point()}
    read |= {id(one) for one in (encoder.parameters() if encoder else ())}
    return [weight for weight in weights() if id(weight) not in read and not hasattr(weight, "quant_state")]
