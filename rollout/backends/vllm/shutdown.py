"""Takes a vLLM engine apart, so that another can start in the same process. It also uses vLLM's private names."""

import ctypes
import gc
import sys
import traceback
from contextlib import suppress
from typing import Any

from vllm.distributed.parallel_state import destroy_distributed_environment, destroy_model_parallel
from vllm.envs import disable_envs_cache
from vllm.model_executor.model_loader import reload
from vllm.platforms import current_platform

_allocators: list[Any] = []


def half_built_executor(error: BaseException) -> Any:
    """Finds the executor of a failed start. Such a start returns no `LLM`, so the executor is only in the traceback."""
    owners = (frame.f_locals.get("self") for frame, _ in traceback.walk_tb(error.__traceback__))
    executors = (getattr(owner, "model_executor", owner) for owner in owners)
    return next((executor for executor in executors if hasattr(executor, "driver_worker")), None)


def _pools() -> Any:
    """Returns vLLM's sleep-mode allocator, if this process has used it."""
    cumem = sys.modules.get("vllm.device_allocator.cumem")
    return cumem and cumem.CuMemAllocator.instance


def abandon_pools() -> None:
    """Leaks the allocator's pools on purpose. vLLM would release a sleeping block again, which can crash the driver.

    Torch frees a pool's blocks only with the pool, and a reference that Python does not own outlasts its exit.
    """
    if pools := _pools():
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(list(pools.allocator_and_pools.values())))
        pools.pointer_to_data.clear()  # or the next engine's sleep would release them


def shut_down(llm: Any | None, half_built: Any | None, destroy_process_group: bool) -> None:
    """Does what vLLM's own shutdown does, except its last step, which always destroys the default process group."""
    pools = _pools()
    if pools:  # a tensor that outlives its pool is still freed through the pool's allocator, which torch does not hold
        _allocators.extend(
            allocator
            for entry in pools.allocator_and_pools.values()
            for _, allocator in (entry if isinstance(entry, list) else [entry])
        )
    if llm is not None:
        llm.llm_engine.engine_core.engine_core.model_executor.shutdown()
    elif half_built is not None:
        with suppress(AttributeError):  # it may lack the parts that it would release
            half_built.shutdown()
    reload.layerwise.LAYERWISE_INFO.clear()  # it holds every layer that was ever reloaded
    if pools:
        pools.release_pools()  # a start that failed leaves one, and the next engine would abort on it
    destroy_model_parallel()
    if destroy_process_group:
        destroy_distributed_environment()
    type(current_platform)._global_graph_pool = None  # the pool dies with its graphs, and 0.26 would use it again
    disable_envs_cache()
    gc.unfreeze()


class _NextEnginesBlocks(dict[int, Any]):
    """A new engine's table of blocks. vLLM calls `pop` when a block is freed, which may be one of an earlier engine."""

    def __init__(self, earlier: dict[int, Any]) -> None:
        self._earlier = earlier

    def pop(self, address: int) -> Any:  # type: ignore[override]
        return super().pop(address) if address in self else self._earlier.pop(address)


def set_leftovers_aside() -> None:
    """Hides an earlier engine's live tensors from vLLM, or it would refuse to start one that can sleep."""
    if (pools := _pools()) and pools.pointer_to_data:
        pools.pointer_to_data = _NextEnginesBlocks(pools.pointer_to_data)
