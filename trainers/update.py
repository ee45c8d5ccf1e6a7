"""Carrying the group through to the gradient: each prompt runs once, and rows without a gradient do not run."""

import logging
import math
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

import torch
from trl.trainer.utils import permute_sequence_dict

from rollout.policy import Policy
from trainers.attention import accept_segments
from trainers.base import MixinBase, closing_on_error
from trainers.batches import Batch, flat_groups, has_gradient, regroup
from trainers.norms import fuse_norms
from trainers.packing import PackedScorer, why_model_cannot_pack
from trainers.scoring import SupportScorer

logger = logging.getLogger(__name__)

# Every other loss is a mean over the micro-batch's rows, but for BNPO's, which is over its tokens.
_NORMALISED_BY_WHOLE_BATCH = ("dapo", "cispo", "vespo")


@dataclass
class UpdateArguments:
    # Typed as a string, because Transformers' parser reads `bool | str` as a flag.
    share_prompts: str = field(
        default="auto",
        metadata={"help": "Run each prompt once in the update: auto (where that is exact), true or false."},
    )

    def __post_init__(self) -> None:
        super().__post_init__()  # type: ignore[misc]
        _choice(self)


def _choice(args: Any) -> str:
    choice = str(getattr(args, "share_prompts", "auto")).lower()
    if choice not in ("auto", "true", "false"):
        raise ValueError(f'`share_prompts` must be "auto", True or False, not {args.share_prompts!r}.')
    return choice


class UpdateMixin(MixinBase):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        with closing_on_error(self):
            choice = _choice(self.args)
            reason = None if choice == "false" else self._why_cannot_pack()
            if reason and choice == "true":
                raise ValueError(f"`share_prompts=True` cannot be honoured, because {reason}.")
        if reason:
            logger.info("The update runs each prompt once for every row, as TRL does, because %s.", reason)
        self._packs = choice != "false" and not reason
        self._counts: Counter[str] = Counter()
        if self._packs:
            for model in (self.model, self.ref_model):
                if model is not None:
                    accept_segments(backbone := Policy(model).base.base_model)
                    fuse_norms(backbone)

    def _why_cannot_pack(self) -> str | None:
        if name := next((name for name in ("torch_compile", "neftune_noise_alpha") if getattr(self.args, name)), None):
            return f"`{name}` is set"
        if getattr(self.accelerator.parallelism_config, "non_data_parallel_size", 1) > 1:
            return "the model or its sequences are split by `parallelism_config`"
        if self.aux_loss_enabled:
            return "the router's auxiliary loss counts every copy of a prompt (see `router_aux_loss_coef`)"
        return why_model_cannot_pack(self.model)

    def _is_overridden(self, *methods: str) -> bool:
        classes = [base for base in type(self).__mro__ if not base.__module__.startswith(_KNOWN_MODULES)]
        return any(method in vars(owner) for owner in (self, *classes) for method in methods)

    @property
    def _rows_are_independent(self) -> bool:
        """Whether the loss is a weighted sum of one term for each row."""
        entropy = getattr(self, "_entropy_bonus_enabled", False) or getattr(self, "top_entropy_quantile", 1) < 1
        return not (entropy or self.aux_loss_enabled or self._is_overridden("compute_loss", "_compute_loss"))

    @property
    def _skips_rows(self) -> bool:
        return self.model.training and _choice(self.args) != "false" and not self.beta and self._rows_are_independent

    def _generate_and_score_completions(self, inputs: list[Any]) -> Batch:
        batch = super()._generate_and_score_completions(inputs)
        if self._skips_rows and not self._is_overridden("_generate_and_score_completions"):
            # Rounding leaves equal rewards with advantages of 1e-3 and more. TRL's log has the rewards that it used.
            total, start = len(inputs) * self.accelerator.num_processes, len(inputs) * self.accelerator.process_index
            columns = [list(self._logs["rewards"][name])[-total:] for name in self.reward_func_names]
            if len(set(self.reward_func_names)) == len(columns) and len(columns[0]) == total:
                flat = flat_groups(self, torch.tensor(columns).T).repeat_interleave(self.num_generations)
                batch["advantages"][flat[start : start + len(inputs)]] = 0
        return batch

    def _prepare_inputs(self, generation_batch: Any) -> Batch:
        before = self._buffered_inputs
        inputs = super()._prepare_inputs(generation_batch)
        batches = self._buffered_inputs
        may_move = self._packs and self._rows_are_independent and getattr(self, "loss_type", None) != "bnpo"
        if batches is before or not may_move or self._is_overridden("_prepare_inputs"):
            return inputs
        # Rollouts, optimizer steps and epochs all begin at multiples of this, so such a run is never in two steps.
        run = math.gcd(len(batches), self.args.gradient_accumulation_steps)
        for at in range(0, len(batches), run):
            batches[at : at + run] = regroup(batches[at : at + run], idle_first=self._skips_rows)
        return batches[self._step % len(batches)]

    def compute_loss(self, model: Any, inputs: Batch, *args: Any, **kwargs: Any) -> Any:
        if not self.model.training:
            return super().compute_loss(model, inputs, *args, **kwargs)
        kept = self._rows_to_run(inputs)
        if kept is inputs:
            loss = super().compute_loss(model, inputs, *args, **kwargs)
        elif len(kept["advantages"]):
            loss = super().compute_loss(model, kept, *args, **kwargs) * self._share_of_normaliser(kept, inputs)
        else:
            loss = torch.zeros((), device=self.accelerator.device, requires_grad=True)
        self._log_savings(kept, inputs)
        return loss

    def _rows_to_run(self, batch: Batch) -> Batch:
        """Collective. Every rank runs as many rows as the busiest, for which it would wait in any case."""
        if not self._skips_rows:
            return batch
        busy = has_gradient(batch)
        needed = busy.sum() if "num_images" not in batch else busy.new_tensor(len(busy), dtype=torch.long)
        # The step's last backward pass reduces the gradients, and leaves zeros where the optimizer would skip a None.
        least = int(self.accelerator.sync_gradients or self.is_deepspeed_enabled)
        count = max(least, int(self.accelerator.gather(needed).max()))
        if count == len(busy):
            return batch
        return permute_sequence_dict(batch, busy.cpu().argsort(descending=True, stable=True)[:count])

    def _share_of_normaliser(self, kept: Batch, batch: Batch) -> Any:
        """What TRL divides the kept rows' loss by, over what it would have divided by."""
        loss_type = getattr(self, "loss_type", None)
        if loss_type == "bnpo":
            tokens = [(rows["completion_mask"] * rows.get("tool_mask", 1)).sum().clamp(min=1) for rows in (kept, batch)]
            return tokens[0] / tokens[1]
        return 1 if loss_type in _NORMALISED_BY_WHOLE_BATCH else len(kept["advantages"]) / len(batch["advantages"])

    def _log_savings(self, kept: Batch, batch: Batch) -> None:
        counts = self._counts
        for name, rows in {"all": batch, "kept": kept}.items():
            counts.update({f"{name}_rows": len(rows["prompt_mask"]), f"{name}_tokens": rows["prompt_mask"].sum()})
        if self.accelerator.sync_gradients:
            run = int(counts["kept_tokens"]) - counts["shared_tokens"]
            self._metrics["train"]["step/prompt_tokens_saved"].append(1 - run / int(counts["all_tokens"]))
            self._metrics["train"]["step/rows_skipped"].append(1 - counts["kept_rows"] / counts["all_rows"])
            counts.clear()

    def _get_per_token_logps_and_entropies(
        self, model: Any, input_ids: Any, attention_mask: Any, logits_to_keep: int, *args: Any, **kwargs: Any
    ) -> Any:
        scorer = model
        if kwargs.get("sampling_mask") is not None and self.sampler:
            supports = self.vllm_generation.supports[self._mode]
            scorer = SupportScorer(model, supports, self.temperature, self.args.cast_lm_head_to_fp32)
            kwargs["sampling_mask"] = supports.draws_of(kwargs["sampling_mask"][:, 0, 0], logits_to_keep)
        if self._packs and (model is self.ref_model or Policy(model).base is Policy(self.model).base):
            counts = self._counts if torch.is_grad_enabled() else Counter()
            scorer = PackedScorer(scorer, logits_to_keep, Policy(model).config._attn_implementation, counts)
        return super()._get_per_token_logps_and_entropies(
            scorer, input_ids, attention_mask, logits_to_keep, *args, **kwargs
        )


_KNOWN_MODULES = ("trainers.", "trl.trainer.grpo_trainer", "trl.trainer.rloo_trainer", "transformers.")
