"""What this process is doing, for the watchdog's thread to read. Writing it costs next to nothing."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any


class Activity:
    ticks: int = 0
    error: str | None = None  # what ended training, which is the cause if the process then exits
    report: Callable[[], None] | None = None

    def __init__(self) -> None:
        self._phases: dict[object, dict[str, Any]] = {}  # of every thread. The latest to begin counts.

    def tick(self) -> None:
        self.ticks += 1

    @contextmanager
    def during(self, phase: str, collective: bool, timeout: float) -> Iterator[None]:
        """Records that this thread is in `phase`. `collective` says whether the phase can wait for other ranks."""
        self._phases[key := object()] = {"phase": phase, "collective": collective, "timeout": timeout}
        self.tick()
        try:
            yield
        finally:
            del self._phases[key]
            self.tick()
            # The caller's code may hold the GIL from here on, and other ranks must not think it still in the phase.
            if self.report:
                self.report()

    def state(self) -> dict[str, Any]:
        """Returns the current phase and tick count. Outside the sampler there is no phase, and so no time limit."""
        phases = [{"phase": None, "collective": False, "timeout": 0.0}, *self._phases.copy().values()]
        return phases[-1] | {"ticks": self.ticks}

    @contextmanager
    def noting_errors(self) -> Iterator[None]:
        self.error = None
        try:
            yield
        except BaseException as error:
            self.error = describe(error)
            raise


def describe(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}"[:2000]


activity = Activity()
