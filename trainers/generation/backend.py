"""The object that stands where TRL keeps its vLLM backend, and makes each rollout through the sampler."""

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from typing import Any

import numpy as np

from rollout import Completion, Constraint, Prompt, Sampling
from rollout.completion import Stats
from rollout.config import reorders_filters
from rollout.managed import ManagedSampler
from rollout.model.check import Draw
from trainers.compat.backend import LastToken, NoEngine, generated
from trainers.generation.record import Finished, Rollout
from trainers.setup.sampling import (
    CONFIG_FIELDS,
    TRANSFORMERS_OPTIONS,
    SettingNotServed,
    asked_options,
    config_options,
    to_sampling,
    token_ids,
    why_scoring_differs,
)
from trainers.setup.settings import Settings
from trainers.setup.staleness import refuse


class Generation:
    """Answers the calls that TRL makes on `trainer.vllm_generation`.

    As in TRL, a callback can change how the next rollout samples: through this object's attributes, such as
    `max_completion_length`, or through `trainer.generation_config`.
    """

    def __init__(
        self, sampler: ManagedSampler, args: Any, settings: Settings, generation_config: Callable[[], Any],
        banned: dict[int, float], warn: Callable[[str], None],
    ) -> None:  # fmt: skip
        """Raises `SettingNotServed` if a subclass has put into `generation_config` what the sampler cannot apply."""
        assert settings.model is not None
        vars(self).update({name: getattr(args, name) for name in CONFIG_FIELDS})
        self.generation_kwargs = dict(args.generation_kwargs or {})
        self.llm, self.sync_weights = NoEngine(sampler.max_model_len), sampler.sync_weights
        self.settings, self._sampler, self._banned = settings, sampler, banned
        self._model, self._like_vllm, self._warn = settings.model, bool(args.use_vllm), warn
        self._generation_config = generation_config
        self._first_options = config_options(args) | copy.deepcopy(self.generation_kwargs)
        self._eos_token_ids = self._model.eos_token_ids()
        self.rollout = Rollout()
        """The record of the latest one."""
        self.follow_settings()

    @property
    def has_new_stops(self) -> bool:
        """Whether completions now end at other tokens or strings than when the trainer was built."""
        now, first = self._sampler.default_sampling, self.settings.sampling
        return (now.stop, now.stop_token_ids) != (first.stop, first.stop_token_ids)

    def why_not_served(self) -> SettingNotServed | None:
        """Why the sampler cannot make the next rollout, if the settings have changed in such a way."""
        try:
            self._current_sampling()
        except SettingNotServed as error:
            return error
        return None

    def follow_settings(self) -> None:
        """Makes the current settings the sampler's default, or raises `SettingNotServed`."""
        if (sampling := self._current_sampling()) != self._sampler.default_sampling:
            self._sampler.default_sampling = sampling

    @contextmanager
    def sampling(self, rollout: Rollout, training: bool) -> Iterator[None]:
        """Collective. Everything that is sampled inside goes into `rollout`."""
        self.follow_settings()
        self.rollout = rollout
        with self._sampler.rollout(training, self._record):
            yield
            unusual = [draw for draw in rollout.draws if draw.sampling.extra]
            rollout.probes = [self._sampler.probe(draw) for draw in unusual[:1]]
        rollout.episode_tokens = 0  # a callback's own call has other rows

    def generate(self, prompts: list[list[int]], images: Any, num_generations: int, profiler: Any = None) -> tuple:
        """The rows are already repeated, so `num_generations` is not needed: the sampler finds the groups."""
        rollout = self.rollout
        if rollout.finished and not rollout.calls:
            completions = self._replay(rollout.finished, prompts)
        else:
            self.follow_settings()  # a `rollout_func` may change them between its turns
            rows = self.rows(prompts, images, rollout.constraints)
            with profiler or nullcontext():
                on_row_end = rollout.on_row_end
                completions = self._stream(rows, on_row_end) if on_row_end else self._sampler.generate(rows)
        rollout.turns = [[completion] for completion in completions]
        return generated(prompts, completions)

    def sleep(self) -> None:
        """TRL asks for this after its last turn. The engine sleeps by itself when the rollout ends."""

    def rows(self, prompts: list[list[int]], images: Any, constraints: list[Constraint | None]) -> list[Prompt]:
        """Returns a batch as the sampler takes it."""
        nothing = [None] * len(prompts)
        settings = zip(prompts, images or nothing, constraints or nothing, self._limits(prompts), strict=True)
        return [Prompt(ids, images=own, constraint=rule, max_tokens=limit) for ids, own, rule, limit in settings]

    def check_settings(self, draws: list[Draw]) -> None:
        """Raises if the importance ratio would be biased by the settings that these were drawn with."""
        if self.settings.uses_importance_ratio:
            for sampling in {id(draw.sampling): draw.sampling for draw in draws}.values():
                problem = why_scoring_differs(sampling, self.settings.sampling.temperature, self._banned)
                if problem and sampling is not self._sampler.default_sampling:
                    raise ValueError(f"This batch was sampled with other settings than the trainer's. {problem}.")
                if problem:
                    self._warn(f"The sampling settings have changed. {problem}.")

    def is_scored_otherwise(self, draws: list[Draw]) -> bool:
        """Whether any was drawn with a setting that the trainer leaves out when it scores, such as a penalty."""
        temperature = self.settings.sampling.temperature
        return any(why_scoring_differs(draw.sampling, temperature, self._banned) for draw in draws)

    def _replay(self, finished: Finished, prompts: list[list[int]]) -> list[Completion]:
        if [draw.completion.prompt_token_ids for draw in finished.draws] != [list(ids) for ids in prompts]:
            refuse("A subclass has changed the prompts since their completions were started")
        self._record(finished.draws, finished.stats)
        return [draw.completion for draw in finished.draws]

    def _stream(self, rows: list[Prompt], on_row_end: Callable[[int, Completion], None]) -> list[Completion]:
        ended = {}
        for row, (completion,) in self._sampler.stream(rows):
            ended[row] = completion
            on_row_end(row, completion)
        return [ended[row] for row in range(len(rows))]

    def _current_sampling(self) -> Sampling:
        options = asked_options(self, self._like_vllm) | self._changed_options()
        if not self._like_vllm:
            options = self._model.merge(options)
        first = self.settings.sampling
        sampling, unapplied = to_sampling(options, first.constraint, self._like_vllm, self._model.banned)
        if unapplied:
            raise SettingNotServed(f"a generation config now sets `{unapplied[0]}`, which the sampler cannot apply")
        if reorders_filters(sampling) and not reorders_filters(first) and self._sampler.decoder == "engine":
            raise SettingNotServed("`min_p` and `top_p` are now both set, and the engine was not started for that")
        if sampling.temperature == 0 and self.settings.uses_importance_ratio:  # this way each ratio is 1
            sampling = replace(sampling, temperature=first.temperature, top_k=1)
        if self._model.eos_token_ids() != self._eos_token_ids and not (
            sampling.ignore_eos or self.settings.constrained
        ):
            # TRL keeps to the ids that the model had when the trainer was built.
            ends = sorted({*self._eos_token_ids, *sampling.stop_token_ids})
            sampling = replace(sampling, stop_token_ids=ends, ignore_eos=True)
        return replace(sampling, logit_bias={**self._banned, **sampling.logit_bias})

    def _changed_options(self) -> dict[str, Any]:
        """Where `trainer.generation_config` is no longer what TRL made of the trainer's arguments."""
        now = {name: getattr(self._generation_config(), name, None) for name in sorted(TRANSFORMERS_OPTIONS)}
        changed = {name: value for name, value in now.items() if _differ(value, self._first_options.get(name))}
        if "eos_token_id" in changed and "eos_token_id" not in self._first_options:  # TRL put the model's own there
            drawable = range(self._model.policy.spec.vocab_size)
            ends = {token for token in token_ids(now["eos_token_id"]) if token in drawable}
            changed["eos_token_id"] = sorted(ends - self._eos_token_ids)
        return changed

    def _record(self, draws: list[Draw], stats: Stats) -> None:
        self.rollout.add_call(draws, stats)
        for completion, _, sampling, _ in draws:
            if completion.finish_reason == "stop" and (sampling.stop or sampling.stop_token_ids):
                completion.token_ids[-1] = LastToken(completion.token_ids[-1])

    def _limits(self, prompts: list[list[int]]) -> list[int]:
        """In a tool turn, what is left of each row's budget. TRL would ask for all of it again, and cut the excess."""
        most = self._sampler.default_sampling.max_tokens
        if (
            not self.rollout.episode_tokens
        ):  # nothing cuts a turn outside the tool loop, such as one of a `rollout_func`
            return [most] * len(prompts)
        first_turn = {tuple(draw.completion.prompt_token_ids) for draws, _ in self.rollout.calls[:1] for draw in draws}
        starts = sorted(map(list, first_turn), key=len, reverse=True)
        spent = (next((len(ids) - len(start) for start in starts if ids[: len(start)] == start), 0) for ids in prompts)
        return [max(1, min(most, self.rollout.episode_tokens - tokens)) for tokens in spent]


def _differ(one: Any, other: Any) -> bool:
    return one is not other and bool(np.any(one != other))
