"""The memory that an engine holds, and releasing it: temporarily in sleep, or for good at shutdown."""

import sys
import traceback
from contextlib import suppress
from typing import Any

import torch
import torch.distributed as dist

from rollout.backends.vllm import internals, shutdown
from rollout.memory.heap import collect_all, heap_frozen
from rollout.memory.sizes import free_bytes, write_off

_PARTS = ("weights", "kv_cache")
_pending_shutdown: list["EngineResources"] = []


class EngineResources:
    """What an `Engine` holds.

    It outlives the `Engine`, so that it is released in order at `close`, collection or exit.
    """

    def __init__(self, device: torch.device) -> None:
        self.llm: Any = None
        self._half_built: Any = None  # the executor of a start that failed
        self._device = device
        self._owns_process_group = not dist.is_initialized()
        self._asleep: set[str] = set()
        self._freed = 0
        self._is_shut_down = False

    def start(self, folder: str, options: dict[str, Any]) -> None:
        callers = sys.exception()
        try:
            self.llm = internals.start(folder, **options)
        except BaseException as error:
            self._half_built = shutdown.half_built_executor(error)
            _let_go_of_frames(error, callers)
            raise

    def sleep(self) -> int:
        """Puts the engine to sleep, and returns the bytes that this has freed."""
        if len(self._asleep) < len(_PARTS):
            self.wake(*_PARTS)  # vLLM would unmap a sleeping part twice
            before = free_bytes(self._device)
            with heap_frozen():
                internals.sleep(self.llm)
            self._freed = free_bytes(self._device) - before
            self._asleep.update(_PARTS)
        return self._freed

    def wake(self, *parts: str) -> None:
        if asleep := self._asleep.intersection(parts):
            torch.cuda.empty_cache()  # vLLM maps its memory outside torch's allocator
            with heap_frozen():
                internals.wake(self.llm, sorted(asleep))
            self._asleep -= asleep

    def release(self) -> None:
        """Shuts the engine down. vLLM cannot free memory that is asleep, so the engine wakes first.

        If there is no room to wake, it stays asleep, holding little, until another engine is about to start.
        """
        if self.can_wake():
            self.wake_and_shut_down()
        else:
            _pending_shutdown.append(self)

    def can_wake(self) -> bool:
        return not self._asleep or free_bytes(self._device) >= self._freed

    def wake_and_shut_down(self) -> None:
        with suppress(RuntimeError):
            self.wake(*_PARTS)
        self.shut_down()

    def shut_down(self) -> None:
        """Shuts the engine down once.

        It is called without waking first only at exit, or when there is no room to wake.
        """
        if not self._is_shut_down:
            self._is_shut_down = True
            if self._asleep:
                shutdown.abandon_pools()
                write_off(self._freed)
            self._asleep.clear()
            shutdown.shut_down(self.llm, self._half_built, self._owns_process_group)
            self.llm = self._half_built = None
            collect_all()
            torch.cuda.empty_cache()
            shutdown.set_leftovers_aside()


def pending_shutdown_bytes() -> int:
    """Returns the bytes of closed, sleeping engines that torch still counts as allocated."""
    return sum(resources._freed for resources in _pending_shutdown)


def finish_pending_shutdowns() -> None:
    """Shuts down the closed engines that are still asleep. Call it once there is room for a new engine."""
    while _pending_shutdown:
        resources = _pending_shutdown.pop()
        if resources.can_wake():  # a wake that failed halfway would keep what it had taken
            resources.wake_and_shut_down()
        else:
            resources.shut_down()


def _let_go_of_frames(error: BaseException | None, callers: BaseException | None) -> None:
    """Keep the traceback as text. Its frames hold the engine's tensors, for as long as a notebook keeps the error."""
    while error is not None and error is not callers:
        error.add_note("Raised at:\n" + "".join(traceback.format_tb(error.__traceback__)))
        error = error.with_traceback(None).__context__
