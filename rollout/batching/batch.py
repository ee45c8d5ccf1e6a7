"""The open batch: calls join it between steps, from any thread, and a thread that waits on it runs the steps.

A sync waits for the open calls, and the sampler stays awake until the last has ended. If one fails, the others go on.
In our own decoders, calls share a step only if they differ in no more than `max_tokens`, `stop` and `constraint`, and
otherwise take turns.
"""

import logging
import math
import signal
import threading
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from rollout.batching.groups import Decoder, Job
from rollout.errors import WeightsChanged

logger = logging.getLogger(__name__)


@dataclass(eq=False)
class Request:
    job: Job
    open_decoder: Callable[[], Decoder]
    decoder_key: object
    """Jobs with different keys take turns, as they may need different decoders."""
    on_end: Callable[["Request"], None]
    """Called once, after the job has left its decoder, by a thread that is not in the middle of a step."""
    error: BaseException | None = None
    decoder_name: str = ""
    has_ended: bool = False
    is_paused: bool = False
    """Once this is set, the job leaves before the next step, and keeps what its rows have drawn."""

    @property
    def is_over(self) -> bool:
        return bool(self.error) or self.is_paused or self.job.is_done

    def abort(self, error: BaseException) -> None:
        """It leaves before the next step."""
        self.error = self.error or error


class OpenBatch:
    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._driver: int | None = None  # the thread that is running steps
        self._requests: dict[Request, None] = {}  # those that are waiting or active
        self._waiting: deque[Request] = deque()
        self._active: list[Request] = []
        self._decoder: Decoder | None = None
        self._most_active = math.inf
        self._ending: set[Request] = set()  # those whose `on_end` has yet to return
        self._callbacks: deque[Callable[[], None]] = deque()
        self._has_thread = False
        self.passes = 0
        """The forward passes so far: a clock that reads the same in every run."""

    @property
    def is_idle(self) -> bool:
        return not self._requests

    def add(self, request: Request) -> None:
        with _ctrl_c_deferred(), self._changed:
            if self.is_idle:
                self._most_active = math.inf
            self._requests[request] = None
            self._waiting.append(request)

    def abort_all(self, error: BaseException) -> None:
        with _ctrl_c_deferred(), self._changed:
            for request in self._requests:
                request.abort(error)

    def drain(self) -> None:
        self.run_until(lambda: self.is_idle)

    def settle(self) -> None:
        """Drain, and wait for every `on_end` too. The caller must hold no lock that one of them takes."""
        self.run_until(self._is_settled)

    def run_until(self, is_met: Callable[[], bool]) -> None:
        """Run steps, unless another thread does, in which case wait."""
        if self._driver == threading.get_ident():  # a finalizer, say, that the collector ran inside a step
            return
        while not is_met():
            with _ctrl_c_deferred() as presses:
                ended: list[Request] = []
                try:
                    if self._take_over(is_met):
                        self._step_until_news(is_met, ended, presses)
                finally:
                    self._hand_over(ended)

    def run_in_background(self, run: Callable[[Callable[[], None]], None]) -> None:
        """See to it that a thread runs steps until the batch is idle. `run` sets that thread up around its work."""

        def work() -> None:
            while True:
                try:
                    self.run_until(lambda: bool(self._callbacks) or self._is_settled())
                    while self._callbacks:
                        self._callbacks.popleft()()
                except BaseException as error:  # nobody is there to catch it
                    if self.is_idle:  # so no call will be given it
                        logger.exception("The thread that decodes in the background met an error.")
                    self.abort_all(error)
                with self._changed:
                    if self._is_settled() and not self._callbacks:
                        self._has_thread = False
                        return

        with _ctrl_c_deferred(), self._changed:
            if not self._has_thread:
                threading.Thread(target=run, args=(work,), name="volley-decode").start()
                self._has_thread = True

    def call_in_background(self, callback: Callable[[], None]) -> None:
        """From an `on_end`, for a user's callbacks: the thread that runs `on_end` may hold locks that they need."""
        self._callbacks.append(callback)

    def _is_settled(self) -> bool:
        return self.is_idle and not self._ending

    def _take_over(self, is_met: Callable[[], bool]) -> bool:
        """Returns whether this thread is to run steps. It waits only a moment, so that Ctrl-C is not kept waiting."""

        def is_free() -> bool:
            return self._driver is None and not self.is_idle

        with self._changed:
            self._changed.wait_for(lambda: is_met() or is_free(), timeout=0.2)
            if takes := is_free() and not is_met():
                self._driver = threading.get_ident()
            return takes

    def _hand_over(self, ended: list[Request]) -> None:
        with self._changed:
            if self._driver != threading.get_ident():
                return
            self._driver = None
            for request in ended:
                self._ending.add(request)
                del self._requests[request]
            self._changed.notify_all()
        interruption = None
        for request in ended:
            try:
                request.on_end(request)
            except BaseException as error:
                request.abort(error)
                interruption = interruption if isinstance(error, Exception) else error
            request.has_ended = True
        if ended:
            with self._changed:
                self._ending.difference_update(ended)
                self._changed.notify_all()
        if interruption:
            raise interruption

    def _step_until_news(self, is_met: Callable[[], bool], ended: list[Request], presses: list[int]) -> None:
        try:
            has_news = False
            while not (has_news or ended or presses or self.is_idle or is_met()):
                self._admit(ended)
                if self._decoder and not any(one.is_over for one in self._active):
                    self.passes += self._decoder.steps_per_burst
                    has_news = self._decoder.step()
                self._retire(ended)
        except BaseException as error:
            self._start_over(error)
            if not isinstance(error, Exception):
                raise

    def _admit(self, ended: list[Request]) -> None:
        with self._changed:
            for request in [one for one in self._waiting if one.error or one.is_paused]:
                self._waiting.remove(request)
                ended.append(request)
        while self._waiting and len(self._active) < self._most_active:
            if self._active and self._waiting[0].decoder_key != self._active[0].decoder_key:
                return
            with self._changed:
                self._active.append(request := self._waiting.popleft())
            self._decoder = self._decoder or request.open_decoder()
            request.decoder_name = self._decoder.name
            self._decoder.add(request.job)

    def _retire(self, ended: list[Request]) -> None:
        for request in [one for one in self._active if one.is_over]:
            if self._decoder and not request.job.is_done:
                (self._decoder.abort if request.error else self._decoder.pause)(request.job)
            self._active.remove(request)
            ended.append(request)
        if not self._active:
            self._decoder = None

    def _start_over(self, error: BaseException) -> None:
        """A failed step cannot say whose fault it was. Half as many jobs try again, until one fails alone.

        A row's draws follow from its seed, so starting again changes nothing for the others.
        """
        active, decoder, self._active, self._decoder = self._active, self._decoder, [], None
        if isinstance(error, WeightsChanged):
            logger.info("The weights have changed, so the unfinished rows of %d calls start again.", len(active))
        elif isinstance(error, Exception) and len(active) == 1:
            active[0].abort(error)
            self._most_active = math.inf
        elif isinstance(error, Exception):
            self._most_active = max(1, len(active) // 2)
            logger.warning(
                "A step failed with %d calls open, so they start again, at most %d at a time. %s: %s",
                len(active), self._most_active, type(error).__name__, str(error),
            )  # fmt: skip
        with self._changed:
            self._waiting.extendleft(reversed(active))
        try:
            if decoder:
                decoder.reset()
        except Exception as failure:
            # What broke the step has most likely broken this too, so it is the cause that callers need.
            error.add_note(f"The decoder could not be reset afterwards. {type(failure).__name__}: {failure}")
            self.abort_all(error if isinstance(error, Exception) else failure)


@contextmanager
def _ctrl_c_deferred() -> Iterator[list[int]]:
    """Amid the batch's bookkeeping it could leave a lock held, or a job in no list. A second press is not deferred."""
    presses: list[int] = []
    handler = signal.getsignal(signal.SIGINT) if threading.current_thread() is threading.main_thread() else None
    if not callable(handler):
        yield presses
        return

    def note(number: int, _: object) -> None:
        presses.append(number)
        signal.signal(signal.SIGINT, handler)

    signal.signal(signal.SIGINT, note)
    try:
        yield presses
    finally:
        signal.signal(signal.SIGINT, handler)
        if presses:
            signal.raise_signal(signal.SIGINT)
