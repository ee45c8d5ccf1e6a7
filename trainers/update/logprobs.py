"""Standing in for the model in TRL's scoring call, to score packed rows, or over each token's sampling mask."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import torch
from transformers.models.mixtral.modeling_mixtral import load_balancing_loss_func

from rollout.policy import Policy, is_a
from rollout.support import Support
from trainers.replacing import replaced
from trainers.sampling_masks import DenseMasks, SamplingMasks
from trainers.trl_compat import Loss, logit_scale
from trainers.update.forward import final_states
from trainers.update.head import Head, Scoring
from trainers.update.packing import PackedBatch, Rows, pack
from trainers.update.planner import Planner


class Logprobs:
    """Makes each of TRL's scoring calls with a `Scorer` in place of the model."""

    def __init__(self, args: Any, planner: Planner) -> None:
        self._args, self._planner = args, planner
        self._prepared: PackedBatch | None = None
        self.masks: dict[str, SamplingMasks] = defaultdict(lambda: DenseMasks(0))
        """Of the latest batch of each mode: evaluation can come between two uses of one training batch."""

    @contextmanager
    def prepared(self, packed: PackedBatch | None) -> Iterator[None]:
        """Inside, the rows to score are already packed."""
        with replaced(vars(self), _prepared=packed):
            yield

    def score(
        self, trl_score: Callable[..., Any], mode: str, loss: Loss, may_pack: bool, model: Any,
        input_ids: Any, attention_mask: Any, logits_to_keep: int, batch_size: int | None = None,
        *args: Any, **kwargs: Any,
    ) -> Any:  # fmt: skip
        """From `model` on, the arguments are those of `trl_score`."""
        masks, width = self.masks[mode], logits_to_keep
        if kwargs.get("sampling_mask") is not None and not isinstance(masks, DenseMasks):
            kwargs["sampling_mask"] = kwargs["sampling_mask"][:, :1]  # the row's number, without TRL's padding
        given = {name: value for name, value in kwargs.items() if value is not None}

        def scorer(packed: PackedBatch | None) -> Scorer:
            def find(ids: torch.Tensor, mask: torch.Tensor) -> PackedBatch | None:
                return (packed or self._planner.pack(ids, mask, width)) if may_pack else None

            return Scorer(model, self._args, width, masks, find)

        is_whole_batch = batch_size and not args and given.keys() <= {"sampling_mask"}  # of the reference or old policy
        if not (is_whole_batch and may_pack and self._planner.packs and loss.is_stock):
            stand_in = scorer(self._prepared if loss.is_stock else None)
            return trl_score(stand_in, input_ids, attention_mask, width, batch_size, *args, **kwargs)
        rows, logps = Rows.of(input_ids, attention_mask, width), []
        spans = self._planner.split(rows, batch_size or 1)
        for span, packed in [(span, pack(rows.select(span), input_ids.device)) for span in spans]:
            own = {name: value[span] for name, value in given.items()}
            logps.append(trl_score(scorer(packed), input_ids[span], attention_mask[span], width, **own)[0])
        return torch.cat(logps), None, None


@dataclass
class Scorer:
    """Answers as TRL's fused output layer does. Any other use goes to the model."""

    model: Any  # the policy or the reference, inside its wrappers
    args: Any
    width: int  # of the completions, which are the last columns
    masks: SamplingMasks
    pack: Callable[[torch.Tensor, torch.Tensor], PackedBatch | None]

    def __getattr__(self, name: str) -> Any:
        return getattr(self.model, name)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if args or not kwargs.get("fused_lm_head"):
            return self.model(*args, **kwargs)
        inputs = {name: kwargs[name] for name in kwargs.keys() - {"fused_lm_head", "labels", "support_ids"}}
        is_text = inputs.keys() == {"input_ids", "attention_mask"}
        packed = self.pack(inputs["input_ids"], inputs["attention_mask"]) if is_text else None
        if not packed and "support_ids" not in kwargs:
            return self.model(**kwargs)

        labels, support = kwargs["labels"][:, -self.width :], None
        if "support_ids" in kwargs:
            support = self.masks.find(kwargs["support_ids"][:, -self.width :], labels != -100)
        places = packed.places if packed else (labels != -100).flatten().nonzero()[:, 0]
        base = Policy(self.model).base

        def forward(*_: Any, **__: Any) -> tuple[torch.Tensor, torch.Tensor | None]:
            if packed:
                return self._score(base, final_states(base.base_model, packed), packed.targets, support), None
            output = base.base_model(**inputs, use_cache=False)
            hidden = output.last_hidden_state[:, -self.width - 1 : -1].flatten(0, 1)[places]
            return self._score(base, hidden, labels.flatten()[places], support), _aux_loss(base, output, inputs)

        # The call goes through the model's wrappers, which average gradients and gather weights.
        with replaced(vars(base), forward=forward), torch.compiler.set_stance("force_eager"):
            scores, aux_loss = self.model(input_ids=inputs["input_ids"])
        padded = scores.new_zeros(labels.numel(), 2).index_copy(0, places.to(scores.device), scores)
        log_probs, entropy = padded.view(*labels.shape, 2).to(labels.device).unbind(-1)
        return SimpleNamespace(log_probs=log_probs, entropy=entropy, aux_loss=aux_loss)

    def _score(self, base: Any, hidden: torch.Tensor, targets: torch.Tensor, support: Support | None) -> Any:
        text, head, device = base.config.get_text_config(), base.get_output_embeddings(), hidden.device.type
        softcap = getattr(text, "final_logit_softcapping", None)
        scoring = Scoring(logit_scale(text), softcap, self.args.temperature, support, self.masks.constrained)
        dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else hidden.dtype
        dtype = torch.float32 if getattr(self.args, "cast_lm_head_to_fp32", False) else dtype
        if is_a(head, "ModulesToSaveWrapper"):
            head = next(module for module in head.modules() if module._parameters.get("weight") is head.weight)

        def forward(states: torch.Tensor) -> Any:
            return Head.apply(states.to(dtype), head.weight, head.bias, targets.to(states.device), scoring)

        # Inside the output layer's own call, FSDP, DeepSpeed and a device map have its weight in place.
        with replaced(vars(head), **{"_old_forward" if hasattr(head, "_hf_hook") else "forward": forward}):
            return head(hidden)


def _aux_loss(base: Any, output: Any, inputs: dict[str, Any]) -> Any:
    if not inputs.get("output_router_logits"):
        return None
    if not (logits := output.router_logits):
        return output.last_hidden_state.new_zeros(())
    active = base.config.get_text_config().num_experts_per_tok
    return load_balancing_loss_func(logits, logits[0].size(-1), active, inputs["attention_mask"])
