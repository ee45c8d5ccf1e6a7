"""Saving the last finished step when training raises, without waiting for ranks that are stuck in a collective."""

import json
import random
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from accelerate.utils import DistributedType, gather_object
from torch.distributed.tensor import DTensor
from transformers import TrainerState

from trainers.checkpoints.files import Writer
from trainers.replacing import replaced

_POLL_SECONDS = 0.2
_ANSWER_SECONDS = 60  # for the other ranks to write their state, or to raise too


class Snapshot(NamedTuple):
    """All that a checkpoint holds beside the weights and the optimizer, which only the end of a step changes."""

    state: TrainerState
    attributes: dict[str, Any]
    stream: dict[str, Any] | None
    writers: list[Writer]

    def write_rank_state(self, checkpoint: str | Path) -> None:
        Path(checkpoint).mkdir(parents=True, exist_ok=True)
        for write in self.writers:
            write(Path(checkpoint))


class RandomState:
    """This process's generators, in the form in which Transformers saves them."""

    def __init__(self, args: Any) -> None:
        self._states: dict[str, Any] = {
            "python": random.getstate(),
            "numpy": np.random.get_state(),
            "cpu": torch.get_rng_state(),
        }
        self._is_distributed = args.parallel_mode.value == "distributed"
        if torch.cuda.is_available():
            get_state = torch.cuda.get_rng_state_all if self._is_distributed else torch.cuda.get_rng_state
            self._states["cuda"] = get_state()
        self._file = f"rng_state_{args.process_index}.pth" if args.world_size > 1 else "rng_state.pth"

    def write(self, checkpoint: Path) -> None:
        torch.save(self._states, checkpoint / self._file)

    def restore(self) -> None:
        states = self._states
        random.setstate(states["python"])
        np.random.set_state(states["numpy"])
        torch.set_rng_state(states["cpu"])
        if "cuda" in states:
            set_state = torch.cuda.set_rng_state_all if self._is_distributed else torch.cuda.set_rng_state
            set_state(states["cuda"])


class FinishedSteps:
    """Follows the training loop, to know which step the weights are those of."""

    def __init__(self, take_snapshot: Callable[[], Snapshot]) -> None:
        self._take_snapshot = take_snapshot
        self.snapshots: dict[int, Snapshot] = {}
        """By step. It keeps two, as another rank may have raised one step earlier."""
        self.latest: Snapshot | None = None
        """None while the weights may be between two steps."""

    def note(self) -> None:
        """Call it between two steps."""
        self.latest = latest = self._take_snapshot()
        step = latest.state.global_step
        self.snapshots = {at: one for at, one in self.snapshots.items() if at == step - 1} | {step: latest}

    @contextmanager
    def following(self, callbacks: Any) -> Iterator[None]:
        """`callbacks` is the trainer's handler. Being none of them, this comes before or after them all."""
        before, after, end = callbacks.on_pre_optimizer_step, callbacks.on_optimizer_step, callbacks.on_step_end
        errors: list[Exception] = []

        def on_pre_optimizer_step(*args: Any, **kwargs: Any) -> Any:
            control = before(*args, **kwargs)
            self.latest = None
            return control

        def on_optimizer_step(args: Any, state: Any, control: Any, **kwargs: Any) -> Any:
            try:
                return after(args, state, control, **kwargs)
            except Exception as error:  # the weights have changed, so the step is first brought to its end
                errors.append(error)
                return control

        def on_step_end(*args: Any, **kwargs: Any) -> Any:
            self.note()
            try:
                return end(*args, **kwargs)
            finally:
                if errors:
                    raise errors.pop()

        hooks = (on_pre_optimizer_step, on_optimizer_step, on_step_end)
        with replaced(vars(callbacks), **{hook.__name__: hook for hook in hooks}):
            yield


def is_finite(parameter: torch.Tensor) -> bool:
    """Of this rank's part of it."""
    own = parameter.to_local() if isinstance(parameter, DTensor) else getattr(parameter, "ds_tensor", parameter)
    return not parameter.requires_grad or bool(own.isfinite().all())


class Ranks:
    """Lets a rank that has raised reach the others. It goes through their store, as a collective could hang."""

    def __init__(self, args: Any, steps: FinishedSteps) -> None:
        """Collective."""
        self._args, self._steps, self._size = args, steps, args.world_size
        name = gather_object([uuid.uuid4().hex])[0]  # the store outlives a call of `train`, and even a restart
        world: Any = dist.group.WORLD
        self._store = dist.PrefixStore(f"volley/rescue/{name}", world.get_group_store())

    @contextmanager
    def answering(self) -> Iterator[None]:
        """Inside, a thread writes this rank's state when another rank asks for it."""
        has_ended = threading.Event()

        def answer() -> None:
            with suppress(dist.DistError):  # the job is ending, and has taken the store with it
                while not has_ended.wait(_POLL_SECONDS):
                    if self._store.check(["request"]):
                        step, checkpoint = json.loads(self._store.get("request"))
                        if snapshot := self._steps.snapshots.get(step):
                            snapshot.write_rank_state(checkpoint)
                            self._store.add("written", 1)
                            return

        threading.Thread(target=answer, name="volley-rescue", daemon=True).start()
        try:
            yield
        finally:
            has_ended.set()

    @contextmanager
    def first_to_raise(self) -> Iterator[bool]:
        """A later rank waits until the first has left the block, since its exit would end the job."""
        if self._store.add("raised", 1) > 1:
            self._wait(lambda: self._store.check(["left"]), self._args.ddp_timeout)
            yield False
            return
        try:
            yield True
        finally:
            self._store.set("left", "yes")

    def collect_states(self, step: int, checkpoint: str) -> None:
        self._store.set("request", json.dumps([step, str(Path(checkpoint).resolve())]))
        if not self._wait(lambda: self._store.add("written", 0) == self._size, _ANSWER_SECONDS):
            raise RuntimeError(f"Not every rank wrote its state of step {step} within {_ANSWER_SECONDS} s.")

    def have_all_raised(self, step: int | None) -> bool:
        """Whether every rank has raised with the weights of `step`, so that a collective is safe. All agree."""
        if step is None:
            self._store.compare_set("verdict", "", "no")
        self._store.add(key := f"raised after {step}", 1)
        self._wait(lambda: self._store.add(key, 0) == self._size or self._store.check(["verdict"]), _ANSWER_SECONDS)
        proposal = "yes" if self._store.add(key, 0) == self._size else "no"
        return self._store.compare_set("verdict", "", proposal) == b"yes"

    @contextmanager
    def as_only_process(self, model: Any) -> Iterator[None]:
        """Inside, Transformers saves from this rank, and waits for no other."""
        alone = {"process_index": 0, "local_process_index": 0, "distributed_type": DistributedType.NO}
        with ExitStack() as stack:
            stack.enter_context(replaced(vars(self._args.distributed_state), **alone))
            stack.enter_context(replaced(vars(model), should_save_on_this_rank=lambda is_main: is_main))
            yield

    def _wait(self, is_met: Callable[[], bool], seconds: float) -> bool:
        """The store's own wait would keep this rank's thread from using it."""
        end = time.monotonic() + seconds
        while not is_met():
            if time.monotonic() > end:
                return False
            time.sleep(_POLL_SECONDS)
        return True
