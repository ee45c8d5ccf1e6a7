"""One engine, and the two decoders that take turns over its weights and KV cache."""

import logging
from typing import Any

import torch

from rollout.config import RolloutConfig, Sampling
from rollout.engine import internals
from rollout.engine.decoder import EngineDecoder
from rollout.engine.engine import Engine, check_engine_kwargs
from rollout.engine.loading import load_weights
from rollout.errors import NonFiniteLogprob, RolloutError
from rollout.groups import Decoder
from rollout.memory import default_kv_bytes, kv_bytes_per_token
from rollout.policy import Policy
from rollout.resident.decoder import ResidentDecoder
from rollout.resident.qualify import FAMILIES, build_on_gpu, compare_logprobs, why_not_resident
from rollout.weights import WeightStream

logger = logging.getLogger(__name__)


class EngineBackend:
    def __init__(self, policy: Policy, processing_class: Any, config: RolloutConfig) -> None:
        check_engine_kwargs(config.engine_kwargs)
        self._policy, self._weights = policy, WeightStream(policy)
        self._tokenizer = getattr(processing_class, "tokenizer", processing_class)
        self._wanted = config.decoder
        device = _engine_device(policy)
        dtype = _engine_dtype(policy, device, config.engine_kwargs.get("dtype", "auto"))
        kv_bytes = config.engine_kwargs.get("kv_cache_memory_bytes") or default_kv_bytes(
            device, self._weights.numel * dtype.itemsize, config.engine_kwargs.get("gpu_memory_utilization")
        )
        self.max_model_len = _fit_length(policy, config, kv_bytes // kv_bytes_per_token(policy.config, dtype))

        self._expects_resident = config.decoder != "engine"
        reason = why_not_resident(policy.config, device, dtype, self.max_model_len, config.engine_kwargs)
        if self._expects_resident and reason:
            self._give_up_resident(reason, logging.INFO)
        options = self._speed_options(device) | dict(config.engine_kwargs)
        options.pop("gpu_memory_utilization", None)
        if device.type == "cpu" and options.pop("enable_sleep_mode", False):
            logger.warning("Sleep mode is set aside: on a CPU there is no device memory to free.")
        options |= {"dtype": dtype, "max_model_len": self.max_model_len, "kv_cache_memory_bytes": kv_bytes, "seed": 0}
        self._engine = Engine(self._weights.config, processing_class, device, options)
        self._in_place = (
            device.type == "cuda" and policy.config.model_type in FAMILIES and not options.get("quantization")
        )
        self._decoder = EngineDecoder(self._engine, policy.config.get_text_config().vocab_size)
        self._resident: ResidentDecoder | None = None
        self._cache_owner: Decoder | None = None
        self._announced: set[str] = set()
        self.has_weights = False
        self.rest()

    def check(self, sampling: Sampling) -> None:
        if sampling.extra:
            if self._wanted == "resident":
                raise ValueError(f'`extra` ({", ".join(sampling.extra)}) cannot be honoured with `decoder="resident"`.')
            self._decoder.check(sampling)

    def sync_weights(self) -> None:
        self.has_weights = False
        self._engine.wake("weights")
        load_weights(self._engine.llm, self._weights, self._in_place)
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

    def rest(self) -> None:
        if self._engine.can_sleep:
            self.has_weights = False
            self._clear_caches()
            self._engine.sleep()

    def close(self) -> None:
        self._resident = self._cache_owner = None
        self._engine.close()

    def _speed_options(self, device: torch.device) -> dict[str, Any]:
        if device.type == "cpu":  # a compiled graph would keep the packed weights of before a sync
            return {
                "enforce_eager": True,
                "max_num_seqs": 256,
                "max_num_batched_tokens": min(4096, 256 * self.max_model_len),
            }
        options: dict[str, Any] = {"max_num_seqs": 512, "max_num_batched_tokens": min(8192, 512 * self.max_model_len)}
        if self._expects_resident:  # the engine decoder will seldom run, so skip the half minute of compiling it
            graphs = {"cudagraph_mode": "FULL_DECODE_ONLY", "cudagraph_capture_sizes": [16, 64, 128, 256, 512]}
            options["compilation_config"] = {"mode": 0, **graphs}
        return options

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
        logger.log(level, "Sampling with vLLM's engine decoder, not the resident one: %s.", reason)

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


def _engine_device(policy: Policy) -> torch.device:
    kind = internals.device_type()
    if policy.device.type == kind:
        return policy.device
    if kind == "cuda":  # a policy that its trainer has not placed yet, or keeps on the host
        return torch.device("cuda", torch.cuda.current_device())
    raise ValueError(
        f"The policy is on {policy.device}, but the installed vLLM runs on {kind or 'no device that is present'}. "
        'Install the build for this machine, or use `decoder="transformers"`.'
    )


def _engine_dtype(policy: Policy, device: torch.device, asked: str | torch.dtype) -> torch.dtype:
    if asked != "auto":
        dtype = getattr(torch, asked, None) if isinstance(asked, str) else asked
        if not isinstance(dtype, torch.dtype):
            raise ValueError(f"`engine_kwargs` has an unknown dtype, {asked!r}.")
        return dtype
    if device.type == "cuda" and policy.dtype == torch.float32:  # master weights of mixed-precision training
        return torch.bfloat16 if torch.cuda.get_device_capability(device) >= (8, 0) else torch.float16
    return policy.dtype


def _fit_length(policy: Policy, config: RolloutConfig, kv_tokens: int) -> int:
    length = policy.context_length(config.max_model_len)
    room = kv_tokens // 128 * 128 - 128  # whole blocks of the largest size, less vLLM's null block
    if room < (config.max_model_len or 2):
        raise ValueError(
            f"The KV cache holds {max(room, 0)} tokens, too few for one row of max_model_len={length}. "
            "Lower `max_model_len`, or raise `kv_cache_memory_bytes` in `engine_kwargs`."
        )
    return min(length, room)
