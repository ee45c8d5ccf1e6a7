"""A user's folder with a recipe, rewards and data, and the launcher's commands as they are called there."""

import json
import sys
from pathlib import Path

import pytest
import trl
from transformers import Qwen2VLImageProcessor, Qwen3VLProcessor, Qwen3VLVideoProcessor

from recipes import __main__ as commands
from recipes.config.settings import read_flags, read_yaml
from recipes.run.checks import prepare
from recipes.train import main
from tests.helpers.families import family_model
from tests.helpers.launching import save_tiny_model
from tests.helpers.models import tiny_tokenizer

RECIPE = """\
model_name_or_path: {model}
dataset_name: data.csv
reward_funcs: [rewards.py:short]
output_dir: run
decoder: transformers
max_steps: 2
learning_rate: 1e-3
per_device_train_batch_size: 4
per_device_eval_batch_size: 4
num_generations: 2
max_completion_length: 4
gradient_checkpointing: false
logging_steps: 1
save_strategy: no
"""
REWARDS = """\
import asyncio
from pathlib import Path

def short(completions, completion_ids, answer, **kwargs):
    return [ids[0] / 260 for ids in completion_ids]

def one(completions):
    return [1] * len(completions)

async def later(completions, answer):
    await asyncio.sleep(0)
    return [len(text) for text in answer]

def fails(completions, trainer_state):
    with Path("calls").open("a") as file:
        file.write("x")
    return [1 / (1 - trainer_state.global_step)] * len(completions)

async def fails_later(completions):
    raise KeyError("gone")

def scalar(completions): return 1.0
def too_few(completions): return [1.0]
def words(completions): return ["1"] * len(completions)
def endless(completions): return [float("inf")] * len(completions)
def singular(completion): return 1.0
"""


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("model"))


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch, model):
    """A user's folder."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path[:])
    Path("recipe.yaml").write_text(RECIPE.format(model=model))
    Path("rewards.py").write_text(REWARDS)
    Path("data.csv").write_text("Prompt,Answer\n" + "".join(f"Agent {n}?,00{n}\n" for n in range(8)))


def launch(*flags, config="recipe.yaml"):
    main(["--config", config, *map(str, flags)])


def refusal(*flags, **options):
    with pytest.raises(SystemExit) as stop:
        launch(*flags, **options)
    assert "Traceback" not in stop.value.code
    return stop.value.code


def metrics(key, folder="run"):
    entries = map(json.loads, Path(folder, "metrics.jsonl").read_text().splitlines())
    return [entry[key] for entry in entries if key in entry]


def checked(*flags):
    """The run that training would start."""
    return prepare(read_yaml(Path("recipe.yaml")) | read_flags(list(map(str, flags))), Path())


def evaluate(*flags):
    """Returns the report, and the samples."""
    commands.main(["eval", "--config", "recipe.yaml", *map(str, flags)])
    folder = max(Path("run").glob("eval-*"), key=lambda path: int(path.name.removeprefix("eval-")))
    samples = [json.loads(line) for line in (folder / "samples.jsonl").read_text().split("\n")[:-1]]
    return json.loads((folder / "report.json").read_text()), samples


def save_model_that_says(folder, phrases, template=None, family="qwen2"):
    """Each phrase is one token. Returns the flags that load the model and have it draw only among those."""
    tokenizer = tiny_tokenizer()
    tokenizer.add_tokens(phrases)
    if template:
        tokenizer.chat_template = (Path(trl.__file__).parent / "chat_templates" / template).read_text()
        tokenizer.eos_token = phrases[-1]
    family_model(family, vocab_size=len(tokenizer), max_position_embeddings=2048).save_pretrained(folder / "model")
    processor, ids = tokenizer, tokenizer.convert_tokens_to_ids(phrases)
    bias = json.dumps({"logit_bias": dict.fromkeys(ids, 100)})
    if family == "qwen3_5":  # with a processor and no vLLM, TRL generates
        bias = json.dumps({"suppress_tokens": list(range(min(ids)))})
        images, videos = Qwen2VLImageProcessor(patch_size=4), Qwen3VLVideoProcessor(patch_size=4)
        processor = Qwen3VLProcessor(images, tokenizer, videos, chat_template=tokenizer.chat_template)
    processor.save_pretrained(folder / "model")
    unweighted = ("--vllm_importance_sampling_correction", False)  # no scoring applies the bias
    return "--model_name_or_path", folder / "model", "--generation_kwargs", bias, "--temperature", 5, *unweighted
