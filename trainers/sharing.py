"""`share_prompts`: whether a trainer packs its rows, and its passes through the policy and the reference."""

import logging
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

import torch

from rollout.policy import Policy
from trainers.attention import accept_segments
from trainers.base import MixinBase, closing_on_error
from trainers.merging import pass_sizes
from trainers.norms import fuse_norms
from trainers.packing import PackedScorer, why_model_cannot_pack
from trainers.scoring import SupportScorer

logger = logging.getLogger(__name__)


@dataclass
class SharingArguments:
    # Typed as a string, because Transformers' parser reads `bool | str` as a flag.
    share_prompts: str = field(
        default="auto",
        metadata={"help": "Run each prompt once in the update: auto (where that is exact), true or false."},
    )

    def __post_init__(self) -> None:
        super().__post_init__()  # type: ignore[misc]
        sharing_choice(self)


def sharing_choice(args: Any) -> str:
    choice = str(getattr(args, "share_prompts", "auto")).lower()
    if choice not in ("auto", "true", "false"):
        raise ValueError(f'`share_prompts` must be "auto", True or False, not {args.share_prompts!r}.')
    return choice


class SharingMixin(MixinBase):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        with closing_on_error(self):
            choice = sharing_choice(self.args)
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

    def _get_per_token_logps_and_entropies(
        self,
        model: Any,
        input_ids: Any,
        attention_mask: Any,
        logits_to_keep: int,
        batch_size: int | None = None,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        scorer, score = model, super()._get_per_token_logps_and_entropies
        if kwargs.get("sampling_mask") is not None and self.sampler:
            supports = self.vllm_generation.supports[self._mode]
            scorer = SupportScorer(model, supports, self.temperature, self.args.cast_lm_head_to_fp32)
            kwargs["sampling_mask"] = supports.draws_of(kwargs["sampling_mask"][:, 0, 0], logits_to_keep)
        if self._packs and (model is self.ref_model or Policy(model).base is Policy(self.model).base):
            config, counts = Policy(model).config, self._counts if torch.is_grad_enabled() else Counter()
            scorer = PackedScorer(scorer, logits_to_keep, config._attn_implementation, counts)
            given = {name: value for name, value in kwargs.items() if value is not None}
            if batch_size and not args and given.keys() <= {"sampling_mask"}:  # the old policy, or the reference
                gather = self.accelerator.gather if self.is_fsdp_enabled or self.is_deepspeed_enabled else None
                sizes = pass_sizes(input_ids[:, :-logits_to_keep], attention_mask, batch_size, config, gather)
                logps = []
                for rows in torch.arange(len(input_ids)).split(sizes):
                    own = {name: value[rows] for name, value in given.items()}
                    logps.append(score(scorer, input_ids[rows], attention_mask[rows], logits_to_keep, **own)[0])
                return torch.cat(logps), None, None
        return score(scorer, input_ids, attention_mask, logits_to_keep, batch_size, *args, **kwargs)
