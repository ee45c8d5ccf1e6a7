"""A run's process. It prints its figures, and waits for a line of input before each stage that uses the GPU.

Nothing heavy is imported at the top, as Unsloth must come before Transformers, and each import is timed.
"""

import json
import os
import sys
import time
import traceback
from contextlib import suppress
from importlib import import_module
from typing import Any

from benchmarks.job.arms import PEERS
from benchmarks.job.jobs import Job, Run

MARK = "@figures "


def report(**figures: Any) -> None:
    """A list is added to the earlier ones of its name."""
    sys.stdout.write(f"{MARK}{json.dumps(figures)}\n")
    sys.stdout.flush()


def wait(stage: str) -> str:
    """Says that the run has reached this stage, and returns the line that lets it go on."""
    report(stage=stage)
    line = sys.stdin.readline()
    if not line:
        raise EOFError("The benchmark has ended.")
    return line.strip()


def import_trainer(run: Run) -> None:
    if "no-vllm" in run.variants:
        sys.modules["vllm"] = None  # type: ignore[assignment]  # as if it were not installed
    if run.arm == "unsloth":
        import_module("unsloth")
    import_module("trl.trainer.grpo_trainer" if run.arm in PEERS else "trainers")


def main(run: Run) -> None:
    began = time.perf_counter()
    import_trainer(run)
    from benchmarks.job import peers, script
    from benchmarks.job.clock import Clock, OnlyStart

    names = ("torch", "transformers", "trl", "peft", "vllm", "unsloth")
    versions = {name: getattr(module, "__version__", "") for name in names if (module := sys.modules.get(name))}
    report(import_seconds=time.perf_counter() - began, versions=versions)
    checkpoint = wait("imported")

    best = {}
    if run.arm.startswith("trl") and (kernels := peers.speed_up_linear_attention(checkpoint)):
        report(linear_attention=kernels)
    if run.arm == "trl-best":
        best = import_module("benchmarks.job.tuning").best_settings(run, checkpoint, report)
        report(best_settings=best)
        wait("tuned")
    train = import_module("benchmarks.job.loop").train if run.arm == "loop" else script.train
    with suppress(OnlyStart):
        train(run, Clock(run, report, lambda: wait("warm")), checkpoint, **best)


if __name__ == "__main__":
    fields = json.loads(sys.argv[1])
    try:
        main(Run(**fields | {"job": Job(**fields["job"])}))
        report(stage="finished")
    except BaseException as error:  # how a run fails is a result too
        traceback.print_exc()
        report(failed=f"{type(error).__name__}: {error}"[:2000])
    finally:
        sys.stderr.flush()
        os._exit(0)  # an engine can take long to shut down, or hang
