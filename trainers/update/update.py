"""The update: it owns the planner, the budget and the compilers, and runs the passes of each micro-batch."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from functools import partial
from typing import Any

import torch
from accelerate.utils import gather_object

from rollout.errors import PolicyFails
from rollout.model.policy import Policy, unwrap
from rollout.model.structure import FORWARD_HOOKS, users_hooks
from rollout.ranks.link import Link
from trainers.compat.trl import Loss, MicroBatch
from trainers.config import sharing_choice
from trainers.generation.sampling_masks import DenseMasks, SamplingMasks
from trainers.packed.backbones import FAMILIES, why_bypassed
from trainers.packed.budget import Budget, Lengths, PassLayout
from trainers.packed.casts import Casts
from trainers.packed.check import Trial, compare
from trainers.packed.compiler import Compiler, should_compile
from trainers.packed.forward import States, final_states
from trainers.packed.hooks import acts_in_backward
from trainers.packed.images import ImageInputs, ImageReader, trains_encoder
from trainers.packed.packing import PackedBatch, Rows, pack
from trainers.replacing import replaced
from trainers.update.exchange import gather_uneven
from trainers.update.logprobs import Scorer
from trainers.update.planner import Pass, Planner

logger = logging.getLogger(__name__)


class Update:
    def __init__(
        self, args: Any, policy: Policy, processor: Any, accelerator: Any, loss: Loss, lengths: Lengths,
        why_not_packed: str | None, image_inputs: ImageInputs,
    ) -> None:  # fmt: skip
        """Collective."""
        self._args, self._policy, self._processor, self._accelerator = args, policy, processor, accelerator
        self._loss, self._lengths, self._image_inputs = loss, lengths, image_inputs
        self._form = args.temperature, getattr(args, "cast_lm_head_to_fp32", False)  # TRL too reads them only once
        self._deepspeed = getattr(accelerator.state, "deepspeed_plugin", None)
        self._autocast = torch.bfloat16 if args.bf16 else torch.float16 if args.fp16 else None
        self._head = Compiler("its output layer", should_compile(args, policy.module))
        self._link = Link() if accelerator.num_processes > 1 else None
        self.casts = Casts()
        self.masks: SamplingMasks = DenseMasks(0)
        self._prepared: PackedBatch | None = None
        self._is_stepping = self._is_mid_step = self._is_idle = False
        self._compared_with: list[Any] | None = None  # the user's hooks when the packed pass was last compared
        self.has_mixed_images = False  # whether several ranks have met prompts both with and without
        self.acts_in_backward = acts_in_backward(policy.module)
        self._choose("`share_prompts` is off" if sharing_choice(args) == "false" else why_not_packed)
        is_placed = not (self._deepspeed or getattr(accelerator.state, "fsdp_plugin", None))
        if self.planner.packs and is_placed and policy.device.type == args.device.type:
            with suppress(PolicyFails):  # the first step tries again
                if reason := self._why_packing_is_wrong():
                    self._choose(reason)

    def _choose(self, why_not_packed: str | None) -> None:
        """Sets the update up, packed unless there is a reason."""
        args, policy, loss, choice = self._args, self._policy, self._loss, sharing_choice(self._args)
        if why_not_packed and choice == "true":
            raise ValueError(f"`share_prompts=True` cannot be honoured: {why_not_packed}.")
        self._why_not_packed, family = why_not_packed, None if why_not_packed else FAMILIES[policy.config.model_type]
        stays_eager = {  # ZeRO-3 fetches weights in the middle of a layer
            "under ZeRO-3, which is slower. Under FSDP2 they are": self._deepspeed and self._deepspeed.zero_stage == 3,
            "with an auxiliary loss, which is slower. Set `router_aux_loss_coef=0`": loss.has_aux_loss,
        }
        self._why_eager = next(filter(stays_eager.get, stays_eager), None)
        why_plain = family.why_plain(policy.config, args.device, self._autocast or policy.dtype) if family else None
        self._why_plain = why_plain if args.device.type == "cuda" or args.torch_compile else None
        compiler = Compiler("its layers", self._head.is_on and not (why_not_packed or self._why_eager or why_plain))
        layout: PassLayout = "padded" if not family else "split" if loss.may_split else "packed"
        self.budget = Budget(args, policy, self._lengths, layout, compiler, self._accelerator.state)
        self._packs_images = bool(family and family.packs_images and hasattr(self._processor, "image_processor"))
        self._packs_images &= hasattr(policy.config, "vision_config")
        images = ImageReader(self._image_inputs, policy.config.image_token_id) if self._packs_images else None
        self.planner = Planner(
            self._accelerator, self.budget, bool(family), choice != "false", loss.has_aux_loss, images, self._link
        )

    def verify(self) -> None:
        """Collective, before each optimizer step and evaluation batch. A user may change the model at any time."""
        if self._is_mid_step:
            return
        self.acts_in_backward = acts_in_backward(self._policy.module)
        if self.planner.packs and (reason := self._why_packing_is_wrong()):
            self._choose(reason)
            if self._accelerator.is_main_process:
                logger.warning("%s", self.describe(self._loss))

    def _why_packing_is_wrong(self) -> str | None:
        """Collective. All ranks get one answer."""
        hooks = [hook for module in self._policy.module.modules() for hook in users_hooks(module, FORWARD_HOOKS)]
        ranks = gather_object([(why_bypassed(self._policy), hooks != self._compared_with)])
        if any(is_new for _, is_new in ranks) and not any(reason for reason, _ in ranks):
            image_inputs = self._image_inputs if self._packs_images else None
            reason = compare(self._policy, self._processor, image_inputs, self._autocast, self._packed_logprobs)
            ranks = gather_object([(reason, True)])
            self._compared_with = hooks
        return next((reason for reason, _ in ranks if reason), None)

    def _packed_logprobs(self, trial: Trial) -> torch.Tensor:
        ids, mask, width = trial.ids, trial.mask, trial.width
        images = self.planner.packable_images(trial.images, ids, mask, width) if trial.images else None
        if trial.images and not images:
            raise ValueError("the processor makes image inputs that it does not know")
        packed = pack(Rows.of(ids, mask, width, images), ids.device)
        scorer = Scorer(
            self._policy.module, 1.0, self._form[1], DenseMasks(0), width, lambda *_: packed,
            partial(self._run_layers, "eval"), Compiler("its output layer", False), lambda *_: None,
        )  # fmt: skip
        output = scorer(input_ids=ids, attention_mask=mask, labels=ids.masked_fill(mask == 0, -100), fused_lm_head=True)
        return output.log_probs[mask[:, -width:].bool()].cpu()

    def describe(self, loss: Loss) -> str:
        if self._why_not_packed:
            return f"The update is not packed, which is slower: {self._why_not_packed}."
        lines = [f"The update is packed{' and compiled' * self.budget.compiler.is_on}. {self.budget.describe()}"]
        if self._why_eager and self._head.is_on:
            lines.append(f"Its layers are not compiled {self._why_eager}.")
        if self._why_plain:
            lines.append(f"It is much slower, and its layers are not compiled, because {self._why_plain}.")
        if loss.limited_by:
            lines.append(f"It keeps TRL's micro-batches, which is slower, because {loss.limited_by}.")
        return "\n".join(lines)

    @contextmanager
    def stepping(self, model: Any, loss: Loss) -> Iterator[None]:
        """Around one micro-batch of a training step."""
        # The trainer sets the mode of every module for each one, though most have nothing else to do.
        is_set, self._is_mid_step = self._is_mid_step and loss.leaves_weights and model.training, False
        backward = partial(self._backward_unless_idle, self._accelerator.backward)
        with (
            replaced(vars(self), _is_stepping=True, _is_idle=False),
            replaced(vars(self._accelerator), backward=backward) if self._deepspeed else nullcontext(),
            replaced(vars(self.casts), may_keep=loss.leaves_weights),
            replaced(vars(model), train=partial(_set_mode, model)) if is_set else nullcontext(),
        ):
            yield
        self._is_mid_step = not self._accelerator.sync_gradients
        if not self._is_mid_step:  # the optimizer is about to step
            self.casts.clear()

    def loss(
        self, model: Any, batch: MicroBatch, traits: Loss, loss_of: Callable[[MicroBatch, int], Any], divisor: int
    ) -> Any:
        """Collective. The loss of the micro-batch's passes, which the caller will divide by `divisor`.

        `loss_of` takes this rank's rows, and the ranks' mean number of them.
        The caller makes one backward pass. Where there are more, the others are made here, to free their memory.
        """
        accelerator, is_last = self._accelerator, self._accelerator.sync_gradients
        # A step's last backward pass reduces the gradients, and leaves zeros where the optimizer would skip a None.
        needs_one = is_last or (bool(self._deepspeed) and not self._is_stepping)
        passes = self.planner.passes(batch, traits, needs_one)
        self._is_idle = not passes
        total = torch.zeros((), device=accelerator.device, requires_grad=True)
        for one in passes:
            goes_back_now = self._is_stepping and one is not passes[-1]
            with accelerator.no_sync(model) if goes_back_now and is_last else nullcontext():
                loss = self._forward(one, loss_of) * one.share
                if goes_back_now:
                    accelerator.backward(loss / divisor)
            total = total + (loss.detach() if goes_back_now else loss)
        return total

    def score(
        self, trl_score: Callable[..., Any], mode: str, loss: Loss, may_pack: bool, model: Any,
        input_ids: Any, attention_mask: Any, logits_to_keep: int, batch_size: int | None = None,
        *args: Any, **kwargs: Any,
    ) -> Any:  # fmt: skip
        """Makes TRL's scoring call with a `Scorer` in place of the model. From `model` on, the arguments are TRL's."""
        width = logits_to_keep
        if kwargs.get("sampling_mask") is not None and not isinstance(self.masks, DenseMasks):
            kwargs["sampling_mask"] = kwargs["sampling_mask"][:, :1]  # the row's number, without TRL's padding
        given = {name: value for name, value in kwargs.items() if value is not None}

        def scorer(packed: PackedBatch | None) -> Scorer:
            def find(ids: torch.Tensor, mask: torch.Tensor) -> PackedBatch | None:
                return (packed or self.planner.pack(ids, mask, width)) if may_pack else None

            run_layers = partial(self._run_layers, mode)
            return Scorer(model, *self._form, self.masks, width, find, run_layers, self._head, self._check_images)

        images = None
        if batch_size and "images" in given and not _is_collective(model):
            images = self.planner.packable_images(given["images"], input_ids, attention_mask, width)
        if images:  # they reach the model in the packed row
            del given["images"]
        is_whole_batch = batch_size and not args and given.keys() <= {"sampling_mask"}  # of the reference or old policy
        if not (is_whole_batch and may_pack and self.planner.packs and loss.is_stock):
            stand_in = scorer(self._prepared if loss.is_stock else None)
            return trl_score(stand_in, input_ids, attention_mask, width, batch_size, *args, **kwargs)
        rows, logps = Rows.of(input_ids, attention_mask, width, images), []
        spans = self.planner.split(rows, is_collective=_is_collective(model))
        for span, packed in [(span, pack(rows.select(span), input_ids.device)) for span in spans]:
            own = {name: value[span] for name, value in given.items()}
            logps.append(trl_score(scorer(packed), input_ids[span], attention_mask[span], width, **own)[0])
        self.casts.clear()  # a reference model's would take the room of the policy's
        return torch.cat(logps), None, None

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

    def _backward_unless_idle(self, backward: Callable[..., None], loss: torch.Tensor, **options: Any) -> None:
        """DeepSpeed expects gradients of each backward pass. Accelerate tells it which is a step's last."""
        if not self._is_idle:
            backward(loss, **options)

    def _forward(self, one: Pass, loss_of: Callable[[MicroBatch, int], Any]) -> Any:
        accelerator, sizes = self._accelerator, one.sizes or [len(one.rows["advantages"])]
        gather = partial(gather_uneven, accelerator.gather, sizes, accelerator.process_index)
        with (
            replaced(vars(self), _prepared=one.packed),
            replaced(vars(accelerator), gather=gather) if len(set(sizes)) > 1 else nullcontext(),
        ):
            return loss_of(one.rows, round(sum(sizes) / len(sizes)))

    def _run_layers(self, mode: str, model: Any, packed: PackedBatch) -> States:
        # Evaluation runs eagerly, or it would compile in the middle of a run.
        return final_states(model, packed, self.budget, self.casts, may_compile=mode == "train")


def _is_collective(model: Any) -> bool:
    return model is not unwrap(model) or Policy(model).is_sharded


def _set_mode(model: Any, mode: bool = True) -> Any:
    return model if mode and model.training else type(model).train(model, mode)
