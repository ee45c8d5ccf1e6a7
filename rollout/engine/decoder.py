"""Decoding through vLLM's own scheduler: one request for each group."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from rollout.config import Sampling
from rollout.constraints.masks import Grammar
from rollout.engine import internals
from rollout.engine.engine import Engine
from rollout.engine.process import caller_random_state
from rollout.engine.supports import Ranking, filtered_support, ranking_width, replay
from rollout.errors import NonFiniteLogprob, RolloutError
from rollout.groups import Decoded, Group, Member, Sample
from rollout.ranks.activity import activity

_MAX_REQUEST_ROWS = 16384  # vLLM's limit on `n`
_MAX_LOGPROBS_HELD = 1 << 22  # vLLM returns each as Python objects


class EngineDecoder:
    name = "engine"

    def __init__(self, engine: Engine, vocab_size: int) -> None:
        self._engine, self._vocab_size = engine, vocab_size

    def check(self, sampling: Sampling) -> None:
        try:
            _params(sampling)
        except (TypeError, ValueError) as error:
            raise ValueError(f"vLLM refused `extra` ({', '.join(sampling.extra)}): {error}") from error

    def decode(self, groups: Sequence[Group], sampling: Sampling) -> Decoded:
        requests = [(group, members) for group in groups for members in _by_limit(group.members)]
        # What `extra` does to the distribution cannot be replayed, so the filters' support is then unknown.
        width = 0 if sampling.extra else ranking_width(sampling, self._vocab_size)
        params = [
            _params(sampling, group.grammar, n=len(m), max_tokens=m[0].max_tokens, seed=m[0].seed, logprobs=width)
            for group, m in requests
        ]
        outputs = self._generate([_prompt(group) for group, _ in requests], params)
        drawn = {
            member.row: (group, completion)
            for (group, members), output in zip(requests, outputs, strict=True)
            for member, completion in zip(members, _completions(group, members, output), strict=True)
        }
        rankings = {row: _checked_ranking(row, completion) for row, (_, completion) in drawn.items()}
        guided = {row: (group.grammar.start, list(c.token_ids)) for row, (group, c) in drawn.items() if group.grammar}
        supports, samples = replay(guided, self._vocab_size), {}
        for row, (group, completion) in drawn.items():
            tokens, support = list(completion.token_ids), supports.get(row)
            if width:
                ask = partial(self._rank_next, group, tokens)
                support = filtered_support(rankings[row], sampling, self._vocab_size, support, ask)
            samples[row] = Sample(tokens, rankings[row].logprobs[:, 0].tolist(), completion.finish_reason, support)
        return Decoded(samples, self._prefill_tokens(outputs))

    def _generate(self, prompts: Sequence[dict[str, Any]], params: Any) -> list[Any]:
        llm, outputs = self._engine.llm, []
        try:
            with caller_random_state(self._engine.device):
                llm.enqueue(prompts, params, use_tqdm=False)  # `generate`, but with a sign of life at each step
                while llm.llm_engine.has_unfinished_requests():
                    outputs += [output for output in llm.llm_engine.step() if output.finished]
                    activity.tick()
        except BaseException as error:
            internals.abort_requests(llm)  # or the next call would return what is left of this one
            self._engine.reset_caches()  # vLLM indexes a block when it schedules it, before it is computed
            if isinstance(error, Exception) and not isinstance(error, ValueError):
                raise RolloutError(f"vLLM failed while generating: {error!r}") from error
            raise
        if len(outputs) != len(prompts):
            raise RolloutError(f"vLLM answered {len(outputs)} of {len(prompts)} requests.")
        return sorted(outputs, key=lambda output: int(output.request_id))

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
