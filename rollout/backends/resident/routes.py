"""Recording which experts a burst's first row goes through, so that they can be compared with the policy's."""

import numpy as np
import torch
from torch import Tensor

from rollout.backends.resident.layers import Experts
from rollout.backends.resident.scheduler import PagedRow
from rollout.backends.resident.speculation.drafter import MAX_WIDTH
from rollout.model.routes import LONGEST_PROMPT, SAMPLED_TOKENS, sampled_layers


class RouteRecord:
    def __init__(self, mixtures: list[Experts], steps: int, device: torch.device) -> None:
        self._mixtures = sampled_layers(mixtures)
        shape = steps, MAX_WIDTH, len(self._mixtures), mixtures[0].router.columns
        self._scores = torch.zeros(shape, dtype=torch.float32, device=device)

    def write(self, router_scores: list[Tensor], step: Tensor) -> None:
        """Part of a step's graph. It takes each router's projection."""
        sums = [parts[:, :MAX_WIDTH].sum(0, dtype=torch.float32) for parts in sampled_layers(router_scores)]
        self._scores.index_copy_(0, step, torch.stack(sums, 1)[None])

    def collect(self, row: PagedRow, kept: np.ndarray) -> None:
        """Before the row takes its draws. A job keeps the routes of one row's first draws."""
        job, drawn = row.job, len(row.logprobs)
        is_free = job.routes.keys() <= {row.index}  # a row may start again
        if is_free and not drawn and not row.images and row.prompt_length <= LONGEST_PROMPT:
            job.routes[row.index] = []
        if (routes := job.routes.get(row.index)) is None or not len(routes) == drawn < SAMPLED_TOKENS:
            return
        scores = self._scores[kept.nonzero()]
        for layer, mixture in zip(scores.unbind(1), self._mixtures, strict=True):
            layer += 0 if mixture.router_bias is None else mixture.router_bias
        routes += scores.topk(self._mixtures[0].active).indices.tolist()
