"""Running many coroutines side by side, for a thread that may have an event loop of its own, as in a notebook."""

import asyncio
import contextvars
import threading
from collections.abc import Awaitable, Callable, Iterator, Sequence
from concurrent.futures import FIRST_EXCEPTION, Future, wait
from contextlib import contextmanager
from typing import Any

_PATIENCE = 2.0  # seconds for cancelled tasks to end. One may be inside a call that never returns.


@contextmanager
def as_tasks(calls: Sequence[Callable[[], Awaitable[Any]]], loop: Any) -> Iterator[list[Future[Any]]]:
    """Gives the calls' results. They run on `loop`, or else on a new one, and see this thread's context variables.

    Those that are still running when the block ends are cancelled.
    """
    results: list[Future[Any]] = [Future() for _ in calls]
    stop, has_ended = Future[None](), threading.Event()

    async def settle(call: Callable[[], Awaitable[Any]], result: Future[Any]) -> None:
        try:
            result.set_result(await call())
        except BaseException as error:  # a `SystemExit` would end the loop, and leave this thread waiting
            result.set_exception(error)

    async def run() -> None:
        tasks = [asyncio.create_task(settle(*pair)) for pair in zip(calls, results, strict=True)]
        await asyncio.wrap_future(stop)
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        has_ended.set()

    if not calls:
        has_ended.set()
    elif loop:
        asyncio.run_coroutine_threadsafe(run(), loop)
    else:
        work = asyncio.run, run()
        threading.Thread(target=contextvars.copy_context().run, args=work, name="volley-tasks", daemon=True).start()
    try:
        yield results
    finally:
        stop.set_result(None)
        has_ended.wait(_PATIENCE)


def all_of(results: list[Future[Any]]) -> list[Any]:
    """Waits for them, and raises the first error as soon as there is one."""
    ended = wait(results, return_when=FIRST_EXCEPTION).done
    return [result.result() for result in results if result in ended]
