"""The object that stands where TRL keeps its vLLM backend, and makes each rollout through the sampler."""

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from typing import Any, NamedTuple

from rollout import Completion, Constraint, Prompt, Sampling
from rollout.completion import Stats
from rollout.managed import ManagedSampler
from rollout.policy_check import Draw
from trainers.config import Settings
from trainers.sampling import is_transformers_option, to_sampling, why_scoring_differs
from trainers.sampling_masks import Span, find_spans
from trainers.staleness import refuse
from trainers.trl_compat import LastToken, NoEngine

_LIVE_SETTINGS = ("max_completion_length", "temperature", "top_p", "top_k", "min_p", "repetition_penalty")


class Finished(NamedTuple):
    """A batch that was sampled before TRL asked for it, partly by older weights."""

    draws: list[Draw]
    stats: Stats
    checkable: list[Draw]
    """What the latest weights drew, for this batch or later ones. The policy is checked against these instead."""


class Generation:
    """Answers the calls that TRL makes on `trainer.vllm_generation`.

    As in TRL, a callback can change how the next rollout samples: through this object's attributes, such as
    `max_completion_length`, or through `trainer.generation_config`.
    """

    def __init__(
        self, sampler: ManagedSampler, args: Any, settings: Settings, generation_config: Any,
        first_config: dict[str, Any], banned: dict[int, float], warn: Callable[[str], None],
    ) -> None:  # fmt: skip
        """`first_config` is what TRL made `generation_config` from. A subclass may have changed the config since."""
        vars(self).update({name: getattr(args, name) for name in _LIVE_SETTINGS})
        self.generation_kwargs = dict(args.generation_kwargs or {})
        self.llm, self.sync_weights = NoEngine(sampler.max_model_len), sampler.sync_weights
        self.settings, self._sampler, self._banned = settings, sampler, banned
        self._first_config, self._warn = copy.deepcopy(first_config), warn
        self.constraints: list[Constraint | None] = []
        """Of the rows of the next rollout, as dataset columns do not reach `generate`."""
        self.calls: list[tuple[list[Draw], Stats]] = []
        """Of the latest rollout."""
        self.turns: list[list[Completion]] = []
        """Of the latest rollout, by row. Empty where turns are taken in lockstep, as TRL does not name their rows."""
        self.episode_tokens = 0
        """In tool turns, the most for all of a row's turns together. The sampling settings limit each one."""
        self.on_row_end: Callable[[int, Completion], None] | None = None
        self.finished: Finished | None = None
        """If set, it is the answer to the next `generate`."""
        self._probes: list[Draw] = []
        self._checkable: list[Draw] | None = None
        sampler.default_sampling = self._current_sampling(generation_config)

    @property
    def draws(self) -> list[Draw]:
        return [draw for draws, _ in self.calls for draw in draws]

    @contextmanager
    def rollout(self, training: bool, generation_config: Any) -> Iterator[None]:
        """Collective. Everything that is sampled inside makes one batch."""
        self._sampler.default_sampling = self._current_sampling(generation_config)
        self.calls, self.turns, self._probes, self._checkable = [], [], [], None
        try:
            with self._sampler.rollout(training, self._record):
                yield
                unusual = [draw for draw in self.draws if draw.sampling.extra]
                self._probes = [self._sampler.probe(draw) for draw in unusual[:1]]
        finally:
            self.constraints = []

    def generate(self, prompts: list[list[int]], images: Any, num_generations: int, profiler: Any = None) -> tuple:
        """The rows are already repeated, so `num_generations` is not needed: the sampler finds the groups."""
        if self.finished:
            completions = self._replay(self.finished, prompts)
        else:
            rows = self.rows(prompts, images)
            with profiler or nullcontext():
                completions = self._stream(rows, self.on_row_end) if self.on_row_end else self._sampler.generate(rows)
        self.turns = [[completion] for completion in completions]
        token_ids = [completion.token_ids[:] for completion in completions]
        return prompts, token_ids, [list(zip(completion.logprobs)) for completion in completions], None, None

    def sleep(self) -> None:
        """TRL asks for this after its last turn. The engine sleeps by itself when the rollout ends."""

    def rows(self, prompts: list[list[int]], images: Any) -> list[Prompt]:
        """A batch as the sampler takes it."""
        nothing = [None] * len(prompts)
        settings = zip(prompts, images or nothing, self.constraints or nothing, self._limits(prompts), strict=True)
        return [Prompt(ids, images=own, constraint=rule, max_tokens=limit) for ids, own, rule, limit in settings]

    def spans(self, prompts: list[list[int]], completions: list[list[int]], in_our_order: bool) -> list[list[Span]]:
        """The draws that each row of the latest rollout holds. Only rows that others put together are searched."""
        if not (in_our_order and self.turns):
            return find_spans(self.draws, prompts, completions)
        draws = {id(draw.completion): draw for draw in self.draws}
        rows = zip(self.turns, prompts, strict=True)
        return [[(len(turn.prompt_token_ids) - len(ids), draws[id(turn)]) for turn in turns] for turns, ids in rows]

    def check(self, draws: list[Draw], autocast: Any) -> Any:
        """Collective. Raises unless `draws`, which the batch is made of, can be trained on. Returns their gaps."""
        draws = draws if self._checkable is None else self._checkable
        if self.settings.uses_importance_ratio:
            for sampling in {id(draw.sampling): draw.sampling for draw in draws}.values():
                problem = why_scoring_differs(sampling, self.settings.sampling.temperature, self._banned)
                if problem and sampling is not self._sampler.default_sampling:
                    raise ValueError(f"This batch was sampled with other settings than the trainer's. {problem}.")
                if problem:
                    self._warn(f"The sampling settings have changed. {problem}.")
        replayable = [draw for draw in draws if not draw.sampling.extra]
        return self._sampler.check_against_policy(replayable + self._probes, autocast)

    def _replay(self, finished: Finished, prompts: list[list[int]]) -> list[Completion]:
        if [draw.completion.prompt_token_ids for draw in finished.draws] != [list(ids) for ids in prompts]:
            refuse("A subclass has changed the prompts since their completions were started")
        self.finished, self._checkable = None, finished.checkable
        self._record(finished.draws, finished.stats)
        return [draw.completion for draw in finished.draws]

    def _stream(self, rows: list[Prompt], on_row_end: Callable[[int, Completion], None]) -> list[Completion]:
        ended = {}
        for row, (completion,) in self._sampler.stream(rows):
            ended[row] = completion
            on_row_end(row, completion)
        return [ended[row] for row in range(len(rows))]

    def _current_sampling(self, generation_config: Any) -> Sampling:
        options = {key: value for key, value in generation_config.to_diff_dict().items() if value is not None}
        changed = {key: value for key, value in options.items() if value != self._first_config.get(key)}
        changed.pop("transformers_version", None)
        if changed.pop("do_sample", True) is False:
            changed["top_k"] = 1
        for key in filter(is_transformers_option, to_sampling(self, changed, None).extra):
            self._warn(f"`generation_config.{key}` is not applied. Only in `generation_kwargs` can it be set.")
            del changed[key]
        sampling = to_sampling(self, self.generation_kwargs | changed, self.settings.sampling.constraint)
        return replace(sampling, logit_bias={**self._banned, **sampling.logit_bias})

    def _record(self, draws: list[Draw], stats: Stats) -> None:
        self.calls.append((draws, stats))
        for completion, _, sampling in draws:
            if completion.finish_reason == "stop" and (sampling.stop or sampling.stop_token_ids):
                completion.token_ids[-1] = LastToken(completion.token_ids[-1])

    def _limits(self, prompts: list[list[int]]) -> list[int]:
        """In a tool turn, what is left of each row's budget. TRL would ask for all of it again, and cut the excess."""
        first_turn = {tuple(draw.completion.prompt_token_ids) for draws, _ in self.calls[:1] for draw in draws}
        starts = sorted(map(list, first_turn), key=len, reverse=True)
        spent = (next((len(ids) - len(start) for start in starts if ids[: len(start)] == start), 0) for ids in prompts)
        most = self._sampler.default_sampling.max_tokens
        return [max(1, min(most, (self.episode_tokens or most) - tokens)) for tokens in spent]
