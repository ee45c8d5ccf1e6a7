"""Decoding through vLLM's own scheduler: one request for each group."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch

from rollout.backends.vllm import internals
from rollout.backends.vllm.engine import Engine
from rollout.backends.vllm.supports import Ranking, filtered_support, ranking_width, replay
from rollout.batching.groups import Decoder, Group, Job, Member, Progress, Sample, derive_seed
from rollout.batching.stops import StopStrings
from rollout.completion import as_top_logprobs
from rollout.config import MIN_P_LAST_PROCESSOR, Sampling, reorders_filters
from rollout.constraints.masks import Grammar
from rollout.errors import NonFiniteLogprob, RolloutError
from rollout.ranks.activity import activity
from rollout.support import Support

_MAX_REQUEST_ROWS = 16384  # vLLM's limit on `n`
_MAX_LOGPROBS_HELD = 1 << 22  # vLLM returns each as Python objects
_ENDS = ("stop", "length")


class EngineDecoder(Decoder):
    name = "engine"

    def __init__(self, engine: Engine, vocab_size: int) -> None:
        self._engine, self._vocab_size = engine, vocab_size
        self._open: dict[str, tuple[Job, Group, list[Member]]] = {}  # by vLLM's id for the request
        self._outputs: dict[str, Any] = {}  # of the requests that have ended

    def check(self, sampling: Sampling) -> None:
        try:
            _params(sampling)
        except (TypeError, ValueError) as error:
            raise ValueError(f"vLLM refused `extra` ({', '.join(sampling.extra)}): {error}") from error

    def add(self, job: Job) -> None:
        processors = internals.config_of(self._engine.llm).model_config.logits_processors or ()
        if reorders_filters(job.sampling) and MIN_P_LAST_PROCESSOR not in processors:
            raise ValueError(
                "vLLM's engine decoder applies `min_p` before `top_p`. For Transformers' order, set "
                f'`engine_kwargs={{"logits_processors": ["{MIN_P_LAST_PROCESSOR}"]}}`.'
            )
        requests = [(group, members) for group in job.unfinished() for members in _requests(group.members)]
        width = max(self._width(job.sampling), job.sampling.top_logprobs)
        params = [
            _params(job.sampling, group.grammar, logprobs=width, **_own_options(members)) for group, members in requests
        ]
        prompts = [_prompt(group, job.cache_salt_of(first), _drawn_before(first)) for group, (first, *_) in requests]
        names = self._enqueue(prompts, params)
        self._open |= {name: (job, *request) for name, request in zip(names, requests, strict=True)}

    def step(self) -> bool:
        if not self._outputs:
            self._step()
        ended = [(*self._open.pop(name), self._outputs.pop(name)) for name in list(self._outputs)]
        for job in dict.fromkeys(job for job, *_ in ended):
            self._finish(job, [request for owner, *request in ended if owner is job])
        return bool(ended)

    def abort(self, job: Job) -> None:
        names = self._names(job)
        self._engine.llm.llm_engine.abort_request(names)
        for name in names:
            del self._open[name]
            self._outputs.pop(name, None)

    def pause(self, job: Job) -> None:
        names = self._names(job)
        self._outputs |= internals.abort_with_outputs(self._engine.llm, names)
        self._finish(job, [(*self._open.pop(name)[1:], self._outputs.pop(name)) for name in names], is_pausing=True)

    def reset(self) -> None:
        self._open, self._outputs = {}, {}
        internals.abort_requests(self._engine.llm)
        self._engine.reset_caches()  # vLLM indexes a block when it schedules it, before it is computed

    def _names(self, job: Job) -> list[str]:
        return [name for name, (owner, *_) in self._open.items() if owner is job]

    def _width(self, sampling: Sampling) -> int:
        """Returns how many top logprobs it takes to find the support.

        It is 0 with `extra`, whose effect on the distribution cannot be replayed, so the filters' support is then
        unknown.
        """
        return 0 if sampling.extra else ranking_width(sampling, self._vocab_size)

    def _finish(self, job: Job, requests: list[Any], is_pausing: bool = False) -> None:
        drawn = {
            member.row: (group, member, completion)
            for group, members, output in requests
            for member, completion in zip(members, _completions(group, members, output), strict=True)
            if completion.token_ids or not is_pausing
        }
        rankings = {row: _checked_ranking(row, completion, is_pausing) for row, (*_, completion) in drawn.items()}
        guided = {row: (g.grammar.start, list(c.token_ids)) for row, (g, _, c) in drawn.items() if g.grammar}
        supports = replay(guided, self._vocab_size)
        samples = {}
        for row, (group, member, completion) in drawn.items():
            tokens = list(completion.token_ids)
            support = supports.get(row)
            cache_salt = job.cache_salt_of(member)
            if self._width(job.sampling):
                ask = partial(self._rank_next, group, cache_salt, _drawn_before(member), tokens)
                support = filtered_support(rankings[row], job.sampling, self._vocab_size, support, ask)
            sample = Sample(tokens, rankings[row].logprobs[:, 0].tolist(), completion.finish_reason, support)
            if count := job.sampling.top_logprobs:
                ids, logprobs = (part[:, 1 : 1 + count] for part in rankings[row])
                sample.top_logprobs = as_top_logprobs(logprobs, ids)
            samples[row] = self._joined(group, member.progress, sample, job.sampling), cache_salt
        job.prefill_tokens += sum(self._prefill_tokens(members[0], output) for _, members, output in requests)
        for row, (sample, cache_salt) in samples.items():  # all or none, as a request's rows share its seed
            if sample.finish_reason in _ENDS:
                job.finish(row, sample)
            else:
                job.paused[row] = Progress(
                    sample.token_ids, sample.logprobs, sample.support, cache_salt, top_logprobs=sample.top_logprobs
                )

    def _joined(self, group: Group, before: Progress | None, rest: Sample, sampling: Sampling) -> Sample:
        """Joins a row's draws from before and after a pause.

        vLLM sees the earlier ones as prompt, so it misses a stop string that began among them.
        """
        if before is None:
            return rest
        tokens, start = before.token_ids + rest.token_ids, len(group.prompt)
        stops = StopStrings(self._engine.llm.get_tokenizer(), sampling.stop)
        stop = stops.find([*group.prompt, *tokens], start, start + len(before.token_ids))
        count, reason = (len(tokens), rest.finish_reason) if stop is None else (stop - start, "stop")
        support = Support.join([before.support, rest.support])[:count] if before.support and rest.support else None
        logprobs, top = before.logprobs + rest.logprobs, (before.top_logprobs or []) + (rest.top_logprobs or [])
        return Sample(tokens[:count], logprobs[:count], reason, support, top_logprobs=top[:count] or None)  # type: ignore[arg-type]

    def _enqueue(self, prompts: Sequence[dict[str, Any]], params: Any) -> list[str]:
        with _as_our_error():
            return internals.enqueue(self._engine.llm, prompts, params)

    def _step(self) -> None:
        engine = self._engine.llm.llm_engine
        if not engine.has_unfinished_requests():
            raise RolloutError("vLLM has dropped a request without an answer.")
        # A CPU's sampler advances torch's generator. Putting it back from another thread would repeat the user's draws.
        restores = self._engine.device.type == "cpu" and threading.current_thread() is threading.main_thread()
        with _as_our_error(), torch.random.fork_rng([], enabled=restores):
            self._outputs |= {output.request_id: output for output in engine.step() if output.finished}
        activity.tick()

    def _generate(self, prompts: Sequence[dict[str, Any]], params: Any) -> list[Any]:
        """Runs requests to their end, and returns their outputs. The open jobs advance meanwhile."""
        names = self._enqueue(prompts, params)
        while not self._outputs.keys() >= set(names):
            self._step()
        return [self._outputs.pop(name) for name in names]

    def _rank_next(
        self, group: Group, cache_salt: bytes, before: list[int], tokens: list[int],
        lengths: Sequence[int], sampling: Sampling, width: int,
    ) -> Ranking:  # fmt: skip
        params = _params(sampling, max_tokens=1, seed=0, logprobs=width)
        step = max(1, _MAX_LOGPROBS_HELD // width)
        prompts = [_prompt(group, cache_salt, before + tokens[:length]) for length in lengths]
        rankings = [
            Ranking.of(output.outputs[0])
            for start in range(0, len(prompts), step)
            for output in self._generate(prompts[start : start + step], params)
        ]
        return Ranking(*map(np.concatenate, zip(*rankings, strict=True)))

    def _prefill_tokens(self, first: Member, output: Any) -> int:
        """Estimates a request's prefilled tokens. vLLM reports the cache hits of only one row of each request."""
        config = internals.config_of(self._engine.llm).cache_config
        length = len(output.prompt_token_ids)
        started = sum(bool(completion.token_ids) for completion in output.outputs)
        if first.progress or not started:
            return started * (length - (output.num_cached_tokens or 0))
        unshared = (length - 1) % config.block_size + 1 if config.enable_prefix_caching else length
        return length + unshared * (started - 1)


@contextmanager
def _as_our_error() -> Iterator[None]:
    try:
        yield
    except ValueError:
        raise
    except Exception as error:
        raise RolloutError(f"vLLM failed while generating: {error!r}") from error


def _completions(group: Group, members: list[Member], output: Any) -> list[Any]:
    row = members[0].row
    by_index = {completion.index: completion for completion in output.outputs}
    if sorted(by_index) != list(range(len(members))):
        raise RolloutError(f"vLLM returned {len(by_index)} of {len(members)} samples for row {row}.")
    if group.images and list(output.prompt_token_ids) != [*group.prompt, *_drawn_before(members[0])]:
        raise RolloutError(
            f"vLLM made {len(output.prompt_token_ids)} tokens of row {row} and its images, and they are not the "
            f"processor's {len(group.prompt)}. Check `mm_processor_kwargs` in `engine_kwargs`."
        )
    return [by_index[index] for index in range(len(members))]


def _checked_ranking(row: int, completion: Any, is_pausing: bool) -> Ranking:
    expected = (*_ENDS, "abort") if is_pausing else _ENDS
    if completion.finish_reason not in expected or not completion.token_ids:
        raise RolloutError(
            f"vLLM ended row {row} with {completion.finish_reason!r} after {len(completion.token_ids)} tokens."
        )
    ranking = Ranking.of(completion)
    if not (finite := np.isfinite(ranking.logprobs[:, 0])).all():
        raise NonFiniteLogprob(row, int(finite.argmin()))
    return ranking


def _drawn_before(member: Member) -> list[int]:
    return member.progress.token_ids if member.progress else []


def _prompt(group: Group, cache_salt: bytes, drawn: Sequence[int]) -> dict[str, Any]:
    salted = {"cache_salt": cache_salt.hex()} if cache_salt else {}
    if group.images is None:
        return {"prompt_token_ids": [*group.prompt, *drawn], **salted}
    data = {"image": list(group.images.pixels)}
    return {"prompt_token_ids": [*group.images.placeholder_ids, *drawn], "multi_modal_data": data, **salted}


def _own_options(members: list[Member]) -> dict[str, int]:
    """Returns a request's `n`, `max_tokens` and `seed`.

    A row that resumes after a pause gets a new seed, or it would repeat the noise of its first draws.
    """
    first, drawn = members[0], len(_drawn_before(members[0]))
    seed = derive_seed(first.seed, drawn) if drawn else first.seed
    return {"n": len(members), "max_tokens": first.max_tokens - drawn, "seed": seed}


def _requests(members: list[Member]) -> list[list[Member]]:
    """Splits a group into requests. A request has one prompt and one token limit, so rows must agree in both."""
    if any(member.progress for member in members):
        return [[member] for member in members]
    alike: dict[int, list[Member]] = {}
    for member in members:
        alike.setdefault(member.max_tokens, []).append(member)
    return [
        same[at : at + _MAX_REQUEST_ROWS] for same in alike.values() for at in range(0, len(same), _MAX_REQUEST_ROWS)
    ]


def _params(sampling: Sampling, grammar: Grammar | None = None, **request: Any) -> Any:
    options: dict[str, Any] = {
        "temperature": float(sampling.temperature),
        "top_p": float(sampling.top_p),
        "top_k": int(sampling.top_k),
        "min_p": float(sampling.min_p),
        "repetition_penalty": float(sampling.repetition_penalty),
        "logit_bias": {int(token): float(bias) for token, bias in sampling.logit_bias.items()} or None,
        "stop": list(sampling.stop),
        "stop_token_ids": list(sampling.stop_token_ids),
        "ignore_eos": True,  # the stop tokens already hold every end-of-sequence id that counts
        "max_tokens": int(sampling.max_tokens),
        "detokenize": bool(sampling.stop),
        "skip_special_tokens": False,
        "spaces_between_special_tokens": False,
        "flat_logprobs": True,
        "structured_outputs": grammar and internals.StructuredOutputsParams(grammar=grammar.lark),
    }
    options |= {**sampling.extra, **request}
    if reorders_filters(sampling):
        filters = options.pop("top_k"), options.pop("top_p"), options.pop("min_p")
        options["extra_args"] = {**(options.get("extra_args") or {}), "min_p_last": filters}
    if "min_tokens" in options and request:  # a row's own limit wins
        options["min_tokens"] = min(options["min_tokens"], options["max_tokens"])
    return (internals.HotSamplingParams if sampling.temperature > 2 else internals.SamplingParams)(**options)
