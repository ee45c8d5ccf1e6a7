"""`RolloutSampler`: group the rows, decode each group once, restore the order."""

import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any, Self

import torch.distributed as dist

from rollout.backends import Backend, open_backend
from rollout.completion import Completion, Stats
from rollout.config import RolloutConfig, Sampling, check_whole
from rollout.errors import RolloutError
from rollout.groups import derive_seed, group_rows
from rollout.policy import Policy
from rollout.prompts import Content, Prompt, PromptEncoder

MAX_ROWS = 1 << 20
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
        self._rank = dist.get_rank() if dist.is_initialized() else 0
        self._seconds: dict[str, float] = {}
        self._awake_depth = 0
        self._open: Backend | None = open_backend(self._policy, processing_class, config)
        vocab_size = self._policy.config.get_text_config().vocab_size
        self._encoder = PromptEncoder(
            self._tokenizer, config.chat_template_kwargs, vocab_size, self._open.max_model_len
        )
        self.stats = Stats()

    @property
    def max_model_len(self) -> int:
        """The most tokens in a prompt and its completion together."""
        return self._encoder.max_model_len

    def generate(
        self, prompts: Sequence[Content | Prompt], sampling: Sampling = Sampling(), *, n: int = 1
    ) -> list[Completion]:
        """`n` adjacent completions for each row, in row order. Rows may repeat, in any order."""
        self._seconds = {"sync": self._seconds.get("sync", 0.0)}
        with self._timed("group"):
            sampling = self._resolve(sampling)
            check_whole("n", n, 1)
            rows = self._encoder.encode_rows(prompts, sampling.max_tokens)
            if len(rows) * n > MAX_ROWS:
                raise ValueError(f"The call asks for {len(rows) * n} completions. The limit is {MAX_ROWS}.")
            rows = [row for row in rows for _ in range(n)]
            seed = derive_seed(self._seed, self._rank, self._calls)
            groups, sources = group_rows(rows, seed, greedy=sampling.temperature == 0)
        if not rows:
            self.stats = Stats()
            return []

        with self.awake():
            if not self._backend.has_weights:
                self.sync_weights()
            with self._timed("decode"):
                decoder = self._backend.decoder_for(sampling)
                samples, prefill_tokens = decoder.decode(groups, sampling)
        self._calls += 1

        decode = partial(self._tokenizer.decode, skip_special_tokens=True)
        prompt_of = {member.row: ids for group in groups for ids in [group.prompt.tolist()] for member in group.members}
        completions = [
            Completion(prompt_of[row][:], s.token_ids[:], s.logprobs[:], s.finish_reason, s.support, decode)
            for row, s in ((row, samples[row]) for row in sources)
        ]
        self.stats = Stats(
            rows=len(rows),
            unique_prompts=len(groups),
            decoder=decoder.name,
            prompt_tokens=sum(len(prompt) for prompt, _ in rows),
            prefill_tokens=prefill_tokens,
            completion_tokens=sum(len(completion.token_ids) for completion in completions),
            seconds=self._seconds,
        )
        self._seconds = {}
        return completions

    def sync_weights(self) -> None:
        """Make every later completion come from the model's current weights. Call it after each change to them."""
        with self._timed("sync"):
            self._backend.sync_weights()

    @contextmanager
    def awake(self) -> Iterator[None]:
        """Keep the engine's memory across the calls inside, such as tool turns or evaluation batches."""
        backend = self._backend
        self._awake_depth += 1
        try:
            yield
        finally:
            self._awake_depth -= 1
            if not self._awake_depth and self._open:
                with self._timed("sleep"):
                    backend.rest()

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

    def _resolve(self, sampling: Sampling) -> Sampling:
        """Check `sampling` against the model, and fold the end-of-sequence ids into its stop tokens."""
        if not isinstance(sampling, Sampling):
            raise ValueError(f"`sampling` must be a `Sampling`, not {type(sampling).__name__}.")
        vocab_size = self._encoder.vocab_size
        for name in ("logit_bias", "stop_token_ids"):
            if (token := max(getattr(sampling, name), default=0)) >= vocab_size:
                raise ValueError(f"`{name}` holds token id {token}, outside the model's vocabulary of {vocab_size}.")
        self._backend.check(sampling)
        stop_ids = set(sampling.stop_token_ids)
        if not sampling.ignore_eos:
            # Chat models often end a turn with another id than the tokenizer's. TRL adds that one after start-up.
            declared = getattr(self._policy.base, "generation_config", self._policy.config).eos_token_id
            eos_ids = [self._tokenizer.eos_token_id, *(declared if isinstance(declared, list | tuple) else [declared])]
            stop_ids |= {token for token in eos_ids if token is not None and 0 <= token < vocab_size}
        top_k = sampling.top_k if 0 < sampling.top_k < vocab_size else 0
        return replace(sampling, stop_token_ids=sorted(map(int, stop_ids)), top_k=top_k)

    @contextmanager
    def _timed(self, phase: str) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self._seconds[phase] = self._seconds.get(phase, 0.0) + time.perf_counter() - start
