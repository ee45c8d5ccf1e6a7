"""The resident decoder, with an engine that starts when a call first needs one. Only one holds memory at a time."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import replace
from importlib.util import find_spec
from typing import Any

import torch
import torch.distributed as dist

from rollout.backends.base import Backend, check_engine_can_pause, engine_key
from rollout.backends.resident.backend import ResidentBackend
from rollout.batching.groups import Decoder
from rollout.config import RolloutConfig, Sampling, needs_resident
from rollout.errors import INSTALL_VLLM, ModelNotServed
from rollout.memory.needs import TrainingNeeds
from rollout.memory.sizes import held_bytes
from rollout.model.check import LogprobCheck
from rollout.model.policy import Policy
from rollout.prompts import EncodedRow

logger = logging.getLogger(__name__)
_CURE = 'Set `decoder="engine"` to have it from the start.'


class ResidentFirst(ResidentBackend):
    def __init__(
        self,
        policy: Policy,
        processing_class: Any,
        config: RolloutConfig,
        device: torch.device,
        open_engine: Callable[[Policy, Any, RolloutConfig], Backend],
        drain: Callable[[], None],
    ) -> None:
        """`drain` lets the open requests end."""
        super().__init__(policy, processing_class, config, device)
        self._open_engine, self._drain = open_engine, drain
        self._engine: Backend | None = None
        self._is_engines_turn = False

    @property
    def sleeps(self) -> bool:
        return super().sleeps or self._is_engines_turn

    def check(self, sampling: Sampling, requests: Sequence[EncodedRow]) -> None:
        """It starts the engine if the call needs one, since only that can tell whether it will serve."""
        super().check(sampling, requests)
        if not (need := self.need_of_engine(sampling, requests)):
            return
        if setting := needs_resident(self._config):
            raise ValueError(f"{need} cannot be honoured with `{setting}`.")
        if not find_spec("vllm"):
            raise ValueError(f"{need} needs vLLM. {INSTALL_VLLM}")
        if dist.is_initialized() and dist.get_world_size() > 1:
            raise ValueError(f"{need} needs vLLM's engine, which all ranks must start together. {_CURE}")
        self._engine = engine = self._engine or self._start_engine(need)
        engine.check(sampling, requests)
        if max((len(one.tokens) + one.max_tokens for one in requests), default=0) > engine.max_model_len:
            raise ValueError(f"{need} needs vLLM's engine, whose rows end at {engine.max_model_len} tokens. {_CURE}")

    def load_weights(self, version: int) -> None:
        self._end_engines_turn()
        super().load_weights(version)

    def check_can_pause(self, sampling: Sampling, requests: Sequence[EncodedRow]) -> None:
        if self.need_of_engine(sampling, requests):
            check_engine_can_pause(sampling, requests)

    def decoder_key(self, sampling: Sampling, requests: Sequence[EncodedRow]) -> object:
        if self.need_of_engine(sampling, requests):
            return engine_key(sampling)
        return super().decoder_key(sampling, requests)

    def decoder_for(self, sampling: Sampling, requests: Sequence[EncodedRow]) -> Decoder:
        if not (engine := self._engine) or not self.need_of_engine(sampling, requests):
            self._end_engines_turn()
            return super().decoder_for(sampling, requests)
        self.give_up_memory()
        self._is_engines_turn = True
        if engine.version is None:
            engine.load_weights(self.version or 0)
        return engine.decoder_for(sampling, requests)

    def sleep(self) -> None:
        try:
            super().sleep()
        finally:
            self._end_engines_turn()

    def close(self) -> None:
        try:
            super().close()
        finally:
            if self._engine:
                self._engine.close()

    def _end_engines_turn(self) -> None:
        if self._engine and self._is_engines_turn:
            self._is_engines_turn, self._engine.version = False, None
            self._engine.sleep()

    def _start_engine(self, need: str) -> Backend:
        logger.warning("%s needs vLLM's engine, which now starts, and takes turns with the resident decoder.", need)
        self._drain()
        self.give_up_memory()
        options = {**self._config.engine_kwargs, "enable_sleep_mode": self.device.type == "cuda"}
        config = replace(self._config, decoder="engine", reserve=self._needs_from_now(), engine_kwargs=options)
        engine = None
        try:
            engine = self._open_engine(self._policy, self._processing_class, config)
            dtypes = [engine.dtype, self._policy.dtype, self._policy.autocast_dtype]
            engine.compare(LogprobCheck(self._policy, self._processing_class, dtypes, options))
        except BaseException as error:
            if engine:
                engine.close()
            if isinstance(error, ValueError | ModelNotServed):
                raise ValueError(f"{need} needs vLLM's engine, which cannot start now. {_CURE}\n{error}") from error
            raise
        return engine

    def _needs_from_now(self) -> TrainingNeeds:
        """The update keeps the memory that it was given. What training has taken since then is not counted twice."""
        demand, needs = self.plan.demand, self.plan.demand.training
        taken = min(max(0, held_bytes(self.device) - demand.held), max(0, needs.lasting + needs.optimizer))
        return replace(
            needs, lasting=needs.lasting - taken, preferred_activations=0, keeps_cache=False, frozen_weights=None
        )
