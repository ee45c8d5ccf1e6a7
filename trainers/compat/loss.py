"""What TRL's loss allows the update to do with its rows."""

from importlib import import_module
from typing import Any, NamedTuple

from transformers import TrainerCallback

from trainers.compat.batches import MicroBatch, padded
from trainers.compat.overrides import SCORER, is_overridden

# Every other loss is a mean over the micro-batch's rows, but for BNPO's, which is over its tokens.
NORMALISED_BY_WHOLE_BATCH = ("dapo", "cispo", "vespo")


class Loss(NamedTuple):
    """What a trainer's loss lets the update do with its rows."""

    kind: str | None
    needs_flat_rows: bool  # it has terms without the advantage, such as KL
    has_aux_loss: bool
    is_stock: bool  # no subclass has a hand in it
    is_separable: bool  # a weighted sum of one term for each row
    may_move_rows: bool  # between micro-batches
    may_split: bool  # a micro-batch into several backward passes
    leaves_weights: bool  # no code of a user's runs between the passes of a step
    limited_by: str | None


def describe_loss(trainer: Any, acts_in_backward: bool = False) -> Loss:
    kind = getattr(trainer, "loss_type", None)
    has_own_step, has_own_inputs = is_overridden(trainer, "training_step"), is_overridden(trainer, "_prepare_inputs")
    is_stock = not is_overridden(trainer, "compute_loss", "_compute_loss", SCORER)
    joins_rows = {
        "a subclass computes the loss or its logprobs": not is_stock,
        "the entropy bonus is a mean over each": getattr(trainer, "_entropy_bonus_enabled", False),
        "`top_entropy_quantile` ranks the tokens of each": getattr(trainer, "top_entropy_quantile", 1) < 1,
        "the router has an auxiliary loss. `router_aux_loss_coef=0` turns it off": trainer.aux_loss_enabled,
        "the optimizer or a hook acts in each backward pass": acts_in_backward,
    }
    fixes_rows = joins_rows | {
        "the BNPO loss is a mean over each. DAPO's is not": kind == "bnpo",
        "a subclass prepares them": has_own_inputs,
        "a subclass runs the training step": has_own_step,
    }
    separable, moves = (not any(limits.values()) for limits in (joins_rows, fixes_rows))
    limit = next((reason for reason, holds in fixes_rows.items() if holds), None)
    is_sharded = trainer.is_fsdp_enabled or trainer.is_deepspeed_enabled
    splits = separable and not (is_sharded or trainer.args.ddp_static_graph or has_own_step)
    substeps = {getattr(one.on_substep_end, "__func__", None) for one in trainer.callback_handler.callbacks}
    leaves_weights = is_stock and not (has_own_step or has_own_inputs or acts_in_backward)
    leaves_weights &= substeps <= {TrainerCallback.on_substep_end}
    needs_flat_rows = bool(trainer.beta or getattr(trainer, "token_loss_func", None))
    return Loss(
        kind, needs_flat_rows, trainer.aux_loss_enabled, is_stock, separable, moves, splits, leaves_weights, limit
    )


def divergence_bytes(tokens: int) -> int:
    """The working memory of distillation's loss: a float32 tile of each model's logits, and a gradient for one."""
    kernel = import_module("trl.kernels.chunked_divergence")
    return 3 * 4 * min(tokens, kernel.TOKEN_CHUNK_SIZE) * kernel.VOCAB_CHUNK_SIZE


def accumulation_divisor(trainer: Any) -> int:
    """Returns what the training step will divide a micro-batch's loss by."""
    return 1 if trainer.loss_is_scaled_for_ga else getattr(trainer, "current_gradient_accumulation_steps", 1)


def has_importance_ratio(trainer: Any) -> bool:
    return bool(trainer.use_vllm and getattr(trainer, "vllm_importance_sampling_correction", False))


def score_rows(trainer: Any, model: Any, rows: MicroBatch, **options: Any) -> tuple[Any, Any, Any]:
    """Makes TRL's scoring call. Returns the logprobs, the entropies and the auxiliary loss."""
    inputs = {"images": rows.get("images"), "sampling_mask": rows.get("sampling_mask")}
    return getattr(trainer, SCORER)(model, *padded(rows), **inputs, **options)
