"""The likeliest tokens of each draw, for `top_logprobs`. It is plain PyTorch that a step's graph can capture."""

import torch
from torch import Tensor

from rollout.backends.resident.batch import DrawInputs
from rollout.support import unpack

_ROWS_AT_ONCE = 32  # each takes several copies of its logits in float32


def rank(logits: Tensor, inputs: DrawInputs, seen: Tensor | None, support: Tensor | None) -> tuple[Tensor, Tensor]:
    """Returns the logprobs and the ids. `seen` has each row's bitmask from before the draw."""
    (rows, vocab), found = logits.shape, []
    scale, penalty = inputs.settings[:2]
    for own in (slice(start, start + _ROWS_AT_ONCE) for start in range(0, rows, _ROWS_AT_ONCE)):
        scores = logits[own].float() if inputs.bias is None else logits[own] + inputs.bias
        if seen is not None:
            penalised = torch.where(scores > 0, scores / penalty, scores * penalty)
            scores = torch.where(unpack(seen[own], vocab), penalised, scores)
        scores = scores * scale
        if support is not None:
            scores.masked_fill_(~unpack(support[own], vocab), -torch.inf)
        found.append(scores.log_softmax(1).topk(inputs.sampling.top_logprobs))
    return torch.cat([one.values for one in found]), torch.cat([one.indices for one in found])
