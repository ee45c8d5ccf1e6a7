"""Checking that completions came from the current policy, by scoring a few of them again."""

from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np
import torch
from transformers import DynamicCache

from rollout.completion import Completion
from rollout.config import Sampling
from rollout.draw import adjust_logits
from rollout.errors import LogprobsDiffer, PolicyFails
from rollout.model import rounding
from rollout.model.families import family_of
from rollout.model.policy import Policy
from rollout.prompts import EncodedRow
from rollout.ranks.agreement import of_ranks
from rollout.support import Support

# How many rows are scored. The second round runs only if the first is over the limit, as a few tokens can be by chance.
MOST_ROWS = 16
_ROUNDS = (2, MOST_ROWS)
_LAST_TOKENS = 128
_PAIRED_TOKENS = 2048  # a pass over a shorter row waits for the host, so it takes a second row for nothing
_EAGER_TOKENS = 512  # in one pass over a longer row, where attention holds all its scores
# Repeating it makes a trained model lean on attention, where a fault is likeliest.
_TRIAL_TEXT = "When the rain had stopped, the children went down to the river to see how high the water had risen. "


def trial_tokens(policy: Policy, processing_class: Any) -> list[int]:
    """Returns a sentence from which to make prompts for a comparison."""
    tokenizer = getattr(processing_class, "tokenizer", processing_class)
    ids = tokenizer(_TRIAL_TEXT, add_special_tokens=False)["input_ids"]
    return [token % policy.spec.vocab_size for token in ids or [0]]


class Draw(NamedTuple):
    """A completion, with all that it was drawn under."""

    completion: Completion
    request: EncodedRow
    sampling: Sampling
    routes: list[Any] | None = None
    """The experts that its first tokens went through, if the decoder has recorded them."""


ScoredDraw = tuple[Draw, torch.Tensor]  # with the logprobs that the policy has given its tokens


class LogprobCheck:
    def __init__(
        self, policy: Policy, processing_class: Any, dtypes: Sequence[Any], engine_kwargs: Mapping[str, Any]
    ) -> None:
        """`dtypes` are those that sampler and policy compute in. Rounding to the coarsest sets the limit."""
        self.policy, self._processor = policy, processing_class
        # Every decoder computes with a 4-bit base's own values, so that adds only the rounding of its types.
        four_bit = rounding.four_bit_dtypes(policy)
        self._is_quantized = bool(
            (getattr(policy.base, "is_quantized", False) and not four_bit)
            or policy.has_fp8_base
            or engine_kwargs.get("quantization")
            or engine_kwargs.get("kv_cache_dtype", "auto") != "auto"
        )
        self.dtype = rounding.coarsest([*dtypes, *four_bit], policy.device)
        self.rounding: float | None = None if self.dtype in rounding.CEILINGS and not self._is_quantized else 0.0
        """Measured on the first rows that are checked, and again before any rollout is refused."""

    @cached_property
    def trial_tokens(self) -> list[int]:
        return trial_tokens(self.policy, self._processor)

    def can_score(self) -> bool:
        """False while the policy's logits are not finite, which a draw then reports. Raises if it cannot run."""
        try:
            return bool(self._logits(self.trial_tokens[:2], 2, ()).isfinite().any(-1).all())
        except Exception as error:
            raise PolicyFails(error) from error

    def why_they_differ(self, draws: list[Draw]) -> str | None:
        """Collective under sharding. Returns what `run` would raise, as a clause."""
        try:
            self.run(draws, is_collective=self.policy.is_sharded)
        except LogprobsDiffer as error:
            return "its logprobs are {:.3g} a token from the policy's, and rounding explains {:.3g}".format(*error.args)
        return None

    def run(self, draws: list[Draw], is_collective: bool = True) -> torch.Tensor:
        """Returns, for the tokens of all ranks, how far the sampler's logprob is from the policy's.

        Raises `RolloutError` on every rank if any is over the limit. Dropout is off, and no random state changes.
        """
        for count in _ROUNDS:
            chosen = [draws[at] for at in sorted({*np.linspace(0, len(draws) - 1, count, dtype=int)})] if draws else []
            spare = count - len(chosen) if self.policy.is_sharded else 0  # each pass is then a collective
            if self.rounding is None or (self.rounding and count == _ROUNDS[-1]):
                self._measure_rounding(chosen, spare)
            logprobs = torch.cat([torch.zeros(0), *map(self._logprobs, chosen, self._logits_of(chosen))])
            for _ in range(spare):
                self._logits([0], 1, ())
            ranks = of_ranks((_gaps(chosen, logprobs), self.limit(chosen, logprobs)), is_collective)
            over = [(float(gap.mean()), most) for gap, most in ranks if len(gap) and not gap.mean() <= most]
            if not over:
                return torch.cat([gap for gap, _ in ranks])
        raise LogprobsDiffer(*over[0])

    def gaps_within_limit(self, scored: Sequence[ScoredDraw]) -> torch.Tensor | None:
        """Returns what `run` would for these draws, or None if that takes a pass of its own to say."""
        if not scored or self.rounding is None:
            return None
        draws, logprobs = [draw for draw, _ in scored], torch.cat([own[-_LAST_TOKENS:] for _, own in scored])
        gaps = _gaps(draws, logprobs)
        return gaps if gaps.mean() <= self.limit(draws, logprobs) else None

    def limit(self, draws: list[Draw], logprobs: torch.Tensor) -> float:
        """On the mean gap of the tokens of `draws`, to which the policy gives `logprobs`."""
        if not draws:
            return 0.0
        longest = max(len(one.request.tokens) + one.request.max_tokens for one in draws)
        coldest = min(1, *(draw.sampling.temperature or 1 for draw in draws))  # it magnifies rounding
        if self._is_quantized or self.policy.changes_rotary_within(longest):
            return rounding.APPROXIMATE_LIMIT / coldest
        return rounding.limit(self.dtype, self.rounding or 0.0, logprobs) / coldest

    def _measure_rounding(self, draws: list[Draw], spare_passes: int) -> None:
        moves = [rounding.measure(self.policy, self.dtype, partial(self._last_logits, draw)) for draw in draws]
        for _ in range(2 * spare_passes):
            self._logits([0], 1, ())
        # It is never left unset, as ranks that share a model must make the same passes.
        self.rounding = max(float(torch.cat(moves).mean()) if moves else 0.0, torch.finfo().tiny)

    def _logits_of(self, draws: list[Draw]) -> Iterator[torch.Tensor]:
        """Yields each draw's `_last_logits`. Two rows share a pass, where that changes neither's."""
        for pair in (draws[at : at + 2] for at in range(0, len(draws), 2)):
            rows, counts = zip(*map(_scored_part, pair), strict=True)
            images = [image for draw in pair if draw.request.images for image in draw.request.images.pixels]
            # Padding repeats a row's last token, which must not be an image's.
            may_join = not images or (family_of(self.policy.config).takes_images and min(counts) > 1)
            longest = max(map(len, rows))
            is_exact = not self.policy.is_sharded and not self.policy.changes_rotary_within(longest)
            if may_join and is_exact and longest <= _PAIRED_TOKENS:
                yield from self._padded_logits(rows, counts, images)
            else:
                yield from map(self._last_logits, pair)

    def _last_logits(self, draw: Draw) -> torch.Tensor:
        images = draw.request.images
        return self._logits(*_scored_part(draw), images.pixels if images else ())

    def _logprobs(self, draw: Draw, logits: torch.Tensor) -> torch.Tensor:
        """The policy's, of the completion's last tokens, under the settings that they were drawn with."""
        completion, sampling = draw.completion, draw.sampling
        ids, count = [*completion.prompt_token_ids, *completion.token_ids], len(logits)
        tokens, masks, seen = torch.tensor(ids, device=logits.device), None, None
        if isinstance(completion.support, Support):
            masks = completion.support.bitmasks(np.arange(-count, 0), logits.size(1), logits.device)
        if sampling.repetition_penalty != 1:
            places = torch.arange(len(ids), device=logits.device)
            first_seen = places.new_full(logits.shape[1:], len(ids)).scatter_reduce(0, tokens, places, "amin")
            seen = first_seen < places[-count:, None]
        logprobs = adjust_logits(logits, sampling, seen, masks).log_softmax(-1).gather(1, tokens[-count:, None])
        return logprobs[:, 0].cpu()

    def _logits(self, ids: list[int], count: int, images: Sequence[Any]) -> torch.Tensor:
        """Of the last `count` positions."""
        return self._padded_logits([ids], [count], images)[0]

    @torch.no_grad()
    def _padded_logits(
        self, rows: Sequence[list[int]], counts: Sequence[int], images: Sequence[Any]
    ) -> list[torch.Tensor]:
        """Padding is on the right, where no token attends to it."""
        policy, width = self.policy, max(map(len, rows))
        ids = torch.tensor([row + row[-1:] * (width - len(row)) for row in rows], device=policy.device)
        inputs: dict[str, Any] = {"input_ids": ids, "use_cache": False}
        if images:
            text = self._processor.image_token * len(images)
            made = self._processor(text=[text], images=[list(images)], return_tensors="pt")
            # Gemma 3's processor has the token before an image as its `image_token`.
            is_image = inputs["input_ids"] == getattr(policy.config, "image_token_id", -1)
            for name, value in made.to(policy.device, dtype=policy.dtype).items():
                if name not in ("input_ids", "attention_mask"):
                    inputs[name] = is_image.long() if name.endswith("token_type_ids") else value
        spans = [range(len(row) - count, len(row)) for row, count in zip(rows, counts, strict=True)]
        places = list(range(width))
        if policy.forward_takes("logits_to_keep"):
            places = sorted(set().union(*spans))
            inputs["logits_to_keep"] = len(places) if len(rows) == 1 else ids.new_tensor(places)
        with policy.evaluating():
            if width > _PAIRED_TOKENS and not images and self._runs_in_chunks():
                cache, known = DynamicCache(config=policy.config), places[0]
                inputs |= {"input_ids": ids[:, known:], policy.cache_name: cache, "use_cache": True}
                for chunk in ids[:, :known].split(_EAGER_TOKENS, 1):
                    policy.module(**inputs | {"input_ids": chunk, "logits_to_keep": 1})
            logits = policy.module(**inputs).logits[:, -len(places) :]
        return [own[places.index(span[0]) :][: len(span)] for own, span in zip(logits, spans, strict=True)]

    def _runs_in_chunks(self) -> bool:
        """Eager attention, gpt-oss's default, takes tens of GiB for 8,192 tokens. No packed pass needs that room."""
        policy, family = self.policy, family_of(self.policy.config)
        is_eager = policy.config.get_text_config()._attn_implementation == "eager"
        has_plain_cache = family.packed_as == "Llama" and not policy.has_virtual_tokens
        return is_eager and has_plain_cache and not policy.is_sharded and not policy.rotary_depends_on_length


def _gaps(draws: list[Draw], logprobs: torch.Tensor) -> torch.Tensor:
    sampled = [value for draw in draws for value in draw.completion.logprobs[-_LAST_TOKENS:]]
    return (logprobs - torch.tensor(sampled)).abs()


def _scored_part(draw: Draw) -> tuple[list[int], int]:
    """Returns the tokens that the policy is given, and at how many of the last it is scored."""
    completion = draw.completion
    return [*completion.prompt_token_ids, *completion.token_ids[:-1]], min(len(completion.token_ids), _LAST_TOKENS)
