"""Carrying the group through to the gradient: which rows run together, and which do not run at all."""

import math
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from trl.trainer.utils import permute_sequence_dict

from rollout.policy import Policy
from trainers.batches import NOMINAL_ROWS, Batch, deal, flat_groups, has_gradient, regroup
from trainers.merging import pass_sizes
from trainers.sharing import SharingMixin, sharing_choice

# Every other loss is a mean over the micro-batch's rows, but for BNPO's, which is over its tokens.
_NORMALISED_BY_WHOLE_BATCH = ("dapo", "cispo", "vespo")
_KNOWN_MODULES = ("trainers.", "trl.trainer.grpo_trainer", "trl.trainer.rloo_trainer", "transformers.")


class UpdateMixin(SharingMixin):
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
        is_on = self.model.training and sharing_choice(self.args) != "false"
        return is_on and not self.beta and self._rows_are_independent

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
            batches[at : at + run] = self._deal_anew(batches[at : at + run])
        return batches[self._step % len(batches)]

    def _deal_anew(self, batches: list[Batch]) -> list[Batch]:
        rows, size = regroup(batches, busy_first=self._skips_rows), len(batches[0]["advantages"])
        sizes = [size] * len(batches)
        # DeepSpeed counts backward passes, and a subclass's scorer may pad the rows.
        if not (self.is_deepspeed_enabled or self._is_overridden("_get_per_token_logps_and_entropies")):
            mask = torch.cat([rows["prompt_mask"], rows["completion_mask"]], 1)
            sizes = pass_sizes(rows["prompt_ids"], mask, size, Policy(self.model).config, self.accelerator.gather)
        return deal(rows, sizes, len(batches))

    def compute_loss(self, model: Any, inputs: Batch, *args: Any, **kwargs: Any) -> Any:
        if not self.model.training:
            return super().compute_loss(model, inputs, *args, **kwargs)
        kept = self._rows_to_run(inputs)
        with self._metrics_counting(len(kept["advantages"])) if NOMINAL_ROWS in inputs else nullcontext():
            loss = self._loss_of(model, kept, inputs, *args, **kwargs)
        self._log_savings(kept, inputs)
        return loss

    def _loss_of(self, model: Any, kept: Batch, batch: Batch, *args: Any, **kwargs: Any) -> Any:
        if kept is batch and NOMINAL_ROWS not in batch:
            return super().compute_loss(model, batch, *args, **kwargs)
        if len(kept["advantages"]):
            return super().compute_loss(model, kept, *args, **kwargs) * self._share_of_normaliser(kept, batch)
        if self.accelerator.sync_gradients:
            # A step was cut short, so later ones end elsewhere than planned. Only a real pass reduces the gradients.
            spare = permute_sequence_dict(self._buffered_inputs[-1], torch.arange(1))
            return super().compute_loss(model, spare, *args, **kwargs) * 0
        return torch.zeros((), device=self.accelerator.device, requires_grad=True)

    @contextmanager
    def _metrics_counting(self, rows: int) -> Iterator[None]:
        """TRL logs the plain mean of each list, so what a pass adds to one is repeated for each of its rows."""
        metrics = self._metrics["train"]
        before = {name: len(values) for name, values in metrics.items()}
        yield
        for name, values in metrics.items():
            values += values[before.get(name, 0) :] * (rows - 1)

    def _rows_to_run(self, batch: Batch) -> Batch:
        """Collective. Every rank runs as many rows as the busiest, for which it would wait in any case."""
        if not self._skips_rows or not len(batch["advantages"]):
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
        rows = int(batch.get(NOMINAL_ROWS, len(batch["advantages"])))
        return 1 if loss_type in _NORMALISED_BY_WHOLE_BATCH else len(kept["advantages"]) / rows

    def _log_savings(self, kept: Batch, batch: Batch) -> None:
        counts = self._counts
        for name, rows in {"all": batch, "kept": kept}.items():
            counts.update({f"{name}_rows": len(rows["prompt_mask"]), f"{name}_tokens": rows["prompt_mask"].sum()})
        if self.accelerator.sync_gradients and counts["all_rows"]:
            run = int(counts["kept_tokens"]) - counts["shared_tokens"]
            self._metrics["train"]["step/prompt_tokens_saved"].append(1 - run / int(counts["all_tokens"]))
            self._metrics["train"]["step/rows_skipped"].append(1 - counts["kept_rows"] / counts["all_rows"])
            counts.clear()
