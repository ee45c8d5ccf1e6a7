"""Laying rows out as one row without padding, which holds each of their prompts once.

    prompts      a b c | a b c | d e          packed      a b   d   c 1   c 3 4   e
    completions  1 2   | 3 4 5 | 6            predicts    - -   -   1 2   3 4 5   6

A prompt's last token goes with each completion, because it predicts another token for each.
"""

from typing import Any, NamedTuple

import numpy as np
import torch

from rollout.policy import Policy
from trainers.update.attention import Segments

# Tokens meet only in attention, which is causal, perhaps windowed, and sees positions only as rotary offsets.
PACKED_FAMILIES = (
    "gemma", "gemma3_text", "glm4", "granite", "llama", "mistral", "mixtral", "olmo2", "olmo3", "phi3",
    "qwen2", "qwen3", "qwen3_moe", "smollm3",
)  # fmt: skip
_MUST_BE_OFF = ("attn_logit_softcapping", "use_bidirectional_attention", "router_jitter_noise", "attention_dropout")


def why_not_packed(args: Any, policy: Policy, parallelism: Any, has_aux_loss: bool) -> str | None:
    """The reason, and the cure where there is one."""
    if policy.config.model_type not in PACKED_FAMILIES or not policy.architecture.__module__.startswith(
        "transformers."
    ):
        return f"it runs {', '.join(PACKED_FAMILIES)} models, not {policy.architecture.__name__}"
    if name := next((name for name in _MUST_BE_OFF if getattr(policy.config, name, None)), None):
        return f"the model sets `{name}`" + ". Set it to 0 in the model's config" * name.endswith(("dropout", "noise"))
    if policy.rotary_depends_on_length:
        return "the model's rotary frequencies depend on the batch's length"
    for adapter in getattr(policy.module, "peft_config", {}).values():
        if adapter.peft_type != "LORA" or getattr(adapter, "alora_invocation_tokens", None):
            return "the adapter is not a plain LoRA. Use `LoraConfig`"
    if args.neftune_noise_alpha:
        return "`neftune_noise_alpha` is set. Unset it"
    if getattr(parallelism, "non_data_parallel_size", 1) > 1:
        return "`parallelism_config` splits the model. Use FSDP2 or ZeRO-3 instead"
    if has_aux_loss:
        return "the router's auxiliary loss counts every copy of a prompt. Set `router_aux_loss_coef=0`"
    return None


class Rows(NamedTuple):
    """Padded rows, on the host."""

    ids: np.ndarray
    mask: np.ndarray
    width: int  # of the completions, which are the last columns

    @classmethod
    def of(cls, ids: torch.Tensor, mask: torch.Tensor, width: int) -> "Rows":
        return cls(ids.cpu().numpy(), mask.cpu().numpy().astype(bool), width)

    def select(self, rows: Any) -> "Rows":
        return Rows(self.ids[rows], self.mask[rows], self.width)

    @property
    def prompts(self) -> list[np.ndarray]:
        return [ids[mask] for ids, mask in zip(self.ids[:, : -self.width], self.mask[:, : -self.width], strict=True)]

    @property
    def completion_lengths(self) -> np.ndarray:
        return self.mask[:, -self.width :].sum(1)

    @property
    def can_pack(self) -> bool:
        """Whether each is a prompt padded on the left, then a completion padded on the right, as TRL's own are."""
        first, steps = self.mask.shape[1] - self.width, np.diff(self.mask.astype(np.int8))
        ends_meet = first and self.mask[:, first - 1].all()
        return bool(ends_meet and (steps[:, : first - 1] >= 0).all() and (steps[:, first - 1 :] <= 0).all())


class PackedBatch(NamedTuple):
    """The prompts come first, and then the tokens that predict `targets`."""

    ids: torch.Tensor
    positions: torch.Tensor
    segments: Segments
    targets: torch.Tensor
    places: torch.Tensor  # of the targets, in the rows' flattened completions
    shared_tokens: int  # prompt tokens that did not have to be run again


def pack(rows: Rows, device: torch.device) -> PackedBatch | None:
    if not rows.can_pack:
        return None
    ids: list[np.ndarray] = []
    keys: list[np.ndarray] = []
    nothing = np.arange(0)

    def add(tokens: np.ndarray, behind: np.ndarray) -> np.ndarray:
        seen = np.concatenate([behind, sum(map(len, ids)) + np.arange(len(tokens))])
        if len(tokens):
            ids.append(tokens)
            keys.append(seen)
        return seen

    lengths, first = rows.completion_lengths, rows.ids.shape[1] - rows.width
    prompts = {row: prompt[:-1] for row, prompt in enumerate(rows.prompts) if lengths[row]}
    distinct = {prompt.tobytes(): prompt for prompt in prompts.values()}
    seen = {key: add(prompt, nothing) for key, prompt in distinct.items()}
    for row, prompt in prompts.items():
        add(rows.ids[row, first - 1 : first - 1 + lengths[row]], seen[prompt.tobytes()])
    if not ids:  # every row is masked, but other ranks wait for this one's forward and backward passes
        add(rows.ids[0, :1], nothing)

    def on_device(values: np.ndarray) -> torch.Tensor:
        return torch.from_numpy(values).to(device)

    positions = [np.arange(len(all_seen) - len(own), len(all_seen)) for own, all_seen in zip(ids, keys, strict=True)]
    return PackedBatch(
        on_device(np.concatenate(ids)[None]),
        on_device(np.concatenate(positions)[None]),
        Segments([len(own) for own in ids], keys, device),
        on_device(rows.ids[:, first:][rows.mask[:, first:]]),
        on_device(np.flatnonzero(rows.mask[:, first:])),
        sum(map(len, prompts.values())) - sum(map(len, distinct.values())),
    )
