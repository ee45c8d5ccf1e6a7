"""TRL's kernels for a Gated DeltaNet against the plain scan. Without a GPU they run in Triton's interpreter."""

import pytest
import torch
from datasets import Dataset
from torch._dynamo.utils import counters

from tests.helpers.compiling import CountsGraphs, compile_with
from tests.helpers.delta_net import (
    TREES,
    errors_from_the_plain_scan,
    interpreted,  # noqa: F401
)
from tests.helpers.families import family_model
from tests.helpers.models import random_text
from tests.helpers.parity import assert_same_training, by_row, is_packed, run, scripted
from tests.helpers.training import build_trainer


@pytest.mark.cpu
@pytest.mark.parametrize(
    ("tree", "dtype", "limit"),
    [("groups", torch.float32, 1e-5), ("groups", torch.float16, 2e-3), ("roots", torch.float32, 1e-5)],
)
@pytest.mark.usefixtures("interpreted")
def test_values_and_gradients_match_the_plain_scan(tree, dtype, limit):
    assert max(errors_from_the_plain_scan(TREES[tree], dtype, 1, 2, 32)) < limit


@pytest.mark.cpu
@pytest.mark.usefixtures("interpreted")
def test_the_layers_compile_once_around_the_kernels_and_match_trl(tmp_path, monkeypatch):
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
