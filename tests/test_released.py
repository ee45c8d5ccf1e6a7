"""What a release promised. Everything in `released/` was written by release 0.1.0, and must never be made anew."""

import dataclasses
import inspect
import json
import shutil
from pathlib import Path
from pkgutil import resolve_name

import pytest
import torch

from recipes.config import build_config
from recipes.problems import Findings
from recipes.settings import read_yaml
from tests.models import tiny_model
from tests.test_dynamic_sampling import every_fourth
from tests.training import build_trainer, prompts
from trainers import GRPOConfig
from trainers.config import translate

RELEASED = Path(__file__).parent / "released"
PUBLIC = json.loads((RELEASED / "public.json").read_text())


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
