"""Resetting a batch's environments side by side. TRL resets them one after another, and cannot await a reset."""

import inspect
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager
from contextvars import copy_context
from functools import partial
from typing import Any

from trainers.generation.tasks import all_of, as_tasks

Resets = list[tuple[Any, dict[str, Any]]]  # each environment with its arguments


def reset_beforehand(resets: Resets, workers: int, loop: Any) -> AbstractContextManager[None]:
    """Inside, each environment's next `reset` returns what this one did.

    Async resets always overlap, on the `loop` of the async tools if there is one. The others do only with `workers`.
    """
    awaited, threaded = _of_kind(resets, is_async=True), _of_kind(resets, is_async=False) if workers else []

    pool = ThreadPoolExecutor(workers or 1, "volley-reset")
    try:
        with as_tasks([partial(one.reset, **arguments) for one, arguments in awaited], loop) as of_tasks:
            of_threads = [pool.submit(copy_context().run, partial(one.reset, **given)) for one, given in threaded]
            observations = all_of(of_threads + of_tasks)
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
    return _answering(threaded + awaited, lambda at, _: observations[at])


def reset_in_turn(resets: Resets, loop: Any) -> AbstractContextManager[None]:
    """For arguments that may yet change. Inside, an async `reset` is waited for when it is called."""
    awaited = _of_kind(resets, is_async=True)

    def wait(at: int, arguments: dict[str, Any]) -> Any:
        with as_tasks([partial(awaited[at][0].reset, **arguments)], loop) as results:
            return results[0].result()

    return _answering(awaited, wait)


def _of_kind(resets: Resets, is_async: bool) -> Resets:
    """Only those whose `reset` can be stood in for."""
    resets = [reset for reset in resets if hasattr(reset[0], "__dict__") and "reset" not in vars(reset[0])]
    return [reset for reset in resets if inspect.iscoroutinefunction(reset[0].reset) == is_async]


@contextmanager
def _answering(resets: Resets, answer: Callable[[int, dict[str, Any]], Any]) -> Iterator[None]:
    """`answer` stands in for each environment's next `reset`. It takes the place in `resets`, and the arguments."""

    def once(at: int, /, **arguments: Any) -> Any:
        del resets[at][0].__dict__["reset"]
        return answer(at, arguments)

    try:
        for at, (environment, _) in enumerate(resets):
            environment.__dict__["reset"] = partial(once, at)
        yield
    finally:
        for environment, _ in resets:
            if getattr(vars(environment).get("reset"), "func", None) is once:
                del environment.__dict__["reset"]
