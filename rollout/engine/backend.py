"""One engine, and the two decoders that take turns over its weights and KV cache."""

import logging
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from rollout.config import RolloutConfig, Sampling
from rollout.engine import internals
from rollout.engine.agreement import check_agreement
from rollout.engine.decoder import EngineDecoder
from rollout.engine.engine import Engine, check_engine_kwargs, check_no_live_engine
from rollout.engine.loading import load_weights
from rollout.engine.options import default_options, engine_device, engine_dtype, fit_length
from rollout.engine.resources import pending_shutdown_bytes
from rollout.errors import NonFiniteLogprob, RolloutError
from rollout.groups import Decoder
from rollout.memory.estimate import plan_memory, step_rows
from rollout.memory.offload import HostOffload, repack_small
from rollout.policy import Policy
from rollout.prompts import Request
from rollout.resident.decoder import ResidentDecoder
from rollout.resident.eligibility import RESIDENT_FAMILIES, build_on_gpu, compare_logprobs, why_not_resident
from rollout.weights import WeightStream

logger = logging.getLogger(__name__)


class EngineBackend:
    def __init__(self, policy: Policy, processing_class: Any, config: RolloutConfig) -> None:
        check_engine_kwargs(config.engine_kwargs)
        check_no_live_engine()
        self._policy, self._weights = policy, WeightStream(policy)
        self._tokenizer = getattr(processing_class, "tokenizer", processing_class)
        self._device = device = engine_device(policy)
        if device.type == "cpu" and not config.engine_kwargs.get("enforce_eager", True):
            raise ValueError("`enforce_eager` must stay on for a CPU, where a compiled graph would keep old weights.")
        self.dtype = dtype = engine_dtype(policy, device, config.engine_kwargs.get("dtype", "auto"))
        self.plan = plan_memory(policy, config, device, dtype, self._weights.numel, pending_shutdown_bytes())
        self.sleeps, self.moves_policy = self.plan.placement.sleeps, self.plan.placement.moves_frozen
        self.max_model_len = fit_length(policy, config, dtype, self.plan)
        options = {
            **config.engine_kwargs,
            "tensor_parallel_size": config.tensor_parallel_size,
            "dtype": dtype,
            "seed": 0,
        }
        options |= {"max_model_len": self.max_model_len, "kv_cache_memory_bytes": self.plan.kv_bytes}

        self._wanted, self._expects_resident = config.decoder, config.decoder != "engine"
        self._description = f"Sampling with {'the resident' if self._expects_resident else 'the engine'} decoder."
        if self._expects_resident and (
            reason := why_not_resident(policy.config, device, dtype, self.max_model_len, options)
        ):
            self._give_up_resident(reason, logging.INFO)
        defaults = default_options(
            device, self.max_model_len, self._expects_resident, hasattr(processing_class, "image_processor")
        )
        is_plain = config.tensor_parallel_size == 1 and not options.get("quantization")
        self._in_place = device.type == "cuda" and policy.config.model_type in RESIDENT_FAMILIES and is_plain
        self._must_compare = is_plain and not (self._in_place or self.moves_policy)
        self._resident: ResidentDecoder | None = None
        self._cache_owner: Decoder | None = None
        self._announced: set[str] = set()
        self._offload = HostOffload()
        self.has_weights = False
        try:
            self._make_room()
            options = defaults | options | {"enable_sleep_mode": self.sleeps}
            self._engine = Engine(self._weights.config, processing_class, device, options)
            self.sleep()
        finally:
            self._offload.restore()
        self._decoder = EngineDecoder(self._engine, policy.config.get_text_config().vocab_size)

    def check(self, sampling: Sampling, requests: Sequence[Request]) -> None:
        if sampling.extra:
            if self._wanted == "resident":
                raise ValueError(f'`extra` ({", ".join(sampling.extra)}) cannot be honoured with `decoder="resident"`.')
            self._decoder.check(sampling)

    def describe(self) -> str:
        return self._description

    def load_weights(self) -> None:
        self.has_weights = False
        self._make_room()
        self._engine.wake("weights")
        load_weights(self._engine.llm, self._weights, self._in_place)
        if self._must_compare and self._policy.runs_freely_on(self._engine.device):
            self._engine.wake("kv_cache")
            check_agreement(self._policy, self._score, self._tokenizer, self.max_model_len)
        self._must_compare = False
        self._clear_caches()
        self.has_weights = True

    def decoder_for(self, sampling: Sampling) -> Decoder:
        self._engine.wake("kv_cache")
        if self._expects_resident and not self._resident and not sampling.extra:
            self._start_resident()
        decoder = self._resident if self._resident and not sampling.extra else self._decoder
        if self._expects_resident and decoder.name not in self._announced:
            self._announced.add(decoder.name)
            logger.info(
                "Sampling with the %s decoder%s.", decoder.name, " for calls with `extra`" * bool(sampling.extra)
            )
        return self._hand_cache_to(decoder)

    def sleep(self) -> None:
        if self.sleeps:
            self.has_weights = False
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
                repack_small(self._policy.module.parameters(), self._device)

    def _start_resident(self) -> None:
        """Build the resident decoder, and keep it only if it agrees with the engine on the synced weights."""
        llm = self._engine.llm
        try:
            resident = build_on_gpu(
                self._policy.config,
                dict(internals.model_of(llm).named_parameters()),
                internals.kv_caches(llm),
                internals.config_of(llm).model_config.head_dtype,
                self.max_model_len,
                self._tokenizer,
                step_rows(self.plan.demand.training),
            )
            reason = compare_logprobs(resident, self._score, self._policy.config.vocab_size, self.max_model_len)
        except NonFiniteLogprob:
            return  # the policy is at fault. The engine decoder will name the caller's row, and the check waits.
        except Exception as error:  # a missing C compiler, say, or a GPU that cannot run a kernel
            reason = f"it failed to start ({type(error).__name__}: {error})"
        finally:
            self._clear_caches()
        if reason:
            self._give_up_resident(reason, logging.WARNING)
        else:
            resident.clear_cache()
            self._resident = resident

    def _score(self, sequences: list[list[int]]) -> list[list[float]]:
        self._engine.reset_caches()
        return self._decoder.score(sequences)

    def _give_up_resident(self, reason: str, level: int) -> None:
        if self._wanted == "resident":
            error = ValueError if level == logging.INFO else RolloutError
            raise error(f'`decoder="resident"` cannot be honoured: {reason}.')
        self._expects_resident = False
        self._description = f"Sampling with vLLM's engine decoder, not the resident one: {reason}."
        logger.log(level, "%s", self._description)

    def _hand_cache_to(self, decoder: Decoder) -> Decoder:
        # Each decoder overwrites memory that the other's prefix cache still indexes.
        if self._cache_owner not in (None, decoder):
            self._clear_caches()
        self._cache_owner = decoder
        return decoder

    def _clear_caches(self) -> None:
        if self._resident:
            self._resident.clear_cache()
        self._engine.reset_caches()
        self._cache_owner = None
