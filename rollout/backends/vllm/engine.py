"""The life of one vLLM engine in the trainer's process: start, sleep, wake, close."""

import atexit
import gc
import hashlib
import logging
import shutil
import tempfile
import weakref
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

from rollout.backends.vllm import internals
from rollout.backends.vllm.model_config import VllmConfig
from rollout.backends.vllm.process import quiet_logs, starting_engine
from rollout.backends.vllm.resources import EngineResources, finish_pending_shutdowns
from rollout.errors import ModelNotServed, RolloutError
from rollout.memory.heap import collect_all
from rollout.memory.sizes import gib

logger = logging.getLogger(__name__)

# The sampler's results depend on these settings. vLLM's defaults for several have changed between releases.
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
# With `kv_cache_memory_bytes` set this has no effect on sizes, but vLLM still checks it against the free memory.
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
        collect_all()  # a dropped sampler may only be waiting for the collector
    if _live:
        raise RolloutError("This process already has a live engine. Call `close()` on its sampler first.")


class Engine:
    def __init__(
        self, vllm_config: VllmConfig, processing_class: Any, device: torch.device, classes: Iterable[type]
    ) -> None:
        """Starts vLLM. `classes` are those of the policy's modules, which the start must leave unchanged."""
        self.device = device
        self._kv_bytes = vllm_config.options["kv_cache_memory_bytes"]
        finish_pending_shutdowns()
        self._resources = resources = EngineResources(device)
        self.close = weakref.finalize(self, _close, resources)
        quiet_logs()
        architecture = vllm_config.config.architectures[0]
        try:
            folder = _save(vllm_config.config, processing_class)
            with starting_engine(device), internals.own_classes_for_engine(classes) as rewritten:
                internals.import_model_class(architecture)
                resources.start(folder, {**_DEFAULTS, **vllm_config.options, **_FIXED, **_UNUSED})
        except BaseException as error:
            self.close()
            if isinstance(error, Exception):
                cause = f"{type(error).__name__}: {error}"
                raise ModelNotServed(f"vLLM could not start for {architecture}: {cause}") from error
            raise
        for module in internals.model_of(self.llm).modules():
            if type(module) in rewritten:
                module.__class__ = rewritten[type(module)]
        internals.keep_process_group(self.llm)
        if vllm_config.has_states:
            internals.start_states_from_zero(self.llm)
        if device.type == "cpu":
            internals.stop_rewinding_generators(self.llm)
        gc.unfreeze()  # vLLM froze the whole heap, in which a dropped trainer could never be collected
        atexit.register(resources.shut_down)  # registered after vLLM's own exit handler, so it runs before it
        _live.add(self)

    @property
    def llm(self) -> Any:
        return self._resources.llm

    def sleep(self) -> None:
        """Drop the weights and the KV cache. Their addresses stay reserved, so captured graphs stay valid."""
        if (freed := self._resources.sleep()) < self._kv_bytes // 2:
            logger.warning("The engine's sleep freed only %s. Its KV cache is %s.", gib(freed), gib(self._kv_bytes))

    def wake(self, *tags: str) -> None:
        self._resources.wake(*tags)

    def reset_caches(self) -> None:
        """Forget everything that was computed with the weights so far."""
        if not self.llm.reset_prefix_cache():
            raise RolloutError("vLLM could not reset its prefix cache, because requests are still running in it.")
        self.llm.llm_engine.reset_encoder_cache()


def _save(config: Any, processing_class: Any) -> str:
    """Saves the config and tokenizer to a folder named by their hash, since that name keys vLLM's compile cache."""
    root = Path(internals.cache_root(), "volley")
    try:
        root.mkdir(parents=True, exist_ok=True)
        drafts = tempfile.TemporaryDirectory(dir=root)
    except OSError:  # an engine that compiles nothing needs no cache
        atexit.register(shutil.rmtree, root := Path(tempfile.mkdtemp(prefix="volley-")))
        drafts = tempfile.TemporaryDirectory(dir=root)
    with drafts as temporary:
        config.save_pretrained(draft := Path(temporary, "model"))
        processing_class.save_pretrained(draft)
        files = sorted(filter(Path.is_file, draft.rglob("*")))
        folder = root / hashlib.blake2b(b"".join(map(Path.read_bytes, files)), digest_size=16).hexdigest()
        with suppress(OSError):  # it is there already
            draft.rename(folder)
    return str(folder)


def _close(resources: EngineResources) -> None:
    _live.clear()
    resources.release()
