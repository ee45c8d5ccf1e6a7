"""Resetting a batch's environments side by side. TRL resets them one after another."""

import asyncio
import inspect
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from typing import Any


@contextmanager
def reset_beforehand(resets: list[tuple[Any, dict[str, Any]]], workers: int, loop: Any) -> Iterator[None]:
    """Takes each environment with its arguments. Inside, its next `reset` returns what this one did.

    That holds unless a subclass has changed the arguments by then, in which case it is reset again.
    Async resets always overlap, on the `loop` of the async tools if there is one. The others do only with `workers`.
    """
    resets = [reset for reset in resets if hasattr(reset[0], "__dict__") and "reset" not in vars(reset[0])]
    awaited = [reset for reset in resets if inspect.iscoroutinefunction(reset[0].reset)]
    threaded = [reset for reset in resets if workers and not inspect.iscoroutinefunction(reset[0].reset)]

    async def together() -> list[Any]:
        return await asyncio.gather(*(environment.reset(**arguments) for environment, arguments in awaited))

    with ThreadPoolExecutor(1) as waiter, ThreadPoolExecutor(workers or 1) as pool:
        if awaited:
            all_awaited = waiter.submit(_wait_for, together(), loop)
        observations = list(pool.map(lambda reset: reset[0].reset(**reset[1]), threaded))
        observations += all_awaited.result() if awaited else []
    try:
        for (environment, arguments), observation in zip(threaded + awaited, observations, strict=True):
            vars(environment)["reset"] = partial(_once, environment, repr(arguments), observation, loop)
        yield
    finally:
        for environment, _ in threaded + awaited:
            if getattr(vars(environment).get("reset"), "func", None) is _once:
                del vars(environment)["reset"]


def _once(environment: Any, used: str, observation: Any, loop: Any, /, **arguments: Any) -> Any:
    del vars(environment)["reset"]
    if repr(arguments) == used:
        return observation
    observation = environment.reset(**arguments)
    if not inspect.iscoroutine(observation):
        return observation
    with ThreadPoolExecutor(1) as waiter:
        return waiter.submit(_wait_for, observation, loop).result()


def _wait_for(coroutine: Any, loop: Any) -> Any:
    """Not for the trainer's thread, where a notebook has a loop running."""
    return asyncio.run_coroutine_threadsafe(coroutine, loop).result() if loop else asyncio.run(coroutine)
