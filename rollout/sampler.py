"""`RolloutSampler`: group the rows, decode each group once, restore the order."""

import logging
import os
import threading
import time
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import CancelledError, Future
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from typing import Any, Self

import torch
import torch.distributed as dist

from rollout.backends.base import Backend, open_backend
from rollout.backends.referee import Referee
from rollout.batching.batch import OpenBatch, Request
from rollout.batching.calls import Call, abort_if_cancelled, checked_rows, listed, resolve, resolved_for
from rollout.batching.groups import Job, derive_seed, group_rows
from rollout.batching.tensor_parallel import TensorParallelGroup
from rollout.completion import Completion, Stats
from rollout.config import RolloutConfig, Sampling, check_whole, needs_engine
from rollout.errors import ModelNotServed, PolicyFails, RolloutError
from rollout.memory.growth import GrowthWatch
from rollout.model.fingerprint import Fingerprint
from rollout.model.policy import Policy
from rollout.model.tokenizers import with_text_tokenizer
from rollout.prompts import Content, EncodedRow, Prompt, PromptEncoder
from rollout.ranks.activity import activity
from rollout.ranks.watchdog import start_watchdog

logger = logging.getLogger(__name__)

_STATE_FORMAT = 1


class RolloutSampler:
    """Samples completions from `model`, the live policy. Its shape and weights come from that object alone."""

    def __init__(self, model: Any, processing_class: Any, config: RolloutConfig = RolloutConfig()) -> None:
        if not isinstance(config, RolloutConfig):
            raise ValueError(f"`config` must be a `RolloutConfig`, not {type(config).__name__}.")
        self._policy = Policy(model)
        processing_class = with_text_tokenizer(processing_class, self._policy.base)
        self._tokenizer = getattr(processing_class, "tokenizer", processing_class)
        if not hasattr(self._tokenizer, "eos_token_id"):
            raise ValueError(f"`processing_class` must be a tokenizer, not {type(processing_class).__name__}.")
        self._seed, self._calls = int(config.seed), 0
        self._stall_timeout = config.stall_timeout
        self._seconds: dict[str, float] = {}
        self._holds = 0
        self._synced: Fingerprint | None = None
        self._batch, self._lock = OpenBatch(), threading.RLock()  # the lock is for all but running steps
        self.stats = Stats()
        if int(os.environ.get("WORLD_SIZE", "1")) > 1 and not dist.is_initialized():
            raise ValueError("This is one of several processes. Start their process group before building a sampler.")
        start_watchdog()
        self._tensor_parallel = TensorParallelGroup(config.tensor_parallel_size)
        self._open: Backend | None = None
        self._processing_class = processing_class
        self._start(config)
        self._growth = GrowthWatch(self._policy.device)

    @property
    def max_model_len(self) -> int:
        """The most tokens in a prompt and its completion together."""
        return self._encoder.max_model_len

    def generate(
        self, prompts: Sequence[Content | Prompt], sampling: Sampling = Sampling(), *, n: int = 1
    ) -> list[Completion]:
        """`n` adjacent completions for each row, in row order. Rows may repeat, in any order.

        Collective among the ranks of a tensor-parallel engine, and wherever it has to sync.
        """
        prompts, is_collective = listed(prompts), self._tensor_parallel.size > 1
        with self._lock if is_collective else nullcontext():  # ranks would admit a second call at different steps
            call, ticket = self._open_call(prompts, sampling, n)
            try:
                with activity.during("decode", is_collective, self._stall_timeout):
                    self._batch.run_until(lambda: ticket.has_ended)
            finally:
                self._leave(ticket)
        if ticket.error:
            raise ticket.error
        return call.completions()

    def stream(
        self, prompts: Sequence[Content | Prompt], sampling: Sampling = Sampling(), *, n: int = 1
    ) -> Iterator[tuple[int, list[Completion]]]:
        """Each row's index and its `n` completions, as they end. Leaving the loop aborts the rest."""
        self._check_is_alone("stream")
        call, ticket = self._open_call(listed(prompts), sampling, n)
        self._batch.run_in_background(self._in_thread)

        def wait(seen: int) -> None:
            self._batch.run_until(lambda: len(call.job.finished) > seen or ticket.has_ended)
            if len(call.job.finished) <= seen and ticket.error:
                raise ticket.error

        def rows() -> Iterator[Any]:
            try:
                yield None
                yield from call.as_they_end(n, wait)
                self._batch.run_until(lambda: ticket.has_ended)
            finally:
                self._leave(ticket)
            if ticket.error:  # the engine could not sleep, say
                raise ticket.error

        next(started := rows())  # so that closing it aborts the rows, even before the first is asked for
        return started

    def submit(
        self, prompt: Content | Prompt, sampling: Sampling = Sampling(), *, n: int = 1
    ) -> Future[list[Completion]]:
        """One row's `n` completions, later. It joins whatever is being decoded. Cancelling the future aborts it."""
        return self._submit(prompt, sampling, n, ())

    def sync_weights(self) -> None:
        """Make every later completion come from the model's current weights. Only a sharded model needs this call.

        Open requests finish first. Collective under sharding. An engine that is asleep stays so, and the next call
        does the copying.
        """
        with self._lock:
            if not self._backend.sleeps or self._holds:
                with self._holding():
                    self._load_weights()

    def awake(self) -> AbstractContextManager[None]:
        """Keep the engine's memory across the calls inside, such as tool turns or evaluation batches."""
        # Where the engine takes the place of the policy's frozen weights, the code inside could not run the policy.
        return nullcontext() if self._backend.moves_policy else self._holding()

    def state_dict(self) -> dict[str, int]:
        """The position of the random streams."""
        return {"format": _STATE_FORMAT, "seed": self._seed, "calls": self._calls}

    def load_state_dict(self, state: Mapping[str, int]) -> None:
        if not isinstance(state, Mapping) or state.get("format") != _STATE_FORMAT:
            raise ValueError(f"This is not sampler state of format {_STATE_FORMAT}, the one this release reads.")
        for key in ("seed", "calls"):
            check_whole(key, state.get(key), 0)
        self._seed, self._calls = state["seed"], state["calls"]

    def close(self) -> None:
        """Free the engine's memory. Open requests fail. Safe to call twice. The caller's process group stays alive."""
        error = RolloutError("The sampler was closed while this request was open.")
        self._batch.abort_all(error)  # before the lock, which a sync holds until they have ended
        with self._lock:
            backend, self._open = self._open, None
            self._batch.abort_all(error)
            self._batch.drain()
            if backend:
                backend.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    @property
    def _backend(self) -> Backend:
        if self._open is None:
            raise RolloutError("The sampler is closed. Build a new one.")
        return self._open

    def _start(self, config: RolloutConfig) -> None:
        self._config, self._is_verified = config, False
        try:
            self._open = open_backend(self._policy, self._processing_class, config)
        except ModelNotServed as error:
            return self._fall_back(error)
        vocab_size, length = self._policy.spec.vocab_size, self._open.max_model_len
        self._encoder = PromptEncoder(self._processing_class, config.chat_template_kwargs, vocab_size, length)
        self._cache_limits_rows = length < self._policy.context_length(config.max_model_len)
        # Otherwise the policy has yet to be placed or sharded, and the first sync does this.
        is_alone = not dist.is_initialized() or dist.get_world_size() == 1
        if is_alone and not self._policy.is_sharded and self._policy.device == self._open.device:
            try:
                with suppress(PolicyFails):  # its owner may have yet to prepare it. The first sync tries again.
                    self._verify()
            except BaseException:  # its traceback would keep the engine alive
                self.close()
                raise

    def _verify(self) -> None:
        backend = self._backend
        if self._is_verified:
            if reason := backend.why_not_served():  # a hook may be added at any time
                self._fall_back(ModelNotServed(reason))
            return
        referee = Referee(self._policy, self._processing_class, self._config.engine_kwargs)
        if referee.can_judge():
            try:
                backend.verify(referee)
                self._is_verified = True
            except ModelNotServed as error:
                self._fall_back(error)

    def _fall_back(self, error: ModelNotServed) -> None:
        config = self._config
        if config.decoder != "auto" or needs_engine(config) or self._policy.is_sharded or not find_spec("vllm"):
            raise error
        logger.warning("Going on without vLLM, which is slower. %s", error)
        self.close()
        self._start(replace(config, decoder="transformers"))

    def _submit(self, prompt: Any, sampling: Sampling, n: int, stream: tuple[int, ...]) -> Future[list[Completion]]:
        future = Future[list[Completion]]()
        self._check_is_alone("submit")
        _, ticket = self._open_call([prompt], sampling, n, partial(resolve, future), stream)
        future.add_done_callback(partial(abort_if_cancelled, weakref.ref(ticket)))
        self._batch.run_in_background(self._in_thread)
        return future

    def _open_call(
        self,
        prompts: Any,
        sampling: Sampling,
        n: int,
        then: Callable[[Call, Request], None] | None = None,
        stream: tuple[int, ...] = (),
    ) -> tuple[Call, Request]:
        """Check and group the rows, and put them in the batch. The engine stays awake until they have left it.

        `stream` names its random stream, in place of the number of the call.
        """
        with self._lock:
            self._seconds = {"sync": self._seconds.get("sync", 0.0)}
            call, rows = self._make_call(prompts, sampling, n, stream or (self._calls,))
            with self._holding():
                # Under sharding the other ranks need this one for their sync, even if it has no rows.
                if (rows or self._policy.is_sharded) and (not self._backend.has_weights or self._is_behind()):
                    self._load_weights()
                    self._backend.check(sampling, rows)  # another backend may have taken over
                ticket = self._ticket(call, rows, partial(self._end_call, call, time.perf_counter(), then))
                if rows:
                    self._seconds, self._holds, self._calls = {}, self._holds + 1, self._calls + (not stream)
                    self._batch.add(ticket)
                else:
                    self.stats, ticket.has_ended = Stats(), True
                    self._deliver(call)
        return call, ticket

    def _make_call(
        self, prompts: Any, sampling: Sampling, n: int, stream: Sequence[int]
    ) -> tuple[Call, list[EncodedRow]]:
        """It also returns the rows of the job, which under tensor parallelism are those of all the engine's ranks."""
        with self._phase("group", collective=self._tensor_parallel.size > 1):
            try:
                resolved = resolved_for(self._policy, self._tokenizer, sampling)
                self._encoder.grammars.stop_ids = resolved.stop_token_ids
                own: list[EncodedRow] | ValueError = self._requests(prompts, sampling, n)
            except ValueError as error:
                own = error
            rows, mine = self._tensor_parallel.pool(own, sampling)
            seed = derive_seed(self._seed, self._tensor_parallel.index, *stream)
            groups, sources = group_rows(rows, seed, sampling.temperature == 0, self._encoder.grammars)
        decode = partial(self._tokenizer.decode, skip_special_tokens=True)
        return Call(rows[mine], sampling, Job(groups, resolved), sources[mine], decode, self._seconds), rows

    def _ticket(self, call: Call, rows: list[EncodedRow], on_end: Callable[[Request], None]) -> Request:
        backend = self._backend
        call.job.cache_salt = backend.cache_salt
        open_decoder = partial(backend.decoder_for, call.sampling, rows)
        return Request(call.job, open_decoder, backend.decoder_key(call.sampling, rows), on_end)

    def _end_call(self, call: Call, began: float, then: Any, ticket: Request) -> None:
        try:
            with self._lock:
                call.seconds["decode"] = time.perf_counter() - began
                self._release(call.seconds)
                if not ticket.error:
                    memory = self._growth.measure() if self._batch.is_idle else self.stats.memory
                    self.stats = call.stats(ticket.decoder_name, memory)
                    self._warn_if_cache_cut(call.completions())
                    self._deliver(call)
        except BaseException as error:
            ticket.abort(error)
            raise
        finally:
            if then:
                self._batch.call_in_background(partial(then, call, ticket))

    def _deliver(self, call: Call) -> None:
        """A call has ended well, and `stats` is its own."""

    def _leave(self, ticket: Request) -> None:
        if not ticket.has_ended:
            ticket.abort(CancelledError())
            self._batch.run_until(lambda: ticket.has_ended)

    def _check_is_alone(self, name: str) -> None:
        if self._tensor_parallel.size > 1:
            raise ValueError(f"`{name}` cannot keep the ranks of a tensor-parallel engine in step. Use `generate`.")

    def _in_thread(self, work: Callable[[], None]) -> None:
        device = self._policy.device if self._open is None else self._open.device
        with torch.accelerator.device_index(device.index), activity.during("decode", False, self._stall_timeout):
            work()

    def _requests(self, prompts: Any, sampling: Sampling, n: int) -> list[EncodedRow]:
        requests = self._encoder.encode_rows(checked_rows(prompts, n), sampling)
        self._backend.check(sampling, requests)
        return [request for request in requests for _ in range(n)]

    def _warn_if_cache_cut(self, completions: list[Completion]) -> None:
        lengths = (len(c.prompt_token_ids) + len(c.token_ids) for c in completions if c.finish_reason == "length")
        if self._cache_limits_rows and self.max_model_len in lengths:
            self._cache_limits_rows = False  # once is enough
            logger.warning(
                "A row was cut at %d tokens, all that the KV cache holds. Set `max_model_len` to plan for more.",
                self.max_model_len,
            )

    def _load_weights(self) -> None:
        self._batch.drain()
        with self._phase("sync", collective=self._policy.is_sharded):
            self._verify()
            self._synced = self._fingerprint()
            self._backend.load_weights()

    def _fingerprint(self) -> Fingerprint | None:
        """None where the policy itself decodes, and where one rank cannot sync without the others."""
        return Fingerprint(self._policy) if self._backend.plan and not self._policy.is_sharded else None

    def _is_behind(self) -> bool:
        """Whether the policy has changed since the last sync. A call that joins others does not wait for the GPU."""
        if self._synced is None:
            return False
        if not self._batch.is_idle:
            return self._synced.was_written_to()
        return self._synced.differs() or bool(self._backend.why_not_served())

    @contextmanager
    def _holding(self) -> Iterator[None]:
        with self._lock:
            _ = self._backend  # which raises if the sampler is closed
            self._holds += 1
        try:
            yield
        finally:
            with self._lock:
                self._release(self._seconds)

    def _release(self, seconds: dict[str, float]) -> None:
        self._holds -= 1
        if not self._holds and self._open and self._open.sleeps:
            with self._phase("sleep", collective=False, seconds=seconds):
                self._open.sleep()

    @contextmanager
    def _phase(self, name: str, collective: bool, seconds: dict[str, float] | None = None) -> Iterator[None]:
        start, seconds = time.perf_counter(), self._seconds if seconds is None else seconds
        with activity.during(name, collective, self._stall_timeout):
            yield
        seconds[name] = seconds.get(name, 0.0) + time.perf_counter() - start
