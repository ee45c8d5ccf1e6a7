"""One call: checking its arguments, and handing over its completions as a list, a stream or a future."""

from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import CancelledError, Future, InvalidStateError
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import islice
from typing import Any

from rollout.batching.batch import Request
from rollout.batching.groups import Job
from rollout.batching.stops import StopStrings
from rollout.completion import Completion, Stats
from rollout.config import Sampling, check_whole
from rollout.model.check import Draw
from rollout.model.policy import Policy
from rollout.prompts import EncodedRow, Prompt

MAX_COMPLETIONS = 1 << 20


def listed(prompts: Any) -> Any:
    """An iterator is read before any lock is taken, as it may wait for other calls."""
    is_lazy = hasattr(prompts, "__iter__") and not hasattr(prompts, "__len__")
    return list(islice(prompts, MAX_COMPLETIONS + 1)) if is_lazy else prompts


def checked_rows(prompts: Any, n: int) -> Any:
    check_whole("n", n, 1)
    if isinstance(prompts, str | bytes | Mapping | Prompt) or not hasattr(prompts, "__iter__"):
        raise ValueError(f"`prompts` must be a list of rows, not one {type(prompts).__name__}. Put it in a list.")
    if len(prompts) * n > MAX_COMPLETIONS:
        raise ValueError(f"The call asks for {len(prompts) * n} completions. The limit is {MAX_COMPLETIONS}.")
    return prompts


def eos_token_ids(policy: Policy, tokenizer: Any) -> set[int]:
    """The tokenizer's and the model's. Chat models often end a turn with another id than the tokenizer's."""
    declared = getattr(policy.base, "generation_config", policy.config).eos_token_id
    tokens = [tokenizer.eos_token_id, *(declared if isinstance(declared, list | tuple) else [declared])]
    return {token for token in tokens if token is not None and 0 <= token < policy.spec.vocab_size}


def resolved_for(policy: Policy, tokenizer: Any, sampling: Sampling) -> Sampling:
    """Check `sampling` against the model, and fold the end-of-sequence ids into its stop tokens."""
    if not isinstance(sampling, Sampling):
        raise ValueError(f"`sampling` must be a `Sampling`, not {type(sampling).__name__}.")
    vocab_size = policy.spec.vocab_size
    for name in ("logit_bias", "stop_token_ids"):
        if (token := max(getattr(sampling, name), default=0)) >= vocab_size:
            raise ValueError(f"`{name}` holds token id {token}, outside the model's vocabulary of {vocab_size}.")
    stop_ids = set(sampling.stop_token_ids)
    if not sampling.ignore_eos:
        stop_ids |= eos_token_ids(policy, tokenizer)
    top_k = sampling.top_k if 0 < sampling.top_k < vocab_size else 0
    return replace(
        sampling,
        stop_token_ids=sorted(map(int, stop_ids)),
        top_k=top_k,
        top_logprobs=min(sampling.top_logprobs, vocab_size),
    )


@dataclass(eq=False)
class Call:
    requests: list[EncodedRow]
    """Its own rows. Under tensor parallelism the job also has the other ranks'."""
    sampling: Sampling
    job: Job
    sources: list[int]
    """For each of its rows, the job's row whose sample it takes."""
    decode: Callable[[list[int]], Any]
    seconds: dict[str, float]
    stops: StopStrings | None = None
    _made: dict[int, Completion] = field(default_factory=dict)

    def completions(self, rows: range | None = None) -> list[Completion]:
        return [self._completion(row) for row in (range(len(self.sources)) if rows is None else rows)]

    def draws(self) -> list[Draw]:
        rows = zip(self.completions(), self.requests, self.sources, strict=True)
        return [Draw(one, request, self.sampling, self.job.routes.get(source)) for one, request, source in rows]

    def as_they_end(self, n: int, wait: Callable[[int], None]) -> Iterator[tuple[int, list[Completion]]]:
        """Each input row with its `n` completions. `wait` returns once the job has more than so many samples."""
        takers: dict[int, list[int]] = {}
        for row, source in enumerate(self.sources):
            takers.setdefault(source, []).append(row // n)
        lacking = [n] * (len(self.sources) // n)
        for seen in range(len(takers)):
            wait(seen)
            for index in takers[self.job.finished[seen]]:
                lacking[index] -= 1
                if not lacking[index]:
                    yield index, self.completions(range(index * n, index * n + n))

    def stats(self, decoder: str, memory: dict[str, int]) -> Stats:
        completions = self.completions()
        return Stats(
            rows=len(completions),
            unique_prompts=len(self.job.groups),
            decoder=decoder,
            prompt_tokens=sum(len(request.tokens) for request in self.requests),
            prefill_tokens=self.job.prefill_tokens,
            completion_tokens=sum(len(completion.token_ids) for completion in completions),
            cut_short=sum(completion.finish_reason == "length" for completion in completions),
            seconds=self.seconds,
            memory=memory,
            accepted_drafts=sum(self.job.samples[source].accepted_drafts for source in self.sources),
        )

    @cached_property
    def _prompts(self) -> dict[int, list[int]]:
        return {one.row: ids for group in self.job.groups for ids in [group.prompt.tolist()] for one in group.members}

    def _completion(self, row: int) -> Completion:
        if row not in self._made:
            prompt, sample = self._prompts[self.sources[row]], self.job.samples[self.sources[row]]
            completion = sample.completion(prompt, self.decode)
            if self.stops and sample.finish_reason == "stop":
                completion.stop_string = self.stops.at_end(prompt + sample.token_ids, len(prompt))
            self._made.setdefault(row, completion)
        return self._made[row]


def resolve(future: Future[list[Completion]], call: Call, ticket: Request) -> None:
    with suppress(InvalidStateError):  # it was cancelled
        if ticket.error:
            future.set_exception(ticket.error)
        else:
            future.set_result(call.completions())
    if future.cancelled():
        future.set_running_or_notify_cancel()  # or `concurrent.futures.wait` would never see it end


def abort_if_cancelled(ticket_of: Callable[[], Request | None], future: Future[Any]) -> None:
    """The ticket is held weakly, so that a future which is kept does not keep the engine."""
    if future.cancelled() and (ticket := ticket_of()):
        ticket.abort(CancelledError())
