"""The sampler's core: it groups a call's rows, keeps the backend on the current weights, and decodes each group once.

`RolloutSampler` holds one for a user, and `ManagedSampler` one for a trainer.
"""

import logging
import os
import threading
import time
import weakref
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError, Future
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from typing import Any

import torch
import torch.distributed as dist

from rollout.backends.base import Backend
from rollout.backends.choice import choose_decoder, open_backend
from rollout.batching.batch import OpenBatch, Request
from rollout.batching.calls import Call, abort_if_cancelled, checked_rows, listed, resolve, resolved_for
from rollout.batching.groups import Job, derive_seed, group_rows
from rollout.batching.stops import StopStrings
from rollout.batching.streams import RandomStreams
from rollout.batching.tensor_parallel import TensorParallelGroup
from rollout.completion import Completion, Stats
from rollout.config import RolloutConfig, Sampling, fp8_settings, needs_engine, needs_resident
from rollout.errors import ModelNotServed, PolicyFails, ResidentFails, RolloutError
from rollout.memory.growth import GrowthWatch
from rollout.model.check import Draw, LogprobCheck
from rollout.model.fingerprint import Fingerprint
from rollout.model.policy import Policy
from rollout.model.preparing import prepare
from rollout.model.tokenizers import with_text_tokenizer
from rollout.prompts import EncodedRow, PromptEncoder
from rollout.ranks.activity import activity
from rollout.ranks.agreement import failing_together
from rollout.ranks.watchdog import start_watchdog

logger = logging.getLogger(__name__)

Recorder = Callable[[list[Draw], Stats], None]


class SamplerCore:
    def __init__(self, model: Any, processing_class: Any, config: RolloutConfig, falls_back: bool) -> None:
        """Unless it `falls_back` to the next decoder, it raises `ModelNotServed` where the chosen one cannot serve."""
        self.policy = Policy(model)
        prepare(self.policy.module)
        self.processing_class = with_text_tokenizer(processing_class, self.policy.base)
        self._tokenizer = getattr(self.processing_class, "tokenizer", self.processing_class)
        if not hasattr(self._tokenizer, "eos_token_id"):
            raise ValueError(f"`processing_class` must be a tokenizer, not {type(processing_class).__name__}.")
        if int(os.environ.get("WORLD_SIZE", "1")) > 1 and not dist.is_initialized():
            raise ValueError("This is one of several processes. Start their process group before building a sampler.")
        self.version = 0
        """Goes up whenever the policy may have changed. The backend is current while it holds this version."""
        self.record: Recorder | None = None
        """During a trainer's rollout it gets each call that ends, and the weights stay as they were at the start."""
        self.streams = RandomStreams(int(config.seed))
        self.batch = OpenBatch()
        self.lock = threading.RLock()  # for all but running steps
        self.stats = Stats()
        self.holds = 0  # the backend sleeps when there are none
        self._falls_back = falls_back
        self._cache_limits_rows = False
        self._measured_version = -1
        self._seconds: dict[str, float] = {}
        self._fingerprint: Fingerprint | None = None
        self._backend: Backend | None = None
        start_watchdog()
        self._tensor_parallel = TensorParallelGroup(config.tensor_parallel_size)
        self.start(config)
        self._growth = GrowthWatch(self.policy.device)

    # Calls.

    def generate(self, prompts: Any, sampling: Sampling, n: int) -> list[Completion]:
        prompts, is_collective = listed(prompts), self._tensor_parallel.size > 1
        with self.lock if is_collective else nullcontext():  # ranks would admit a second call at different steps
            call, request = self._open_call(prompts, sampling, n)
            try:
                with activity.during("decode", is_collective, self.config.stall_timeout):
                    self.batch.run_until(lambda: request.has_ended)
            finally:
                self._leave(request)
        if request.error:
            raise request.error
        return call.completions()

    def stream(self, prompts: Any, sampling: Sampling, n: int) -> Iterator[tuple[int, list[Completion]]]:
        self._check_is_alone("stream")
        call, request = self._open_call(listed(prompts), sampling, n)
        self.batch.run_in_background(self._in_thread)

        def wait(seen: int) -> None:
            self.batch.run_until(lambda: len(call.job.finished) > seen or request.has_ended)
            if len(call.job.finished) <= seen and request.error:
                raise request.error

        def rows() -> Iterator[Any]:
            try:
                yield None
                yield from call.as_they_end(n, wait)
                self.batch.run_until(lambda: request.has_ended)
            finally:
                self._leave(request)
            if request.error:  # the backend could not sleep, say
                raise request.error

        next(started := rows())  # so that closing it aborts the rows, even before the first is asked for
        return started

    def submit(self, prompt: Any, sampling: Sampling, n: int, stream: Sequence[int] = ()) -> Future[list[Completion]]:
        """`stream` names the call's random stream, in place of the next number."""
        future = Future[list[Completion]]()
        self._check_is_alone("submit")
        _, request = self._open_call([prompt], sampling, n, partial(resolve, future), stream)
        future.add_done_callback(partial(abort_if_cancelled, weakref.ref(request)))
        self.batch.run_in_background(self._in_thread)
        return future

    def make_call(
        self, prompts: Any, sampling: Sampling, n: int, stream: Sequence[int]
    ) -> tuple[Call, list[EncodedRow]]:
        """Checks and groups the rows. Also returns the job's rows, which under tensor parallelism are all ranks'."""
        with self.phase("group", collective=self._tensor_parallel.size > 1):
            try:
                resolved = resolved_for(self.policy, self._tokenizer, sampling)
                self.encoder.grammars.stop_ids = resolved.stop_token_ids
                encoded = self.encoder.encode_rows(checked_rows(prompts, n), sampling)
                self.backend.check(sampling, encoded)
                own: list[EncodedRow] | ValueError = [row for row in encoded for _ in range(n)]
            except ValueError as error:
                own = error
            rows, mine = self._tensor_parallel.pool(own, sampling)
            seed = derive_seed(self.streams.seed, self._tensor_parallel.index, *stream)
            groups, sources = group_rows(rows, seed, sampling.temperature == 0, self.encoder.grammars)
        decode = partial(self._tokenizer.decode, skip_special_tokens=True)
        stops = StopStrings(self._tokenizer, sampling.stop) if sampling.stop else None
        return Call(rows[mine], sampling, Job(groups, resolved), sources[mine], decode, self._seconds, stops), rows

    def make_request(self, call: Call, rows: list[EncodedRow], on_end: Callable[[Request], None]) -> Request:
        backend = self.backend
        call.job.cache_salt = backend.cache_salt
        open_decoder = partial(backend.decoder_for, call.sampling, rows)
        return Request(call.job, open_decoder, backend.decoder_key(call.sampling, rows), on_end)

    def take_stats(self) -> Stats:
        """Returns the seconds that no call has been given yet, and the memory in use."""
        seconds, self._seconds = self._seconds, {}
        return Stats(decoder=self.stats.decoder, seconds=seconds, memory=self._growth.measure())

    def _open_call(
        self,
        prompts: Any,
        sampling: Sampling,
        n: int,
        then: Callable[[Call, Request], None] | None = None,
        stream: Sequence[int] = (),
    ) -> tuple[Call, Request]:
        """Puts the rows in the batch. The backend stays awake until they have left it."""
        with self.lock:
            self._seconds = {"sync": self._seconds.get("sync", 0.0)}
            call, rows = self.make_call(prompts, sampling, n, stream or (self.streams.next,))
            with self.holding():
                # Under sharding the other ranks need this one for their sync, even if it has no rows.
                if (rows or self.policy.is_sharded) and self._is_behind():
                    self.load_weights(watch=not self.record)
                    self.backend.check(sampling, rows)  # another backend may have taken over
                request = self.make_request(call, rows, partial(self._end_call, call, time.perf_counter(), then))
                if not rows:
                    self.stats, request.has_ended = Stats(), True
                    self._deliver(call)
                    return call, request
                if not stream:
                    self.streams.take()
                self._seconds = {}
                self.holds += 1
                self.batch.add(request)
        return call, request

    def _end_call(self, call: Call, began: float, then: Any, request: Request) -> None:
        try:
            with self.lock:
                call.seconds["decode"] = time.perf_counter() - began
                self._release(call.seconds)
                if not request.error:
                    self.stats = call.stats(request.decoder_name, self._memory())
                    self._warn_if_cache_cut(call.completions())
                    self._deliver(call)
        except BaseException as error:
            request.abort(error)
            raise
        finally:
            if then:
                self.batch.call_in_background(partial(then, call, request))

    def _memory(self) -> dict[str, int]:
        """Measures it once for a rollout. Counting each turn would end the watch's warm-up before the first update."""
        if not self.batch.is_idle or (self.holds and self._measured_version == self.version):
            return self.stats.memory
        self._measured_version = self.version
        return self._growth.measure()

    def _deliver(self, call: Call) -> None:
        if self.record:
            self.record(call.draws(), self.stats)

    def _leave(self, request: Request) -> None:
        if not request.has_ended:
            request.abort(CancelledError())
            self.batch.run_until(lambda: request.has_ended)

    def _check_is_alone(self, name: str) -> None:
        if self._tensor_parallel.size > 1:
            raise ValueError(f"`{name}` cannot keep the ranks of a tensor-parallel engine in step. Use `generate`.")

    def _in_thread(self, work: Callable[[], None]) -> None:
        device = self.policy.device if self._backend is None else self._backend.device
        with torch.accelerator.device_index(device.index), activity.during("decode", False, self.config.stall_timeout):
            work()

    def _warn_if_cache_cut(self, completions: list[Completion]) -> None:
        lengths = (len(c.prompt_token_ids) + len(c.token_ids) for c in completions if c.finish_reason == "length")
        if self._cache_limits_rows and self.encoder.max_model_len in lengths:
            self._cache_limits_rows = False  # once is enough
            logger.warning(
                "A row was cut at %d tokens, all that the KV cache holds. Set `max_model_len` to plan for more.",
                self.encoder.max_model_len,
            )

    # Weights.

    def sync_weights(self) -> None:
        with self.lock:
            self.version += 1
            if not self.backend.sleeps or self.holds:
                with self.holding():
                    self.load_weights(watch=True)

    def load_weights(self, watch: bool, is_checked: bool = False) -> None:
        """Open requests finish first. With `watch`, later calls can tell whether the policy has changed since.

        Pass `is_checked` straight after `check_backend`.
        """
        self.batch.drain()
        with self.phase("sync", collective=self.policy.is_sharded):
            if not is_checked:
                self.check_backend()
            can_watch = watch and self.backend.plan and not self.policy.is_sharded
            self._fingerprint = Fingerprint(self.policy) if can_watch else None
            self.backend.load_weights(self.version)

    def _is_behind(self) -> bool:
        """Whether a call must sync first. One that joins others takes only a quick look at the weights."""
        held = self.backend.version
        if held is None or self.record:
            return held is None
        if self.policy.is_sharded:
            if held != self.version:  # a sync would hang if only this rank made the call
                raise RolloutError(
                    "The sharded policy has changed since the last sync. "
                    "Call `trainer.sampler.sync_weights()` on every rank first."
                )
            return False
        if held != self.version:
            return True
        if not self.backend.plan:  # the policy itself decodes
            return False
        if self._fingerprint is None:
            changed = True
        elif self.batch.is_idle:
            changed = self._fingerprint.differs() or bool(self.backend.why_not_served())
        else:
            changed = self._fingerprint.was_written_to()
        self.version += changed
        return changed

    # The backend's life.

    @property
    def is_open(self) -> bool:
        return self._backend is not None

    @property
    def backend(self) -> Backend:
        if self._backend is None:
            raise RolloutError("The sampler is closed. Build a new one.")
        return self._backend

    def start(self, config: RolloutConfig, resident_failure: str | None = None) -> None:
        self.config, self._is_compared = config, False
        self.choice = choose_decoder(self.policy, config, resident_failure)
        try:
            self._backend = open_backend(self.choice, self.policy, self.processing_class, config, self.batch.drain)
        except ModelNotServed as error:
            return self._fall_back(error)
        vocab_size, length = self.policy.spec.vocab_size, self._backend.max_model_len
        self.encoder = PromptEncoder(self.processing_class, config.chat_template_kwargs, vocab_size, length)
        self._cache_limits_rows = length < self.policy.context_length(config.max_model_len)
        # Otherwise the policy has yet to be placed or sharded, and the first sync does this.
        is_alone = not dist.is_initialized() or dist.get_world_size() == 1
        if is_alone and not self.policy.is_sharded and self.policy.device == self._backend.device:
            try:
                with suppress(PolicyFails):  # its owner may have yet to prepare it
                    self.check_backend()
            except BaseException:  # its traceback would keep the backend alive
                self.close()
                raise

    def check_backend(self) -> None:
        """Looks for changes to the policy that the backend would bypass. The first time, it also compares the two."""
        try:
            if reason := self.backend.why_not_served():
                raise ModelNotServed(reason)
            if not self._is_compared and (check := self.logprob_check(self.policy.autocast_dtype)).can_score():
                # An engine takes the resident decoder's place only if all ranks start it.
                is_joint = self._falls_back and self.choice.decoder == "resident"
                with failing_together() if is_joint else nullcontext():
                    self.backend.compare(check)
                self._is_compared = True
        except ModelNotServed as error:
            self._fall_back(error)
            self.check_backend()

    def logprob_check(self, autocast: torch.dtype | None) -> LogprobCheck:
        dtypes = [self.backend.dtype, self.policy.dtype, autocast]
        options = {**self.config.engine_kwargs, **fp8_settings(self.config)}  # which have vLLM's names
        return LogprobCheck(self.policy, self.processing_class, dtypes, options)

    def awake(self) -> AbstractContextManager[None]:
        # Where the backend takes the place of the policy's frozen weights, the code inside could not run the policy.
        return nullcontext() if self.backend.moves_policy else self.holding()

    @contextmanager
    def holding(self) -> Iterator[None]:
        """Inside, the backend does not go to sleep."""
        with self.lock:
            _ = self.backend  # which raises if the sampler is closed
            self.holds += 1
        try:
            yield
        finally:
            with self.lock:
                self._release(self._seconds)

    @contextmanager
    def phase(self, name: str, collective: bool, seconds: dict[str, float] | None = None) -> Iterator[None]:
        """Times the block for `stats`, and tells the watchdog what this rank is doing."""
        start, seconds = time.perf_counter(), self._seconds if seconds is None else seconds
        with activity.during(name, collective, self.config.stall_timeout):
            yield
        seconds[name] = seconds.get(name, 0.0) + time.perf_counter() - start

    def close(self) -> None:
        error = RolloutError("The sampler was closed while this request was open.")
        self.batch.abort_all(error)  # before the lock, which a sync holds until they have ended
        with self.lock:
            backend, self._backend = self._backend, None
            self.batch.abort_all(error)
            self.batch.drain()
            if backend:
                backend.close()

    def _release(self, seconds: dict[str, float]) -> None:
        self.holds -= 1
        if not self.holds and self._backend and self._backend.sleeps:
            with self.phase("sleep", collective=False, seconds=seconds):
                self._backend.sleep()

    def _fall_back(self, error: ModelNotServed) -> None:
        config = self.config
        if not self._falls_back or self.choice.decoder == "transformers" or needs_resident(config):
            raise error
        if isinstance(error, ResidentFails) and find_spec("vllm"):
            logger.warning("%s Going on with another, which is slower.", error)
            self.close()
            return self.start(config, error.args[0])
        if config.decoder != "auto" or needs_engine(config) or self.policy.is_sharded:
            raise error
        logger.warning("Going on without vLLM, which is slower. %s", error)
        self.close()
        self.start(replace(config, decoder="transformers"))
