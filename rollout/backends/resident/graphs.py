"""Running a function through a CUDA graph that is captured when it is first needed."""

import gc
from collections.abc import Callable, Hashable
from functools import cache

import torch

from rollout.memory.block import capturing


class Graphs:
    """Captures and replays CUDA graphs by key. On a CPU, it simply calls the functions."""

    def __init__(self, device: torch.device) -> None:
        self._graphs: dict[Hashable, torch.cuda.CUDAGraph] = {}
        self._stream = _capture_stream(device) if device.type == "cuda" else None
        self._pool = torch.cuda.graph_pool_handle() if self._stream else None

    def run(self, key: Hashable, function: Callable[[], None], times: int) -> None:
        """Runs `function` so many times.

        Functions that launch different work need different keys, and may keep state only in tensors made before the
        capture.
        """
        if self._stream and key not in self._graphs:
            with capturing:  # also because the decoders of a process share the stream
                self._graphs[key] = self._run_and_capture(function, self._stream)
            times -= 1
        step = self._graphs[key].replay if self._stream else function
        for _ in range(times):
            step()

    def _run_and_capture(self, function: Callable[[], None], stream: torch.cuda.Stream) -> torch.cuda.CUDAGraph:
        # `torch.cuda.graph` would also empty the allocator's cache, which the trainer would pay for.
        graph = torch.cuda.CUDAGraph()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            function()  # a real run, which also compiles the kernels
            graph.capture_begin(self._pool, capture_error_mode="thread_local")  # a data loader may pin memory meanwhile
            collects = gc.isenabled()
            gc.disable()  # freeing a dropped sampler's graphs or memory would end the capture
            try:
                function()
            finally:
                graph.capture_end()
                if collects:
                    gc.enable()
        torch.cuda.current_stream().wait_stream(stream)
        return graph


@cache
def _capture_stream(device: torch.device) -> torch.cuda.Stream:
    """There is only one, as cuBLAS keeps a workspace for each stream that it has run on."""
    return torch.cuda.Stream(device)
