"""One engine, and the two decoders that take turns over its weights and KV cache."""

import logging
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import count
from typing import Any

from rollout.backends.base import trial_draws
from rollout.backends.resident.decoder import ResidentDecoder
from rollout.backends.resident.eligibility import why_not_resident
from rollout.backends.vllm.decoder import EngineDecoder
from rollout.backends.vllm.engine import Engine, check_engine_kwargs, check_no_live_engine
from rollout.backends.vllm.estimate import plan_memory
from rollout.backends.vllm.internals import misreads_images
from rollout.backends.vllm.lending import build_resident, cache_memory, resident_ops
from rollout.backends.vllm.loading import Weights, load_in_place, reload, reload_over_nans
from rollout.backends.vllm.model_config import vllm_config_for
from rollout.backends.vllm.options import default_options, engine_device, engine_dtype, fit_length
from rollout.backends.vllm.resources import pending_shutdown_bytes
from rollout.batching.groups import Decoder
from rollout.config import RolloutConfig, Sampling, needs_resident
from rollout.errors import ModelNotServed, RolloutError
from rollout.memory.offload import HostOffload, repack_small
from rollout.model.check import Draw, LogprobCheck
from rollout.model.families import family_of
from rollout.model.policy import Policy
from rollout.model.structure import FORWARD_HOOKS, fill_constants, find_hook, find_other_module, find_own_code
from rollout.model.weights import WeightStream
from rollout.prompts import EncodedRow

logger = logging.getLogger(__name__)
# Older salts sort first, so the resident decoder lets their rows in first. A paused row may outlive its engine.
_salts = (number.to_bytes(8) for number in count(1))
_CAUSAL_IMAGES = "On a CPU, vLLM cannot attend both ways within an image, as this model does."


class EngineBackend:
    _engine: Engine
    _decoder: EngineDecoder
    _resident: ResidentDecoder | None
    _cache_owner: Decoder | None
    version: int | None
    has_paused_rows, cache_salt = False, b""

    def __init__(self, policy: Policy, processing_class: Any, config: RolloutConfig) -> None:
        check_engine_kwargs(config.engine_kwargs)
        check_no_live_engine()
        self._policy, self._weights = policy, WeightStream(policy)
        fill_constants(self._weights.meta_model)
        if reason := self.why_not_served():
            raise ModelNotServed(reason)
        self._processing_class, has_images = processing_class, hasattr(processing_class, "image_processor")
        self.device = device = engine_device(policy)
        if device.type == "cpu" and not config.engine_kwargs.get("enforce_eager", True):
            raise ValueError("`enforce_eager` must stay on for a CPU, where a compiled graph would keep old weights.")
        self.dtype = dtype = engine_dtype(policy, device, config.engine_kwargs.get("dtype", "auto"))
        self.plan = plan_memory(policy, config, device, dtype, self._weights.numel, pending_shutdown_bytes())
        self.sleeps, self.moves_policy = self.plan.placement.sleeps, self.plan.placement.moves_frozen
        self.max_model_len = fit_length(policy, config, dtype, self.plan)
        self._asked_length = config.max_model_len or 0
        options = {
            **config.engine_kwargs,
            "tensor_parallel_size": config.tensor_parallel_size,
            "dtype": dtype,
            "seed": 0,
        }
        options |= {"max_model_len": self.max_model_len, "kv_cache_memory_bytes": self.plan.kv_bytes}

        self._speculation, self._expects_resident = config.speculation, config.decoder != "engine"
        self._needs_resident = needs_resident(config)
        if config.speculation is True and policy.spec.state_bytes:
            raise ValueError("`speculation=True` cannot be honoured: a recurrent state cannot take a wrong draft back.")
        self._description = f"Sampling with {'the resident' if self._expects_resident else 'the engine'} decoder."
        if self._expects_resident and (reason := why_not_resident(policy.config, device, dtype, options)):
            self._give_up_resident(reason, logging.INFO)
        defaults = default_options(device, self.max_model_len, self._expects_resident, has_images)
        self._vllm_config = vllm_config_for(
            self._weights.config, policy, defaults | options | {"enable_sleep_mode": self.sleeps},
            has_images, self.plan.demand.training.long_factors, config.max_model_len,
        )  # fmt: skip
        is_plain = config.tensor_parallel_size == 1 and not options.get("quantization")
        self._in_place = device.type == "cuda" and family_of(policy.config).syncs_in_place and is_plain
        self._weights.merges_into = dtype
        self._weights.rounds_to = dtype if self._in_place else None
        self._weights.keeps_frozen = bool(self.plan.kept_frozen)
        self._why_not_engine: str | None = None
        self._announced: set[str] = set()
        self._offload = HostOffload()
        self._start_engine()

    def check(self, sampling: Sampling, requests: Sequence[EncodedRow]) -> None:
        if need := self._need_of_engine(sampling, requests):
            if self._needs_resident:
                raise ValueError(f"{need} cannot be honoured with `{self._needs_resident}`.")
            if self._why_not_engine:
                raise ValueError(f"{need} needs vLLM's engine decoder, but {self._why_not_engine}.")
        if any(request.images for request in requests) and misreads_images(self._engine.llm):
            raise ValueError(_CAUSAL_IMAGES)
        if sampling.extra:
            self._decoder.check(sampling)
        if (switch := self._vllm_config.rotary_switch) and any(
            len(one.tokens) + one.max_tokens > switch for one in requests
        ):
            self._vllm_config.rotary_switch = None  # once is enough
            logger.warning("Past %d tokens this model needs other rotary factors. Set `max_model_len` higher.", switch)

    def why_not_served(self) -> str | None:
        policy, stock = self._policy, self._weights.meta_model
        change = find_hook(policy, FORWARD_HOOKS) or find_own_code(policy) or find_other_module(policy, stock)
        return change and f"vLLM and the resident decoder run the stock model, but {change}. Undo that to use them."

    def compare(self, check: LogprobCheck) -> None:
        if self.plan.demand.training.has_images and misreads_images(self._engine.llm):
            raise ModelNotServed(_CAUSAL_IMAGES)
        draws: dict[str, list[Draw]] = {}
        faults: dict[str, str | None] = {}
        try:
            self._prove_load()
            self._engine.wake("kv_cache")
            for name in ["resident"] * self._expects_resident + ["engine"]:
                try:
                    decoder = self._hand_cache_to(self._build_resident() if name == "resident" else self._decoder)
                    draws[name] = trial_draws(decoder, check, self.max_model_len)
                except Exception as error:  # a missing C compiler, say, or a GPU that cannot run a kernel
                    faults[name] = f"it failed ({type(error).__name__}: {error})"
            self._clear_caches()
            self.sleep()  # the policy may need the room
        except Exception as error:
            raise ModelNotServed(str(error) or repr(error)) from error
        finally:
            self.version = None  # the caller may change them before its first call
            self._offload.restore()
        if not self._vllm_config.is_approximate:
            faults |= {name: check.why_they_differ(own) for name, own in draws.items()}
        if reason := faults.get("resident"):
            self._resident = None
            self._give_up_resident(reason, logging.WARNING)
        self._why_not_engine = faults.get("engine")
        if self._why_not_engine and not self._resident:
            raise ModelNotServed(f"vLLM does not run this model as Transformers does: {self._why_not_engine}.")

    def describe(self) -> str:
        return self._description

    def load_weights(self, version: int) -> None:
        self._load(load_in_place if self._in_place else reload, keeps_cache=self.has_paused_rows and not self.sleeps)
        self.version = version

    def check_can_pause(self, sampling: Sampling, requests: Sequence[EncodedRow]) -> None:
        is_constrained = any(request.constraint for request in requests)
        if self.decoder_key(sampling, requests) != "resident" and (is_constrained or sampling.extra):
            raise ValueError(
                f"`max_staleness` cannot be honoured with {'a constraint' if is_constrained else '`extra`'} on vLLM's "
                "engine decoder, which cannot go on with such a row after a pause."
            )

    def decoder_key(self, sampling: Sampling, requests: Sequence[EncodedRow]) -> object:
        if self._resident and not self._need_of_engine(sampling, requests):
            return "resident"
        return sampling.temperature == 0  # beside a greedy row, vLLM would not draw the others from their seeds alone

    def decoder_for(self, sampling: Sampling, requests: Sequence[EncodedRow]) -> Decoder:
        self._engine.wake("kv_cache")
        need = self._need_of_engine(sampling, requests)
        decoder = self._resident if self._resident and not need else self._decoder
        if self._expects_resident and decoder.name not in self._announced:
            self._announced.add(decoder.name)
            level = logging.WARNING if need and not sampling.extra else logging.INFO
            logger.log(level, "Sampling with the %s decoder%s.", decoder.name, f", as {need} needs it" * bool(need))
        return self._hand_cache_to(decoder)

    def sleep(self) -> None:
        if self.sleeps:
            self.version = None
            try:
                self._clear_caches()
                self._engine.sleep()
            finally:
                self._offload.restore()

    def close(self) -> None:
        self._resident = self._cache_owner = None
        try:
            self._make_room()  # the engine wakes in order to close
            self._engine.close()
        finally:
            self._offload.restore()

    def _make_room(self) -> None:
        needs = self.plan.demand.training
        with suppress(ReferenceError):  # the sampler has outlived its trainer
            if self.plan.moves_optimizer and needs.optimizer_state:
                self._offload.park(needs.optimizer_state())
            if self.moves_policy and needs.frozen_weights:
                self._offload.park(needs.frozen_weights())
                repack_small(self._policy.module.parameters(), self.device)

    def _start_engine(self) -> None:
        self._resident = self._cache_owner = None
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
            self.cache_salt = next(_salts)
            self._forget_images()
        else:
            self._clear_caches()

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

    def _build_resident(self) -> ResidentDecoder:
        parts = self._engine.llm, self._vllm_config, self._weights.meta_model, self._processing_class
        needs = self.plan.demand.training
        needs = replace(needs, row_tokens=needs.row_tokens or self._asked_length)
        self._resident = build_resident(resident_ops(), *parts, needs, self._speculation)
        return self._resident

    def _need_of_engine(self, sampling: Sampling, requests: Sequence[EncodedRow]) -> str | None:
        """What in a call the resident decoder cannot serve."""
        if sampling.extra:
            return f"`extra` ({', '.join(sampling.extra)})"
        if self._resident and not self._resident.vision and any(request.images for request in requests):
            return "an image for this model"
        longest = max((len(request.tokens) + request.max_tokens for request in requests), default=0)
        if self._resident and longest > (room := self._resident.longest_row):
            return f"a row of over {room} tokens, in a KV cache of this size,"
        return None

    def _give_up_resident(self, reason: str, level: int) -> None:
        if self._needs_resident:
            error = ValueError if level == logging.INFO else RolloutError
            raise error(f"`{self._needs_resident}` cannot be honoured: {reason}.")
        self._expects_resident = False
        self._description = f"Sampling with vLLM's engine decoder, not the resident one: {reason}."
        logger.log(level, "%s", self._description)

    def _hand_cache_to(self, decoder: Decoder) -> Decoder:
        # Each decoder overwrites memory that the other's prefix cache still indexes.
        if self._cache_owner not in (None, decoder):
            self._clear_caches()
            for flat in cache_memory(self._engine.llm) if decoder is self._decoder else ():
                flat.zero_()  # read as keys, a recurrent state can be NaN, which vLLM's masks would not stop
        self._cache_owner = decoder
        return decoder

    def _forget_images(self) -> None:
        """Their features are cached by their pixels alone, with no salt."""
        if self._resident and self._resident.vision:
            self._resident.vision.forget()
        self._engine.llm.llm_engine.reset_encoder_cache()

    def _clear_caches(self) -> None:
        if self._resident:
            self._resident.reset()
        self._engine.reset_caches()
