"""That `benchmarks.learning` gives stock TRL and Volley the same recipe, and draws what they did."""

import json

import pytest
import trl

from benchmarks import learning_report
from benchmarks.common import recipe_runs
from tests.helpers.launching import ROOT, save_tiny_model

pytestmark = pytest.mark.cpu


@pytest.fixture(scope="module")
def flags(tmp_path_factory):
    model = save_tiny_model(tmp_path_factory.mktemp("model"))
    small = "--max_steps 2 --gradient_accumulation_steps 1 --max_completion_length 4 --use_vllm false"
    return ["--model_name_or_path", model, *small.split()]


def test_both_arms_train_on_the_same_prompts_with_the_same_arguments(flags, tmp_path, monkeypatch):
    (tmp_path / "seen.py").write_text(
        "def answers(answer, **_):\n    return [float(one) for one in answer]\n"
    )  # a step's reward then says which prompts it had
    built, build = [], recipe_runs.build_trainer
    monkeypatch.setattr(recipe_runs, "build_trainer", lambda *a, **k: built.append(build(*a, **k)) or built[-1])
    reward = f"--reward_funcs={tmp_path}/seen.py:answers"
    theirs, ours = (recipe_runs.train(arm, "word_problems", [*flags, reward]) for arm in ("trl", "volley"))

    assert (type(built[0]), type(built[0].args)) == (trl.GRPOTrainer, trl.GRPOConfig)
    stock, own = (trainer.args.to_dict() for trainer in built)
    assert {name for name in stock if stock[name] != own[name]} == {"output_dir"}
    assert theirs["reward"] == ours["reward"]
    assert len(set(ours["reward"])) == 2
    assert 0 < ours["seconds"][0] < ours["seconds"][1]


def test_a_setting_that_trl_lacks_is_refused_and_not_dropped(flags):
    with pytest.raises(ValueError, match="TRL has no `dynamic_sampling`"):
        recipe_runs.train("trl", "word_problems", [*flags, "--dynamic_sampling=2"])


def test_the_published_curves_are_drawn_from_their_results(tmp_path, capsys):
    results, chart = ROOT / "benchmarks/results/word-problems-cpu.json", tmp_path / "curves.png"
    learning_report.main([str(results), "--clock", "cpu", "--chart", str(chart)])
    steps = len(json.loads(results.read_text())["runs"]["trl"][0]["reward"])
    assert f"| trl | 0 | {steps} |" in capsys.readouterr().out
    assert chart.read_bytes().startswith(b"\x89PNG")
