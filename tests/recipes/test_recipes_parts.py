"""What a recipe can name beside data and rewards, what a run shows, and the files of other tools."""

import io
import json
import os
import re
import sys
from pathlib import Path

import pytest
import yaml
from datasets import Dataset
from PIL import Image

from recipes import __main__ as commands
from recipes.run.functions import find_reward
from recipes.tasks.open_r1 import OpenR1Rewards
from tests.helpers.launching import run_python
from tests.helpers.recipes import checked, evaluate, launch, metrics, model, project, refusal  # noqa: F401

PARTS = """\
from transformers import TrainerCallback

level, queue, trained = 0, list(range(100, 120)), []

class Harder(TrainerCallback):
    def on_step_end(self, args, state, control, **kwargs):
        global level
        level = state.global_step

def curriculum():
    while True:
        yield {"prompt": "Count.", "answer": level}

def tasks():
    while queue:
        yield {"prompt": "Count.", "answer": queue.pop(0)}

def table():
    rows = [{"prompt": f"Say {n}.", "answer": "007", "more": {"odd": n % 2 == 1}} for n in range(9)]
    return {"train": rows[:4], "test": rows[4:]}

def noted(completions, completion_ids, answer):
    trained.append(answer[::2])
    return [ids[0] / 260 for ids in completion_ids]

def odd(more):
    return [float(one["odd"]) for one in more]

def entropy_only(x):
    return -x.entropies

def broken():
    return 1 / 0

def sometimes(answer):
    return [None if one == "000" else 1.0 for one in answer]

def compute_score(data_source, solution_str, ground_truth, extra_info=None):
    return {"score": float(ground_truth) + extra_info["index"], "source": data_source}
"""


@pytest.fixture(autouse=True)
def parts(project):  # noqa: F811
    Path("parts.py").write_text(PARTS)
    path = str(Path("parts.py").resolve())
    return lambda: next(one for one in list(sys.modules.values()) if vars(one).get("__file__") == path)


def test_the_help_of_each_command_needs_no_slow_import():
    code = "import sys\nfrom recipes.__main__ import main\n"
    code += "for words in (['recipes'], ['train', '-h'], ['eval', '-h']): main(words)\n"
    code += "try: main(['export', '-h'])\nfinally: print('torch' in sys.modules)"
    output = run_python("-c", code)
    assert re.search(r"quickstart +Teaches", output)
    assert all(f"volley {name}" in output for name in ("train", "eval", "export"))
    assert output.endswith("False\n")


@pytest.mark.parametrize(
    ("function", "expected"),
    [("curriculum", [[0, 0], [1, 1], [2, 2]]), ("tasks", [[100, 101], [102, 103], [104, 105]])],
)
def test_a_generator_is_read_only_as_training_needs_its_rows(function, expected, parts):
    launch("--dataset_name", f"parts.py:{function}", "--reward_funcs", "parts.py:noted", "--max_steps", 3,
           "--callbacks", "parts.py:Harder")  # fmt: skip
    assert parts().trained == expected


def test_a_run_shows_each_reward_and_measures_held_out_prompts_as_eval_does(capsys):
    flags = "--dataset_name", "parts.py:table", "--reward_funcs", "parts.py:odd", "rewards.py:one"
    launch(*flags, "--do_eval", "--beta", 0.1, "--token_loss_func", "parts.py:entropy_only")
    said = capsys.readouterr().out
    assert "with your `token_loss_func`. Prompts a step: 2, in groups of 2." in said
    assert re.search(r"step 2/2  reward \S+ \(odd \S+, one 1.000\)  length .* entropy \S+ .*gradient \S+", said)
    assert min(metrics("grad_norm")) > 0  # all groups are flat, so it is the loss's own

    report, _ = evaluate(*flags, "--by", "more.odd", "--samples", 2)
    mean, low, high = report["model"]["reward"].values()
    assert mean == pytest.approx(1.4)  # the last batch has one prompt, and the others two
    assert f"{mean:.3f} [{low:.3f}, {high:.3f}] before" in said
    values = report["by"]["values"]
    assert {name: (one["prompts"], one["model"]["pass@1"]["value"]) for name, one in values.items()} == {
        "false": (3, 0),
        "true": (2, 1),
    }
    samples = list(map(json.loads, Path("run/samples.jsonl").read_text().splitlines()))
    assert [one["step"] for one in samples] == [1] * 4 + [2] * 4
    assert all(one["rewards"] == {"odd": int(one["prompt"][4]) % 2, "one": 1} for one in samples)
    with pytest.raises(SystemExit, match="`--by` must be one of the columns"):
        evaluate(*flags, "--by", "level")


def test_rloo_trains_from_a_recipe_that_then_repeats_and_evaluates(capsys):
    launch("--trainer", "rloo", "--normalize_advantages", "--test_split_size", 2)
    assert "with the RLOO loss" in capsys.readouterr().out
    assert len(metrics("eval_reward_low")) == 2
    resolved = yaml.safe_load(Path("run/resolved_config.yaml").read_text())
    assert "loss_type" not in resolved
    commands.main(["eval", "--config", "run/resolved_config.yaml", "--samples", "2"])
    launch("--check", config="run/resolved_config.yaml")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--trainer rloo --loss_type dapo", "`loss_type` cannot be honoured with `trainer: rloo`"),
        ("--trainer rloo --tools multiply", "`tools` cannot be honoured with `trainer: rloo`"),
        ("--normalize_advantages", "`normalize_advantages` cannot be honoured with `trainer: grpo`"),
        ("--callbacks parts.py:table", "not a `TrainerCallback`"),
        ("--token_loss_func parts.py:table", "it is called with one argument"),
        ("--dataset_name parts.py:broken", "raised ZeroDivisionError"),
        ("--dataset_name parts.py:noted", "it is called with no arguments"),
        ("--reward_funcs code", "no sandbox"),
    ],
)
def test_a_part_that_cannot_serve_is_refused_by_name(flags, message):
    assert message in refusal(*flags.split())


def test_a_recipe_of_open_r1_runs_as_it_is(monkeypatch, caplog):
    monkeypatch.setattr(os, "environ", os.environ.copy())
    with Path("recipe.yaml").open("a") as file:
        file.write(
            "torch_dtype: float32\nvllm_device: auto\nvllm_dtype: auto\nvllm_gpu_memory_utilization: 0.7\n"
            "vllm_max_model_len: 99\nuse_liger_loss: true\nlogging_dir: logs\nwandb_project: mine\nbenchmarks: [gpqa]\n"
            "dataset_prompt_column: problem\nsystem_prompt: Think.\ncosine_max_len: 10\noverwrite_output_dir: true\n"
        )
    Path("data.csv").write_text("problem,solution\n" + "1+1?,$2$\n" * 4)
    names = (
        "accuracy",
        "format",
        "tag_count",
        "reasoning_steps",
        "length",
        "cosine",
        "repetition_penalty",
        "code_format",
    )
    launch("--reward_funcs", *names, "soft_overlong_punishment", "--max_steps", 1)
    assert metrics("rewards/accuracy/mean") == metrics("rewards/format/mean") == [0]
    resolved = yaml.safe_load(Path("run/resolved_config.yaml").read_text())
    assert (resolved["vllm_max_model_length"], resolved["vllm_gpu_memory_utilization"]) == (99, 0.3)
    assert (os.environ["TENSORBOARD_LOGGING_DIR"], os.environ["WANDB_PROJECT"]) == ("logs", "mine")
    assert "`vllm_device` is ignored" in caplog.text


def test_an_unknown_key_causes_no_second_error():
    assert refusal("--vllm_devices", "auto").count("error:") == 1


def test_open_r1s_rewards_give_its_scores():
    def scores(name, *texts, **settings):
        return find_reward(name, OpenR1Rewards(**settings))(completions=texts, solution=["$2$"] * len(texts))

    good = "<think>\nhm\n</think>\n<answer>\n```python\n2\n```\n</answer>"
    assert scores("format", good, f"{good}\nmore", f"{good}.", f" {good}", "<think>\n</think>") == [1, 1, 0, 0, 0]
    assert scores("code_format", good, good.replace("python", "c")) == [1, 0]
    assert scores("tag_count", good, good * 2, "<think>\n") == [1, 0, 0.25]
    assert scores("reasoning_steps", "1. a\n- b\n2. c", "First, Next, Step 3: Finally,") == [2 / 3, 1]
    assert scores("repetition_penalty", "a A a a a", "a b", repetition_max_penalty=-3) == [-2, 0]
    right, wrong = r"$\boxed{2}$", r"$\boxed{3}$"
    assert scores("length", right, wrong, wrong + "...") == [0.5, 0, -0.5]
    assert scores("cosine", right, wrong, cosine_max_len=2 * len(right)) == pytest.approx([0.75, -0.25])


def save_as_verl_does(content, **more):
    row = {"data_source": "sums", "prompt": [{"role": "user", "content": content}], "ability": "math"}
    row |= {"reward_model": {"style": "rule", "ground_truth": "72"}} | more
    Dataset.from_list([row | {"extra_info": {"index": at}} for at in range(2)]).to_parquet("train.parquet")
    return "--dataset_name", "train.parquet", "--reward_funcs", "ground_truth_reward", "parts.py:compute_score"


def test_a_dataset_and_a_score_function_of_verl_run_as_they_are():
    launch(*save_as_verl_does("8 times 9?"), "--max_steps", 1)
    assert metrics("rewards/compute_score/mean") == [72.5]
    texts = ["So it is\n#### 72.\nDone", r"$\boxed{72}$", "#### 72\n#### 71", "72", "#### Answer\n$\\boxed{72}$"]
    reward = find_reward("ground_truth_reward", OpenR1Rewards())
    assert reward(completions=texts, reward_model=[{"ground_truth": "72"}] * 5) == [1, 1, 0, 0, 1]


def test_images_of_verl_go_where_their_tags_are(monkeypatch):
    monkeypatch.setattr("recipes.run.checks._check_fit", lambda *_: None)  # the model takes only text
    Image.new("RGB", (3, 2)).save("first.png")
    Image.new("RGB", (5, 4)).save(second := io.BytesIO(), "PNG")
    images = [{"bytes": None, "path": "first.png"}, {"bytes": second.getvalue(), "path": "gone.png"}]
    monkeypatch.setattr("recipes.run.checks._set_context", lambda *_: None)
    row = checked(*save_as_verl_does("Is <image> like <image>", images=images)).train[0]
    assert [part.get("text", part["type"]) for part in row["prompt"][0]["content"]] == [
        "Is ",
        "image",
        " like ",
        "image",
    ]
    assert [image.size for image in row["images"]] == [(3, 2), (5, 4)]
    assert "has 1 `<image>` tags, and the row has 2" in refusal(*save_as_verl_does("<image>", images=images))


def test_a_check_knows_a_judges_columns():
    Path("judges.py").write_text(
        "from trainers import Judge\n"
        "good, bad = (Judge('Any.', model='m', base_url='http://127.0.0.1:9', columns=[c]) for c in ('Answer', 'key'))"
    )
    assert checked("--reward_funcs", "judges.py:good").train[0]["Answer"].startswith("00")
    assert "`key`" in refusal("--reward_funcs", "judges.py:bad", "--check")


def test_an_evaluation_counts_the_samples_without_a_score(capsys):
    Path("parts.py").write_text(PARTS)
    report, _ = evaluate("--reward_funcs", "parts.py:sometimes", "--samples", 2, "--by", "Answer")
    assert len(report["by"]["values"]) == 8
    assert "It did not score 2 of the model's 16 samples" in capsys.readouterr().out


def test_ctrl_c_says_how_to_go_on(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["volley", "train", "--config", "recipe.yaml", "--reward_funcs", "stop.py:stop"])
    Path("stop.py").write_text("def stop(completions):\n    raise KeyboardInterrupt")
    with pytest.raises(SystemExit, match="130"):
        commands.console()
    assert "--resume_from_checkpoint auto" in capsys.readouterr().err


def test_two_rewards_of_one_name_are_logged_apart():
    Path("other.py").write_text("def one(completions): return [3] * len(completions)")
    launch("--reward_funcs", "rewards.py:one", "other.py:one", "--max_steps", 1)
    assert (metrics("rewards/one#1/mean"), metrics("rewards/one#2/mean")) == ([1], [3])
    assert json.loads(Path("run/samples.jsonl").read_text().split("\n")[0])["rewards"] == {"one#1": 1, "one#2": 3}
