"""The hooks that GRPO and RLOO override for groups and the packed update, in the order in which a step calls them."""

import weakref
from bisect import bisect
from functools import partial
from itertools import repeat
from typing import Any

import torch
from accelerate.utils import gather_object
from transformers import ProcessorMixin

from rollout.images import are_equal
from rollout.memory.needs import TrainingNeeds
from rollout.model.policy import Policy
from rollout.model.structure import FORWARD_HOOKS, find_hook
from trainers import metrics
from trainers.base import BaseTrainer
from trainers.compat import trl as trl_compat
from trainers.compat.trl import Generated, Loss, MicroBatch, describe_loss, is_grpo, is_overridden
from trainers.config import Settings, added
from trainers.data.images import copied, with_each_row_read_once
from trainers.generation.sampling_masks import SamplingMasks, Span, find_spans, needs_masks
from trainers.packed.backbones import why_not_packed
from trainers.packed.budget import Lengths
from trainers.packed.hooks import acts_in_backward
from trainers.replacing import replaced
from trainers.setup.choice import Choice
from trainers.setup.guards import check_groups, note_split_groups
from trainers.setup.media import check_media
from trainers.setup.memory import activations_without_engine
from trainers.update import dropout
from trainers.update.planner import has_gradient
from trainers.update.update import Update

_FOREIGN_ROWS = (
    "`rollout_func` returned tokens that the sampler did not draw after that row's prompt. They are trained on, but "
    "cannot be checked against the policy, and may be off-policy. `rollout/unchecked_rows` counts their rows."
)


def _has_other_tokens(spans: list[Span], completion: list[int], mask: list[int] | None) -> bool:
    """Whether the loss counts a token of the row that is in none of its draws."""
    drawn = {at for start, draw in spans for at in range(start, start + len(draw.completion.token_ids))}
    return any(at not in drawn and (mask is None or mask[at]) for at in range(len(completion)))


class Trainer(BaseTrainer):
    _starts_batch = False  # whether the next rollout replaces the batch that was trained on
    _rows_in_loss: MicroBatch | None = None

    def _prepare_update(self, policy: Policy, lengths: Lengths) -> None:
        unpacked = why_not_packed(self.args, policy, self.accelerator.parallelism_config, lengths.has_images)
        if isinstance(self.processing_class, ProcessorMixin) and getattr(self, "tools", None):
            unpacked = "a tool may return images. Pass the tokenizer in place of the processor if none does"
        loss = describe_loss(self, acts_in_backward(policy.module))
        trainer = weakref.proxy(self)  # the update must not keep the trainer, and so its engine, alive
        self._update = Update(
            self.args, policy, self.processing_class, self.accelerator, loss, lengths, unpacked,
            lambda images, ids: trainer._get_image_inputs(images, ids),
        )  # fmt: skip

    def _describe_update(self) -> str:
        lines = self._update.describe(self._loss), note_split_groups(self.args) if self.sampler else None
        return "\n".join(filter(None, lines))

    def _training_needs(self) -> TrainingNeeds:
        return self._needs_with([self.ref_model, *self.reward_funcs], self._update.budget)

    def _start_generation(self, choice: Choice | None) -> Choice | None:
        choice = super()._start_generation(choice)
        if not self._follow_plan():
            needs, budget = self._training_needs(), added(self.args, "memory_budget")
            self._update.budget.size = activations_without_engine(needs, budget, self.args.device)
        return choice

    def _start_sampler(self, settings: Settings) -> None:
        super()._start_sampler(settings)
        text = self.model.config.get_text_config()
        self._update.masks = SamplingMasks(trl_compat.scored_vocab_size(text) or text.vocab_size)
        self.vllm_importance_sampling_correction = settings.uses_importance_ratio

    def train(self, *args: Any, **kwargs: Any) -> Any:
        try:
            return super().train(*args, **kwargs)
        finally:
            self._update.casts.clear()

    def _get_dataloader(self, dataset: Any, *args: Any, **kwargs: Any) -> Any:
        repeats = trl_compat.micro_steps_per_batch(self.args) if kwargs.get("is_training") else 1
        if not self.args.remove_unused_columns:  # for which the loader makes another dataset
            dataset = with_each_row_read_once(dataset, repeats)
        return super()._get_dataloader(dataset, *args, **kwargs)

    def training_step(self, model: Any, *args: Any, **kwargs: Any) -> Any:
        self._starts_batch = True  # here too, as a subclass may replace either hook
        self._finish_open_requests()
        self._update.verify()
        with self._update.stepping(model, self._loss):
            return super().training_step(model, *args, **kwargs)

    def _prepare_inputs(self, generation_batch: Any) -> MicroBatch:
        self._update.masks.clear("eval")
        before, self._starts_batch = self._buffered_inputs, True
        inputs = super()._prepare_inputs(generation_batch)
        self._starts_batch = False
        if self._buffered_inputs is not before:  # there was a rollout
            steps = self.args.gradient_accumulation_steps
            self._follow_plan()
            self._update.planner.plan_rollout(self._buffered_inputs, self._loss, steps, self._update.masks)
        return inputs

    def _generate_and_score_completions(self, inputs: list[dict[str, Any]]) -> MicroBatch:
        if self._mode == "eval":
            self._update.verify()
            return self._make_batch(inputs)
        batch, policy = self._make_batch(inputs), Policy(self.model)
        has_ratio = self.use_vllm and getattr(self, "vllm_importance_sampling_correction", False)
        if has_ratio and dropout.has_training_noise(policy, self.args):
            rows = self.args.per_device_train_batch_size
            score = partial(self._get_per_token_logps_and_entropies, self.model, batch_size=rows)
            dropout.measure_ratio(batch, policy, score)
        flat = trl_compat.flat_rows(self, len(inputs)).to(batch["advantages"].device)
        if self._update.planner.skips_rows(self._loss) and not is_overridden(self, "_generate_and_score_completions"):
            batch["advantages"][flat] = 0  # rounding leaves equal rewards with advantages of 1e-3 and more
        self._warnings.after_batch(bool(self.accelerator.gather((has_gradient(batch) & ~flat).sum()).any()))
        return batch

    def _make_batch(self, inputs: list[dict[str, Any]]) -> MicroBatch:
        """One round of sampling and scoring."""
        if self._mode == "train":
            check_groups(inputs, self.num_generations)
        logs_images = self.log_multimodal
        if self.args.world_size > 1 and inputs[0].keys() & {"image", "images"}:
            kinds = gather_object([{bool(row.get("images")) or row.get("image") is not None for row in inputs}])
            self._update.has_mixed_images |= len(set().union(*kinds)) > 1
            logs_images &= all(True in own for own in kinds)  # TRL gathers them only on the ranks that have some
        self._update.planner.forget_images()
        with replaced(self.__dict__, log_multimodal=logs_images):
            return super()._generate_and_score_completions(inputs)

    def _generate(self, prompts: list[Any]) -> Any:
        self._update.casts.clear()
        if self._mode == "train" and self._starts_batch:
            self._update.masks.clear("train")
            self._starts_batch = False
        return super()._generate(prompts)

    def _tokenize_prompts(self, prompts: list[Any]) -> Any:
        """Each run of equal prompts once. They must have the same environment too, as its tools are in the prompt."""
        tokenize = super()._tokenize_prompts  # type: ignore[misc]
        if not is_overridden(self, "_get_image_inputs"):  # where a subclass would add them
            check_media(prompts, self.processing_class)
        environments = getattr(self, "_batch_environments", None) or [None] * len(prompts)
        if len(environments) != len(prompts):
            return tokenize(prompts)
        rows = list(zip(prompts, environments, strict=True))
        starts = [at for at, row in enumerate(rows) if not at or not are_equal(row, rows[at - 1])]
        with replaced(self.__dict__, _batch_environments=[environments[at] for at in starts]):
            ids, images = tokenize([prompts[at] for at in starts])
        images = copied(images)  # TRL makes the loss's pixels after the rewards, which may draw on a row's image
        sources = [bisect(starts, at) - 1 for at in range(len(rows))]
        return [list(ids[run]) for run in sources], images and [list(images[run]) for run in sources]

    def _check_and_record(self, output: Any) -> Any:
        """Checks a rollout against the policy, logs it, and leaves in it what the loss should see of the sampler."""
        generation, log = self.vllm_generation, self._metrics[self._mode]
        draws, ratio = generation.draws, generation.settings.uses_importance_ratio
        has_own_rollout, foreign = bool(getattr(self, "rollout_func", None)), 0
        if has_own_rollout:  # it may sample more than it returns, and return what it has not sampled
            prompts, completions, masks = output[:3]
            spans = find_spans(draws, prompts, completions)
            draws = [draw for row in spans for _, draw in row]
            foreign = sum(gather_object([sum(map(_has_other_tokens, spans, completions, masks or repeat(None)))]))
            log["rollout/unchecked_rows"].append(foreign)
            if foreign:
                self._warnings.warn(_FOREIGN_ROWS)
        gaps = self._check(draws)
        if not is_grpo(self.args):
            return output
        if self.args.vllm_importance_sampling_correction and not ratio and not foreign:
            metrics.log_unit_ratio(log, gaps)
        generated = Generated(*output)
        if any(gather_object([needs_masks(draws, ratio)])):
            spans = generation.spans(output[0], output[1], in_our_order=trl_compat.keeps_rows(self))
            generated = generated._replace(sampling_mask=self._update.masks.add(self._mode, spans, output[1]))
        # Without vLLM, TRL has no sampler's logprobs, and its off-policy mask goes by the old policy's.
        return generated if ratio or self.args.use_vllm or has_own_rollout else generated._replace(logprobs=None)

    def _get_per_token_logps_and_entropies(self, model: Any, *args: Any, **kwargs: Any) -> Any:
        score = super()._get_per_token_logps_and_entropies
        if "_update" not in vars(self):  # a subclass scores in its constructor
            return score(model, *args, **kwargs)
        is_ours = Policy(model).config is Policy(self.model).config  # and not a teacher
        if not is_ours and model is self.ref_model:  # it has not been compared, so it must be wholly stock
            reference = Policy(model)
            is_ours = not (why_not_packed(self.args, reference, None, False) or find_hook(reference, FORWARD_HOOKS))
        scored = self._update.score(score, self._mode, self._loss, is_ours, model, *args, **kwargs)
        if self._rows_in_loss and torch.is_grad_enabled():
            dropout.apply_ratio(self._rows_in_loss, scored[0])
        return scored

    def _calculate_rewards(self, *args: Any, **kwargs: Any) -> Any:
        self._clock.enter("reward")
        rewards = super()._calculate_rewards(*args, **kwargs)
        self._finish_open_requests()
        self._clock.enter("update")
        return rewards

    def compute_loss(self, model: Any, inputs: MicroBatch, *args: Any, **kwargs: Any) -> Any:
        trl_loss, log = super().compute_loss, self._metrics["train"]
        if self._mode == "eval":
            return trl_loss(model, inputs, *args, **kwargs)

        def loss_of(rows: MicroBatch, weight: int) -> Any:
            with metrics.weighted(log, weight), replaced(self.__dict__, _rows_in_loss=rows):
                loss = trl_loss(model, rows, *args, **kwargs)
            self._warnings.after_pass(log.get("sampling/importance_sampling_ratio/min", []))
            return loss

        divisor = 1 if self.loss_is_scaled_for_ga else getattr(self, "current_gradient_accumulation_steps", 1)
        loss = self._update.loss(model, inputs, self._loss, loss_of, divisor)
        for name, saved in self._update.planner.take_savings().items() if self.accelerator.sync_gradients else ():
            log[name].append(saved)
        return loss

    # What follows overrides nothing.

    @property
    def _loss(self) -> Loss:
        return describe_loss(self, self._update.acts_in_backward)

    def _follow_plan(self) -> bool:
        """An engine that starts again may have made another."""
        if plan := self.sampler and self.sampler.plan:
            self._update.budget.size = plan.demand.training.activations
        return bool(plan)
