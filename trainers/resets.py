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

    Async resets always overlap, on the `loop` of the async tools if there is one. The others do only with `workers`.
    """
    resets = [reset for reset in resets if hasattr(reset[0], "__dict__") and "reset" not in vars(reset[0])]
    awaited = [reset for reset in resets if inspect.iscoroutinefunction(reset[0].reset)]
    threaded = [reset for reset in resets if workers and not inspect.iscoroutinefunction(reset[0].reset)]

    async def together() -> list[Any]:
        return await asyncio.gather(*(environment.reset(**arguments) for environment, arguments in awaited))

    with ThreadPoolExecutor(1) as own_loop, ThreadPoolExecutor(workers or 1) as pool:
        if awaited:
            all_awaited = (
                asyncio.run_coroutine_threadsafe(together(), loop) if loop else own_loop.submit(asyncio.run, together())
            )
        observations = list(pool.map(lambda reset: reset[0].reset(**reset[1]), threaded))
        observations += all_awaited.result() if awaited else []
    try:
        for (environment, _), observation in zip(threaded + awaited, observations, strict=True):
            vars(environment)["reset"] = partial(_once, environment, observation)
        yield
    finally:
        for environment, _ in threaded + awaited:
            if getattr(vars(environment).get("reset"), "func", None) is _once:
                del vars(environment)["reset"]


def _once(environment: Any, observation: Any, /, **_: Any) -> Any:
    del vars(environment)["reset"]
    return observation
