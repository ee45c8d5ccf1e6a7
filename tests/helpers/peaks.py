"""Measuring the memory that a packed pass really takes, on a CPU that plays both the device and the host."""

from itertools import accumulate

import torch
from torch.autograd.graph import saved_tensors_hooks
from torch.profiler import ProfilerActivity, profile

from tests.helpers.models import random_prompt
from trainers.packed import budget, forward
from trainers.packed.budget import Lengths, Load, PassSettings
from trainers.packed.packing import Rows, pack
from trainers.packed.scoring import Scoring


def offload_to_numpy(monkeypatch):
    """Lets a CPU offload, to memory that PyTorch does not count. Returns a list of the shapes that have gone there."""

    def to_host(tensor):
        if not tensor.numel():
            return tensor
        shapes.append(tensor.shape)
        return tensor.detach().contiguous().view(torch.uint8).numpy().copy(), tensor.dtype

    def from_host(saved):
        return saved if torch.is_tensor(saved) else torch.from_numpy(saved[0]).view(saved[1]).clone()

    shapes = []
    monkeypatch.setattr(budget, "_OFFLOADING_DEVICES", ("cpu",))
    monkeypatch.setattr(forward, "save_on_cpu", lambda pin_memory: saved_tensors_hooks(to_host, from_host))
    return shapes


def peak_bytes(work):
    """Returns the most that PyTorch's allocator has held during `work`, beyond what it held before."""
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True, acc_events=True) as profiler:
        work()
    events = [one for one in profiler.profiler.kineto_results.events() if one.name() == "[memory]"]
    return max(accumulate(one.nbytes() for one in sorted(events, key=lambda one: one.start_ns())))


def one_long_row(scorer, model, tokens, level, is_mixed=False):
    """Returns a function that trains on one row with room for this level, and the estimate of its memory."""
    device, half = model.device, tokens // 2
    settings = PassSettings(device, is_mixed, group_size=1, batch_rows=1, recomputes_unasked=True)
    scorer.plan(settings, Lengths(half, half, half), "split")
    packed = pack(Rows.padding([random_prompt(half)], [random_prompt(half, 1)]), device)
    scorer.budget.size = scorer.budget._peak(Load(tokens, tokens + half), level)
    assert scorer.budget.savings(Load.of(packed)) == scorer.budget._savings(level)

    def train():
        with torch.autocast(device.type, torch.bfloat16, enabled=is_mixed):
            scores = scorer.score(model, packed, {}, torch.ones(1, half, dtype=torch.bool, device=device), Scoring())
        scores.logprobs.sum().backward()

    return train, scorer.budget.size
