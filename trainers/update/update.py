"""The update: it owns the planner, the budget and the compilers, and runs the passes of each micro-batch."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from accelerate.utils import gather_object

from rollout.policy import Policy, unwrap
from rollout.ranks.link import Link
from trainers.config import sharing_choice
from trainers.replacing import replaced
from trainers.sampling_masks import DenseMasks, SamplingMasks
from trainers.trl_compat import Loss, MicroBatch
from trainers.update.budget import Budget, Layout, Lengths
from trainers.update.casts import Casts
from trainers.update.compiler import Compiler, should_compile
from trainers.update.exchange import gather_uneven
from trainers.update.families import FAMILIES
from trainers.update.forward import States, final_states
from trainers.update.images import ImageReader, trains_encoder
from trainers.update.logprobs import Scorer
from trainers.update.packing import PackedBatch, Rows, pack
from trainers.update.planner import Pass, Planner


class Update:
    def __init__(
        self, args: Any, policy: Policy, accelerator: Any, loss: Loss, lengths: Lengths, why_not_packed: str | None,
        image_inputs: Callable[..., dict[str, torch.Tensor]],
    ) -> None:  # fmt: skip
        choice = sharing_choice(args)
        if why_not_packed and choice == "true":
            raise ValueError(f"`share_prompts=True` cannot be honoured: {why_not_packed}.")
        self._why_not_packed = "`share_prompts` is off" if choice == "false" else why_not_packed
        self._accelerator, packs = accelerator, not self._why_not_packed
        self._form = args.temperature, getattr(args, "cast_lm_head_to_fp32", False)  # TRL too reads them only once
        deepspeed = getattr(accelerator.state, "deepspeed_plugin", None)
        self._has_deepspeed = bool(deepspeed)
        stays_eager = {  # ZeRO-3 fetches weights in the middle of a layer
            "under ZeRO-3, which is slower. Under FSDP2 they are": deepspeed and deepspeed.zero_stage == 3,
            "with an auxiliary loss, which is slower. Set `router_aux_loss_coef=0`": loss.has_aux_loss,
        }
        self._why_eager = next(filter(stays_eager.get, stays_eager), None)
        dtype = torch.bfloat16 if args.bf16 else torch.float16 if args.fp16 else policy.dtype
        why_plain = packs and FAMILIES[policy.config.model_type].why_plain(policy.config, args.device, dtype)
        self._why_plain = why_plain if args.device.type == "cuda" or args.torch_compile else None
        compiles = should_compile(args, policy.module)
        self._head = Compiler("its output layer", compiles)
        compiler = Compiler("its layers", compiles and packs and not (self._why_eager or why_plain))
        layout: Layout = "padded" if not packs else "split" if loss.may_split else "packed"
        self.budget = Budget(args, policy, lengths, layout, compiler, accelerator.state)
        packs_images = packs and FAMILIES[policy.config.model_type].packs_images and "vision_config" in policy.config
        images = ImageReader(image_inputs, policy.config.image_token_id) if packs_images else None
        is_on, link = choice != "false", Link() if accelerator.num_processes > 1 else None
        self.planner = Planner(accelerator, self.budget, packs, is_on, loss.has_aux_loss, images, link)
        self.casts = Casts()
        self.masks: SamplingMasks = DenseMasks(0)
        self._prepared: PackedBatch | None = None
        self._is_stepping = self._is_mid_step = self._is_idle = False
        self.has_mixed_images = False  # whether several ranks have met prompts both with and without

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
            replaced(vars(self._accelerator), backward=backward) if self._has_deepspeed else nullcontext(),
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
        needs_one = is_last or (self._has_deepspeed and not self._is_stepping)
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
        is_reduced = self._has_deepspeed and torch.is_grad_enabled() and trains_encoder(policy.base)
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
