"""One MLP that guesses the policy's next hidden state from its last one, the token drawn there, and n-gram matches.

It has no attention and so no cache: the matches tell it what the text has had before.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from rollout.backends.resident.speculation.head.plain import KINDS

DTYPE = torch.bfloat16
_MOST_WIDTH, _PADDING = 1024, 8  # a product is slow unless its rows are a multiple of 16 bytes
_TRUST = 4.0  # the logit that a sure match adds, for each unit of the head's output


class Network(NamedTuple):
    """The weights as they are run. States are scaled, so that each channel has a mean of 0 and a deviation of 1."""

    start: Tensor  # a bias for a step's first draft, and one for the later ones
    state_in: Tensor
    clues_in: Tensor
    gate_up: Tensor
    down: Tensor
    out: Tensor
    out_bias: Tensor

    def __call__(self, states: Tensor, clues: Tensor, depth: int) -> tuple[Tensor, Tensor]:
        """Returns the next states, and how far to trust the matches."""
        hidden = F.linear(states, self.state_in, self.start[min(depth, 1)]).addmm_(clues, self.clues_in.T)
        gates, ups = F.linear(_norm(hidden), self.gate_up).chunk(2, 1)
        out = F.linear(_norm(torch.addmm(hidden, F.silu(gates) * ups, self.down.T)), self.out, self.out_bias)
        return out[:, :-_PADDING], out[:, -_PADDING]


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
        clues_in = torch.cat([self.token_in, self.match_in, self.kind_in], 1)
        out = torch.cat([self.state_out, 0.1 * _TRUST * self.trust_out])
        parts = self.start, self.state_in, clues_in, self.gate_up, self.down, out, self.out_bias
        return Network(*(part.to(DTYPE) for part in parts))


def count_weights(hidden: int) -> int:
    width = min(hidden, _MOST_WIDTH)
    return 4 * hidden * width + 6 * width * width


def _norm(hidden: Tensor) -> Tensor:
    return F.rms_norm(hidden, hidden.shape[1:], eps=1e-6)
