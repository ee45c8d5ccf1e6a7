"""Starting a run's process, and listening to it."""

import json
import os
import subprocess
import sys
import threading
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

from benchmarks.common.launching import ROOT, engine_environment, launch_environment, reserved_port
from benchmarks.job.jobs import Run
from benchmarks.job.worker import MARK

_CACHES = ("TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "VLLM_CACHE_ROOT", "CUDA_CACHE_PATH")


class Process:
    """It starts at once. `record` is given each figure, and all other output goes to stderr under the run's name."""

    def __init__(self, name: str, run: Run, record: Callable[..., None], python: str, python_path: str) -> None:
        self.name, self.run, self.record = name, run, record
        self.stage = "started"
        self._has_failed = False
        self._held = ExitStack()
        port = self._held.enter_context(reserved_port())  # TRL's engines would all take the same one
        self._popen = subprocess.Popen(
            [python, "-u", "-m", "benchmarks.job.worker", json.dumps(asdict(run))],
            cwd=run.folder if run.arm == "unsloth" else None,  # it writes there
            env=_environment(run, python_path) | {"MASTER_PORT": str(port)},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
        )
        self._listener = threading.Thread(target=self._listen, daemon=True)
        self._listener.start()

    @property
    def is_alive(self) -> bool:
        return self._popen.poll() is None

    def go_on(self, line: str = "") -> None:
        assert self._popen.stdin
        with suppress(BrokenPipeError):
            print(line, file=self._popen.stdin, flush=True)

    def end(self, reason: str | None = None) -> None:
        """Ends the process if it still runs. Unless it has finished or has said why not, `reason` is its failure."""
        self._popen.kill()
        code = self._popen.wait()
        self._held.close()
        self._listener.join(2)  # a compiler that it has started may keep the pipe open
        if self.stage != "finished" and not self._has_failed:
            self._take({"failed": reason or f"Its process ended with code {code}."})

    def _listen(self) -> None:
        assert self._popen.stdout
        for line in self._popen.stdout:
            text, _, figures = line.partition(MARK)
            if text.strip():
                print(f"[{self.name}] {text.rstrip()}", file=sys.stderr, flush=True)
            if figures:
                self._take(json.JSONDecoder().raw_decode(figures)[0])

    def _take(self, figures: dict[str, Any]) -> None:
        self._has_failed |= "failed" in figures
        self.record(**figures)
        self.stage = figures.get("stage", self.stage)


def _environment(run: Run, python_path: str) -> dict[str, str]:
    job = run.job
    kind = f"job-{run.arm.removesuffix('-best')}-{Path(job.model).name}-{job.rows}-{job.max_length}"
    environment = engine_environment(kind) | launch_environment()
    environment["PYTHONPATH"] = os.pathsep.join(
        map(os.path.abspath, [str(ROOT), *filter(None, python_path.split(os.pathsep))])
    )
    if job.cold:
        environment |= {name: f"{run.folder}/{name.lower()}" for name in _CACHES}
    return environment
