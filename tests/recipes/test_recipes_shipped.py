"""Each shipped recipe, on a tiny model."""

import ast
import json
import re
from pathlib import Path

import pytest
import yaml
from datasets import Dataset
from safetensors.torch import load_file
from transformers import (
    AutoConfig,
    AutoModelForImageTextToText,
    AutoProcessor,
)

from recipes import loop
from recipes.config.build import build_config
from recipes.config.settings import SHIPPED, read_yaml
from recipes.problems import Findings
from recipes.tasks import calculator, guessing, maths, orders, shapes, word_problems
from recipes.train import main
from tests.helpers.launching import save_tiny_model
from tests.helpers.recipes import save_model_that_says

SMALL = (
    "--decoder transformers --max_steps 2 --per_device_train_batch_size 8 --gradient_accumulation_steps 1 "
    "--num_generations 4 --per_device_eval_batch_size 8 --max_completion_length 6 --vllm_max_model_length 512"
)
GSM8K = [
    {
        "question": f"Ann has {n} pens and buys 2. How many now?",
        "answer": f"{n}+2=<<{n}+2={n + 2}>>{n + 2}\n#### {n + 2}",
    }
    for n in (4, 5, 5, 5)
]


def run(recipe, folder, *flags):
    """Returns each metric's values."""
    main(["--config", recipe, *SMALL.split(), "--output_dir", str(folder / "run"), *map(str, flags)])
    entries = [json.loads(line) for line in (folder / "run/metrics.jsonl").read_text().splitlines()]
    return {key: [entry[key] for entry in entries if key in entry] for one in entries for key in one}


def said(text):
    return [{"role": "assistant", "content": text}]


@pytest.mark.parametrize("path", sorted(SHIPPED.glob("*.yaml")), ids=lambda path: path.stem)
def test_every_recipe_parses_with_nothing_to_remark(path, caplog):
    problems = Findings()
    config = build_config(read_yaml(path), path.parent, problems)
    assert (problems, [record for record in caplog.records if record.name.startswith("recipes")]) == ([], [])
    assert config.args.output_dir == f"runs/{path.stem}"


@pytest.mark.parametrize("recipe", ["math", "lora", "qlora", "qwen3_5", "experts"])
def test_the_maths_recipes_train_on_a_copy_of_gsm8ks_layout(tmp_path, recipe, capsys):
    for split in ("train", "test"):
        Dataset.from_list(GSM8K).to_parquet(tmp_path / f"gsm8k/main/{split}-00000-of-00001.parquet")
    files = [{"split": split, "path": f"main/{split}-*"} for split in ("train", "test")]
    card = json.dumps({"configs": [{"config_name": "main", "data_files": files}]})
    (tmp_path / "gsm8k/README.md").write_text(f"---\n{card}\n---\n")
    own = ("qwen3_5_nothink.jinja", "qwen3_5") if recipe == "qwen3_5" else ()
    model = save_model_that_says(tmp_path, ["\\boxed{7}", "\\boxed{6}", "<|im_end|>"], *own)
    metrics = run(recipe, tmp_path, *model, "--dataset_name", tmp_path / "gsm8k", "--max_completion_length", 1)
    assert 0 < sum(metrics["rewards/math_reward/mean"]) < 2
    assert max(metrics["grad_norm"]) > 0
    assert len(metrics["eval_reward"]) == 2
    assert "The update is packed" in "".join(capsys.readouterr())
    assert (adapter := tmp_path / "run/adapter_model.safetensors").exists() == (recipe != "math")
    if recipe != "math":
        assert all(weight.any() for weight in load_file(adapter).values())  # no adapter is out of the gradient's reach


def test_the_reasoning_recipe_carries_groups_over_and_scores_only_what_follows_the_thinking(tmp_path):
    rows = [{"prompt": [{"role": "user", "content": f"{n} + {7 - n}?"}], "solution": "$7$"} for n in range(8)]
    (tmp_path / "rows.json").write_text(json.dumps(rows))
    model = save_model_that_says(tmp_path, ["<think>", "</think>", "\\boxed{7}", "<|im_end|>"], "qwen3.jinja", "qwen3")
    # The importance ratio of older tokens rules out a bias. So a constraint chooses the words.
    form = json.dumps({"regex": r"<think>(a{0,20}</think>|b{0,20})\\boxed\{7\}"})
    metrics = run(
        "reasoning", tmp_path, *model[:2], "--dataset_name", tmp_path / "rows.json", "--test_split_size", 2,
        "--constraint", form, "--max_completion_length", 40, "--max_steps", 3,
    )  # fmt: skip
    assert 0 < sum(metrics["rewards/reasoning_accuracy_reward/mean"]) < 3
    assert 0 < max(metrics["staleness/max"]) <= 2
    assert max(metrics["grad_norm"]) > 0


def test_the_agent_recipe_plays_its_game_over_several_turns(tmp_path):
    calls = [json.dumps({"name": "guess", "arguments": {"number": number}}) for number in (3, 4)]
    phrases = [*(f"<tool_call>\n{call}\n</tool_call>" for call in calls), "<|im_end|>"]
    model = save_model_that_says(tmp_path, phrases, "qwen3.jinja", "qwen3")
    (tmp_path / "rows.json").write_text(json.dumps([guessing.load()["train"][0] | {"low": 1, "secret": 4}] * 2))
    metrics = run(
        "agent", tmp_path, *model, "--dataset_name", tmp_path / "rows.json", "--max_completion_length", 200,
        "--vllm_max_model_length", 2048, "--do_eval", False,
    )  # fmt: skip
    assert 0 < sum(metrics["rewards/GuessingGame/mean"]) < 2
    assert (max(metrics["tools/call_frequency"]) > 1, max(metrics["tools/failure_frequency"])) == (True, 0)


def test_the_guessing_game_is_won_by_halving_and_not_by_trying_every_number():
    game = guessing.GuessingGame()
    for row in guessing.load()["test"]:
        game.reset(**row)
        low, high = row["low"], row["low"] + guessing.NUMBERS - 1
        while (answer := game.guess(middle := (low + high) // 2)) != "Right!":
            low, high = (middle + 1, high) if answer == "Too low." else (low, middle - 1)
        assert game.get_reward() >= 0.8
    game.reset(low=1, secret=7)
    assert ([game.guess(number) for number in range(1, 31)][6], game.get_reward()) == ("The game is over.", 0)


def test_the_maths_reward_compares_values():
    cases = [
        ("So \\boxed{1000}.", "500*2=1000\n#### 1,000", 1),
        ("\\boxed{500}", "500*2=1000\n#### 1,000", 0),
        ("\\boxed{0.5}", "\\frac{1}{2}", 1),
        ("\\boxed{2}", "2\\sqrt{3}", 0),
        ("\\boxed{-3}", -3, 1),
        ("\\boxed{1}", "", None),
    ]
    texts, answers, expected = zip(*cases, strict=True)
    assert maths.math_reward(list(map(said, texts)), answers) == list(expected)


def test_the_tools_recipe_calls_its_tool_over_several_turns(tmp_path):
    row = calculator.load()["train"][0]
    call = json.dumps({"name": "multiply", "arguments": {"a": int(row["answer"]), "b": 1}})
    model = save_model_that_says(tmp_path, [f"<tool_call>\n{call}\n</tool_call>", "<|im_end|>"], "qwen3.jinja", "qwen3")
    (tmp_path / "rows.json").write_text(json.dumps([row] * 2))
    (tmp_path / "turns.py").write_text(
        "def again(completions):\n"
        "    return [[turn['role'] for turn in turns].count('assistant') > 2 for turns in completions]\n"
    )
    metrics = run(
        "tools", tmp_path, *model, "--dataset_name", tmp_path / "rows.json", "--max_completion_length", 400,
        "--vllm_max_model_length", 2048, "--reward_funcs", "product_reward", f"{tmp_path}/turns.py:again",
    )  # fmt: skip
    assert max(metrics["rewards/again/mean"]) > 0
    assert max(metrics["rewards/product_reward/mean"]) > 0
    assert max(metrics["tools/failure_frequency"]) == 0


def test_the_extraction_recipe_writes_its_schema_from_the_first_step(tmp_path):
    (tmp_path / "form.py").write_text(
        "import json\n"
        "def keys(completions):\n"
        "    return [list(json.loads(one['content'])) == ['item', 'quantity', 'city'] for (one,) in completions]\n"
    )
    metrics = run(
        "extraction", tmp_path, "--model_name_or_path", save_tiny_model(tmp_path / "model"), "--do_eval", False,
        "--max_completion_length", 128, "--reward_funcs", "fields_reward", f"{tmp_path}/form.py:keys",
    )  # fmt: skip
    assert metrics["rewards/keys/mean"] == [1, 1]
    saved = yaml.safe_load((tmp_path / "run/resolved_config.yaml").read_text())
    assert list(saved["constraint"]["properties"]) == ["item", "quantity", "city"]


def test_the_images_recipe_trains_and_counts_its_images_as_prompt(tmp_path):
    name = read_yaml(SHIPPED / "images.yaml")["model_name_or_path"].value
    config = AutoConfig.from_pretrained(name)
    for part in (config.text_config, config.vision_config):
        part.update({"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 1})
    config.text_config.update({"num_key_value_heads": 1, "head_dim": 32})
    AutoModelForImageTextToText.from_config(config).save_pretrained(tmp_path / "model")
    processor = AutoProcessor.from_pretrained(name, do_image_splitting=False, size={"longest_edge": 512})
    processor.save_pretrained(tmp_path / "model")
    model = ("--model_name_or_path", tmp_path / "model", "--do_eval", False)
    metrics = run("images", tmp_path, *model)
    assert max(metrics["grad_norm"]) > 0

    row = shapes.load()["train"][0]
    parts = [{"type": "image", "image": row["image"]}, {"type": "text", "text": row["prompt"][0]["content"]}]
    (ids,) = processor.apply_chat_template(
        [[{"role": "user", "content": parts}]], add_generation_prompt=True, tokenize=True
    )
    assert len(ids) > 64
    with pytest.raises(SystemExit, match=rf"row 0 \({len(ids)} tokens\)"):
        run("images", tmp_path, *model, "--vllm_max_model_length", 64)


def test_the_rewards_of_the_generated_tasks():
    computed = [{"role": "tool", "content": "1200"}]
    turns = [computed + said("It is 1,200."), computed, said("1200"), said("12")]
    assert calculator.product_reward(turns, ["1200"] * 4) == [1, 0.5, 0.5, 0]
    assert shapes.colour_reward(list(map(said, ["Red.", "red blue", ""])), ["red"] * 3) == [1, 0.25, 0]
    texts = ['{"a": 1, "b": "x"}', '{"a": 2, "b": "x"}', '{"a": 1', "[1]"]
    assert orders.fields_reward(texts, ['{"a": 1, "b": "x"}'] * 4) == [1, 0.5, 0, 0]


def test_each_word_problem_has_the_answer_that_its_text_gives_and_only_the_last_number_counts():
    for row in word_problems.load()["test"]:
        text = row["prompt"][0]["content"]
        events = re.findall(rf"{text.split()[0]} (has|buys|sells) (\d+)", text)
        assert len(events) == 1 + row["steps"]
        assert sum(-int(count) if verb == "sells" else int(count) for verb, count in events) == int(row["answer"]) > 0
    texts = ["4 + 8 = 12.", "12, or 13", "-12", "1.12", "112", ""]
    assert word_problems.last_number_reward(texts, ["12"] * 6) == [1, 0, 0, 0, 0, 0]


def test_the_custom_loop_learns_with_no_trainer(tmp_path):
    imports = [
        node for node in ast.walk(ast.parse(Path(loop.__file__).read_text())) if isinstance(node, ast.ImportFrom)
    ]
    assert {node.module for node in imports} == {"collections.abc", "transformers", "rollout", "trainers"}
    assert len(Path(loop.__file__).read_text().splitlines()) < 80
    rewards = loop.train(save_tiny_model(tmp_path), steps=30, rate=2e-3)
    assert sum(rewards[-5:]) / 5 > sum(rewards[:5]) / 5 + 0.2
