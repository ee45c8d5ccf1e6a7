"""Compiling the update quickly, and counting its graphs."""

from functools import partial

import torch
from torch._dynamo.utils import counters
from transformers import TrainerCallback

from trainers.packed import compiler


class CountsGraphs(TrainerCallback):
    def __init__(self):
        self.counts = []

    def on_step_end(self, *_, **__):
        self.counts.append(counters["stats"]["unique_graphs"])


def compile_with(monkeypatch, backend):
    """Inductor takes most of a minute on a CPU. Other backends trace, guard and differentiate as it does."""
    monkeypatch.setattr(compiler, "_compiled", partial(torch.compile, fullgraph=True, dynamic=False, backend=backend))
