"""Adam for matrices, in a basis where their inputs are not correlated.

This is the one-sided form of SOAP (Vyas et al., 2024, "SOAP: Improving and Stabilizing Shampoo using Adam").
"""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

_MOMENTUM, _SQUARES, _COVARIANCE = 0.9, 0.99, 0.95  # the share of each average that a step keeps
_STEPS_A_BASIS = 20


class RotatedAdam(torch.optim.Optimizer):
    def __init__(self, matrices: Iterable[Tensor], lr: float) -> None:
        super().__init__(matrices, {"lr": lr})

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        assert closure is None
        for group in self.param_groups:
            for matrix in group["params"]:
                matrix.sub_(self._direction(matrix.grad, self.state[matrix]), alpha=group["lr"])

    def _direction(self, gradient: Tensor, state: dict[str, Any]) -> Tensor:
        if not state:
            state.update(step=0, mean=torch.zeros_like(gradient), squares=torch.zeros_like(gradient), covariance=0)
        state["step"] += 1
        step = state["step"]
        state["covariance"] = covariance = _COVARIANCE * state["covariance"] + gradient.T @ gradient
        if step in (1, 2, 4) or step % _STEPS_A_BASIS == 0:
            damped = covariance / (covariance.trace() + 1e-30) + 1e-8 * torch.eye(len(covariance))
            state["basis"] = torch.linalg.eigh(damped).eigenvectors
        basis = state["basis"]
        mean = state["mean"].lerp_(gradient, 1 - _MOMENTUM) / (1 - _MOMENTUM**step)
        squares = state["squares"].lerp_((gradient @ basis).square(), 1 - _SQUARES) / (1 - _SQUARES**step)
        return (mean @ basis / (squares.sqrt() + 1e-12)) @ basis.T
