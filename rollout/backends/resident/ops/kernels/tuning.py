"""Choosing among ways to run a product by timing them, on a GPU that no table was made for.

The choice changes rounding. So it is made once for each kind of card, and kept in Triton's cache: a seed then still
repeats a run.
"""

import hashlib
import statistics
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

import torch
import triton
from triton.runtime.cache import get_cache_manager

from rollout.backends.resident.ops.kernels.ahead import is_rehearsing

Way = TypeVar("Way")
_FILE, _REPEATS = "volley-fastest.txt", 9
_chosen: dict[tuple[Any, ...], Any] = {}


def fastest(ways: Sequence[Way], run: Callable[[Way], object], problem: tuple[Any, ...], device: torch.device) -> Way:
    """`problem` is all that sets the time of `run`. The first call for it must not be inside a graph's capture."""
    if (key := (device, problem, *ways)) not in _chosen:
        name = repr((_card(device), triton.__version__, torch.__version__, problem, *ways))
        cache = get_cache_manager(hashlib.sha256(name.encode()).hexdigest())
        if not cache.get_file(_FILE) and is_rehearsing():  # all are compiled now, and timed at the first launch
            for way in ways:
                run(way)
            return ways[-1]
        if not cache.get_file(_FILE):
            seconds = {}
            for at, way in enumerate(ways):
                with suppress(triton.OutOfResources):  # such as this card's shared memory
                    seconds[at] = _seconds(partial(run, way), device)
            if not cache.get_file(_FILE):  # another rank may have been quicker
                cache.put(str(min(seconds, key=seconds.__getitem__)), _FILE, binary=False)
        with open(cache.get_file(_FILE)) as file:
            _chosen[key] = ways[int(file.read())]
    return _chosen[key]


def _card(device: torch.device) -> str:
    return torch.cuda.get_device_name(device)


def _seconds(run: Callable[[], object], device: torch.device) -> float:
    """As in a step, the weights are not in the L2 cache, and the host is not waited for. It syncs only its stream."""
    run()  # which compiles
    filler = torch.empty(2 * torch.cuda.get_device_properties(device).L2_cache_size, dtype=torch.uint8, device=device)
    events = [(torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)) for _ in range(_REPEATS)]
    torch.cuda._sleep(10_000_000)  # some milliseconds, in which the host queues all that follows
    for start, end in events:
        filler.zero_()
        start.record()
        run()
        end.record()
    events[-1][1].synchronize()
    return statistics.median(start.elapsed_time(end) for start, end in events) / 1000
