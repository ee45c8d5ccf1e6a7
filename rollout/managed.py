"""The sampler as a trainer holds it: it samples in rollouts, and gives its memory up for a newer one."""

import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from typing import Any, Self

import torch

from rollout.backends.choice import before_a_backend_starts
from rollout.batching.calls import Call
from rollout.completion import Completion, Stats
from rollout.config import RolloutConfig, Sampling
from rollout.core import Recorder, SamplerCore
from rollout.errors import ModelNotServed, RolloutError
from rollout.memory.needs import TrainingNeeds
from rollout.memory.plan import Plan
from rollout.model.check import Draw, LogprobCheck, ScoredDraw
from rollout.prompts import Prompt
from rollout.ranks.agreement import of_ranks
from rollout.serving.endpoint import Endpoint


class ManagedSampler:
    """It has the members of `RolloutSampler`, and samples with the trainer's settings by default."""

    def __init__(
        self, model: Any, processing_class: Any, config: RolloutConfig, needs: Callable[[], TrainingNeeds]
    ) -> None:
        """`needs` is a method. It is held weakly, so that a dropped trainer frees its memory."""
        self.default_sampling = Sampling()
        self._needs = weakref.WeakMethod(needs)
        self._held = SamplerCore(model, processing_class, replace(config, reserve=needs()), falls_back=False)
        self._held.streams.is_aside = True
        self._rollout_version: int | None = None
        self._checks: dict[tuple[Any, ...], LogprobCheck] = {}
        self._has_given_way = False
        before_a_backend_starts[self] = ManagedSampler._give_way

    # As in `RolloutSampler`.

    @property
    def max_model_len(self) -> int:
        return self._held.encoder.max_model_len

    @property
    def stats(self) -> Stats:
        return self._held.stats

    def generate(self, prompts: Sequence[Any], sampling: Sampling | None = None, *, n: int = 1) -> list[Completion]:
        return self._core.generate(prompts, sampling or self.default_sampling, n)

    def stream(
        self, prompts: Sequence[Any], sampling: Sampling | None = None, *, n: int = 1
    ) -> Iterator[tuple[int, list[Completion]]]:
        return self._core.stream(prompts, sampling or self.default_sampling, n)

    def submit(self, prompt: Any, sampling: Sampling | None = None, *, n: int = 1) -> Future[list[Completion]]:
        return self._core.submit(prompt, sampling or self.default_sampling, n)

    def serve(self, sampling: Sampling | None = None, *, processing_class: Any = None) -> Endpoint:
        return Endpoint(self._core, sampling or self.default_sampling, processing_class)

    def sync_weights(self) -> None:
        self._core.sync_weights()

    def awake(self) -> AbstractContextManager[None]:
        return self._core.awake()

    def state_dict(self) -> dict[str, int]:
        return self._held.streams.state_dict() | {"side_calls": self._held.streams.side_calls}

    def load_state_dict(self, state: Mapping[str, int]) -> None:
        self._held.streams.load_state_dict(state)

    def close(self) -> None:
        self._has_given_way = False
        self._held.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    # For the trainer.

    @property
    def decoder(self) -> str:
        """The name of the decoder that was chosen at start-up."""
        return self._core.choice.decoder

    @property
    def plan(self) -> Plan | None:
        """The memory plan, or None for the Transformers decoder."""
        return self._core.backend.plan

    @property
    def cache_salt(self) -> bytes:
        """A paused row with another salt may hold cache from older weights."""
        return self._core.backend.cache_salt

    def describe(self) -> str:
        return self._core.backend.describe()

    def next_version(self) -> None:
        """Says that the policy may have changed. Under sharding, call it on every rank."""
        self._held.version += 1

    def why_not_served(self) -> ModelNotServed | None:
        """Collective, before a rollout. Returns the first rank's reason why its backend cannot serve the policy."""
        problem: ModelNotServed | None = None
        try:
            with self._held.phase("sync", collective=self._held.policy.is_sharded):
                self._core.check_backend()
        except ModelNotServed as error:
            problem = type(error)(*error.args)  # without its traceback
        return next(filter(None, of_ranks(problem)), None)

    @contextmanager
    def rollout(self, training: bool, record: Recorder) -> Iterator[None]:
        """Collective, after `why_not_served`. The calls inside make one batch, and are given to `record`.

        The backend stays awake throughout, so a tool turn neither sleeps, nor syncs, nor runs a collective.
        """
        core = self._core
        with core.holding():
            core.batch.settle()  # what a callback left open is no part of it
            # Only the batches of one evaluation share a sync. A caller's own may have copied other weights, as inside
            # `disable_adapter()`, and it makes a new version.
            if training or not self._rollout_version == core.version == core.backend.version:
                with core.lock:
                    core.version += 1
                    core.load_weights(watch=False, is_checked=True)
                self._rollout_version = core.version
            core.record, core.streams.is_aside = record, not training
            try:
                yield
                core.batch.settle()
            finally:
                core.batch.abort_all(RolloutError("The rollout ended while this request was open."))
                core.batch.settle()
                core.record, core.streams.is_aside = None, True

    def finish_open_requests(self) -> None:
        """Open requests keep the backend awake, in memory that the update may need."""
        self._held.batch.settle()

    def take_stream(self) -> int:
        """Returns the random stream of the next call, which that call then leaves alone."""
        with self._held.lock:
            return self._held.streams.take()

    def submit_in_stream(self, prompt: Prompt, *stream: int) -> Future[list[Completion]]:
        """Its draws follow from `stream`: a number from `take_stream`, then any others. Timing does not change them."""
        return self._core.submit(prompt, self.default_sampling, 1, stream)

    def prepare(self, rows: list[Prompt], stream: int) -> Call:
        """Makes a call that runs only inside `running`, over as many rollouts as it takes."""
        core = self._core
        with core.lock:
            call, encoded = core.make_call(rows, self.default_sampling, 1, [stream])
            core.backend.check_can_pause(call.sampling, encoded)
        return call

    @contextmanager
    def running(self, calls: Sequence[Call]) -> Iterator[Callable[[int], None]]:
        """Inside a rollout. The prepared `calls` are in the batch until the block ends, and are then paused.

        It gives a function that decodes for so many forward passes. They also advance while any other call is decoded.
        """
        core = self._core
        requests = [core.make_request(call, call.requests, lambda _: None) for call in calls if not call.job.is_done]

        def run_until(is_met: Callable[[], bool]) -> None:
            with core.phase("decode", collective=False):
                core.batch.run_until(lambda: is_met() or any(request.error for request in requests))
            for request in requests:
                if request.error:
                    raise request.error

        def decode(passes: int) -> None:
            end = core.batch.passes + passes
            run_until(lambda: core.batch.passes >= end or all(request.has_ended for request in requests))

        core.backend.has_paused_rows = True
        try:
            for request in requests:
                core.batch.add(request)
            yield decode
        except BaseException as error:
            core.batch.abort_all(error)
            raise
        for request in requests:
            request.is_paused = True
        run_until(lambda: all(request.has_ended for request in requests))
        core.stats.decoder = next((one.decoder_name for one in requests if one.decoder_name), core.stats.decoder)

    def take_stats(self, counts: Mapping[str, Any]) -> Stats:
        """Makes `stats` of the prepared calls' `counts`, and of the seconds that no call has been given yet."""
        self._held.stats = replace(self._held.take_stats(), **counts)
        return self._held.stats

    @property
    def has_been_checked(self) -> bool:
        return bool(self._checks)

    def check_against_policy(
        self, draws: list[Draw], autocast: torch.dtype | None, scored: Sequence[ScoredDraw] = ()
    ) -> torch.Tensor:
        """Collective, after a rollout. See `LogprobCheck.run`. A single process may pass draws already `scored`."""
        core = self._core
        if (types := (core.backend.dtype, core.policy.dtype, autocast)) not in self._checks:
            self._checks[types] = core.logprob_check(autocast)  # it keeps the rounding that it has measured
        gaps = self._checks[types].gaps_within_limit(scored)
        return self._checks[types].run(draws) if gaps is None else gaps

    def probe(self, draw: Draw) -> Draw:
        """Inside a rollout. Makes a short, plain draw from the same prompt, for one that only vLLM could replay."""
        core, row = self._core, draw.request
        content = Prompt(row.tokens.tolist(), images=row.images and row.images.pixels)
        found: list[Draw] = []
        outer = core.streams.is_aside, core.record, core.stats
        core.batch.settle()
        core.streams.is_aside, core.record = True, lambda draws, _: found.extend(draws)
        try:
            self.generate([content], Sampling(max_tokens=16))
        finally:
            core.streams.is_aside, core.record, core.stats = outer
        return found[0]

    @property
    def _core(self) -> SamplerCore:
        """The held core, with its backend started again if it has given way to another sampler."""
        if self._has_given_way:
            needs = self._needs()
            self._held.start(replace(self._held.config, reserve=needs() if needs else None))
            self._has_given_way = False
        return self._held

    def _give_way(self) -> None:
        if self._held.is_open and self._held.backend.plan and not self._held.holds:
            self._held.close()
            self._has_given_way = True
