"""A row while one of our own decoders is extending it."""

from array import array
from collections.abc import Sequence

from rollout.batching.groups import Group, Job, Member, Progress, Sample
from rollout.batching.stops import StopStrings
from rollout.completion import FinishReason, TopLogprobs
from rollout.config import Sampling, is_filtered
from rollout.errors import check_matcher
from rollout.support import Support


class Row:
    def __init__(self, job: Job, group: Group, member: Member, stops: StopStrings) -> None:
        self.job = job
        self.index, self.seed = member.row, member.seed
        self._stops = stops
        self.tokens = group.prompt[:]
        self.prompt_length = len(group.prompt)
        self.max_length = len(group.prompt) + member.max_tokens
        self.logprobs = array("f")
        self.supports: list[Support] = []
        self.top_logprobs: TopLogprobs = []
        """The decoder adds to it before each `extend`, if they are asked for."""
        self._accepted_drafts = member.progress.accepted_drafts if member.progress else 0
        self.matcher = group.grammar.start.deep_copy() if group.grammar else None
        """Follows the row through its constraint. The decoder advances it."""
        self.finish_reason: FinishReason | None = None
        self.cache_salt = job.cache_salt_of(member)
        job.live[member.row] = self.progress
        if drawn := member.progress:
            self.tokens.extend(drawn.token_ids)
            self.logprobs.extend(drawn.logprobs)
            self.top_logprobs += drawn.top_logprobs or []
            if drawn.support:
                self.supports.append(drawn.support)
            if self.matcher:
                self.matcher.consume_tokens(drawn.token_ids)

    def extend(
        self, tokens: Sequence[int], logprobs: Sequence[float], support: Support | None, stopped: bool,
        drafted: bytes = b"",
    ) -> None:  # fmt: skip
        """Take new draws, and finish if they end the row. `stopped` says that the last is a stop token.

        `drafted` has a 1 for each draw that an accepted draft saved a step for, and a 0 for the others.
        """
        check_matcher(self.index, self.matcher)
        checked = len(self.tokens)
        self.tokens.extend(tokens)
        self.logprobs.extend(logprobs)
        if support is not None:
            self.supports.append(support)
        if (end := self._stops.find(self.tokens, self.prompt_length, checked)) is not None:
            del self.tokens[end:]
            stopped = True
        self._accepted_drafts += drafted.count(1, 0, len(self.tokens) - checked)
        if stopped or len(self.tokens) == self.max_length:
            self.finish_reason = "stop" if stopped else "length"
            self.job.finish(self.index, self.sample())

    def share_of(self, support: Support | None, start: int, count: int, sampling: Sampling) -> Support | None:
        """Returns this row's slice of a batch's support. An unconstrained, unfiltered row has none."""
        return support[start : start + count] if support and (self.matcher or is_filtered(sampling)) else None

    def sample(self) -> Sample:
        assert self.finish_reason is not None
        drawn = self.progress()
        return Sample(
            drawn.token_ids,
            drawn.logprobs,
            self.finish_reason,
            drawn.support,
            drawn.accepted_drafts,
            drawn.top_logprobs,
        )

    def progress(self) -> Progress:
        tokens = self.tokens[self.prompt_length :].tolist()
        support = Support.join(self.supports)[: len(tokens)] if self.supports else None
        logprobs, top_logprobs = self.logprobs[: len(tokens)].tolist(), self.top_logprobs[: len(tokens)] or None
        return Progress(tokens, logprobs, support, self.cache_salt, self._accepted_drafts, top_logprobs)
