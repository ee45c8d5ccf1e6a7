"""Decoding through vLLM's own scheduler: one request for each group."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from rollout.config import Sampling, is_filtered
from rollout.engine import internals
from rollout.engine.engine import Engine
from rollout.engine.process import caller_random_state
from rollout.errors import NonFiniteLogprob, RolloutError
from rollout.groups import Decoded, Group, Member, Sample
from rollout.ranks.activity import activity
from rollout.support import Support

_MAX_REQUEST_ROWS = 16384  # vLLM's limit on `n`
_USUAL_SUPPORT = 64
_TIES = 8  # room for tokens that tie with the k-th, which top-k keeps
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
        width = self._support_width(sampling)
        outputs = self._generate(
            [_prompt(group) for group, _ in requests],
            [
                _params(sampling, n=len(m), max_tokens=m[0].max_tokens, seed=m[0].seed, logprobs=width)
                for _, m in requests
            ],
        )
        samples = {}
        for (group, members), output in zip(requests, outputs, strict=True):
            if group.pictures and list(output.prompt_token_ids) != group.prompt.tolist():
                raise RolloutError(
                    f"vLLM made {len(output.prompt_token_ids)} tokens of row {members[0].row} and its images, and they "
                    f"are not the processor's {len(group.prompt)}. Check `mm_processor_kwargs` in `engine_kwargs`."
                )
            by_index = {completion.index: completion for completion in output.outputs}
            if sorted(by_index) != list(range(len(members))):
                raise RolloutError(f"vLLM returned {len(by_index)} of {len(members)} samples for row {members[0].row}.")
            for index, member in enumerate(members):
                samples[member.row] = self._sample(member.row, group, by_index[index], sampling, width)
        return Decoded(samples, self._prefill_tokens(outputs))

    def score(self, sequences: Sequence[list[int]]) -> list[list[float]]:
        """The logprob of each token after the first, at temperature 1."""
        params = internals.SamplingParams(max_tokens=1, prompt_logprobs=0, detokenize=False, seed=0)
        return [
            [found[token].logprob for token, found in zip(tokens[1:], output.prompt_logprobs[1:], strict=True)]
            for tokens, output in zip(
                sequences, self._generate([{"prompt_token_ids": s} for s in sequences], params), strict=True
            )
        ]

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

    def _sample(self, row: int, group: Group, completion: Any, sampling: Sampling, width: int) -> Sample:
        tokens = list(completion.token_ids)
        if completion.finish_reason not in ("stop", "length") or not tokens:
            raise RolloutError(f"vLLM ended row {row} with {completion.finish_reason!r} after {len(tokens)} tokens.")
        ids, logprobs = (table[: len(tokens)] for table in _tables(completion))
        if not (finite := np.isfinite(logprobs[:, 0])).all():
            raise NonFiniteLogprob(row, int(finite.argmin()))
        support = None
        if width:
            sets = [ids[at, logprobs[at] > -np.inf] for at in range(len(tokens))]
            if width < self._vocab_size and (cut := np.flatnonzero(logprobs[:, -1] > -np.inf)).size:
                wider = self._whole_supports([_prompt(group, tokens[:at]) for at in cut], sampling, width)
                for at, found in zip(cut, wider, strict=True):
                    sets[at] = np.append(found, tokens[at])
            support = Support.from_ids(sets)
        return Sample(tokens, logprobs[:, 0].tolist(), completion.finish_reason, support)

    def _support_width(self, sampling: Sampling) -> int:
        """How many top logprobs to ask for. Those of tokens outside the support come back as -inf."""
        if not is_filtered(sampling):
            return 0
        width = sampling.top_k + _TIES if sampling.top_k else _USUAL_SUPPORT
        if sampling.top_p < 1 or sampling.min_p > 0:
            width = min(width, _USUAL_SUPPORT)
        return min(width, self._vocab_size)

    def _whole_supports(self, prefixes: list[dict[str, Any]], sampling: Sampling, too_narrow: int) -> list[np.ndarray]:
        """Ask again, more widely, for the next token's support. The prefix cache holds most of each prefix."""
        width = min(32 * too_narrow, self._vocab_size)
        params, step = _params(sampling, max_tokens=1, seed=0, logprobs=width), max(1, _MAX_LOGPROBS_HELD // width)
        sets: list[np.ndarray] = []
        cut = []
        for start in range(0, len(prefixes), step):
            for output in self._generate(prefixes[start : start + step], params):
                (ids,), (logprobs,) = _tables(output.outputs[0])
                if width < self._vocab_size and logprobs[-1] > -np.inf:
                    cut.append(len(sets))
                sets.append(ids[logprobs > -np.inf])
        if cut:
            for at, found in zip(cut, self._whole_supports([prefixes[at] for at in cut], sampling, width), strict=True):
                sets[at] = found
        return sets

    def _prefill_tokens(self, outputs: list[Any]) -> int:
        """An estimate, since vLLM reports the cache hits of only one row of each request."""
        config = internals.config_of(self._engine.llm).cache_config
        total = 0
        for output in outputs:
            length = len(output.prompt_token_ids)
            unshared = (length - 1) % config.block_size + 1 if config.enable_prefix_caching else length
            total += length + unshared * (len(output.outputs) - 1)
        return total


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


def _params(sampling: Sampling, **request: Any) -> Any:
    options = {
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
    }
    return internals.SamplingParams(**{**options, **sampling.extra, **request})


def _tables(completion: Any) -> tuple[np.ndarray, np.ndarray]:
    """Token ids and logprobs, `[draws, 1 + width]`: the drawn token, then the likeliest in order."""
    flat = completion.logprobs
    return np.array(list(flat.token_ids)).reshape(len(flat), -1), np.array(list(flat.logprobs)).reshape(len(flat), -1)
