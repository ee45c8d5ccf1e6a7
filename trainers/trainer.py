"""Every hook of TRL's trainers that we override, once each, in the order in which a training step calls them."""

import json
import weakref
from contextlib import nullcontext
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from accelerate.utils import gather_object
from datasets import Dataset
from transformers import ProcessorMixin

from rollout.errors import ModelNotServed
from rollout.managed import ManagedSampler
from rollout.memory.needs import TrainingNeeds
from rollout.policy import Policy
from rollout.ranks.activity import activity
from trainers import metrics, trl_compat
from trainers.choice import Choice, choose, choose_again, summarise
from trainers.config import Settings, added, translate, uses_server
from trainers.constraints import cell_constraint, check_constrained_run
from trainers.generation import Generation
from trainers.guards import Warnings, check_groups
from trainers.images import with_each_image_once
from trainers.memory import activations_without_engine, measure_lengths, training_needs
from trainers.overlong import PromptLimit, model_context
from trainers.replacing import replaced
from trainers.sampling_masks import SamplingMasks, find_spans, needs_masks
from trainers.trl_compat import Generated, MicroBatch, describe_loss, is_grpo, is_overridden
from trainers.update.families import why_not_packed
from trainers.update.planner import has_gradient
from trainers.update.update import Update

# TRL's trainer to a type checker, and nothing at run time, so that this class suits RLOO too.
if TYPE_CHECKING:
    from trl import GRPOTrainer as Base
else:
    Base = object


class Trainer(Base):
    sampler: ManagedSampler | None = None
    """None where TRL generates by itself, as it does in server mode."""
    _config_class: type
    _starts_batch = False  # whether the next rollout replaces the batch that was trained on
    train_dataset: Any
    eval_dataset: Any
    eos_token_ids: list[Any]
    use_vllm: bool

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        given = list(args)
        config = trl_compat.find_config(super().__init__, given, kwargs, self._default_config)
        is_ours = config is not None and not uses_server(config)
        if is_ours:
            translate(config)  # refuses bad settings before a model is loaded
        # TRL has no hook for its backend, so it is kept from building one.
        with replaced(vars(config), use_vllm=False) if is_ours else nullcontext():
            super().__init__(*given, **kwargs)

        self._warnings, self._clock = Warnings(self.args), metrics.StepClock(self._metrics["train"])
        self.add_callback(self._clock)
        policy, state = Policy(self.model), self.accelerator.state
        choice = None if self.use_vllm else choose(self.args, policy, self.processing_class, state)
        by_trl = not choice or choice.why_trl_generates
        own_context = self.args.vllm_max_model_length
        context = (own_context or model_context(policy.config)) if by_trl else policy.context_length(own_context)
        stream = None if isinstance(self.train_dataset, Dataset) else self.train_dataset
        self._fit_datasets(context)

        lengths = measure_lengths(self.args, stream or self.train_dataset, self._tokenizer, context or 1 << 15)
        unpacked = why_not_packed(self.args, policy, self.accelerator.parallelism_config, lengths.has_images)
        if isinstance(self.processing_class, ProcessorMixin) and getattr(self, "tools", None):
            unpacked = "a tool may return images. Pass the tokenizer in place of the processor if none does"
        self._update = Update(self.args, policy, self.accelerator, describe_loss(self), lengths, unpacked)
        choice = self._start_generation(choice)
        self.accelerator.print(summarise(self.sampler, choice, self._update.describe(describe_loss(self))))

    def train(self, *args: Any, **kwargs: Any) -> Any:
        self._warnings.before_training(self.model, self.train_dataset, self.reward_weights, self.optimizer is not None)
        self._mark_stale()
        try:
            with activity.noting_errors():
                output = super().train(*args, **kwargs)
        finally:
            self._mark_stale()
            self._update.casts.clear()
        self._warnings.after_training()
        return output

    def training_step(self, model: Any, *args: Any, **kwargs: Any) -> Any:
        self._starts_batch = True  # here too, as a subclass may replace either hook
        with self._update.stepping(model, describe_loss(self)):
            loss = super().training_step(model, *args, **kwargs)
        self._mark_stale()
        return loss

    def _prepare_inputs(self, generation_batch: Any) -> MicroBatch:
        self._update.masks.clear("eval")
        before, self._starts_batch = self._buffered_inputs, True
        inputs = super()._prepare_inputs(generation_batch)
        self._starts_batch = False
        if self._buffered_inputs is not before:  # there was a rollout
            steps = self.args.gradient_accumulation_steps
            self._follow_plan()
            self._update.planner.plan_rollout(self._buffered_inputs, describe_loss(self), steps)
        return inputs

    def _generate_and_score_completions(self, inputs: list[dict[str, Any]]) -> MicroBatch:
        if self._mode == "eval":
            return self._make_batch(inputs)
        batch = self._make_batch(inputs)
        flat = trl_compat.flat_rows(self, len(inputs)).to(batch["advantages"].device)
        if self._update.planner.skips_rows(describe_loss(self)) and not is_overridden(
            self, "_generate_and_score_completions"
        ):
            batch["advantages"][flat] = 0  # rounding leaves equal rewards with advantages of 1e-3 and more
        self._warnings.after_batch(bool(self.accelerator.gather((has_gradient(batch) & ~flat).sum()).any()))
        return batch

    def _make_batch(self, inputs: list[dict[str, Any]]) -> MicroBatch:
        """One round of sampling and scoring."""
        self._clock.enter("rollout")
        if self._mode == "train":
            check_groups(inputs, self.num_generations)
        if column := added(self.args, "constraint_column"):
            self.vllm_generation.constraints = [cell_constraint(row[column], column, n) for n, row in enumerate(inputs)]
        processor = self.processing_class
        if self._needs_only_token_ids:
            processor = with_each_image_once(processor, self.accelerator.device)
        with replaced(self.__dict__, processing_class=processor):
            return super()._generate_and_score_completions(inputs)

    def _generate(self, prompts: list[Any]) -> Any:
        self._update.casts.clear()
        if self._mode == "train":
            self._mark_stale()  # whatever a callback or a subclass did
            if self._starts_batch:
                self._update.masks.clear("train")
                self._starts_batch = False
        while self.sampler and (error := self.sampler.verify()):  # a job of many ranks finds out only now
            self._fall_back(self.vllm_generation.settings, error)
        if not self.sampler:
            output = super()._generate(prompts)
        else:
            with self.vllm_generation.rollout(self._mode == "train", self.generation_config):
                self._warnings.before_rollout(self.max_completion_length, self.sampler.default_sampling.max_tokens)
                self._last_loaded_step = self.state.global_step  # or TRL would sync again
                output = super()._generate(prompts)
            output = self._check_and_record(output)
        self._clock.enter("update")
        return output

    def _tokenize_prompts(self, prompts: list[Any]) -> Any:
        """Each run of equal prompts once. The tools of an environment belong to a row."""
        tokenize = super()._tokenize_prompts  # type: ignore[misc]
        has_fields = isinstance(self.processing_class, ProcessorMixin) and not self._needs_only_token_ids
        if has_fields or getattr(self, "environment_factories", None):
            return tokenize(prompts)
        runs = [(prompt, len(list(copies))) for prompt, copies in groupby(prompts)]
        ids, images, fields = tokenize([prompt for prompt, _ in runs])
        if (images or fields) and not self._needs_only_token_ids:
            return tokenize(prompts)
        sources = [run for run, (_, count) in enumerate(runs) for _ in range(count)]
        return [list(ids[run]) for run in sources], images and [images[run] for run in sources], {}

    def _check_and_record(self, output: Any) -> Any:
        """Checks a rollout against the policy, logs it, and leaves in it what the loss should see of the sampler."""
        generation, log = self.vllm_generation, self._metrics[self._mode]
        draws, ratio = generation.draws, generation.settings.uses_importance_ratio
        has_own_rollout = bool(getattr(self, "rollout_func", None))
        if has_own_rollout:  # it may sample more than it returns
            draws = [draw for row in find_spans(draws, *output[:2]) for _, draw in row]
        gaps = generation.check(draws, torch.bfloat16 if self.args.bf16 else torch.float16 if self.args.fp16 else None)
        metrics.log_rollout(log, [stats for _, stats in generation.calls], gaps)
        if not is_grpo(self.args):
            return output
        if self.args.vllm_importance_sampling_correction and not ratio:
            metrics.log_unit_ratio(log, gaps)
        generated = Generated(*output)
        if any(gather_object([needs_masks(draws, ratio)])):
            spans = find_spans(generation.draws, *output[:2])
            generated = generated._replace(sampling_mask=self._update.masks.add(self._mode, spans, output[1]))
        # Without vLLM, TRL has no sampler's logprobs, and its off-policy mask goes by the old policy's.
        return generated if ratio or self.args.use_vllm or has_own_rollout else generated._replace(logprobs=None)

    def _get_per_token_logps_and_entropies(self, model: Any, *args: Any, **kwargs: Any) -> Any:
        score = super()._get_per_token_logps_and_entropies
        if "_update" not in vars(self):  # a subclass scores in its constructor
            return score(model, *args, **kwargs)
        is_ours = Policy(model).config is Policy(self.model).config  # and not a teacher
        is_ours |= model is self.ref_model and not why_not_packed(self.args, Policy(model), None, False)
        return self._update.score(score, self._mode, describe_loss(self), is_ours, model, *args, **kwargs)

    def _calculate_rewards(self, *args: Any, **kwargs: Any) -> Any:
        self._clock.enter("reward")
        rewards = super()._calculate_rewards(*args, **kwargs)
        self._clock.enter("update")
        return rewards

    def compute_loss(self, model: Any, inputs: MicroBatch, *args: Any, **kwargs: Any) -> Any:
        trl_loss, log = super().compute_loss, self._metrics["train"]
        if self._mode == "eval":
            return trl_loss(model, inputs, *args, **kwargs)

        def loss_of(rows: MicroBatch) -> Any:
            with metrics.weighted(log, len(rows["advantages"])):
                loss = trl_loss(model, rows, *args, **kwargs)
            self._warnings.after_pass(log.get("sampling/importance_sampling_ratio/min", []))
            return loss

        divisor = 1 if self.loss_is_scaled_for_ga else getattr(self, "current_gradient_accumulation_steps", 1)
        loss = self._update.loss(model, inputs, describe_loss(self), loss_of, divisor)
        for name, saved in self._update.planner.take_savings().items() if self.accelerator.sync_gradients else ():
            log[name].append(saved)
        return loss

    def get_eval_dataloader(self, eval_dataset: Any = None) -> Any:
        if eval_dataset is not self.eval_dataset:
            eval_dataset = self._fit_prompts(eval_dataset, "the evaluation data")
        return super().get_eval_dataloader(eval_dataset)

    def evaluation_loop(self, *args: Any, **kwargs: Any) -> Any:
        self._mark_stale()
        try:
            with self.sampler.awake() if self.sampler else nullcontext():
                return super().evaluation_loop(*args, **kwargs)
        finally:
            if "schedule_free" in self.args.optim:  # such an optimizer evaluates other weights than it trains
                self._mark_stale()

    def _save_rng_state(self, output_dir: str) -> None:
        super()._save_rng_state(output_dir)
        if self.sampler:
            self._state_file(output_dir).write_text(json.dumps(self.sampler.state_dict()))

    def _load_rng_state(self, checkpoint: str | None) -> None:
        super()._load_rng_state(checkpoint)
        if self.sampler and checkpoint and (file := self._state_file(checkpoint)).exists():
            self.sampler.load_state_dict(json.loads(file.read_text()))
        elif self.sampler and checkpoint:  # TRL's own, or one of fewer ranks: use streams that no earlier step had
            self.sampler.load_state_dict(self.sampler.state_dict() | {"calls": self.state.global_step << 32})

    def _load_best_model(self) -> None:
        super()._load_best_model()
        self._mark_stale()

    # What follows overrides nothing.

    @property
    def _mode(self) -> str:
        return "train" if self.model.training else "eval"

    @property
    def _needs_only_token_ids(self) -> bool:
        """Whether generation leaves unused all else that a processor makes of the prompts."""
        is_plain = not getattr(self, "tools", None) and not getattr(self, "rollout_func", None)
        return bool(self.sampler) and is_plain and not is_overridden(self, "_generate_single_turn")

    def _default_config(self, model_name: str) -> Any:
        return self._config_class(f"{model_name.split('/')[-1]}-{self._name}")

    def _mark_stale(self) -> None:
        if self.sampler:
            self.sampler.mark_stale()

    def _follow_plan(self) -> bool:
        """An engine that starts again may have made another."""
        if plan := self.sampler and self.sampler.plan:
            self._update.budget.size = plan.demand.training.activations
        return bool(plan)

    def _state_file(self, checkpoint: str) -> Path:
        return Path(checkpoint, f"sampler_state_{self.args.process_index}.json")

    def _fit_datasets(self, context: int | None) -> None:
        self._context = context
        self.train_dataset = self._fit_prompts(self.train_dataset, "the training data")
        self.eval_dataset = self._fit_prompts(self.eval_dataset, "the evaluation data")

    def _fit_prompts(self, data: Any, name: str) -> Any:
        if not self._context or getattr(self, "rollout_func", None):  # which makes its own token ids
            return data
        template = {name: getattr(self, name, None) or None for name in ("tools", "chat_template")}
        return PromptLimit(self.args, self.processing_class, self._context, template).apply(data, name)

    def _training_needs(self) -> TrainingNeeds:
        models = [one for one in (self.model, self.ref_model, *self.reward_funcs) if isinstance(one, torch.nn.Module)]
        optimizer = partial(getattr, weakref.proxy(self), "optimizer")  # the plan must not keep the trainer alive
        evaluates = self.eval_dataset is not None
        return training_needs(self.args, self.accelerator.state, models, optimizer, self._update.budget, evaluates)

    def _start_generation(self, choice: Choice | None) -> Choice | None:
        """Returns the choice that could serve the model."""
        if choice and not choice.why_trl_generates:
            try:
                self._start_sampler(choice.settings)
            except ModelNotServed as error:
                return self._fall_back(choice.settings, error)
        if not self._follow_plan():
            needs, budget = self._training_needs(), added(self.args, "memory_budget")
            self._update.budget.size = activations_without_engine(needs, budget, self.args.device)
        return choice

    def _fall_back(self, failed: Settings, error: ModelNotServed) -> Choice | None:
        job = self.args, Policy(self.model), self.processing_class, self.accelerator.state
        choice, warning = choose_again(failed, error, *job)
        self._warnings.warn(warning)
        if old := self.sampler:
            old.close()
        self.sampler, self.use_vllm = None, False
        self.eos_token_ids = [token for token in self.eos_token_ids if isinstance(token, int)]
        chosen = self._start_generation(choice)
        if old and self.sampler:
            self.sampler.load_state_dict(old.state_dict())
        return chosen

    def _start_sampler(self, settings: Settings) -> None:
        own_rollout = getattr(self, "rollout_func", None)
        if settings.constrained:
            column = added(self.args, "constraint_column")
            check_constrained_run(column, self.tools, own_rollout, self.train_dataset, self.eval_dataset)
        has_images = isinstance(self.processing_class, ProcessorMixin)
        banned = {self.model.config.image_token_id: -100.0} if has_images else {}  # it would have no image
        self.sampler = sampler = ManagedSampler(
            self.model, self.processing_class, settings.config, self._training_needs
        )
        try:
            self.vllm_generation = Generation(
                sampler, self.args, settings, self.generation_config,
                self.generation_kwargs, banned, self._warnings.warn,
            )  # fmt: skip
            if sampler.max_model_len != self._context:  # the KV cache holds less than the model could
                self._fit_datasets(sampler.max_model_len)
        except BaseException:  # its traceback would keep the engine alive
            sampler.close()
            raise
        ends = [
            *settings.sampling.stop_token_ids,
            *[trl_compat.AnyLastToken()] * bool(settings.sampling.stop or own_rollout),
        ]
        self.eos_token_ids = list(dict.fromkeys([*self.eos_token_ids, *ends]))
        self._update.masks = SamplingMasks(self.model.config.get_text_config().vocab_size)
        self.use_vllm, self.vllm_mode, self._last_loaded_step = True, "colocate", -1
        self.vllm_importance_sampling_correction = settings.uses_importance_ratio
