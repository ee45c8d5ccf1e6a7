"""Decoding with the policy itself, for installs without vLLM."""

import math
from collections.abc import Iterator, Sequence
from itertools import groupby, islice
from typing import Any, NamedTuple

import torch

from rollout.backends.base import trial_draws
from rollout.batching.groups import Decoder, Job
from rollout.batching.rows import Row
from rollout.batching.stops import StopStrings
from rollout.completion import as_top_logprobs
from rollout.config import RolloutConfig, Sampling
from rollout.constraints.masks import advance, fill_masks
from rollout.draw import draw, likeliest
from rollout.errors import ModelNotServed, NonFiniteLogprob, RolloutError
from rollout.memory.plan import Plan
from rollout.memory.sizes import budget_bytes, held_bytes
from rollout.model.check import LogprobCheck
from rollout.model.policy import Policy
from rollout.prompts import EncodedRow
from rollout.ranks.activity import activity
from rollout.support import SupportTable

_MAX_WAVE_ROWS, _MAX_WAVES = 512, 4


class _Wave(NamedTuple):
    """Rows that were prefilled together. Later ones cannot join their padded cache, and make a wave of their own."""

    rows: list[Row]
    tokens: int  # the most that its cache will hold
    draws: Iterator[None]


class TransformersDecoder(Decoder):
    name, steps_per_burst = "transformers", 8

    def __init__(self, policy: Policy, tokenizer: Any, budget: str | float = "auto") -> None:
        self._policy, self._tokenizer, self._budget = policy, tokenizer, budget
        trims_logits = policy.forward_takes("logits_to_keep")
        self._options = {"use_cache": True} | ({"logits_to_keep": 1} if trims_logits else {})
        self._cache_name = policy.cache_name
        self.reset()

    def reset(self) -> None:
        self._waiting: list[Row] = []
        self._waves: list[_Wave] = []

    def add(self, job: Job) -> None:
        stops = StopStrings(self._tokenizer, job.sampling.stop)
        groups = sorted(job.unfinished(), key=lambda group: len(group.prompt))
        self._waiting += [Row(job, group, member, stops) for group in groups for member in group.members]

    def abort(self, job: Job) -> None:
        self._waiting = [row for row in self._waiting if row.job is not job]
        for row in (row for wave in self._waves for row in wave.rows if row.job is job):
            row.finish_reason = "stop"
        self._drop_finished()

    @torch.no_grad()
    def step(self) -> bool:
        while self._waiting and len(self._waves) < _MAX_WAVES and (wave := self._next_wave()):
            self._waves.append(wave)
        live = [row for wave in self._waves for row in wave.rows if not row.finish_reason]
        with self._policy.evaluating():
            for wave in self._waves:
                list(islice(wave.draws, self.steps_per_burst))
        self._drop_finished()
        return any(row.finish_reason for row in live)

    def _drop_finished(self) -> None:
        self._waves = [wave for wave in self._waves if not all(row.finish_reason for row in wave.rows)]

    def _next_wave(self) -> _Wave | None:
        """The first waiting rows that draw alike, and whose padded KV cache fits in memory."""
        device = self._policy.device
        token_bytes = self._policy.spec.kv_bytes(self._policy.dtype)
        state = self._policy.spec.state_bytes // token_bytes
        # The cache is copied as it grows, and prefill needs room for activations.
        held = held_bytes(device)
        capacity = (budget_bytes(self._budget, device, held) - held) // 4 // token_bytes
        capacity -= sum(wave.tokens for wave in self._waves)
        alike = (row for row in self._waiting if row.job.draws == self._waiting[0].job.draws)
        rows: list[Row] = []
        width = longest = tokens = 0
        for row in islice(alike, _MAX_WAVE_ROWS - sum(len(wave.rows) for wave in self._waves)):
            width, longest = max(width, len(row.tokens)), max(longest, row.max_length - len(row.tokens))
            if (needed := (len(rows) + 1) * (width + longest + state)) > capacity and (rows or self._waves):
                break
            rows, tokens = [*rows, row], needed
        taken = set(rows)
        self._waiting = [row for row in self._waiting if row not in taken]
        return _Wave(rows, tokens, self._draws(rows)) if rows else None

    def _draws(self, rows: list[Row]) -> Iterator[None]:
        """It stops after each token."""
        device, model, sampling = self._policy.device, self._policy.module, rows[0].job.sampling
        stop_ids, table = set(sampling.stop_token_ids), SupportTable()
        is_unchanged = self._policy.watch_weights()
        live = sorted(rows, key=lambda row: (len(row.tokens), row.tokens))
        groups = [list(same) for _, same in groupby(live, key=lambda row: row.tokens)]
        prompts, width = [group[0].tokens for group in groups], len(live[-1].tokens)
        for first, *_ in groups:
            first.job.prefill_tokens += len(first.tokens)
        # A prompt is padded with its own first token, so `ids` also lists exactly the tokens that it has seen.
        ids = torch.tensor([prompt[:1] * (width - len(prompt)) + prompt for prompt in prompts], device=device)
        lengths = torch.tensor([len(prompt) for prompt in prompts], device=device)
        mask = (torch.arange(width, device=device) >= width - lengths[:, None]).long()
        output = model(
            input_ids=ids, attention_mask=mask, position_ids=(mask.cumsum(1) - 1).clamp(min=0), **self._options
        )

        # Each prompt was prefilled once. Selecting its entry once for each member forks it into the group.
        keep = torch.tensor([at for at, group in enumerate(groups) for _ in group], device=device)
        logits, cache, mask = output.logits[keep, -1], getattr(output, self._cache_name), mask[keep]
        cache.reorder_cache(keep)
        seen = None
        if sampling.repetition_penalty != 1:
            seen = torch.zeros_like(logits, dtype=torch.bool).scatter_(1, ids[keep], True)
        while True:
            activity.tick()
            if not is_unchanged():
                raise RolloutError("The model's weights changed while the Transformers decoder was sampling from them.")
            positions = mask.sum(1)
            seeds = torch.tensor([row.seed for row in live], device=device)
            guided, masks = [(row.matcher, at) for at, row in enumerate(live) if row.matcher], None
            if guided:
                masks = torch.full((len(live), -(-logits.shape[1] // 32)), -1, dtype=torch.int32)
                fill_masks(guided, masks.numpy())
                masks = masks.to(device)
            tokens, logprobs, bitmasks = draw(logits, sampling, seeds, positions - 1, seen, masks)
            support = None if bitmasks is None else table.from_bitmasks(bitmasks)
            if sampling.top_logprobs:
                for row, top in zip(live, as_top_logprobs(*likeliest(logits, sampling, seen, bitmasks)), strict=True):
                    row.top_logprobs.append(top)
            advance([(row.matcher, token) for row, token in zip(live, tokens.tolist(), strict=True) if row.matcher])
            for at, (row, token, logprob) in enumerate(zip(live, tokens.tolist(), logprobs.tolist(), strict=True)):
                if not math.isfinite(logprob):
                    raise NonFiniteLogprob(row.index, len(row.logprobs))
                row.extend([token], [logprob], row.share_of(support, at, 1, sampling), token in stop_ids)
            yield
            going = [at for at, row in enumerate(live) if row.finish_reason is None]
            if not going:
                return
            keep = torch.tensor(going, device=device)
            if len(going) < len(live):
                cache.reorder_cache(keep)
            live, ids = [live[at] for at in going], tokens[keep, None]
            mask = torch.nn.functional.pad(mask[keep], (0, 1), value=1)
            seen = None if seen is None else seen[keep].scatter_(1, ids, True)
            inputs = {"input_ids": ids, "attention_mask": mask, "position_ids": positions[keep, None]}
            logits = model(**inputs, **{self._cache_name: cache}, **self._options).logits[:, -1]


class PolicyBackend:
    """Decodes with the policy's own forward pass, so there is nothing to sync or free."""

    version: int | None = None
    sleeps = moves_policy = False
    has_paused_rows, cache_salt = False, b""
    plan: Plan | None = None

    def __init__(self, policy: Policy, processing_class: Any, config: RolloutConfig) -> None:
        if policy.is_sharded:  # each token would be a collective, and ranks draw different numbers of them
            raise ValueError("The Transformers decoder cannot run a model that FSDP or ZeRO-3 has sharded. Use vLLM.")
        adapters = getattr(policy.module, "peft_config", {}).values()
        if any(getattr(adapter, "alora_invocation_tokens", None) for adapter in adapters):
            raise ModelNotServed("The Transformers decoder cannot follow where an activated LoRA begins.")
        self.max_model_len, self.dtype = policy.context_length(config.max_model_len), policy.dtype
        self.device = policy.device
        tokenizer = getattr(processing_class, "tokenizer", processing_class)
        self._decoder = TransformersDecoder(policy, tokenizer, config.memory_budget)

    def check(self, sampling: Sampling, requests: Sequence[EncodedRow]) -> None:
        if sampling.extra:
            raise ValueError(f"`extra` ({', '.join(sampling.extra)}) needs vLLM, and this sampler uses Transformers.")
        for row, request in enumerate(requests):
            if request.images:
                raise ValueError(f"Row {row}: images need vLLM, and this sampler uses Transformers.")

    def describe(self) -> str:
        return "Sampling with the Transformers decoder, without vLLM."

    def why_not_served(self) -> str | None:
        return None

    def compare(self, check: LogprobCheck) -> None:
        try:
            reason = check.why_they_differ(trial_draws(self._decoder, check, self.max_model_len))
        except Exception as error:  # a model may keep its cache in a form of its own
            reason = f"{type(error).__name__}: {error}"
        if reason:
            raise ModelNotServed(f"The Transformers decoder cannot run this model: {reason}.")

    def decoder_key(self, sampling: Sampling, requests: Sequence[EncodedRow]) -> object:
        return None

    def decoder_for(self, sampling: Sampling, requests: Sequence[EncodedRow]) -> Decoder:
        return self._decoder

    def load_weights(self, version: int) -> None:
        self.version = version

    def check_can_pause(self, sampling: Sampling, requests: Sequence[EncodedRow]) -> None:
        pass

    def sleep(self) -> None:
        pass

    def close(self) -> None:
        pass
