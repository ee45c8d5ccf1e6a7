"""A colocated vLLM engine as a backend, with its copy of the weights."""

import logging
from collections.abc import Callable, Sequence
from typing import Any

from rollout.backends import base, planning
from rollout.backends.vllm import options
from rollout.backends.vllm.decoder import EngineDecoder
from rollout.backends.vllm.engine import Engine, check_engine_kwargs, check_no_live_engine
from rollout.backends.vllm.internals import misreads_images
from rollout.backends.vllm.loading import Weights, load_in_place, reload, reload_over_nans
from rollout.backends.vllm.model_config import vllm_config_for
from rollout.backends.vllm.resources import pending_shutdown_bytes
from rollout.batching.groups import Decoder
from rollout.config import RolloutConfig, Sampling
from rollout.errors import ModelNotServed, RolloutError
from rollout.memory.offload import HostOffload
from rollout.model.check import LogprobCheck
from rollout.model.families import family_of
from rollout.model.policy import Policy
from rollout.model.rotary import FixedRotary
from rollout.prompts import EncodedRow

logger = logging.getLogger(__name__)
_CAUSAL_IMAGES = "On a CPU, vLLM cannot attend both ways within an image, as this model does."


class EngineBackend:
    _engine: Engine
    _decoder: EngineDecoder
    version: int | None
    has_paused_rows, cache_salt = False, b""

    def __init__(
        self, policy: Policy, processing_class: Any, config: RolloutConfig, why_not_resident: str | None, is_spare: bool
    ) -> None:
        """An engine that `is_spare` serves only the calls that the resident decoder cannot."""
        check_engine_kwargs(config.engine_kwargs)
        check_no_live_engine()
        self._policy, self._weights = policy, base.stock_weights(policy)
        self._processing_class, has_images = processing_class, hasattr(processing_class, "image_processor")
        self.device = device = options.engine_device(policy)
        if device.type == "cpu" and not config.engine_kwargs.get("enforce_eager", True):
            raise ValueError("`enforce_eager` must stay on for a CPU, where a compiled graph would keep old weights.")
        config, ranks = options.for_device(config, device), config.tensor_parallel_size
        self.dtype = dtype = options.engine_dtype(policy, device, config.engine_kwargs.get("dtype", "auto"))

        needs = planning.training_needs(policy, config)
        footprint = planning.Footprint(
            weights=self._weights.numel * dtype.itemsize // ranks,
            logit_rows=max(planning.step_rows(needs), 256),
            prefill_tokens=options.PREFILL_TOKENS,
            asleep=pending_shutdown_bytes(),
        )
        self.plan = plan = planning.plan_memory(policy, config, needs, device, dtype, footprint)
        self.sleeps, self.moves_policy = plan.placement.sleeps, plan.placement.moves_frozen
        needs, room = plan.demand.training, options.cache_room(policy, config, dtype, plan)
        self.max_model_len = length = planning.fit_length(policy, config, needs, room)

        self._description = "Sampling with the engine decoder."
        if why_not_resident:
            self._description = f"Sampling with vLLM's engine decoder, not the resident one: {why_not_resident}."
            logger.info("%s", self._description)
        chosen = options.default_options(device, length, is_spare, has_images) | dict(config.engine_kwargs)
        chosen |= {"tensor_parallel_size": ranks, "dtype": dtype, "seed": 0, "max_model_len": length}
        chosen |= {"kv_cache_memory_bytes": plan.kv_bytes, "enable_sleep_mode": self.sleeps}
        self._rotary = FixedRotary(policy.base, self._weights.config, length, needs.long_factors, config.max_model_len)
        self._vllm_config = vllm_config_for(self._rotary.config, policy, chosen, has_images)
        is_plain = ranks == 1 and not chosen.get("quantization")
        self._in_place = device.type == "cuda" and family_of(policy.config).syncs_in_place and is_plain
        self._weights.merges_into = dtype
        self._weights.rounds_to = dtype if self._in_place else None
        self._weights.keeps_small_steps = needs.has_no_autocast
        self._weights.keeps_frozen = bool(plan.kept_frozen)
        self._offload = HostOffload()
        self._start_engine()

    def check(self, sampling: Sampling, requests: Sequence[EncodedRow]) -> None:
        if any(request.images for request in requests) and misreads_images(self._engine.llm):
            raise ValueError(_CAUSAL_IMAGES)
        if sampling.extra:
            self._decoder.check(sampling)
        self._rotary.warn_if_too_long(len(one.tokens) + one.max_tokens for one in requests)

    def why_not_served(self) -> str | None:
        return base.why_not_stock(self._policy, self._weights)

    def compare(self, check: LogprobCheck) -> None:
        if self.plan.demand.training.has_images and misreads_images(self._engine.llm):
            raise ModelNotServed(_CAUSAL_IMAGES)
        draws, fault = [], None
        try:
            self._prove_load()
            self._engine.wake("kv_cache")
            try:
                draws = base.trial_draws(self._decoder, check, self.max_model_len)
            except Exception as error:
                fault = f"it failed ({type(error).__name__}: {error})"
            self._engine.reset_caches()
            self.sleep()  # the policy may need the room
        except Exception as error:
            raise ModelNotServed(str(error) or repr(error)) from error
        finally:
            self.version = None  # the caller may change them before its first call
            self._offload.restore()
        if fault := fault or (None if self._rotary.is_approximate else check.why_they_differ(draws)):
            raise ModelNotServed(f"vLLM does not run this model as Transformers does: {fault}.")

    def describe(self) -> str:
        return self._description

    def load_weights(self, version: int) -> None:
        self._load(load_in_place if self._in_place else reload, keeps_cache=self.has_paused_rows and not self.sleeps)
        self.version = version

    def check_can_pause(self, sampling: Sampling, requests: Sequence[EncodedRow]) -> None:
        base.check_engine_can_pause(sampling, requests)

    def decoder_key(self, sampling: Sampling, requests: Sequence[EncodedRow]) -> object:
        return base.engine_key(sampling)

    def decoder_for(self, sampling: Sampling, requests: Sequence[EncodedRow]) -> Decoder:
        self._engine.wake("kv_cache")
        return self._decoder

    def sleep(self) -> None:
        if self.sleeps:
            self.version = None
            try:
                self._engine.reset_caches()
                self._engine.sleep()
            finally:
                self._offload.restore()

    def close(self) -> None:
        try:
            self._make_room()  # the engine wakes in order to close
            self._engine.close()
        finally:
            self._offload.restore()

    def _make_room(self) -> None:
        planning.make_room(self.plan, self._policy.module.parameters, self.device, self._offload)

    def _start_engine(self) -> None:
        self.version = None
        try:
            self._make_room()
            self._engine = Engine(self._vllm_config, self._processing_class, self.device, self._weights.classes)
            self._is_broken = False
            self.sleep()
        finally:
            self._offload.restore()
        self._decoder = EngineDecoder(self._engine, self._policy.spec.vocab_size)

    def _load(self, load: Callable[[Any, Weights], Any], keeps_cache: bool = False) -> None:
        if self._is_broken:
            self.close()
            self._start_engine()
        self.version = None
        self._make_room()
        self._engine.wake("weights")
        try:
            load(self._engine.llm, self._vllm_config.tensors(self._weights))
        except KeyboardInterrupt:
            self._is_broken = not self._in_place  # a reload takes the layers apart
            raise
        if keeps_cache:
            self.cache_salt = base.new_cache_salt()
            self._engine.llm.llm_engine.reset_encoder_cache()  # features are cached by their pixels, with no salt
        else:
            self._engine.reset_caches()

    def _prove_load(self) -> None:
        if self._in_place:
            return self._load(load_in_place)
        try:
            self._load(reload_over_nans)
        except RolloutError as error:
            self._vllm_config.uses_checkpoint_names = not self._vllm_config.uses_checkpoint_names
            try:
                self._load(reload_over_nans)
            except Exception:
                raise error from error.__cause__
