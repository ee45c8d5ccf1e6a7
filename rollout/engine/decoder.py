"""Decoding through vLLM's own scheduler: one request for each group."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch

from rollout.config import Sampling
from rollout.constraints.masks import Grammar
from rollout.engine import internals
from rollout.engine.engine import Engine
from rollout.engine.supports import Ranking, filtered_support, ranking_width, replay
from rollout.errors import NonFiniteLogprob, RolloutError
from rollout.groups import Decoder, Group, Job, Member, Sample
from rollout.ranks.activity import activity

_MAX_REQUEST_ROWS = 16384  # vLLM's limit on `n`
_MAX_LOGPROBS_HELD = 1 << 22  # vLLM returns each as Python objects


class EngineDecoder(Decoder):
    name = "engine"

    def __init__(self, engine: Engine, vocab_size: int) -> None:
        self._engine, self._vocab_size = engine, vocab_size
        self._open: dict[str, tuple[Job, Group, list[Member]]] = {}  # by vLLM's id for the request
        self._outputs: dict[str, Any] = {}  # of those that have ended

    def check(self, sampling: Sampling) -> None:
        try:
            _params(sampling)
        except (TypeError, ValueError) as error:
            raise ValueError(f"vLLM refused `extra` ({', '.join(sampling.extra)}): {error}") from error

    def add(self, job: Job) -> None:
        requests = [(group, members) for group in job.unfinished() for members in _by_limit(group.members)]
        own = [{"n": len(some), "max_tokens": some[0].max_tokens, "seed": some[0].seed} for _, some in requests]
        params = [
            _params(job.sampling, group.grammar, logprobs=self._width(job.sampling), **options)
            for (group, _), options in zip(requests, own, strict=True)
        ]
        names = self._enqueue([_prompt(group) for group, _ in requests], params)
        self._open |= {name: (job, *request) for name, request in zip(names, requests, strict=True)}

    def step(self) -> bool:
        if not self._outputs:
            self._step()
        ended = [(*self._open.pop(name), self._outputs.pop(name)) for name in list(self._outputs)]
        for job in dict.fromkeys(job for job, *_ in ended):
            self._finish(job, [request for owner, *request in ended if owner is job])
        return bool(ended)

    def abort(self, job: Job) -> None:
        names = [name for name, (owner, *_) in self._open.items() if owner is job]
        self._engine.llm.llm_engine.abort_request(names)
        for name in names:
            del self._open[name]
            self._outputs.pop(name, None)

    def reset(self) -> None:
        self._open, self._outputs = {}, {}
        internals.abort_requests(self._engine.llm)
        self._engine.reset_caches()  # vLLM indexes a block when it schedules it, before it is computed

    def _width(self, sampling: Sampling) -> int:
        """What `extra` does to the distribution cannot be replayed, so the filters' support is then unknown."""
        return 0 if sampling.extra else ranking_width(sampling, self._vocab_size)

    def _finish(self, job: Job, requests: list[Any]) -> None:
        drawn = {
            member.row: (group, completion)
            for group, members, output in requests
            for member, completion in zip(members, _completions(group, members, output), strict=True)
        }
        rankings = {row: _checked_ranking(row, completion) for row, (_, completion) in drawn.items()}
        guided = {row: (group.grammar.start, list(c.token_ids)) for row, (group, c) in drawn.items() if group.grammar}
        supports, samples = replay(guided, self._vocab_size), {}
        for row, (group, completion) in drawn.items():
            tokens, support = list(completion.token_ids), supports.get(row)
            if self._width(job.sampling):
                ask = partial(self._rank_next, group, tokens)
                support = filtered_support(rankings[row], job.sampling, self._vocab_size, support, ask)
            samples[row] = Sample(tokens, rankings[row].logprobs[:, 0].tolist(), completion.finish_reason, support)
        job.prefill_tokens += self._prefill_tokens([output for *_, output in requests])
        for row, sample in samples.items():  # all or none, as a request's rows share its seed
            job.finish(row, sample)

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
        """The open jobs go on meanwhile."""
        names = self._enqueue(prompts, params)
        while not self._outputs.keys() >= set(names):
            self._step()
        return [self._outputs.pop(name) for name in names]

    def _rank_next(
        self, group: Group, tokens: list[int], lengths: Sequence[int], sampling: Sampling, width: int
    ) -> Ranking:
        params = _params(sampling, max_tokens=1, seed=0, logprobs=width)
        prompts, step = [_prompt(group, tokens[:length]) for length in lengths], max(1, _MAX_LOGPROBS_HELD // width)
        rankings = [
            Ranking.of(output.outputs[0])
            for start in range(0, len(prompts), step)
            for output in self._generate(prompts[start : start + step], params)
        ]
        return Ranking(*map(np.concatenate, zip(*rankings, strict=True)))

    def _prefill_tokens(self, outputs: list[Any]) -> int:
        """An estimate, since vLLM reports the cache hits of only one row of each request."""
        config = internals.config_of(self._engine.llm).cache_config
        total = 0
        for output in outputs:
            length = len(output.prompt_token_ids)
            unshared = (length - 1) % config.block_size + 1 if config.enable_prefix_caching else length
            total += length + unshared * (len(output.outputs) - 1)
        return total


@contextmanager
def _as_our_error() -> Iterator[None]:
    try:
        yield
    except ValueError:
        raise
    except Exception as error:
        raise RolloutError(f"vLLM failed while generating: {error!r}") from error


def _completions(group: Group, members: list[Member], output: Any) -> list[Any]:
    row, by_index = members[0].row, {completion.index: completion for completion in output.outputs}
    if sorted(by_index) != list(range(len(members))):
        raise RolloutError(f"vLLM returned {len(by_index)} of {len(members)} samples for row {row}.")
    if group.pictures and list(output.prompt_token_ids) != group.prompt.tolist():
        raise RolloutError(
            f"vLLM made {len(output.prompt_token_ids)} tokens of row {row} and its images, and they are not the "
            f"processor's {len(group.prompt)}. Check `mm_processor_kwargs` in `engine_kwargs`."
        )
    return [by_index[index] for index in range(len(members))]


def _checked_ranking(row: int, completion: Any) -> Ranking:
    if completion.finish_reason not in ("stop", "length") or not completion.token_ids:
        raise RolloutError(
            f"vLLM ended row {row} with {completion.finish_reason!r} after {len(completion.token_ids)} tokens."
        )
    ranking = Ranking.of(completion)
    if not (finite := np.isfinite(ranking.logprobs[:, 0])).all():
        raise NonFiniteLogprob(row, int(finite.argmin()))
    return ranking


def _prompt(group: Group, drawn: Sequence[int] = ()) -> dict[str, Any]:
    if group.pictures is None:
        return {"prompt_token_ids": [*group.prompt, *drawn]}
    images = {"image": list(group.pictures.images)}
    return {"prompt_token_ids": [*group.pictures.placeholder_ids, *drawn], "multi_modal_data": images}


def _by_limit(members: list[Member]) -> list[list[Member]]:
    """A request has one token limit, so a group whose rows have their own goes as one request for each limit."""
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
    if "min_tokens" in options and request:  # a row's own limit wins
        options["min_tokens"] = min(options["min_tokens"], options["max_tokens"])
    return (internals.HotSamplingParams if sampling.temperature > 2 else internals.SamplingParams)(**options)
