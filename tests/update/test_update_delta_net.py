"""TRL's kernels for a Gated DeltaNet against the plain scan. Without a GPU they run in Triton's interpreter."""

from contextlib import contextmanager

import numpy as np
import pytest
import torch
from datasets import Dataset
from torch._dynamo.utils import counters
from trl.kernels import tree_gated_delta_rule

from tests.helpers.families import family_model
from tests.helpers.models import DEVICE, random_text
from tests.helpers.parity import assert_same_training, is_packed, run, scripted
from tests.helpers.training import build_trainer
from tests.update.test_compiled_update import CountsGraphs, compile_with
from tests.update.test_update import by_row
from trainers.packed import delta_tree
from trainers.packed.delta_net import Buckets
from trainers.packed.delta_tree import Tree
from trainers.packed.packing import Rows, pack

TREES = {
    "groups": [(71, 1), (71, 65), (71, 2), (2, 64), (2, 3), (1, 5)],  # each row's prompt and completion
    "roots": [(1, 3)],
}


class LoopIndex(int):
    def to(self, _):
        return int(self)


@pytest.fixture
def interpreted(monkeypatch):
    """The kernels cast their loops' indices, which the interpreter leaves as Python's integers."""
    monkeypatch.setitem(vars(tree_gated_delta_rule), "range", lambda *bounds: map(LoopIndex, range(*bounds)))
    monkeypatch.setattr(delta_tree, "why_no_kernels", lambda *_: None)


@contextmanager
def never_waiting():
    """Inside, it is an error for the host to wait for the GPU."""
    set_mode = torch.cuda.set_sync_debug_mode if DEVICE.type == "cuda" else str
    set_mode("error")
    try:
        yield
    finally:
        set_mode("default")


def errors_from_the_plain_scan(rows, dtype, key_heads, heads, size):
    mask = np.array([(np.arange(1000) >= 500 - prompt) & (np.arange(1000) < 500 + own) for prompt, own in rows])
    segments = pack(Rows(mask.astype(int), mask, 500), DEVICE).segments
    tokens, widths = int(segments.host_starts[0, -1]), [key_heads * size, key_heads * size, heads * size]
    torch.manual_seed(0)
    shapes = (1, tokens, sum(widths)), (sum(widths), 1, 4), (1, tokens, heads), (1, tokens, heads, size)
    mixed, weight, beta, grad = (torch.randn(shape, device=DEVICE).to(dtype) for shape in shapes)
    # From heads that remember a whole prompt to ones that forget within a chunk.
    decay = -torch.rand(1, tokens, heads, device=DEVICE) * torch.logspace(-2, 0.5, heads, device=DEVICE)

    def results(row, dtype):
        leaves = [one.to(dtype, copy=True).requires_grad_() for one in (mixed, weight, beta.sigmoid())]
        leaves.append(decay.clone().requires_grad_())
        states = (one.unflatten(2, (-1, size)) for one in row.convolve(*leaves[:2]).split(widths, 2))
        output = row.scan(*states, leaves[3], leaves[2])
        return output, *torch.autograd.grad(output, leaves, grad.to(dtype))

    with never_waiting():
        found = results(Tree(segments.host_starts[0], segments.parents(), 4, DEVICE), dtype)
    pairs = zip(found, results(Buckets(segments, 4), torch.float32), strict=True)
    return [((own.float() - expected).norm() / expected.norm()).item() for own, expected in pairs]


@pytest.mark.cpu
@pytest.mark.parametrize(
    ("tree", "dtype", "limit"),
    [("groups", torch.float32, 1e-5), ("groups", torch.float16, 2e-3), ("roots", torch.float32, 1e-5)],
)
def test_values_and_gradients_match_the_plain_scan(interpreted, tree, dtype, limit):
    assert max(errors_from_the_plain_scan(TREES[tree], dtype, 1, 2, 32)) < limit


@pytest.mark.cpu
def test_the_layers_compile_once_around_the_kernels_and_match_trl(tmp_path, monkeypatch, interpreted):
    def model():
        sizes = {"linear_num_key_heads": 1, "linear_num_value_heads": 2, "linear_key_head_dim": 16}
        kinds = {"layer_types": ["linear_attention", "linear_attention", "full_attention"], "num_hidden_layers": 3}
        return family_model("qwen3_5_text", linear_value_head_dim=32, **sizes, **kinds)

    compile_with(monkeypatch, "aot_eager")
    torch._dynamo.reset()
    before, counting = counters["stats"]["unique_graphs"], CountsGraphs()
    data = Dataset.from_dict({"prompt": [random_text(length) for length in (70, 3, 0, 9)]})
    settings = {"model": model, "trainer_options": {"train_dataset": data}, "reward": by_row, "num_generations": 2}
    settings |= {"per_device_train_batch_size": 2, "gradient_checkpointing": True, "rollout": scripted(longest=20)}
    ours = run(tmp_path, torch_compile=True, room=(200, 1), prepare=lambda t: t.add_callback(counting), **settings)
    assert_same_training(ours, run(tmp_path, stock=True, **settings))
    assert is_packed(ours)
    assert len(set(ours.tokens)) > 1
    assert [count - before for count in counting.counts] == [4, 4]  # two kinds of layer, and the output layer's two


@pytest.mark.cpu
def test_without_the_kernels_the_start_up_lines_say_why(tmp_path, capsys):
    trainer = build_trainer(tmp_path, family_model("qwen3_5_text"), decoder="transformers", torch_compile=True)
    assert not trainer._update.budget.compiler.is_on
    assert capsys.readouterr().out.count("runs in plain PyTorch, as its kernels need an NVIDIA GPU") == 1
