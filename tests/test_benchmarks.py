"""That the benchmarks compare what they say: real shapes, the same prompts, and TRL with kernels that are right."""

import pytest
import torch
from torch._dynamo.utils import counters
from transformers import AutoConfig
from transformers.models.qwen3_5 import modeling_qwen3_5

from benchmarks import report, step, step_report
from benchmarks.common import checkpoints, linear_attention
from benchmarks.common.shapes import random_model, write_random_model
from benchmarks.common.workloads import WORKLOADS
from benchmarks.experiments import countdown
from tests.helpers.compiling import compile_with
from tests.helpers.delta_net import interpreted  # noqa: F401
from tests.helpers.families import family_model
from tests.helpers.launching import ROOT
from tests.helpers.models import tiny_tokenizer


@pytest.mark.parametrize(
    ("shape", "billions"),
    {
        "qwen2.5-1.5b": 1.54, "qwen3-4b": 4.02, "qwen3.5-2b": 2.21, "qwen3.5-4b": 4.54, "gemma3-4b": 3.88,
        "gemma4-e2b": 4.63,
    }.items(),
)  # fmt: skip
def test_each_shape_has_its_size(shape, billions):
    assert round(random_model(shape, "meta").num_parameters() / 1e9, 2) == billions


def test_a_workloads_tokens_are_those_that_the_results_were_measured_on():
    assert sum(map(sum, WORKLOADS["turns"].batch(1, 151936).prompts)) == 5221227888
    assert sum(WORKLOADS["reasoning"].lengths) == 339652


def test_a_steady_state_takes_no_credit_for_tokens_that_were_drawn_before_the_clock_started():
    step = {"batch_tokens": 100, "trained_tokens": 100, "step/update_seconds": 4}
    rollouts = [
        {"seconds": 4 + cost, "step/rollout_seconds": cost, "staleness/drawn_tokens": 10 * cost} for cost in (5, 0)
    ]
    assert step_report.seconds([step | rollout for rollout in rollouts]) == (14, 10, 4)


def test_the_report_takes_the_whole_folder_of_results(capsys):
    report.main([str(path) for path in ROOT.glob("benchmarks/results/*.json")])
    assert "| short | volley |" in capsys.readouterr().out


def test_the_chart_of_steps_is_drawn_from_the_committed_results(capsys, tmp_path):
    chart = tmp_path / "steps.png"
    step_report.main([*map(str, ROOT.glob("benchmarks/results/steps/*.json")), "--chart", str(chart)])
    assert "| short | trl |" in capsys.readouterr().out
    assert chart.read_bytes().startswith(b"\x89PNG")


def test_a_countdown_earns_nothing_by_stopping_early_or_by_counting_more():
    end = countdown.NUMBERS
    counts = [[3, 2, 1, 0, end], [3, end], [3, 1, 0, end], [3, 3, 2, 1, 0, end], [3, 5, 4, 3, 2, 1, 0, end]]
    assert countdown.share_right(["4"] * 5, counts) == [1, 1 / 4, 2 / 4, 4 / 5, 4 / 7]


def test_the_image_workload_has_the_tokens_that_the_processor_makes(tmp_path):
    tiny_tokenizer().save_pretrained(tmp_path / "tokenizer")
    write_random_model("qwen3.5-tiny", tmp_path / "tokenizer", tmp_path)
    marks = checkpoints.image_marks(AutoConfig.from_pretrained(tmp_path))
    batch, row = WORKLOADS["image"].batch(0, 260, marks), step.prompts("image", False, 0)[0]
    assert len({image.tobytes() for image in batch.images[::8]}) == 16
    assert checkpoints.with_one_placeholder(batch.prompts[0], marks[1]) == marks + batch.prompts[0][1026:]
    chat = [{"role": "user", "content": [{"type": "image", "image": row["image"]}]}]
    ids = checkpoints.load_processing_class(tmp_path, True).apply_chat_template(chat, tokenize=True)[0]
    assert [token for token in ids if token in marks] == batch.prompts[0][:1026]


@pytest.mark.cpu
@pytest.mark.usefixtures("interpreted")
def test_trls_rows_go_through_the_kernels_with_the_same_gradients_and_one_graph(monkeypatch):
    sizes = {"linear_num_key_heads": 1, "linear_num_value_heads": 1, "linear_key_head_dim": 16}
    model = family_model("qwen3_5_text", linear_value_head_dim=16, **sizes)
    batches = [torch.randint(4, 260, shape, generator=torch.Generator().manual_seed(0)) for shape in ((2, 70), (3, 9))]

    def gradients():
        return torch.autograd.grad(sum(model(ids, labels=ids, use_cache=False).loss for ids in batches), parameters)

    parameters = list(model.parameters())
    expected, before = gradients(), counters["stats"]["unique_graphs"]
    compile_with(monkeypatch, "aot_eager")
    monkeypatch.setattr(modeling_qwen3_5, "torch_chunk_gated_delta_rule", linear_attention.scan_rows)
    monkeypatch.setattr(modeling_qwen3_5, "causal_conv1d_fn", linear_attention.convolve_rows)
    assert all((own - exact).norm() < 1e-4 * exact.norm() for own, exact in zip(gradients(), expected, strict=True))
    assert counters["stats"]["unique_graphs"] == before + 1
