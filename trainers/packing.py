"""Scoring a micro-batch as one row without padding, which holds each of its prompts once.

    prompts      a b c | a b c | d e          packed      a b   d   c 1   c 3 4   e
    completions  1 2   | 3 4 5 | 6            predicts    - -   -   1 2   3 4 5   6

A prompt's last token goes with each completion, because it predicts another token for each.
"""

from collections import Counter
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import torch

from rollout.policy import Policy
from trainers.attention import Segments

# Tokens meet only in attention, which is causal, perhaps windowed, and sees positions only as rotary offsets.
FAMILIES = (
    "gemma", "gemma3_text", "glm4", "granite", "llama", "mistral", "mixtral", "olmo2", "olmo3", "phi3",
    "qwen2", "qwen3", "qwen3_moe", "smollm3",
)  # fmt: skip
_MUST_BE_OFF = ("attn_logit_softcapping", "use_bidirectional_attention", "router_jitter_noise", "attention_dropout")


def why_model_cannot_pack(model: Any) -> str | None:
    policy = Policy(model)
    config = policy.config
    if config.model_type not in FAMILIES or not policy.architecture.__module__.startswith("transformers."):
        return f"{policy.architecture.__name__} is not among the models that can be packed"
    if name := next((name for name in _MUST_BE_OFF if getattr(config, name, None)), None):
        return f"the model sets `{name}`"
    if any(isinstance(module, torch.nn.Dropout) and module.p for module in policy.module.modules()):
        return "the model has dropout, which rows would share (see `disable_dropout`)"
    ropes = [config.rope_parameters, *config.rope_parameters.values()]  # one for the model, or one for each layer type
    if any(isinstance(rope, dict) and rope.get("rope_type") in ("dynamic", "longrope") for rope in ropes):
        return "the model's rotary frequencies depend on the batch's length"
    for adapter in getattr(policy.module, "peft_config", {}).values():
        if adapter.peft_type != "LORA" or getattr(adapter, "alora_invocation_tokens", None):
            return "the adapter is not a plain LoRA"
    return None


@dataclass
class PackedScorer:
    """Stands in for the model in TRL's scoring call, and answers as it would for the padded rows."""

    wrapped: Any  # the model, or another scorer
    width: int  # of the completions, which are the last columns
    attention: str  # that the model was loaded with
    counts: Counter[str]  # gains `shared_tokens`: prompt tokens that did not have to be run again

    def __call__(
        self, input_ids: torch.Tensor, attention_mask: torch.Tensor, labels: torch.Tensor, **inputs: Any
    ) -> Any:
        mask, first = attention_mask.bool().cpu(), input_ids.size(1) - self.width
        if inputs.keys() - {"fused_lm_head", "support_ids"} or not is_packable(mask, first):
            return self.wrapped(input_ids=input_ids, attention_mask=attention_mask, labels=labels, **inputs)
        places, positions, segments = self._lay_out(input_ids.cpu(), mask, first, input_ids.device)
        if "support_ids" in inputs:
            inputs["support_ids"] = inputs["support_ids"].flatten(0, 1)[places + 1][None]
        targets = labels.flatten()[places + 1]
        output = self.wrapped(
            input_ids=input_ids.flatten()[places][None],
            position_ids=positions[None],
            shift_labels=targets[None],
            segments=segments,
            **inputs,
        )

        def unpack(packed: torch.Tensor | None) -> torch.Tensor | None:
            if packed is None:
                return None
            padded = packed.new_zeros(labels.numel()).index_copy(0, places.to(packed.device) + 1, packed[0])
            return padded.view_as(labels)[:, 1:]

        return SimpleNamespace(log_probs=unpack(output.log_probs), entropy=unpack(output.entropy))

    def _lay_out(
        self, ids: torch.Tensor, mask: torch.Tensor, first: int, device: torch.device
    ) -> tuple[torch.Tensor, torch.Tensor, Segments]:
        """For each packed token, its place in the flattened batch and its position in its own sequence."""
        places: list[torch.Tensor] = []
        positions: list[torch.Tensor] = []
        keys: list[torch.Tensor] = []

        def add(place: int, length: int, behind: torch.Tensor) -> torch.Tensor:
            span = torch.arange(length)
            seen = torch.cat([behind, span + sum(map(len, places))])
            if length:
                places.append(span + place)
                positions.append(span + len(behind))
                keys.append(seen)
            return seen

        prompts: dict[bytes, torch.Tensor] = {}
        nothing = torch.arange(0)
        lengths = zip(mask[:, :first].sum(1).tolist(), mask[:, first:].sum(1).tolist(), strict=True)
        for row, (prompt_length, completion_length) in enumerate(lengths):
            if completion_length:
                last = row * ids.size(1) + first - 1
                prompt = ids[row, first - prompt_length : first - 1].numpy().tobytes()
                if prompt in prompts:
                    self.counts["shared_tokens"] += prompt_length - 1
                else:
                    prompts[prompt] = add(last - prompt_length + 1, prompt_length - 1, nothing)
                add(last, completion_length, prompts[prompt])
        if not places:  # every row is masked, but other ranks wait for this one's forward and backward passes
            add(0, 1, nothing)
        segments = Segments([len(span) for span in places], keys, device, self.attention)
        return torch.cat(places).to(device), torch.cat(positions).to(device), segments


def is_packable(mask: torch.Tensor, first: int) -> bool:
    """Whether each row is a prompt padded on the left, then a completion padded on the right, as TRL's own are."""
    steps = mask.char().diff()
    return bool(
        first and mask[:, first - 1].all() and (steps[:, : first - 1] >= 0).all() and (steps[:, first - 1 :] <= 0).all()
    )
