"""What this process is doing, for the watchdog's thread to read. Writing it costs next to nothing."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any


class Activity:
    phase: str | None = None  # None outside the sampler, where a rank may take as long as it likes
    collective: bool = False  # whether the phase can wait for other ranks
    timeout: float = 0.0
    ticks: int = 0
    error: str | None = None  # what ended training, which is the cause if the process then exits
    report: Callable[[], None] | None = None

    def tick(self) -> None:
        self.ticks += 1

    @contextmanager
    def during(self, phase: str, collective: bool, timeout: float) -> Iterator[None]:
        outer = self.phase, self.collective, self.timeout
        self.phase, self.collective, self.timeout = phase, collective, timeout
        self.tick()
        try:
            yield
        finally:
            self.phase, self.collective, self.timeout = outer
            self.tick()
            # The caller's code may hold the GIL from here on, and other ranks must not think it still in the phase.
            if self.report:
                self.report()

    def state(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ("phase", "collective", "timeout", "ticks")}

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
