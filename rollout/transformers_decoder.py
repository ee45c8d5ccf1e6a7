"""Decoding with the policy itself, for installs without vLLM."""

import inspect
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch

from rollout.config import Sampling
from rollout.constraints.masks import advance, fill_masks
from rollout.draw import draw
from rollout.errors import NonFiniteLogprob
from rollout.groups import Decoded, Group
from rollout.memory.sizes import budget_bytes, held_bytes
from rollout.policy import Policy
from rollout.ranks.activity import activity
from rollout.rows import Row
from rollout.stops import StopStrings
from rollout.support import SupportTable

_MAX_WAVE_ROWS = 512


class TransformersDecoder:
    name = "transformers"

    def __init__(self, policy: Policy, tokenizer: Any, budget: str | float = "auto") -> None:
        self._policy, self._tokenizer, self._budget = policy, tokenizer, budget
        trims_logits = "logits_to_keep" in inspect.signature(type(policy.base).forward).parameters
        self._options = {"use_cache": True} | ({"logits_to_keep": 1} if trims_logits else {})

    @torch.no_grad()
    def decode(self, groups: Sequence[Group], sampling: Sampling) -> Decoded:
        samples, prefilled = {}, 0
        with self._policy.evaluating():
            for wave in self._waves(groups):
                samples.update({row.index: row.sample() for row in self._decode_wave(wave, sampling)})
                prefilled += sum(len(group.prompt) for group in wave)
        return Decoded(samples, prefilled)

    def _waves(self, groups: Sequence[Group]) -> Iterator[list[Group]]:
        """Batches of similar prompt lengths whose padded KV cache fits in memory."""
        device = self._policy.device
        token_bytes = self._policy.spec.kv_bytes(self._policy.dtype)
        state = self._policy.spec.state_bytes // token_bytes
        # The cache is copied as it grows, and prefill needs room for activations.
        held = held_bytes(device)
        capacity = (budget_bytes(self._budget, device, held) - held) // 4 // token_bytes
        wave: list[Group] = []
        rows = longest = 0
        for group in sorted(groups, key=lambda group: len(group.prompt)):
            for index, member in enumerate(group.members):
                longest = max(longest, member.max_tokens)
                if rows == _MAX_WAVE_ROWS or (rows and (rows + 1) * (len(group.prompt) + longest + state) > capacity):
                    yield wave
                    wave, rows, longest = [], 0, member.max_tokens
                if not wave or index == 0:
                    wave.append(replace(group, members=[]))
                wave[-1].members.append(member)
                rows += 1
        yield wave

    def _decode_wave(self, groups: list[Group], sampling: Sampling) -> list[Row]:
        device, model = self._policy.device, self._policy.module
        stops, stop_ids = StopStrings(self._tokenizer, sampling.stop), set(sampling.stop_token_ids)
        table = SupportTable()
        width = max(len(group.prompt) for group in groups)
        # A prompt is padded with its own first token, so `ids` also lists exactly the tokens that it has seen.
        ids = torch.tensor([g.prompt[:1] * (width - len(g.prompt)) + g.prompt for g in groups], device=device)
        lengths = torch.tensor([len(group.prompt) for group in groups], device=device)
        mask = (torch.arange(width, device=device) >= width - lengths[:, None]).long()
        output = model(
            input_ids=ids, attention_mask=mask, position_ids=(mask.cumsum(1) - 1).clamp(min=0), **self._options
        )

        rows = live = [Row(group, member) for group in groups for member in group.members]
        # Each prompt was prefilled once. Selecting its entry once for each member forks it into the group.
        keep = torch.tensor([at for at, group in enumerate(groups) for _ in group.members], device=device)
        logits, cache, mask = output.logits[keep, -1], output.past_key_values, mask[keep]
        cache.reorder_cache(keep)
        seen = None
        if sampling.repetition_penalty != 1:
            seen = torch.zeros_like(logits, dtype=torch.bool).scatter_(1, ids[keep], True)
        while True:
            activity.tick()
            positions = mask.sum(1)
            seeds = torch.tensor([row.seed for row in live], device=device)
            guided, masks = [(row.matcher, at) for at, row in enumerate(live) if row.matcher], None
            if guided:
                masks = torch.full((len(live), -(-logits.shape[1] // 32)), -1, dtype=torch.int32)
                fill_masks(guided, masks.numpy())
                masks = masks.to(device)
            tokens, logprobs, bitmasks = draw(logits, sampling, seeds, positions - 1, seen, masks)
            support = None if bitmasks is None else table.from_bitmasks(bitmasks)
            advance([(row.matcher, token) for row, token in zip(live, tokens.tolist(), strict=True) if row.matcher])
            for at, (row, token, logprob) in enumerate(zip(live, tokens.tolist(), logprobs.tolist(), strict=True)):
                if not math.isfinite(logprob):
                    raise NonFiniteLogprob(row.index, len(row.logprobs))
                row.extend([token], [logprob], row.share_of(support, at, 1, sampling), token in stop_ids, stops)
            going = [at for at, row in enumerate(live) if row.finish_reason is None]
            if not going:
                return rows
            keep = torch.tensor(going, device=device)
            if len(going) < len(live):
                cache.reorder_cache(keep)
            live, ids = [live[at] for at in going], tokens[keep, None]
            mask = torch.nn.functional.pad(mask[keep], (0, 1), value=1)
            seen = None if seen is None else seen[keep].scatter_(1, ids, True)
            inputs = {"input_ids": ids, "attention_mask": mask, "position_ids": positions[keep, None]}
            logits = model(**inputs, past_key_values=cache, **self._options).logits[:, -1]
