"""The sampler as a trainer holds it. It knows when its weights are stale, and gives way to a newer engine."""

import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, Literal

import torch
import torch.distributed as dist

from rollout.backends.base import Backend, before_an_engine_starts
from rollout.batching.batch import Request
from rollout.batching.calls import Call
from rollout.completion import Completion, Stats
from rollout.config import RolloutConfig, Sampling, check_whole
from rollout.errors import ModelNotServed, RolloutError
from rollout.memory.needs import TrainingNeeds
from rollout.memory.plan import Plan
from rollout.model.check import Draw, PolicyCheck
from rollout.prompts import Prompt
from rollout.sampler import RolloutSampler

Recorder = Callable[[list[Draw], Stats], None]
_SIDE_STREAMS = 1 << 62  # where their call numbers start, far from those of training


class ManagedSampler(RolloutSampler):
    """`needs` is a method of the trainer. It is held weakly, so that a dropped trainer frees its memory."""

    def __init__(
        self, model: Any, processing_class: Any, config: RolloutConfig, needs: Callable[[], TrainingNeeds]
    ) -> None:
        self.default_sampling = Sampling()
        self._needs = weakref.WeakMethod(needs)
        self._synced_for: Literal["rollout", "caller"] | None = None
        self._record: Recorder | None = None
        self._is_training = self._gave_way = False
        self._check: PolicyCheck | None = None
        self._side_calls = 0
        self._is_as_synced: Callable[[], bool] = lambda: False
        super().__init__(model, processing_class, replace(config, reserve=needs()))
        before_an_engine_starts[self] = ManagedSampler._give_way

    @property
    def plan(self) -> Plan | None:
        """None without an engine."""
        return self._backend.plan

    @property
    def cache_salt(self) -> bytes:
        """A paused row with another salt may hold cache from older weights."""
        return self._backend.cache_salt

    def describe(self) -> str:
        return self._backend.describe()

    def verify(self) -> ModelNotServed | None:
        """Collective. Has the decoders judged, if that is still to do, and looks for changes that they would bypass."""
        problem = None
        try:
            with self._phase("sync", collective=self._policy.is_sharded):
                self._verify()
        except ModelNotServed as error:
            problem = str(error)
        problems = [problem] * (dist.get_world_size() if dist.is_initialized() else 1)
        if len(problems) > 1:
            dist.all_gather_object(problems, problem)
        return next((ModelNotServed(problem) for problem in problems if problem), None)

    def mark_stale(self) -> None:
        """The policy may have changed. Under sharding, call it on every rank."""
        self._synced_for, self._is_as_synced = None, lambda: False

    @contextmanager
    def rollout(self, training: bool, record: Recorder) -> Iterator[None]:
        """Collective. The calls inside make one batch, from the current policy, and are given to `record`.

        The engine stays awake throughout, so a tool turn neither sleeps, nor syncs, nor runs a collective.
        """
        with self._holding():
            self._batch.settle()  # what a callback left open is no part of it
            # A caller's own sync is not trusted: it may have copied other weights, as inside `disable_adapter()`.
            if self._synced_for != "rollout" or not self._backend.has_weights:
                with self._lock:
                    self._load_weights()
                self._synced_for = "rollout"
            self._record, self._is_training = record, training
            try:
                yield
                self._batch.settle()
            finally:
                self._batch.abort_all(RolloutError("The rollout ended while this request was open."))
                self._batch.settle()
                self._record, self._is_training = None, False

    def generate(self, prompts: Sequence[Any], sampling: Sampling | None = None, *, n: int = 1) -> list[Completion]:
        """By default with the trainer's settings. Outside a rollout, as in a callback, it syncs first."""
        return super().generate(prompts, sampling or self.default_sampling, n=n)

    def stream(
        self, prompts: Sequence[Any], sampling: Sampling | None = None, *, n: int = 1
    ) -> Iterator[tuple[int, list[Completion]]]:
        return super().stream(prompts, sampling or self.default_sampling, n=n)

    def submit(self, prompt: Any, sampling: Sampling | None = None, *, n: int = 1) -> Future[list[Completion]]:
        return super().submit(prompt, sampling or self.default_sampling, n=n)

    def finish_open_requests(self) -> None:
        """They keep the engine awake, in memory that the update may need."""
        self._batch.settle()

    def take_stream(self) -> int:
        """The random stream of the next call, which that call then leaves alone."""
        with self._lock, self._own_random_streams():
            self._calls += 1
            return self._calls - 1

    def submit_in_stream(self, prompt: Prompt, *stream: int) -> Future[list[Completion]]:
        """Its draws follow from `stream`: a number from `take_stream`, then any others. Timing does not change them."""
        return self._submit(prompt, self.default_sampling, 1, stream)

    def prepare(self, rows: list[Prompt], stream: int) -> Call:
        """A call that runs only inside `running`, over as many rollouts as it takes. See `take_stream` for `stream`."""
        with self._lock:
            call, requests = self._make_call(rows, self.default_sampling, 1, [stream])
            self._backend.check_can_pause(call.sampling, requests)
        return call

    @contextmanager
    def running(self, calls: Sequence[Call]) -> Iterator[Callable[[int], None]]:
        """Inside a rollout. The prepared `calls` are in the batch until the block ends, and are then paused.

        It gives a function that decodes for so many forward passes. They also advance while any other call is decoded.
        """
        tickets = [self._ticket(call, call.requests, lambda _: None) for call in calls if not call.job.is_done]

        def run_until(is_met: Callable[[], bool]) -> None:
            with self._phase("decode", collective=False):
                self._batch.run_until(lambda: is_met() or any(ticket.error for ticket in tickets))
            for ticket in tickets:
                if ticket.error:
                    raise ticket.error

        def decode(passes: int) -> None:
            end = self._batch.passes + passes
            run_until(lambda: self._batch.passes >= end or all(ticket.has_ended for ticket in tickets))

        self._backend.has_paused_rows = True
        try:
            for ticket in tickets:
                self._batch.add(ticket)
            yield decode
        except BaseException as error:
            self._batch.abort_all(error)
            raise
        for ticket in tickets:
            ticket.is_paused = True
        run_until(lambda: all(ticket.has_ended for ticket in tickets))
        self.stats.decoder = next((one.decoder_name for one in tickets if one.decoder_name), self.stats.decoder)

    def take_stats(self) -> Stats:
        """The seconds that no call has been given yet, such as those of `running`, and the memory in use."""
        seconds, self._seconds = self._seconds, {}
        return Stats(decoder=self.stats.decoder, seconds=seconds, memory=self._growth.measure())

    def sync_weights(self) -> None:
        self._synced_for, self._is_as_synced = "caller", lambda: False
        super().sync_weights()

    def check_against_policy(self, draws: list[Draw], autocast: torch.dtype | None) -> torch.Tensor:
        """Collective, after a rollout. See `PolicyCheck.run`."""
        dtypes = [self._backend.dtype, self._policy.dtype, autocast]
        check = PolicyCheck(self._policy, self._processing_class, dtypes, self._config.engine_kwargs)
        if self._check is None or self._check.dtype != check.dtype:  # the earlier one has measured the rounding
            self._check = check
        return self._check.run(draws)

    def probe(self, draw: Draw) -> Draw:
        """A short, plain draw from the same prompt. It is checked in place of one that only vLLM could replay."""
        request = draw.request
        content = Prompt(request.tokens.tolist(), images=request.images and request.images.pixels)
        found: list[Draw] = []
        outer = self._is_training, self._record, self.stats
        self._batch.settle()
        self._is_training, self._record = False, lambda draws, _: found.extend(draws)
        try:
            self.generate([content], Sampling(max_tokens=16))
        finally:
            self._is_training, self._record, self.stats = outer
        return found[0]

    def state_dict(self) -> dict[str, int]:
        return super().state_dict() | {"side_calls": self._side_calls}

    def load_state_dict(self, state: Mapping[str, int]) -> None:
        super().load_state_dict(state)
        check_whole("side_calls", side_calls := state.get("side_calls", 0), 0)
        self._side_calls = side_calls

    def close(self) -> None:
        self._gave_way = False
        super().close()

    @property
    def _backend(self) -> Backend:
        if self._gave_way:
            needs = self._needs()
            self._gave_way = False
            try:
                self._start(replace(self._config, reserve=needs() if needs else None))
            except BaseException:
                self._gave_way = True
                raise
        return super()._backend

    def _fall_back(self, error: ModelNotServed) -> None:
        raise error  # the trainer has more ways to go on

    def _fingerprint(self) -> None:
        """It needs none: each rollout syncs, and so does a call outside one."""

    def _give_way(self) -> None:
        if self._open and self._open.plan and not self._holds:
            self.close()
            self._gave_way = True

    def _catch_up(self) -> None:
        if not self._policy.is_sharded:
            self.sync_weights()
            self._is_as_synced = self._policy.watch_weights()
        elif not self._synced_for and self._backend.has_weights:  # a sync would hang if only this rank made the call
            raise RolloutError(
                "The sharded policy has changed since the last sync. "
                "Call `trainer.sampler.sync_weights()` on every rank first."
            )

    def _open_call(self, *args: Any) -> tuple[Call, Request]:
        with self._lock:
            # A sync would wait for the calls that are open, so one that joins them makes none unless it must.
            if not self._record and (self._batch.is_idle or not self._is_as_synced()):
                self._catch_up()
            with self._own_random_streams():
                return super()._open_call(*args)

    def _deliver(self, call: Call) -> None:
        if self._record:
            self._record(call.draws(), self.stats)

    @contextmanager
    def _own_random_streams(self) -> Iterator[None]:
        """Evaluation and callbacks draw from other streams than training, so that they do not change its course."""
        if self._is_training:
            yield
            return
        calls, self._calls = self._calls, _SIDE_STREAMS + self._side_calls
        try:
            yield
        finally:
            self._calls, self._side_calls = calls, self._calls - _SIDE_STREAMS
