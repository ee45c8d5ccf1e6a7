"""Putting the sampler under a TRL trainer."""

import logging
import weakref
from collections import Counter
from dataclasses import replace
from itertools import groupby
from typing import Any

from transformers import ProcessorMixin

from rollout.config import is_filtered
from rollout.memory.sizes import GIB
from rollout.policy import Policy
from rollout.weights import why_not_streamed
from trainers.arguments import Settings, check_trl_can_generate, translate, uses_server, why_scoring_differs
from trainers.constraints import cell_constraint, check_column
from trainers.guards import check_groups, check_logprob_gap
from trainers.lifecycle import SamplerLifecycle
from trainers.needs import training_needs
from trainers.provenance import find_spans, row_supports
from trainers.scoring import check_head
from trainers.seam import Call, SamplerGeneration, StopStringEnd, TrainerSampler

logger = logging.getLogger(__name__)
_SAMPLING_MASK = 5  # its place in what `GRPOTrainer._generate` returns
_GAP = "sampling/sampling_logp_difference/mean"


class SamplerMixin(SamplerLifecycle):
    _config_class: type
    eos_token_ids: list[Any]

    def __init__(self, model: Any, reward_funcs: Any = None, args: Any = None, *others: Any, **named: Any) -> None:
        if args is None:
            name = model if isinstance(model, str) else model.config.name_or_path
            args = self._config_class(f"{name.split('/')[-1]}-{self._name}")
        if uses_server(args):
            super().__init__(model, reward_funcs, args, *others, **named)
            return
        settings = translate(args)
        # TRL has no hook for its backend, so it is kept from building one, and from reading vLLM's options as
        # Transformers'.
        hidden = args.use_vllm, args.generation_kwargs
        args.use_vllm, args.generation_kwargs = False, None
        try:
            super().__init__(model, reward_funcs, args, *others, **named)
        finally:
            args.use_vllm, args.generation_kwargs = hidden
        if settings.config.decoder == "auto" and (problem := why_not_streamed(Policy(self.model))):
            settings = translate(args, engine_can_load=False)
            if settings.config.decoder == "transformers":
                logger.warning("Going on without vLLM, which is slower. %s", problem)
        if reason := settings.needs_trl or self._why_sampler_cannot_serve(settings):
            if settings.constrained:
                raise ValueError(f"A constraint cannot be honoured, because {reason}.")
            check_trl_can_generate(args, reason)
            logger.info("Generating with TRL's own Transformers path, because %s.", reason)
            self.generation_kwargs.update(args.generation_kwargs or {})
            self.generation_config.update(**(args.generation_kwargs or {}))
        else:
            self._install_sampler(settings)

    def _why_sampler_cannot_serve(self, settings: Settings) -> str | None:
        if settings.config.decoder != "transformers":
            return None
        if Policy(self.model).has_virtual_tokens:
            return "the adapter adds virtual tokens"
        if isinstance(self.processing_class, ProcessorMixin):
            return "the model takes images and vLLM is not in use"
        if self.is_fsdp_enabled or (
            self.is_deepspeed_enabled and self.accelerator.state.deepspeed_plugin.zero_stage == 3
        ):
            return "the model is sharded and vLLM is not in use"
        return None

    def _install_sampler(self, settings: Settings) -> None:
        config, sampling = settings.config, settings.sampling
        if isinstance(self.processing_class, ProcessorMixin):  # a sampled image token would have no image
            sampling = replace(sampling, logit_bias={self.model.config.image_token_id: -100, **sampling.logit_bias})
        has_own_ends = bool(sampling.stop or getattr(self, "rollout_func", None))
        ends = [*self.eos_token_ids, *sampling.stop_token_ids, *[StopStringEnd()] * has_own_ends]
        self.eos_token_ids = list(dict.fromkeys(ends))
        self._constrained = settings.constrained
        self._scores_over_support = settings.constrained or (settings.corrects and is_filtered(sampling))
        if self._scores_over_support:
            check_head(self.model.config)
        if settings.constrained:
            self._check_constraints()
        if self.is_fsdp_enabled and self.accelerator.state.fsdp_plugin.fsdp_version != 2:
            raise ValueError("FSDP1 is not supported. Set `fsdp_version: 2`.")
        if config.decoder == "transformers":
            logger.info("Sampling with the Transformers decoder, without vLLM.")
        else:  # through a weak reference, or the engine's plan would keep a dropped trainer alive
            config = replace(config, reserve=training_needs(weakref.proxy(self)))
        self.sampler = TrainerSampler(self.model, self.processing_class, config, sampling)
        self.vllm_generation = SamplerGeneration(self.sampler)
        self.use_vllm, self.vllm_mode, self._last_loaded_step = True, "colocate", -1
        self.vllm_importance_sampling_correction = settings.corrects
        self._all_rows_are_the_samplers = True

    def _check_constraints(self) -> None:
        column = getattr(self.args, "constraint_column", None)
        if self.tools:
            raise ValueError(
                "A constraint cannot be honoured with tools, since it would bar the model from calling them."
            )
        if column and self.rollout_func:
            raise ValueError(
                "`constraint_column` does not reach a `rollout_func`. Give each `Prompt` its constraint there."
            )
        if column:
            check_column(self.train_dataset, column)
            check_column(self.eval_dataset, column)

    @property
    def _mode(self) -> str:
        return "train" if self.model.training else "eval"

    def _generate_and_score_completions(self, inputs: list[dict[str, Any]]) -> Any:
        if self._mode == "train":
            check_groups(inputs, self.num_generations)
        if column := getattr(self.args, "constraint_column", None):
            self.vllm_generation.constraints = [
                cell_constraint(row[column], column, at) for at, row in enumerate(inputs)
            ]
        return super()._generate_and_score_completions(inputs)

    def _tokenize_prompts(self, prompts: list[Any]) -> Any:
        """Each run of equal prompts once. Images, and the tools of an environment, belong to a row."""
        tokenize = super()._tokenize_prompts  # type: ignore[misc]
        if isinstance(self.processing_class, ProcessorMixin) or getattr(self, "environment_factories", None):
            return tokenize(prompts)
        runs = [(prompt, len(list(copies))) for prompt, copies in groupby(prompts)]
        ids, images, fields = tokenize([prompt for prompt, _ in runs])
        if images or fields:
            return tokenize(prompts)
        return [list(row) for row, (_, count) in zip(ids, runs, strict=True) for _ in range(count)], images, fields

    def _generate(self, prompts: list[Any]) -> Any:
        if self.sampler is None:
            return super()._generate(prompts)
        calls: list[Call] = []
        self.sampler._batch = calls
        try:
            with self.sampler._holding():  # so a tool turn neither sleeps, nor syncs, nor runs a collective
                if not self.sampler._backend.has_weights:
                    self._last_loaded_step = -1
                output = list(super()._generate(prompts))
        finally:
            self.sampler._batch = None
        self._log_calls(calls)
        if self._scores_over_support or (self.vllm_importance_sampling_correction and self.rollout_func):
            output[_SAMPLING_MASK] = self._keep_supports(calls, *output[:2])
        return tuple(output)

    def _keep_supports(self, calls: list[Call], prompts: Any, completions: Any) -> list[list[list[int]]] | None:
        """Returns a `sampling_mask` of only each row's number, which TRL carries through its shuffle to the scorer."""
        assert self.sampler
        spans = find_spans(calls, prompts, completions)
        self._all_rows_are_the_samplers = all(spans)
        used = {id(sampling): sampling for row in spans for _, _, sampling in row}.values()
        for sampling in used if self.vllm_importance_sampling_correction else ():
            if problem := why_scoring_differs(sampling, self.sampler._sampling):
                raise ValueError(f"`rollout_func` sampled with other settings than the trainer's. {problem}.")
        if not self._scores_over_support and not any(completion.support for row in spans for _, completion, _ in row):
            return None
        check_head(self.model.config)
        self.vllm_generation.supports[self._mode] = row_supports(spans, completions, self._constrained)
        return [[[row]] for row in range(len(prompts))]

    def _log_calls(self, calls: list[Call]) -> None:
        totals: Counter[str] = Counter()
        for _, _, stats in calls:
            totals.update({name: value for name, value in vars(stats).items() if isinstance(value, int)})
            totals.update({f"{phase}_seconds": seconds for phase, seconds in stats.seconds.items()})
        levels = {f"{place}_gib": size / GIB for call in calls for place, size in call.stats.memory.items()}
        levels["cut_short_share"] = totals.pop("cut_short", 0) / max(totals["rows"], 1)
        for name, value in {**totals, **levels}.items():
            self._metrics[self._mode][f"rollout/{name}"].append(value)

    def compute_loss(self, *args: Any, **kwargs: Any) -> Any:
        loss = super().compute_loss(*args, **kwargs)
        if self.sampler and (gaps := self._metrics[self._mode].get(_GAP)):
            self._metrics[self._mode]["rollout/logprob_gap"].append(gaps[-1])
            if self._all_rows_are_the_samplers:
                check_logprob_gap(gaps[-1], self.temperature)
        return loss
