"""The life of one vLLM engine in the trainer's process: start, sleep, wake, close."""

import atexit
import gc
import logging
import tempfile
import weakref
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

import torch
import torch.distributed as dist

from rollout.engine import internals
from rollout.engine.process import quiet_logs, starting_engine
from rollout.errors import RolloutError
from rollout.memory.sizes import gib

logger = logging.getLogger(__name__)

# What the sampler's results rest on. vLLM's defaults for several of these have changed between releases.
_FIXED = {
    "load_format": "dummy",  # weights come from the live policy alone
    "distributed_executor_backend": "external_launcher",  # in this process, so tensors pass without a copy
    "logprobs_mode": "processed_logprobs",  # after temperature and filters: what was really drawn from
    "generation_config": "vllm",  # no sampling defaults from the checkpoint
    "max_logprobs": -1,
    "structured_outputs_config": {"backend": "guidance"},  # llguidance, as in the other decoders
    "pipeline_parallel_size": 1,
    "data_parallel_size": 1,
}
_SET_ELSEWHERE = {
    "model": "`model`",
    "tokenizer": "`processing_class`",
    "seed": "`seed`",
    "tensor_parallel_size": "`tensor_parallel_size`",
    "max_model_len": "`max_model_len`",
}
_DEFAULTS = {
    "enable_prefix_caching": True,  # a group's rows share their prompt through it
    "enable_chunked_prefill": True,
    "disable_log_stats": True,
    "use_tqdm_on_load": False,
}
# Beside a cache size in bytes it sizes nothing, yet vLLM checks it against the free memory.
_UNUSED = {"gpu_memory_utilization": 0.001}

_live: "weakref.WeakSet[Engine]" = weakref.WeakSet()


def check_engine_kwargs(engine_kwargs: Mapping[str, Any]) -> None:
    for name, value in engine_kwargs.items():
        if name in _SET_ELSEWHERE:
            raise ValueError(
                f"`engine_kwargs` cannot hold {name!r}: it comes from the sampler's {_SET_ELSEWHERE[name]}."
            )
        if name in _FIXED and value != _FIXED[name]:
            raise ValueError(f"`engine_kwargs` cannot change {name!r}: the sampler needs it to be {_FIXED[name]!r}.")


def check_no_live_engine() -> None:
    if _live:
        gc.collect()  # a dropped sampler may only be waiting for the collector
    if _live:
        raise RolloutError("This process already has a live engine. Call `close()` on its sampler first.")


class Engine:
    def __init__(self, config: Any, processing_class: Any, device: torch.device, options: Mapping[str, Any]) -> None:
        self.device, self._kv_bytes = device, options["kv_cache_memory_bytes"]
        self._asleep: set[str] = set()
        folder = tempfile.TemporaryDirectory(prefix="volley-")
        config.save_pretrained(folder.name)
        processing_class.save_pretrained(folder.name)
        quiet_logs()
        # The finalizer owns the `LLM`, so that it runs in order, whether at `close`, collection or exit.
        self._held: list[Any] = []
        self.close = weakref.finalize(self, _release, self._held, self._asleep, folder, not dist.is_initialized())
        try:
            with starting_engine(device):
                internals.import_model_class(config.architectures[0])
                self._held.append(internals.LLM(folder.name, **{**_DEFAULTS, **options, **_FIXED, **_UNUSED}))
        except BaseException as error:
            self.close()
            if isinstance(error, Exception):
                raise RolloutError(
                    f"vLLM could not start for {config.architectures[0]}: {type(error).__name__}: {error}\n"
                    'Check `engine_kwargs`. If vLLM cannot run this model, use `decoder="transformers"`.'
                ) from error
            raise
        internals.keep_process_group(self.llm)
        gc.unfreeze()  # vLLM froze the whole heap, in which a dropped trainer could never be collected
        atexit.register(self.close)  # registered after vLLM's own exit handler, so it runs before it
        atexit.register(self._asleep.clear)  # no engine follows an exit, and there may be no room to wake this one
        _live.add(self)

    @property
    def llm(self) -> Any:
        return self._held[0]

    def sleep(self) -> None:
        """Drop the weights and the KV cache. Their addresses stay reserved, so captured graphs stay valid."""
        if len(self._asleep) < 2:
            self.wake("weights", "kv_cache")  # vLLM would unmap a sleeping part twice
            before = torch.cuda.mem_get_info(self.device)[0]
            with _heap_frozen():
                internals.sleep(self.llm)
            freed = torch.cuda.mem_get_info(self.device)[0] - before
            if freed < self._kv_bytes // 2:
                logger.warning("The engine's sleep freed only %s. Its KV cache is %s.", gib(freed), gib(self._kv_bytes))
            self._asleep.update(("weights", "kv_cache"))

    def wake(self, *tags: str) -> None:
        _wake(self.llm, self._asleep, set(tags))

    def reset_caches(self) -> None:
        """Forget everything that was computed with the weights so far."""
        if not self.llm.reset_prefix_cache():
            raise RolloutError("vLLM could not reset its prefix cache, because requests are still running in it.")
        self.llm.llm_engine.reset_encoder_cache()


@contextmanager
def _heap_frozen() -> Iterator[None]:
    """vLLM collects garbage whenever it sleeps or wakes, which over a trainer's whole heap takes half a second."""
    gc.freeze()
    try:
        yield
    finally:
        gc.unfreeze()


def _wake(llm: Any, asleep: set[str], tags: set[str]) -> None:
    if tags := tags & asleep:
        torch.cuda.empty_cache()  # vLLM maps its memory outside torch's allocator
        with _heap_frozen():
            internals.wake(llm, sorted(tags))
        asleep -= tags


def _release(
    held: list[Any], asleep: set[str], folder: tempfile.TemporaryDirectory[str], owns_process_group: bool
) -> None:
    _live.clear()
    # Freeing memory that is asleep unmaps it twice, and the error that this leaves fails the next engine's start.
    with suppress(RuntimeError):
        if held:
            _wake(held[0], asleep, set(asleep))
    internals.shut_down(held.pop() if held else None, owns_process_group)
    folder.cleanup()
    gc.collect()
    torch.cuda.empty_cache()
