"""Taking turns on the GPU. The runs that fit on it together warm up together, and each is then timed alone."""

import time
from collections.abc import Callable

from benchmarks.job.arms import PEERS
from benchmarks.job.card import Card
from benchmarks.job.jobs import Run
from benchmarks.job.process import Process

_SLACK = 1.15  # for the other trainers, which know no budget
_POLL_SECONDS = 0.01


def time_all(processes: list[Process], card: Card, checkpoint: Callable[[Run], str], timeout: float) -> None:
    """`checkpoint` gives a run's model. `timeout` is for each stage: imports, trials, warm-up and timed steps."""
    checkpoints = {}
    for process in processes:  # while they import
        try:
            checkpoints[process] = checkpoint(process.run)
        except OSError as error:
            process.end(f"Its model could not be written: {error}")
    imported = _wait(list(checkpoints), "imported", card, timeout)
    for wave in waves(imported, card.free_gib()):
        _time_wave(wave, checkpoints, card, timeout)


def waves(processes: list[Process], free_gib: float) -> list[list[Process]]:
    """Puts each run in the first wave that has room for it."""
    result: list[list[Process]] = []
    for process in processes:
        for wave in result:
            runs = [one.run for one in (*wave, process)]
            if not any(run.starts_alone for run in runs) and sum(map(_room, runs)) <= free_gib:
                wave.append(process)
                break
        else:
            result.append([process])
    return result


def _room(run: Run) -> float:
    return run.job.gib * (_SLACK if run.arm in PEERS else 1)


def _time_wave(wave: list[Process], checkpoints: dict[Process, str], card: Card, timeout: float) -> None:
    is_alone = len(wave) == 1
    if wave[0].run.job.fill:
        card.fill(wave[0].run.job.gib)
    free_gib = card.free_gib()
    card.start_watching()
    for process in wave:
        process.record(started_alone=is_alone)
        if card.exists:
            process.record(memory_gib=min(process.run.job.gib, free_gib), filled=process.run.job.fill)
        if process.run.arm == "trl-best":  # its trials are timed, so they have the card to themselves
            process.go_on(checkpoints[process])
            _wait([process], "tuned", card, timeout)
    for process in wave:
        process.go_on(checkpoints[process])
    warm = _wait(wave, "warm", card, timeout)
    for process in wave if is_alone else warm:  # the peak of a run that is alone counts its start, even a failed one
        if not is_alone:
            card.start_watching()
        process.go_on()
        _wait([process], "finished", card, timeout)
        process.end()
        if card.exists:
            process.record(peak_gib=card.peak_gib())
    card.empty()


def _wait(processes: list[Process], stage: str, card: Card, timeout: float) -> list[Process]:
    """Returns the runs that reach this stage in time, and ends the others."""
    deadline = time.monotonic() + timeout
    while time.monotonic() < deadline and any(one.is_alive and one.stage != stage for one in processes):
        card.look()
        time.sleep(_POLL_SECONDS)
    for process in processes:
        if process.stage != stage:
            process.end(f"It was not {stage} within {timeout:g} s." if process.is_alive else None)
    return [process for process in processes if process.stage == stage]
