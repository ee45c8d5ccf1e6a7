"""`RolloutSampler`: group the rows, decode each group once, restore the order."""

import logging
import os
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from itertools import islice
from typing import Any, Self

import torch.distributed as dist

from rollout.backends import Backend, open_backend
from rollout.completion import Completion, Stats
from rollout.config import RolloutConfig, Sampling, check_whole, needs_engine
from rollout.errors import ModelNotServed, RolloutError
from rollout.groups import derive_seed, group_rows
from rollout.memory.growth import GrowthWatch
from rollout.policy import Policy
from rollout.prompts import Content, Prompt, PromptEncoder, Request
from rollout.ranks.activity import activity
from rollout.ranks.tensor_parallel import TensorParallelGroup
from rollout.ranks.watchdog import start_watchdog
from rollout.referee import Referee

logger = logging.getLogger(__name__)

MAX_COMPLETIONS = 1 << 20
_STATE_FORMAT = 1


class RolloutSampler:
    """Samples completions from `model`, the live policy. Its shape and weights come from that object alone."""

    def __init__(self, model: Any, processing_class: Any, config: RolloutConfig = RolloutConfig()) -> None:
        if not isinstance(config, RolloutConfig):
            raise ValueError(f"`config` must be a `RolloutConfig`, not {type(config).__name__}.")
        self._policy = Policy(model)
        self._tokenizer = getattr(processing_class, "tokenizer", processing_class)
        if not hasattr(self._tokenizer, "eos_token_id"):
            raise ValueError(f"`processing_class` must be a tokenizer, not {type(processing_class).__name__}.")
        self._seed, self._calls = int(config.seed), 0
        self._stall_timeout = config.stall_timeout
        self._seconds: dict[str, float] = {}
        self._holds = 0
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
        self._seconds = {"sync": self._seconds.get("sync", 0.0)}
        with self._phase("group", collective=self._tensor_parallel.size > 1):
            try:
                resolved = self._resolve(sampling)
                own: list[Request] | ValueError = self._requests(prompts, sampling, n)
            except ValueError as error:
                own = error
            rows, mine = self._tensor_parallel.pool(own, sampling)
            seed = derive_seed(self._seed, self._tensor_parallel.index, self._calls)
            groups, sources = group_rows(rows, seed, sampling.temperature == 0, self._encoder.grammars)

        with self._holding():
            # Under sharding the other ranks need this one for their sync, even if it has no rows.
            if not self._backend.has_weights and (rows or self._policy.is_sharded):
                self._load_weights()
                self._backend.check(sampling, rows)  # another backend may have taken over
            if not rows:
                self.stats = Stats()
                return []
            with self._phase("decode", collective=self._tensor_parallel.size > 1):
                decoder = self._backend.decoder_for(sampling, rows)
                samples, prefill_tokens = decoder.decode(groups, resolved)
        self._calls += 1

        decode = partial(self._tokenizer.decode, skip_special_tokens=True)
        prompt_of = {member.row: ids for group in groups for ids in [group.prompt.tolist()] for member in group.members}
        completions = [
            Completion(prompt_of[row][:], s.token_ids[:], s.logprobs[:], s.finish_reason, s.support, decode)
            for row, s in ((row, samples[row]) for row in sources[mine])
        ]
        self.stats = Stats(
            rows=len(completions),
            unique_prompts=len(groups),
            decoder=decoder.name,
            prompt_tokens=sum(len(row.tokens) for row in rows[mine]),
            prefill_tokens=prefill_tokens,
            completion_tokens=sum(len(completion.token_ids) for completion in completions),
            cut_short=sum(completion.finish_reason == "length" for completion in completions),
            seconds=self._seconds,
            memory=self._growth.measure(),
        )
        self._seconds = {}
        self._warn_if_cache_cut(completions)
        return completions

    def sync_weights(self) -> None:
        """Make every later completion come from the model's current weights. Call it after each change to them.

        Collective under sharding. An engine that is asleep stays so, and the next `generate` does the copying.
        """
        if self._backend.sleeps and not self._holds:
            return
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
        """Free the engine's memory. Safe to call twice. The caller's process group stays alive."""
        backend, self._open = self._open, None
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
                self._verify()
            except BaseException:  # its traceback would keep the engine alive
                self.close()
                raise

    def _verify(self) -> None:
        backend = self._backend
        if self._is_verified:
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

    def _resolve(self, sampling: Sampling) -> Sampling:
        """Check `sampling` against the model, and fold the end-of-sequence ids into its stop tokens."""
        if not isinstance(sampling, Sampling):
            raise ValueError(f"`sampling` must be a `Sampling`, not {type(sampling).__name__}.")
        vocab_size = self._encoder.vocab_size
        for name in ("logit_bias", "stop_token_ids"):
            if (token := max(getattr(sampling, name), default=0)) >= vocab_size:
                raise ValueError(f"`{name}` holds token id {token}, outside the model's vocabulary of {vocab_size}.")
        stop_ids = set(sampling.stop_token_ids)
        if not sampling.ignore_eos:
            # Chat models often end a turn with another id than the tokenizer's. TRL adds that one after start-up.
            declared = getattr(self._policy.base, "generation_config", self._policy.config).eos_token_id
            eos_ids = [self._tokenizer.eos_token_id, *(declared if isinstance(declared, list | tuple) else [declared])]
            stop_ids |= {token for token in eos_ids if token is not None and 0 <= token < vocab_size}
        top_k = sampling.top_k if 0 < sampling.top_k < vocab_size else 0
        return replace(sampling, stop_token_ids=sorted(map(int, stop_ids)), top_k=top_k)

    def _requests(self, prompts: Any, sampling: Sampling, n: int) -> list[Request]:
        check_whole("n", n, 1)
        if isinstance(prompts, str | bytes | Mapping | Prompt) or not hasattr(prompts, "__iter__"):
            raise ValueError(f"`prompts` must be a list of rows, not one {type(prompts).__name__}. Put it in a list.")
        rows = prompts if hasattr(prompts, "__len__") else list(islice(prompts, MAX_COMPLETIONS + 1))
        if len(rows) * n > MAX_COMPLETIONS:
            raise ValueError(f"The call asks for {len(rows) * n} completions. The limit is {MAX_COMPLETIONS}.")
        requests = self._encoder.encode_rows(rows, sampling)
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
        with self._phase("sync", collective=self._policy.is_sharded):
            self._verify()
            self._backend.load_weights()

    @contextmanager
    def _holding(self) -> Iterator[None]:
        _ = self._backend  # which raises if the sampler is closed
        self._holds += 1
        try:
            yield
        finally:
            self._holds -= 1
            if not self._holds and self._open and self._open.sleeps:
                with self._phase("sleep", collective=False):
                    self._open.sleep()

    @contextmanager
    def _phase(self, name: str, collective: bool) -> Iterator[None]:
        start = time.perf_counter()
        with activity.during(name, collective, self._stall_timeout):
            yield
        self._seconds[name] = self._seconds.get(name, 0.0) + time.perf_counter() - start
