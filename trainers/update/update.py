"""The update on TRL's batches: it plans each batch's passes, and has TRL's loss score them through a `PackedScorer`."""

import logging
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from functools import partial
from typing import Any

import torch
from accelerate.utils import gather_object
from transformers import ProcessorMixin

from rollout.errors import PolicyFails
from rollout.model.check import trial_tokens
from rollout.model.families import family_of
from rollout.model.policy import Policy, unwrap
from rollout.ranks.link import Link
from trainers import metrics
from trainers.compat.batches import MicroBatch
from trainers.compat.head import FusedHead, image_inputs
from trainers.compat.loss import Loss, accumulation_divisor, describe_loss
from trainers.compat.overrides import is_overridden
from trainers.compat.rewards import flat_rows
from trainers.compat.state import metrics_of, mode
from trainers.generation.sampling_masks import DenseMasks, SamplingMasks
from trainers.packed.budget import Budget, Lengths
from trainers.packed.check import Trial, image_trial, text_trial
from trainers.packed.compiler import pays_to_compile
from trainers.packed.eligibility import why_experts_are_slow, why_not_packed
from trainers.packed.hooks import acts_in_backward
from trainers.packed.images import ImageReader, trains_encoder
from trainers.packed.packing import PackedBatch, Rows, pack
from trainers.packed.scorer import PackedScorer
from trainers.packed.scoring import Scores, Scoring
from trainers.replacing import replaced
from trainers.setup.guards import note_split_groups
from trainers.setup.memory import activations_without_engine
from trainers.setup.settings import added, autocast_dtype, sharing_choice
from trainers.update import dropout
from trainers.update.exchange import gather_uneven
from trainers.update.pending_check import PendingCheck
from trainers.update.plain import TrlUpdate
from trainers.update.planner import Pass, Planner, has_gradient
from trainers.update.unfolding import score_unfolded

logger = logging.getLogger(__name__)


class Update(TrlUpdate):
    """Its methods are collective, and stand in the order in which a step calls them."""

    def __init__(self, trainer: Any, lengths: Lengths, masks: SamplingMasks) -> None:
        super().__init__(trainer, lengths, masks)
        self._args, self._accelerator, self._policy = trainer.args, trainer.accelerator, Policy(trainer.model)
        # TRL too reads these only once.
        self._temperature, self._has_float32_head = (
            self._args.temperature,
            getattr(self._args, "cast_lm_head_to_fp32", False),
        )
        self._deepspeed = getattr(self._accelerator.state, "deepspeed_plugin", None)
        self._is_zero_3 = bool(self._deepspeed and self._deepspeed.zero_stage == 3)
        self._link = Link() if self._accelerator.num_processes > 1 else None
        self._acts_in_backward = acts_in_backward(self._policy.module, self._args.optim)
        self._running: Pass | None = None
        self.pending_check = PendingCheck()
        self._is_sized_without_engine = False
        self._packs_images = self._lengths.has_images or bool(getattr(trainer, "environment_factories", None))
        self._is_stepping = self._is_mid_step = self._is_idle = False
        self._is_plain_training = False  # whether the latest batch is trained on, without dropout or other noise
        self.has_mixed_images = False  # whether several ranks have met prompts both with and without
        self.has_folded_rows = False  # whether any rank has met an episode of several rows

        compiles = self._args.torch_compile or pays_to_compile(self._policy.module, self._args.device)
        self.scorer = PackedScorer(trainer.model, compile=compiles)
        self.scorer.why_not_packed = self._why_job_is_not_packed(self.scorer.why_not_packed)
        self._set_up()
        if not self._settings.is_sharded and self._policy.device.type == self._args.device.type:
            with suppress(PolicyFails):  # the first step tries again
                self._verify()

    @property
    def budget(self) -> Budget:
        return self.scorer.budget

    def describe(self) -> str:
        loss, lines = self._loss, list[str | None]()
        if reason := self.scorer.why_not_packed:
            lines.append(f"The update is not packed, which is slower: {reason}.")
        else:
            kind = "packed and compiled" if self.budget.compiler.is_on else "packed"
            lines.append(f"The update is {kind}. {self.budget.describe()}")
            if self._is_zero_3 and self.scorer.head_compiler.is_on:
                lines.append("Its layers are not compiled under ZeRO-3, which is slower. Under FSDP2 they are.")
            if self._why_slow:
                lines.append(f"It is much slower, and its layers are not compiled, because {self._why_slow}.")
            if loss.limited_by:
                lines.append(f"It keeps TRL's micro-batches, which is slower, because {loss.limited_by}.")
        lines.append(note_split_groups(self._args) if self._trainer.sampler else None)
        return "\n".join(filter(None, lines))

    def fit_memory(self) -> None:
        """Takes the room that the memory plan leaves. An engine that starts again may have made another plan."""
        trainer = self._trainer
        if plan := trainer.sampler and trainer.sampler.plan:
            self.budget.size = plan.demand.training.activations
        elif not self._is_sized_without_engine:
            setting = added(self._args, "memory_budget")
            self.budget.size = activations_without_engine(trainer._training_needs(), setting, self._args.device)
        self._is_sized_without_engine = not plan

    @contextmanager
    def stepping(self, model: Any) -> Iterator[None]:
        """Around one micro-batch of a training step."""
        if not self._is_mid_step:
            self._check_model()
        leaves_weights = self._loss.leaves_weights
        # The trainer sets the mode of every module for each one, though most have nothing else to do.
        is_set, self._is_mid_step = self._is_mid_step and leaves_weights and model.training, False
        backward = partial(self._backward_unless_idle, self._accelerator.backward)
        self._is_stepping, self._is_idle, self.scorer.casts.may_keep = True, False, leaves_weights
        try:
            with (
                replaced(vars(self._accelerator), backward=backward) if self._deepspeed else nullcontext(),
                replaced(vars(model), train=partial(_set_mode, model)) if is_set else nullcontext(),
            ):
                yield
        except BaseException:
            self.pending_check.clear()
            raise
        finally:
            self._is_stepping = self.scorer.casts.may_keep = False
        self.pending_check.settle(is_due=self._accelerator.sync_gradients)
        self._is_mid_step = not self._accelerator.sync_gradients
        if not self._is_mid_step:  # the optimizer is about to step
            self.release()

    def before_batch(self) -> None:
        self.planner.forget_images()
        is_training = mode(self._trainer) == "train"
        self._is_plain_training = is_training and not dropout.has_training_noise(self._policy, self._args)
        if not is_training and not self._is_mid_step:
            self._check_model()

    def release(self) -> None:
        """Frees the 16-bit copies of the weights, as the sampler needs the room or the weights are about to change."""
        self.scorer.casts.clear()

    def clear(self) -> None:
        """Call it when training has ended, which may be between a rollout and its passes."""
        self.pending_check.clear()
        self.release()

    def can_check(self) -> bool:
        """Whether its passes will score a new rollout as the sampler has, before anything can change the weights."""
        is_alone = self._accelerator.num_processes == 1 and not self._settings.is_sharded
        holds_weights = self.scorer.casts.may_keep  # inside a training step, in which only the optimizer changes them
        return is_alone and holds_weights and self.planner.packs and self._is_plain_training

    def after_batch(self, batch: MicroBatch) -> None:
        """Takes noise out of a new training batch: dropout from its ratio, and rounding from flat groups."""
        trainer = self._trainer
        if mode(trainer) == "eval":
            return
        if not self._is_plain_training:
            dropout.measure_ratio(trainer, batch)
        flat = flat_rows(trainer, len(batch["advantages"])).to(batch["advantages"].device)
        if self.planner.skips_rows(self._loss) and not is_overridden(trainer, "_generate_and_score_completions"):
            batch["advantages"][flat] = 0
        if not trainer.token_loss_func:  # which may learn from flat groups
            trainer._warnings.after_batch(bool(self._accelerator.gather((has_gradient(batch) & ~flat).sum()).any()))

    def plan(self, batches: list[MicroBatch]) -> None:
        """Chooses which rows of a new batch share a pass."""
        self.fit_memory()
        if getattr(self._trainer, "rollout_func", None):  # the batch may be a checkpoint's, which no rollout has seen
            is_folded = any(bool((batch["completion_ids"] < 0).any()) for batch in batches)
            self.has_folded_rows |= any(gather_object([is_folded]))
        self.planner.plan_rollout(batches, self._loss, self._args.gradient_accumulation_steps, self._masks)

    def loss(self, model: Any, batch: MicroBatch, loss_of: Callable[[MicroBatch], Any]) -> Any:
        """Returns the loss of a micro-batch's passes, each weighted by its share of the step.

        The caller makes one backward pass. Where there are more, the others are made here, to free their memory.
        """
        trainer, accelerator, is_last = self._trainer, self._accelerator, self._accelerator.sync_gradients
        if mode(trainer) == "eval":
            return loss_of(batch)
        # A step's last backward pass reduces the gradients, and leaves zeros where the optimizer would skip a None.
        passes = self.planner.passes(batch, self._loss, is_last or (bool(self._deepspeed) and not self._is_stepping))
        self._is_idle = not passes
        total = torch.zeros((), device=accelerator.device, requires_grad=True)
        for one in passes:
            goes_back_now = self._is_stepping and one is not passes[-1]
            with accelerator.no_sync(model) if goes_back_now and is_last else nullcontext():
                with self._in_pass(one):
                    loss = loss_of(one.rows) * one.share
                if goes_back_now:
                    accelerator.backward(loss / accumulation_divisor(trainer))
            total = total + (loss.detach() if goes_back_now else loss)
        for name, saved in self.planner.take_savings().items() if is_last else ():
            metrics_of(trainer)[name].append(saved)
        return total

    def score(  # type: ignore[override]
        self, trl_score: Callable[..., Any], model: Any, input_ids: Any, attention_mask: Any, logits_to_keep: int,
        batch_size: int | None = None, *args: Any, **kwargs: Any,
    ) -> Any:  # fmt: skip
        """Answers TRL's scoring call, whose arguments these are from `model` on."""
        width, is_stock = logits_to_keep, self._loss.is_stock
        if kwargs.get("sampling_mask") is not None and not isinstance(self._masks, DenseMasks):
            kwargs["sampling_mask"] = kwargs["sampling_mask"][:, :1]  # the row's number, without TRL's padding
        planned = self._running.packed if self._running and is_stock else None
        if planned and bool(kwargs.get("compute_aux_loss")) == (planned.copies is not None):  # the loss, on its pass
            with self._accelerator.autocast():
                is_scored = attention_mask[:, -width:].bool()
                scores = self._score(model, planned, {}, is_scored, kwargs.get("sampling_mask"))
        elif (
            is_stock
            and batch_size
            and not args
            and (spans := self._split(model, input_ids, attention_mask, width, kwargs))
        ):
            scores = self._score_batch(model, spans, attention_mask[:, -width:].bool(), kwargs.get("sampling_mask"))
        else:  # TRL's own call, or a subclass's, makes the model's inputs
            stand_in = FusedHead(model, width, partial(self._score_inputs, model))
            scores = trl_score(stand_in, input_ids, attention_mask, width, batch_size, *args, **kwargs)
        if self._running and torch.is_grad_enabled():
            self.pending_check.note_pass(self._running.rows, scores[0])
            dropout.apply_ratio(self._running.rows, scores[0])
        return scores

    # Scoring.

    def _score(
        self, model: Any, packed: PackedBatch | None, inputs: dict[str, Any], is_scored: Any, sampling_mask: Any,
        as_sampled: Any = None,
    ) -> Scores:  # fmt: skip
        """`as_sampled` marks the scored tokens in the rows of `sampling_mask`, where those are not the pass's."""
        self._check_images(model, bool(packed.images) if packed else "pixel_values" in inputs)
        as_sampled = is_scored if as_sampled is None else as_sampled
        support = None if sampling_mask is None else self._masks.find(sampling_mask, as_sampled)
        scoring = Scoring(self._temperature, support, self._masks.constrained, self._has_float32_head)
        # Evaluation runs its layers eagerly, or it would compile in the middle of a run.
        return self.scorer.score(model, packed, inputs, is_scored, scoring, may_compile=mode(self._trainer) == "train")

    def _score_inputs(self, model: Any, inputs: dict[str, Any], is_scored: Any, sampling_mask: Any) -> Scores | None:
        """Packs them if they are only text. Returns None where TRL's own output layer will do."""
        packed = None
        if inputs.keys() - {"output_router_logits"} == {"input_ids", "attention_mask"} and self._may_pack(model):
            rows = Rows.of(inputs["input_ids"], inputs["attention_mask"], is_scored.size(1))
            packed = pack(rows, is_scored.device, counts_copies="output_router_logits" in inputs)
        if not packed and "input_ids" in inputs and (inputs["input_ids"] < 0).any():  # episodes of several rows
            return score_unfolded(
                inputs,
                is_scored.size(1),
                lambda rows, own, kept: self._score(model, None, rows, own, sampling_mask, kept),
            )
        if packed or sampling_mask is not None or self.has_folded_rows:  # sharded ranks must take one route
            return self._score(model, packed, inputs, is_scored, sampling_mask)
        self._check_images(model, "pixel_values" in inputs)
        return None

    def _split(
        self, model: Any, ids: Any, mask: Any, width: int, given: dict[str, Any]
    ) -> list[tuple[slice, PackedBatch | None]]:
        """Returns the passes for a whole batch, as the old policy and the reference score it, or none if unpacked."""
        others = {name for name, value in given.items() if value is not None} - {"images", "sampling_mask"}
        if others or not self._may_pack(model):
            return []
        images, is_collective = given.get("images"), model is not unwrap(model) or Policy(model).is_sharded
        pixels = self.planner.packable_images(images, ids, mask, width) if images and not is_collective else None
        rows = Rows.of(ids, mask, width, pixels)
        can_pack = rows.can_pack and bool(pixels or not images)
        if not all(gather_object([can_pack]) if is_collective else [can_pack]):
            return []
        return [(span, pack(rows.select(span), ids.device)) for span in self.planner.split(rows, 1, is_collective)]

    def _score_batch(self, model: Any, spans: list[Any], is_scored: Any, sampling_mask: Any) -> Any:
        logprobs = []
        for span, packed in spans:
            own_mask = None if sampling_mask is None else sampling_mask[span]
            with self._accelerator.autocast():
                logprobs.append(self._score(model, packed, {}, is_scored[span], own_mask).logprobs)
        self.release()  # a reference model's copies would take the room of the policy's
        return torch.cat(logprobs), None, None

    def _may_pack(self, model: Any) -> bool:
        """True for the policy, and for a reference that has no code of a user's."""
        policy = Policy(model)
        if not self.planner.packs or policy.config is self._policy.config:
            return self.planner.packs
        return model is self._trainer.ref_model and not why_not_packed(policy)

    def _check_images(self, model: Any, has_images: bool) -> None:
        """Collective where the image encoder is, as ranks that skipped it would leave the others waiting."""
        if not self.has_mixed_images:
            return
        policy = Policy(model)
        is_reduced = self._deepspeed and torch.is_grad_enabled() and trains_encoder(policy.base)
        if (policy.is_sharded or is_reduced) and len(set(gather_object([has_images]))) > 1:
            raise ValueError(
                "A pass has images on some ranks and none on others, which FSDP2 and DeepSpeed cannot run. "
                "Give every prompt an image, or use DDP."
            )

    @contextmanager
    def _in_pass(self, one: Pass) -> Iterator[None]:
        """Around the loss of one pass. Its metrics count once for each of its rows."""
        accelerator, sizes = self._accelerator, one.sizes or [len(one.rows["advantages"])]
        gather, log = (
            partial(gather_uneven, accelerator.gather, sizes, accelerator.process_index),
            metrics_of(self._trainer),
        )
        self._running = one
        try:
            with (
                replaced(vars(accelerator), gather=gather) if len(set(sizes)) > 1 else nullcontext(),
                metrics.weighted(log, round(sum(sizes) / len(sizes))),
            ):
                yield
        finally:
            self._running = None
        self._trainer._warnings.after_pass(log.get("sampling/importance_sampling_ratio/min", []))

    def _backward_unless_idle(self, backward: Callable[..., None], loss: torch.Tensor, **options: Any) -> None:
        """DeepSpeed expects gradients of each backward pass. Accelerate tells it which is a step's last."""
        if not self._is_idle:
            backward(loss, **options)

    # Whether the passes are packed.

    @property
    def _loss(self) -> Loss:
        return describe_loss(self._trainer, self._acts_in_backward)

    def _why_job_is_not_packed(self, of_model: str | None) -> str | None:
        trainer, takes_images = self._trainer, family_of(self._policy.config).takes_images
        if sharing_choice(self._args) == "false":
            return "`share_prompts` is off"
        if isinstance(trainer.processing_class, ProcessorMixin) and getattr(trainer, "tools", None):
            return "a tool may return images. Pass the tokenizer in place of the processor if none does"
        if of_model:
            return of_model
        if self._lengths.has_images and not takes_images:
            return "of models that are given images, it runs Qwen's"
        if self._args.neftune_noise_alpha:
            return "`neftune_noise_alpha` is set. Unset it"
        if getattr(self._accelerator.parallelism_config, "non_data_parallel_size", 1) > 1:
            return "`parallelism_config` splits the model. Use FSDP2 or ZeRO-3 instead"
        return None

    def _set_up(self) -> None:
        """Makes the budget and the planner, for packed passes unless the scorer has a reason against them."""
        args, scorer, loss, choice = self._args, self.scorer, self._loss, sharing_choice(self._args)
        if scorer.why_not_packed and choice == "true":
            raise ValueError(f"`share_prompts=True` cannot be honoured: {scorer.why_not_packed}.")
        scorer.layer_compiler.is_on &= not self._is_zero_3  # which fetches weights in the middle of a layer
        why_slow = scorer.why_slow(args.device, autocast_dtype(args) or self._policy.dtype)
        if not (why_slow or scorer.why_not_packed or self._settings.is_sharded):  # sharding casts weights as it gathers
            why_slow = why_experts_are_slow(self._policy)
            scorer.layer_compiler.is_on &= not why_slow
        self._why_slow = why_slow if args.device.type == "cuda" or args.torch_compile else None
        scorer.plan(self._settings, self._lengths, "split" if loss.may_split else "packed")
        self._is_sized_without_engine = False

        self._images, packs = None, not scorer.why_not_packed
        has_images = self._packs_images and hasattr(self._trainer.processing_class, "image_processor")
        if packs and has_images and family_of(self._policy.config).takes_images:
            held = self._held
            self._images = ImageReader(lambda *rows: image_inputs(held(), *rows), self._policy.config.image_token_id)
        is_on = choice != "false"
        self.planner = Planner(
            self._accelerator, self.budget, packs, is_on, loss.has_aux_loss, self._images, self._link
        )

    def _check_model(self) -> None:
        """Before each optimizer step and evaluation batch, as a user may change the model at any time."""
        self._acts_in_backward = acts_in_backward(self._policy.module, self._args.optim)
        if self._verify():
            self.fit_memory()
            if self._accelerator.is_main_process:
                logger.warning("The update is not packed any more, which is slower: %s.", self.scorer.why_not_packed)

    def _verify(self) -> bool:
        """Returns whether it has ended packing."""
        if not self.planner.packs:
            return False
        with self._autocast():
            try:
                self.scorer.verify(partial(self._make_trial, self._images), True, self._has_float32_head)
            except PolicyFails:
                if not self._images:
                    raise
                self.scorer.verify(partial(self._make_trial, None), True, self._has_float32_head)
                self._packs_images = False  # it runs text, so its template or its encoder takes no such image
        if self.scorer.why_not_packed or (self._images and not self._packs_images):
            self._set_up()
        return not self.planner.packs

    def _make_trial(self, images: ImageReader | None) -> Trial:
        processor = self._trainer.processing_class
        tokens = trial_tokens(self._policy, processor)
        return image_trial(self._policy, tokens, processor, images) if images else text_trial(self._policy, tokens)

    def _autocast(self) -> AbstractContextManager[Any]:
        dtype = autocast_dtype(self._args)
        return torch.autocast(self._args.device.type, dtype) if dtype else nullcontext()


def _set_mode(model: Any, mode: bool = True) -> Any:
    return model if mode and model.training else type(model).train(model, mode)
