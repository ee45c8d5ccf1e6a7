"""`PackedScorer`: logprobs with gradients for any training loop, in packed passes that fit memory."""

import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any, NamedTuple

import torch
from accelerate.state import AcceleratorState
from torch import Tensor

from rollout import Completion
from rollout.memory.sizes import budget_bytes, held_bytes, parse_budget
from rollout.model.families import family_of
from rollout.model.modules import parameters_of
from rollout.model.policy import Policy
from rollout.model.preparing import prepare
from rollout.ranks.agreement import of_ranks
from trainers.packed.averaging import BackwardOrder
from trainers.packed.backbones import BACKBONES
from trainers.packed.budget import Budget, Lengths, PassLayout, PassSettings
from trainers.packed.casts import Casts
from trainers.packed.check import Trial, compare, text_trial
from trainers.packed.compiler import Compiler, pays_to_compile
from trainers.packed.completions import ToolMasks, check_completions, lengths_of, support_of, without_tools
from trainers.packed.cutting import cut, largest_first, row_costs
from trainers.packed.eligibility import why_bypassed, why_not_packed
from trainers.packed.forward import final_states
from trainers.packed.hooks import has_users_hooks
from trainers.packed.packing import PackedBatch, Rows, pack
from trainers.packed.scoring import (
    PLAIN_LOGIT_BYTES,
    Scores,
    Scoring,
    padded_scores,
    plain_scores,
    router_loss,
    through_head,
)
from trainers.replacing import replaced

logger = logging.getLogger(__name__)
_USABLE = 0.85  # of the free memory. The rest is left for fragmentation.
_MIXED = {"bf16": torch.bfloat16, "fp16": torch.float16}
_FILLER = Completion([0], [0], [0.0], "length", None)


class ScoredPass(NamedTuple):
    """The tensors are `[rows, tokens]`, padded on the right. They are 0 where `mask` is False."""

    rows: list[int]
    """The indices of its completions."""
    logprobs: Tensor
    entropies: Tensor
    mask: Tensor


class PackedScorer:
    """Scores completions under `model`, running each prompt once. Pass the model as you train it, wrappers included."""

    def __init__(
        self,
        model: Any,
        *,
        autocast: torch.dtype | None = None,
        memory_budget: str | float = "auto",
        compile: bool | None = None,
    ) -> None:
        """`autocast` is the type for mixed precision. A model that Accelerate has prepared keeps Accelerate's.

        `memory_budget` is for the whole process. By default it compiles where that pays, which is on a GPU.
        """
        parse_budget(memory_budget)
        if autocast not in (None, *_MIXED.values()):
            raise ValueError(f"`autocast` must be `torch.bfloat16`, `torch.float16` or None, not {autocast!r}.")
        self._model, self._policy, self._memory_budget = model, Policy(model), memory_budget
        self._autocast_dtype = autocast
        prepare(self._policy.module)
        self.why_not_packed = why_not_packed(self._policy)
        """None while passes are packed."""
        compiles = pays_to_compile(self._policy.module, self._policy.device) if compile is None else compile
        self.head_compiler = Compiler("its output layer", compiles and not torch._dynamo.config.disable)
        self.layer_compiler = Compiler("its layers", self.head_compiler.is_on)
        self.casts = Casts()
        self._is_compared = self._has_warned = False

    def passes(
        self, completions: Sequence[Completion], temperature: float = 1.0, *, tool_masks: ToolMasks | None = None
    ) -> Iterator[ScoredPass]:
        """Yields each completion in one pass. Call `backward` on a pass's loss before you take the next.

        A token is scored among its completion's `support`. A 0 in a row's tool mask leaves that token out of `mask`.
        Collective under DDP, whose gradients are averaged in the last pass, and under FSDP2.
        """
        if not 0 < temperature < float("inf"):
            raise ValueError(f"`temperature` must be above 0, not {temperature!r}.")
        completions = list(completions)
        check_completions(self._policy, completions, tool_masks)
        return self._passes(completions, temperature, tool_masks, torch.is_grad_enabled())

    # What follows is also for a client that plans its own passes, as the trainer does.

    def plan(self, settings: PassSettings, lengths: Lengths, layout: PassLayout) -> None:
        """Makes the `budget` that later passes keep to. Its `size` is `least_by_recomputing`, until you set it."""
        layout = "padded" if self.why_not_packed else layout
        self.layer_compiler.is_on &= not self.why_not_packed
        self.budget = Budget(settings, self._policy, lengths, layout, self.layer_compiler)

    def why_slow(self, device: torch.device, dtype: torch.dtype) -> str | None:
        """Returns why some layers would run without their kernels. They are then not compiled either."""
        if self.why_not_packed:
            return None
        reason = BACKBONES[family_of(self._policy.config).packed_as].why_plain(self._policy.config, device, dtype)
        self.layer_compiler.is_on &= not reason
        return reason

    def verify(self, make_trial: Callable[[], Trial], is_collective: bool, has_float32_head: bool = False) -> None:
        """Sets `why_not_packed` if a packed pass would not be the model's own. It needs a `plan`.

        It looks at the model's code each time, and compares the two passes once.
        """
        if self.why_not_packed:
            return

        def packed_logprobs(trial: Trial) -> Tensor:
            packed = pack(Rows.of(trial.ids, trial.mask, trial.width, trial.pixels), trial.ids.device)
            scoring, is_scored = Scoring(has_float32_head=has_float32_head), trial.mask[:, -trial.width :]
            return self.score(self._policy.module, packed, {}, is_scored, scoring, may_compile=False).logprobs

        reasons = of_ranks(why_bypassed(self._policy), is_collective)
        if not self._is_compared and not any(reasons):
            reasons = of_ranks(compare(self._policy, make_trial, packed_logprobs), is_collective)
            self._is_compared = True
        self.why_not_packed = next(filter(None, reasons), None)

    def score(
        self,
        model: Any,
        packed: PackedBatch | None,
        inputs: Mapping[str, Any],
        is_scored: Tensor,
        scoring: Scoring,
        may_compile: bool = True,
    ) -> Scores:
        """Runs one pass of `model`, which may be another of the same kind. `is_scored` is `[rows, tokens]`.

        Without a `packed` row, the backbone runs on `inputs`, which are padded rows that end with the completions.
        """
        base, width = Policy(model).base, is_scored.size(1)
        places = packed.places if packed else is_scored.flatten().nonzero()[:, 0]
        has_aux_loss = packed.copies is not None if packed else "output_router_logits" in inputs
        head = self.head_compiler if may_compile else Compiler("its output layer", False)

        def forward(*_: Any, **__: Any) -> tuple[Tensor, Tensor | None]:
            if packed:
                hidden, routed, keeps_logits = final_states(base, packed, self.budget, self.casts, may_compile)
                targets, weights = packed.targets, packed.copies
            else:
                output = base.base_model(**inputs, use_cache=False)
                hidden = output.last_hidden_state[:, -width - 1 : -1].flatten(0, 1)[places]
                routed, keeps_logits = getattr(output, "router_logits", ()), False
                targets, weights = inputs["input_ids"][:, -width:].flatten()[places], inputs["attention_mask"]
            scores = through_head(base, hidden, targets, scoring, keeps_logits, head)
            return scores, router_loss(base, routed, weights) if has_aux_loss else None

        # The call goes through the model's wrappers, which average gradients and gather weights.
        with replaced(vars(base), forward=forward), torch.compiler.set_stance("force_eager"):
            scores, aux_loss = model(input_ids=packed.ids if packed else inputs["input_ids"])
        logprobs, entropies = padded_scores(scores, places, is_scored)
        return Scores(logprobs, entropies, aux_loss)

    def _passes(
        self, completions: list[Completion], temperature: float, tool_masks: ToolMasks | None, has_grad: bool
    ) -> Iterator[ScoredPass]:
        policy, is_sharded = self._policy, self._policy.is_sharded
        averages, order = has_grad and hasattr(self._model, "no_sync"), BackwardOrder()
        with self._autocast():
            self._prepare(completions or [_FILLER], is_sharded)
        parts = self._cut(completions)
        # Other ranks wait for this one's passes. One without rows still has a graph, and a gradient of zero.
        count = max(of_ranks(len(parts), is_sharded)) if is_sharded else max(len(parts), averages)
        for number, rows in enumerate(parts + [[]] * (count - len(parts)), 1):
            if torch.is_grad_enabled() != has_grad:
                raise RuntimeError("A pass runs only when it is taken. Take all in the block that has called `passes`.")
            own = [completions[row] for row in rows] or [_FILLER]
            padded = _padded(own)
            mask = torch.from_numpy(padded.mask[:, -padded.width :]).to(policy.device)
            scoring = Scoring(temperature, support_of(own, policy.spec.vocab_size))
            model = self._model if has_grad else policy.module
            with self._autocast(), self._model.no_sync() if averages and number < count else nullcontext():
                if self.why_not_packed:
                    scores = plain_scores(model, own, mask, scoring)
                else:
                    scores = self.score(model, pack(padded, policy.device), {}, mask, scoring)
            logprobs, entropies = scores.logprobs, scores.entropies
            if averages:
                order.watch(logprobs, entropies)
            if tool_masks is not None:
                mask = without_tools(mask, [tool_masks[row] for row in rows])
                logprobs, entropies = logprobs * mask, entropies * mask
            yield ScoredPass(rows, logprobs[: len(rows)], entropies[: len(rows)], mask[: len(rows)])
        order.check_end()

    def _autocast(self) -> AbstractContextManager[Any]:
        dtype = self._autocast_dtype
        if not dtype and hasattr(self._policy.module, "_original_forward"):  # which a packed pass goes around
            dtype = _MIXED.get(AcceleratorState().mixed_precision)
        return torch.autocast(self._policy.device.type, dtype) if dtype else nullcontext()

    def _prepare(self, completions: list[Completion], is_sharded: bool) -> None:
        """Checks the model as it is now, and sizes the passes by the memory that is free now."""
        policy, device = self._policy, self._policy.device
        is_mixed, (lengths, group_size) = torch.is_autocast_enabled(device.type), lengths_of(completions)
        settings = PassSettings(device, is_mixed, group_size, len(completions), is_sharded=is_sharded)
        self.why_slow(device, torch.get_autocast_dtype(device.type) if is_mixed else policy.dtype)
        if not self.why_not_packed:
            self.plan(settings._replace(recomputes_unasked=True), lengths, "split")
            tokens = [*completions[0].prompt_token_ids, *completions[0].token_ids]
            self.verify(partial(text_trial, policy, tokens), is_sharded)
        if not self.why_not_packed and has_users_hooks(policy.base.get_output_embeddings()):
            self.why_not_packed = "the output layer has a hook"
        if self.why_not_packed:
            recomputes = policy.base.is_gradient_checkpointing and policy.base.training
            self.plan(settings._replace(may_recompute=recomputes), lengths, "padded")
            if not self._has_warned:
                logger.warning("The passes are not packed, which is slower: %s.", self.why_not_packed)
            self._has_warned = True
        held, trained = held_bytes(device), [one for one in parameters_of(policy.module) if one.requires_grad]
        gradients = sum(getattr(one, "_local_tensor", one).nbytes for one in trained if one.grad is None)
        free = budget_bytes(self._memory_budget, device, held) - held - gradients * torch.is_grad_enabled()
        self.budget.size = max(self.budget.least, int(_USABLE * free))

    def _cut(self, completions: list[Completion]) -> list[list[int]]:
        """Returns the rows of each pass. Those with one prompt are side by side."""
        order = sorted(range(len(completions)), key=lambda row: list(completions[row].prompt_token_ids))
        if not order:
            return []
        if self.why_not_packed:
            tokens = self.budget.padded_tokens(PLAIN_LOGIT_BYTES * self._policy.spec.vocab_size)
            size = max(1, tokens // max(len(one.prompt_token_ids) + len(one.token_ids) for one in completions))
            return [order[start : start + size] for start in range(0, len(order), size)]
        rows = _padded([completions[row] for row in order])
        return [order[span] for span in largest_first(cut(row_costs(rows, self.budget.shares())[None]), rows)]


def _padded(completions: list[Completion]) -> Rows:
    return Rows.padding([one.prompt_token_ids for one in completions], [one.token_ids for one in completions])
