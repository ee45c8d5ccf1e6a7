"""One MLP that guesses the policy's next hidden state from its last one, the token drawn there, and n-gram matches.

It has no attention and so no cache: the matches tell it what the text has had before.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from rollout.backends.resident.layers import ResidualNorm
from rollout.backends.resident.linear import Linear
from rollout.backends.resident.speculation.head.plain import KINDS

DTYPE = torch.bfloat16
_MOST_WIDTH, _PADDING = 1024, 8  # a product is slow unless its rows are a multiple of 16 bytes
_EPS = 1e-6
_TRUST = 4.0  # the logit that a sure match adds, for each unit of the head's output


class Network(NamedTuple):
    """The weights as they are run. States are scaled, so that each channel has a mean of 0 and a deviation of 1."""

    start: Tensor  # a bias for a step's first draft, and one for the later ones
    inputs: Tensor  # for the clues
    gate_up: Tensor
    down: Tensor
    out: Tensor
    out_bias: Tensor
    ones: Tensor  # its norms have no weights

    def __call__(self, clues: Tensor, depth: int) -> tuple[Tensor, Tensor]:
        """Returns the next states, and how far to trust the matches."""
        hidden = F.linear(clues, self.inputs, self.start[min(depth, 1)])
        gates, ups = F.linear(_norm(hidden), self.gate_up).chunk(2, 1)
        out = F.linear(_norm(torch.addmm(hidden, F.silu(gates) * ups, self.down.T)), self.out, self.out_bias)
        return out[:, :-_PADDING], out[:, -_PADDING]

    def with_logits(self, words: Tensor) -> tuple[Tensor, Tensor]:
        """Returns `out` and its bias, followed by lines that score `words`. That saves each draft a product."""
        out, bias = (torch.cat([part, words @ part[:-_PADDING]]) for part in (self.out, self.out_bias))
        return out, bias

    def fused(self, ops: Any, clues: Tensor, residual: Tensor, last: Sequence[Tensor]) -> tuple[Tensor, Tensor, Tensor]:
        """The same with the decoder's operations, which overlap but have no gradient. It changes `residual`.

        `last` is from `with_logits`, and the logits are returned too.
        """
        norm, size = ResidualNorm(self.ones, _EPS, clues.dtype), len(self.out)
        hidden = ops.add_norm(ops.project(clues, Linear((self.inputs,))), residual, norm)
        update = ops.project(ops.gate(hidden, Linear((self.gate_up,)), False), Linear((self.down,)))
        out = F.linear(ops.add_norm(update, residual, norm), *last)
        return out[:, : size - _PADDING], out[:, size - _PADDING], out[:, size:]

    def residuals(self, drafts: int, rows: int) -> Tensor:
        """Returns what `fused` starts from, for each of a step's drafts."""
        residuals = self.start.new_empty(drafts, rows, len(self.ones), dtype=torch.float32)
        residuals[0], residuals[1:] = self.start
        return residuals


class Parameters(NamedTuple):
    """The weights as they are trained, in float32. Each of the `matrices` is a map of its own to the optimizer."""

    state_in: Tensor
    token_in: Tensor
    match_in: Tensor
    gate_up: Tensor
    down: Tensor
    state_out: Tensor
    start: Tensor
    kind_in: Tensor
    trust_out: Tensor
    out_bias: Tensor

    @classmethod
    def new(cls, hidden: int, device: torch.device) -> "Parameters":
        """It starts as an n-gram drafter. The process's random state is left alone."""
        width, generator = min(hidden, _MOST_WIDTH), torch.Generator().manual_seed(0)

        def random(outputs: int, inputs: int) -> Tensor:
            return torch.empty(outputs, inputs).uniform_(-(inputs**-0.5), inputs**-0.5, generator=generator)

        inputs = [random(width, hidden) for _ in range(3)]
        shapes = (width, 2 * width), (hidden, width), (2, width), (width, KINDS), (_PADDING, width)
        parts = *inputs, random(4 * width, width), *map(torch.zeros, shapes), torch.zeros(hidden + _PADDING)
        parts[-1][hidden] = _TRUST / 2
        return cls(*(part.to(device, torch.float32) for part in parts))

    @property
    def matrices(self) -> tuple[Tensor, ...]:
        return self[:6]

    @property
    def others(self) -> tuple[Tensor, ...]:
        return self[6:]

    def network(self) -> Network:
        inputs = torch.cat([self.state_in, self.token_in, self.match_in, self.kind_in], 1)
        out = torch.cat([self.state_out, 0.1 * _TRUST * self.trust_out])
        parts = self.start, inputs, self.gate_up, self.down, out, self.out_bias, torch.ones_like(self.start[0])
        return Network(*(part.to(DTYPE) for part in parts))


def count_weights(hidden: int) -> int:
    width = min(hidden, _MOST_WIDTH)
    return 4 * hidden * width + 6 * width * width


def _norm(hidden: Tensor) -> Tensor:
    return F.rms_norm(hidden, hidden.shape[1:], eps=_EPS)
