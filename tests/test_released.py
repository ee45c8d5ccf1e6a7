"""What the releases promised. They wrote everything in `released/`, which must never be made anew.

Its top level is from release 0.1.0. `942e4e1/` is from that commit: a project of the launcher's, a script's checkpoint
of a stream, and in `resumed.json` what that commit logged when it resumed them.
"""

import dataclasses
import inspect
import json
import re
import shutil
import sys
from pathlib import Path
from pkgutil import resolve_name

import pytest
import torch

from recipes import eval as evaluation
from recipes.config.build import build_config
from recipes.config.settings import read_yaml
from recipes.problems import Findings
from recipes.train import main
from tests.helpers.dynamic_sampling import every_fourth
from tests.helpers.launching import save_tiny_model
from tests.helpers.models import tiny_model
from tests.helpers.training import build_trainer, logged, prompts
from trainers import GRPOConfig
from trainers.checkpoints.files import find_damage
from trainers.setup.settings import translate

RELEASED = Path(__file__).parent / "released"
PUBLIC = json.loads((RELEASED / "public.json").read_text())
RESUMED = json.loads((RELEASED / "942e4e1/resumed.json").read_text())
TINY = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "head_dim": 4}


@pytest.mark.parametrize("name", PUBLIC["names"])
def test_each_public_name_keeps_its_parameters_their_order_and_their_defaults(name):
    value, released = resolve_name(name), PUBLIC["names"][name]
    parameters = inspect.signature(value).parameters.values() if released else []
    # Of a default that is itself a config, only the class is compared: its own entry has the rest.
    found = [f"{p.replace(annotation=p.empty)}{' (keyword)' * (p.kind == p.KEYWORD_ONLY)}" for p in parameters]
    found, released = ([text.split("(")[0] for text in texts] for texts in (found, released))
    assert [text for text in found if text in released] == released


def test_a_released_checkpoint_resumes_as_it_did_and_logs_the_same_names(tmp_path):
    checkpoint = shutil.copytree(RELEASED / "checkpoint-1", tmp_path / "checkpoint-1")
    model = tiny_model(seed=1, hidden_size=16, intermediate_size=16, num_hidden_layers=1, head_dim=4)
    settings = {"decoder": "transformers", "dynamic_sampling": 20, "max_steps": 2}
    trainer = build_trainer(tmp_path, model, every_fourth, trainer_options={"train_dataset": prompts(200)}, **settings)
    trainer.train(resume_from_checkpoint=str(checkpoint))
    expected = json.loads((RELEASED / "second_step.json").read_text())
    assert {name: list(trainer._logs[name]) for name in expected} == expected
    assert {int(state["step"]) for state in trainer.optimizer.state.values()} == {2}
    trainer.evaluate()
    assert set(PUBLIC["metrics"]) <= {name for entry in trainer.state.log_history[1:] for name in entry}
    assert set(PUBLIC["stats"]) <= vars(trainer.sampler.stats).keys()


@pytest.mark.cpu
def test_released_configs_open_whole():
    args = torch.load(RELEASED / "checkpoint-1/training_args.bin", weights_only=False)
    assert isinstance(args, GRPOConfig)
    assert (args.to_dict()["dynamic_sampling"], translate(args).config.decoder) == (20, "transformers")
    assert dataclasses.replace(args, generation_batch_size=None).max_completion_length == 8

    settings, problems = read_yaml(RELEASED / "resolved_config.yaml"), Findings()
    config = build_config(settings, RELEASED, problems)
    assert not problems
    assert settings.keys() <= config.resolved.keys()
    assert not translate(config.args).uses_importance_ratio  # it names every field of the ratio, and sets none


@pytest.fixture
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(RELEASED / "942e4e1", tmp_path / "project"))
    monkeypatch.setattr(sys, "path", sys.path[:])
    save_tiny_model("model", **TINY)


def read_lines(file):
    return [json.loads(line) for line in Path(file).read_text().splitlines()]


@pytest.mark.cpu
def test_a_released_run_resumes_with_its_open_groups_and_its_reference(project, caplog):
    assert find_damage(Path("run/checkpoint-5"), needs_optimizer=True) is None
    main(["--config", "run/resolved_config.yaml", "--resume_from_checkpoint"])
    history = read_lines("run/metrics.jsonl")
    for name, expected in RESUMED["run"].items():
        assert [entry[name] for entry in history if name in entry] == pytest.approx(expected, rel=1e-3), name
    assert not re.search("have changed|sampled again|is skipped|not restored", caplog.text)


@pytest.mark.cpu
def test_a_released_evaluation_is_kept_and_a_new_one_has_all_its_fields(project):
    evaluation.main(["--config", "run/resolved_config.yaml", "--model", "run/checkpoint-5", "--samples", "2"])
    for name in ("report.json", "samples.jsonl"):
        assert Path("run/eval-1", name).read_bytes() == (RELEASED / "942e4e1/run/eval-1" / name).read_bytes()
    released, new = (json.loads(Path(f"run/eval-{number}/report.json").read_text()) for number in (1, 2))
    assert released.keys() <= new.keys()
    assert released["model"].keys() <= new["model"].keys()
    assert new["model"]["reward"] == pytest.approx(released["model"]["reward"])
    released, new = (read_lines(f"run/eval-{number}/samples.jsonl") for number in (1, 2))
    assert released[0].keys() <= new[0].keys()
    assert [sample["completion"] for sample in new] == [sample["completion"] for sample in released]


@pytest.mark.cpu
def test_a_released_checkpoint_of_a_stream_resumes_with_its_open_groups(project, caplog):
    trainer = build_trainer(
        "resumed", tiny_model(**TINY), trainer_options={"train_dataset": prompts(200).to_iterable_dataset()},
        decoder="transformers", max_staleness=2, max_steps=5, optim="sgd", max_completion_length=24,
        generation_kwargs={"stop_token_ids": list(range(4, 260, 12))},
    )  # fmt: skip
    trainer.train(resume_from_checkpoint="stream/checkpoint-2")
    for name, expected in RESUMED["stream"].items():
        assert logged(trainer, name) == pytest.approx(expected), name
    assert "sampled again" not in caplog.text
    assert torch.load("stream/checkpoint-2/training_args.bin", weights_only=False).to_dict()["max_staleness"] == 2
