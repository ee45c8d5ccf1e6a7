"""Scoring each token over the support that it was drawn from, so that the importance ratio is unbiased.

TRL's own scorer takes the sets as dense ids, `[rows, tokens, widest set]`, which top-p alone makes far too large.
Here a set becomes a bitmask only while its token's logits exist.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import torch

from rollout.policy import Policy
from rollout.support import unpack

_CHUNK_LOGITS = 1 << 26
_OTHER_LOGIT_SCALES = ("logit_scale", "output_multiplier", "lm_head_multiplier", "logits_scaling")


class RowSupports(NamedTuple):
    support: Any  # has `bitmasks(draws, vocab, device)`, as a `Support` does
    draws: list[np.ndarray]  # for each row's completion tokens, their draws in `support`; -1 for a tool's output
    constrained: bool = False
    """If so, entropy is that of the support too, so that a forced token carries no gradient."""

    def draws_of(self, rows: torch.Tensor, width: int) -> torch.Tensor:
        """`[rows, width, 1]`, the shape in which TRL carries candidate sets to the scorer."""
        found = [self.draws[row][:width] for row in rows.tolist()]
        padded = np.stack([np.pad(draws, (0, width - len(draws)), constant_values=-1) for draws in found])
        return torch.from_numpy(padded)[..., None].to(rows.device)


def check_head(config: Any) -> None:
    for name in _OTHER_LOGIT_SCALES:
        if getattr(config.get_text_config(), name, None) not in (None, 1):
            raise ValueError(
                f"This model scales its logits by `{name}`, which scoring over a support does not do. "
                "Unset `top_k`, `top_p` and `min_p`, or set `vllm_importance_sampling_correction=False`."
            )


@dataclass
class SupportScorer:
    """Stands in for the model in TRL's scoring call, and answers as TRL's fused output layer does."""

    wrapped: Any  # the policy or the reference, as it must be called
    supports: RowSupports
    temperature: float
    in_float32: bool

    def __call__(self, support_ids: torch.Tensor, fused_lm_head: bool, **inputs: Any) -> Any:
        """`support_ids` holds each token's draw in `supports`, aligned with `labels` or with `shift_labels`."""
        targets = inputs.pop("shift_labels") if "shift_labels" in inputs else inputs.pop("labels")[:, 1:]
        scored, width = targets != -100, targets.size(1)
        draws = support_ids[:, -width:, 0][scored].cpu().numpy()
        base = Policy(self.wrapped).base
        softcap = getattr(base.config.get_text_config(), "final_logit_softcapping", None)
        score = _Score(self.supports, draws, targets[scored], self.temperature, softcap)
        hidden, results = [], []

        # The work is done inside the output layer's own call, where FSDP and DeepSpeed have its weight gathered.
        def take_input(_: Any, args: tuple[torch.Tensor]) -> tuple[torch.Tensor]:
            hidden.append(args[0][:, :width][scored])
            return (args[0][:, :0],)

        def replace_output(head: Any, *_: Any) -> torch.Tensor:
            device = hidden[0].device.type
            dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else hidden[0].dtype
            return _ChunkedHead.apply(
                hidden[0].to(torch.float32 if self.in_float32 else dtype), head.weight, head.bias, score
            )

        head = base.get_output_embeddings()
        with (
            head.register_forward_pre_hook(take_input),
            head.register_forward_hook(replace_output, prepend=True),
            head.register_forward_hook(lambda *call: results.append(call[-1])),
            torch.compiler.set_stance("force_eager"),  # a compiled graph would skip new hooks
        ):
            output = self.wrapped(**inputs, use_cache=False)
        padded = results[0].new_zeros(*scored.shape, 2).masked_scatter(scored[..., None], results[0])
        return SimpleNamespace(
            log_probs=padded[..., 0], entropy=padded[..., 1], aux_loss=getattr(output, "aux_loss", None)
        )


@dataclass
class _Score:
    supports: RowSupports
    draws: np.ndarray
    targets: torch.Tensor
    temperature: float
    softcap: float | None

    def __call__(self, logits: torch.Tensor, span: slice) -> torch.Tensor:
        """`[tokens, 2]`: the logprob within the support, and the entropy, which under filters alone is TRL's."""
        scores = logits.float()
        scores = (torch.tanh(scores / self.softcap) * self.softcap if self.softcap else scores) / self.temperature
        draws, targets = self.draws[span], self.targets[span, None]
        vocab = scores.shape[1]
        allowed = unpack(self.supports.support.bitmasks(draws.clip(min=0), vocab, scores.device), vocab)
        allowed[torch.from_numpy(draws < 0)] = True
        within = scores.masked_fill(~allowed, -torch.inf).log_softmax(-1)
        # A token outside the support gets 0 for -inf: its share of the entropy is then 0, and not NaN.
        spread = within.masked_fill(~allowed, 0.0) if self.supports.constrained else scores.log_softmax(-1)
        return torch.stack([within.gather(1, targets)[:, 0], -(spread.exp() * spread).sum(-1)], 1)


class _ChunkedHead(torch.autograd.Function):
    """`score(hidden @ weight.T + bias)`, holding only one chunk's logits at a time in either direction."""

    @staticmethod
    def forward(ctx: Any, hidden: torch.Tensor, weight: torch.Tensor, bias: Any, score: Callable[..., Any]) -> Any:
        ctx.save_for_backward(hidden, weight, bias)
        ctx.score = score
        out = hidden.new_empty(len(hidden), 2, dtype=torch.float32)
        with torch.autocast(hidden.device.type, enabled=False):
            for span, logits in _logit_chunks(hidden, weight.to(hidden.dtype), bias):
                out[span] = score(logits, span)
        return out

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> Any:
        hidden, weight, bias = ctx.saved_tensors
        weight, grad_hidden = weight.to(hidden.dtype), torch.empty_like(hidden)
        # Summed over chunks in float32: rounding each partial sum to 16 bits would bias the gradient.
        grad_weight = torch.zeros_like(weight, dtype=torch.float32) if ctx.needs_input_grad[1] else None
        grad_bias = torch.zeros_like(bias, dtype=torch.float32) if ctx.needs_input_grad[2] else None
        for span, logits in _logit_chunks(hidden, weight, bias):
            with torch.enable_grad():
                (grad_logits,) = torch.autograd.grad(ctx.score(logits.requires_grad_(), span), logits, grad[span])
            grad_hidden[span] = grad_logits @ weight
            if grad_weight is not None:
                grad_weight += grad_logits.T @ hidden[span]
            if grad_bias is not None:
                grad_bias += grad_logits.sum(0)
        return grad_hidden, grad_weight, grad_bias, None


def _logit_chunks(hidden: torch.Tensor, weight: torch.Tensor, bias: Any) -> Iterator[tuple[slice, torch.Tensor]]:
    step = max(1, _CHUNK_LOGITS // len(weight))
    for start in range(0, len(hidden), step):
        span = slice(start, start + step)
        yield span, torch.nn.functional.linear(hidden[span], weight, None if bias is None else bias.to(hidden.dtype))
