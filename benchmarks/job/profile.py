"""Where a step's time goes: the host's by call stack, and the GPU's by kernel."""

import sys
import threading
import time
import traceback
from collections import Counter, defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity, profile

Stack = tuple[str, ...]
_INTERVAL, _LEAST_SHARE, _KERNELS = 0.002, 0.003, 40


class HostProfile:
    """Samples the stack of the thread that makes it. Waiting for the GPU counts for the call that waits."""

    def __init__(self) -> None:
        self._seconds: defaultdict[Stack, float] = defaultdict(float)
        self._has_ended, self._switching = threading.Event(), sys.getswitchinterval()
        sys.setswitchinterval(_INTERVAL / 10)  # or Python's time would count for the next call that lets go of the GIL
        self._thread = threading.Thread(target=self._sample, args=[threading.get_ident()], daemon=True)
        self._thread.start()

    def end(self) -> str:
        self._has_ended.set()
        self._thread.join()
        sys.setswitchinterval(self._switching)
        return "\n".join(_tree(self._seconds, _LEAST_SHARE * sum(self._seconds.values())))

    def _sample(self, thread: int) -> None:
        last = time.perf_counter()
        while not self._has_ended.wait(_INTERVAL):
            codes = [frame.f_code for frame, _ in traceback.walk_stack(sys._current_frames()[thread])]
            stack, now = tuple(f"{code.co_filename}:{code.co_name}" for code in reversed(codes)), time.perf_counter()
            self._seconds[stack], last = self._seconds[stack] + now - last, now


def _tree(seconds: dict[Stack, float], least: float, depth: int = 0) -> Iterator[str]:
    """Yields the calls that take `least` or more. One that spends nearly all of that in a single callee is left out."""
    callees: defaultdict[str, dict[Stack, float]] = defaultdict(dict)
    for stack in filter(None, seconds):
        callees[stack[0]][stack[1:]] = seconds[stack]
    for name, own in callees.items():
        if (total := sum(own.values())) >= least:
            inner = Counter[Stack]()
            for stack in filter(None, own):
                inner[stack[:1]] += own[stack]  # type: ignore[assignment]
            is_shown = total - max(inner.values(), default=0) >= least
            if is_shown:
                yield f"{total * 1000:7.0f} ms {' ' * depth}{'/'.join(Path(name).parts[-2:])}"
            yield from _tree(own, least, depth + is_shown)


class GpuProfile:
    def __init__(self) -> None:
        self._profile = profile(activities=[ProfilerActivity.CUDA])
        self._profile.start()

    def end(self) -> str:
        self._profile.stop()
        raw: Any = self._profile.profiler  # torch's own table of so many events would take a minute
        events = [one for one in raw.kineto_results.events() if one.device_type() == DeviceType.CUDA]
        counts, nanoseconds = Counter(one.name() for one in events), Counter[str]()
        for one in events:
            nanoseconds[one.name()] += one.duration_ns()
        lines = [f"{nanoseconds.total() / 1e6:7.1f} ms in {len(events)} kernels and copies, from the rewards on"]
        lines += [f"{own / 1e6:7.1f} ms {counts[name]:6}x {name[:150]}" for name, own in nanoseconds.most_common()]
        return "\n".join(lines[: 1 + _KERNELS])
