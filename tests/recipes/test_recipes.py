"""The launcher, called as its command line calls it."""

import json
import os
import re
import shutil
from pathlib import Path

import pytest
import trl
import yaml
from datasets import Dataset
from transformers.integrations import integration_utils
from trl.scripts.grpo import make_parser

from recipes import __main__ as listing
from recipes.config.build import build_config
from recipes.config.settings import read_flags, read_yaml
from recipes.problems import Findings
from recipes.run.checks import prepare
from tests.helpers.launching import save_tiny_model
from tests.helpers.mistral import save_tekken_model
from tests.helpers.recipes import REWARDS, checked, evaluate, launch, metrics, model, project, refusal  # noqa: F401


def configured(text="", *flags):
    Path("other.yaml").write_bytes(text if isinstance(text, bytes) else f"seed: 1\n{text}".encode())
    problems = Findings()
    config = build_config(read_yaml(Path("other.yaml")) | read_flags(list(flags)), Path(), problems)
    assert not problems
    return config


def test_a_run_leaves_the_model_the_plot_and_a_recipe_that_repeats_it(capsys):
    launch("--test_split_size", 2, "--hub_token", "not-for-the-folder")
    assert re.search(r"[\d.]+ \[.*\] before, [\d.]+ \[.*\] after", capsys.readouterr().out)
    assert Path("run/reward.png").read_bytes().startswith(b"\x89PNG")
    assert Path("run/model.safetensors").exists()
    resolved = yaml.safe_load(Path("run/resolved_config.yaml").read_text())
    assert (resolved["learning_rate"], resolved["temperature"], "hub_token" in resolved) == (1e-3, 1.0, False)
    launch("--output_dir", "again", config="run/resolved_config.yaml")
    assert len(metrics("reward")) == len(metrics("eval_reward")) == 2
    assert (metrics("reward", "again"), metrics("eval_reward", "again")) == (metrics("reward"), metrics("eval_reward"))


def test_rewards_by_name_path_and_file_are_weighted_and_reported(monkeypatch):
    reported = []

    class Tracker(integration_utils.TrainerCallback):
        def on_log(self, *_, logs, **__):
            reported.append(logs.get("reward"))

    monkeypatch.setitem(integration_utils.INTEGRATION_TO_CALLBACK, "mine", Tracker)
    Path("my_rewards.py").write_text(REWARDS)
    names = ("get_soft_overlong_punishment", "my_rewards.one", "rewards.py:later")
    launch("--reward_funcs", *names, "--reward_weights", 5, -0.5, 2, "--report_to", "mine")
    assert metrics("rewards/later/mean") == [3, 3]  # `007` is still three characters
    assert metrics("reward") == reported[:2] == [5 * 0 - 0.5 * 1 + 2 * 3] * 2


def test_a_reward_that_raises_is_named_with_its_step_and_not_run_again():
    message = refusal("--reward_funcs", "rewards.py:fails", "--max_steps", 3)
    assert re.search(r"At step 2, the reward `fails` raised ZeroDivisionError.*\n.*rewards.py, line 17", message)
    assert Path("calls").read_text() == "xx"
    assert metrics("reward") == [1]


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("fails_later", "`fails_later` raised KeyError: 'gone'"),
        ("scalar", "`scalar` returned 1.0, not a list of 4"),
        ("too_few", "`too_few` returned 1 scores, not a list of 4"),
        ("words", "`words` returned '1', not a finite number"),
        ("endless", "`endless` returned inf, not a finite number"),
    ],
)
def test_a_reward_that_cannot_be_trained_on_is_named(name, message):
    text = refusal("--reward_funcs", f"rewards.py:{name}", "--test_split_size", 2)
    assert f"In the evaluation at step 0, the reward {message}" in text


def test_check_reads_no_weights_and_writes_nothing(capsys):
    save_tiny_model(Path("bare"))
    Path("bare/model.safetensors").unlink()
    launch("--check", "--model_name_or_path", "bare", "--system_prompt", "")
    printed = capsys.readouterr().out
    assert "Rows to train on: 8" in printed
    assert "[{'role': 'user', 'content': 'Agent 0?'}]" in printed
    assert not Path("run").exists()


def test_all_problems_are_reported_at_once():
    text = Path("recipe.yaml").read_text().replace("num_generations", "num_generation")
    Path("recipe.yaml").write_text(text.replace(":short", ":shrot") + "beta: high\nloss_type: DAPO\n")
    Path("data.csv").write_text("problem,answer\na,1\n")
    assert refusal("--check", "--max_step", 3).splitlines() == [
        "error: recipe.yaml, line 10: there is no key 'num_generation'. Did you mean `num_generations`?",
        "error: recipe.yaml, line 15: `beta` must be a number, not 'high'.",
        "error: recipe.yaml, line 16: `loss_type` must be one of grpo, bnpo, dr_grpo, dapo, cispo, sapo, luspo, vespo, "
        "not 'DAPO'. Did you mean `dapo`?",
        "error: the command line: there is no key 'max_step'. Did you mean `max_steps`?",
        "error: The reward `rewards.py:shrot`: rewards.py has no function `shrot`. Did you mean `short`?",
        "error: data.csv has no column `prompt`, which holds the prompts (`dataset_prompt_column` names another). "
        "Its columns are: 'problem', 'answer'.",
    ]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--reward_funcs accuracy_reward", "no column `solution`, which the reward `accuracy_reward` takes"),
        ("--reward_funcs think_format_reward", "needs chat prompts"),
        ("--reward_funcs acuracy_reward", "Did you mean `accuracy_reward`?"),
        ("--reward_funcs gone.py:f", "no such file as"),
        ("--reward_funcs rewards.py", "name the function too"),
        ("--reward_funcs gone.f", "importing gone raised ModuleNotFoundError"),
        ("--reward_funcs rewards.py:singular", "name its arguments `prompts` and `completions`"),
        ("--reward_funcs null", "No reward is given"),
        ("--reward_weights 1 2", "2 weights, for 1 rewards"),
        ("--reward_weights nan", "`reward_weights` must be a list"),
        ("--tools rewards.py:one", "has no docstring"),
        ("--tools multiply", "cannot write tool calls"),
        ("--num_generations 3", "must be divisible by `num_generations` (3)"),
        ("--num_generations 0", "`num_generations` must be at least 2"),
        ("--per_device_train_batch_size 2097152", "`per_device_train_batch_size` is 2097152, over the limit of 131072"),
        ("--per_device_eval_batch_size 2097152", "`per_device_eval_batch_size` is 2097152, over the limit of 131072"),
        ("--generation_batch_size 2097152", "`generation_batch_size` is 2097152, over the limit of 131072"),
        ("--per_device_train_batch_size 2048 --gradient_accumulation_steps 1024", "have 2097152 rows, over the limit"),
        ("--steps_per_generation 1 --gradient_accumulation_steps 1e9", "over the limit of 16384"),
        ("--dataset_encoding ansi-ish", "`dataset_encoding` must name a Python text codec"),
        ("--dataset_encoding hex", "`dataset_encoding` must name a Python text codec"),
        ("--warmup_ratio 10", "`warmup_ratio` is a share of all steps, from 0 to 1, not 10"),
        ("--max_steps 1.5", "`max_steps` must be a whole number"),
        ("--max_steps", "`max_steps` needs a value"),
        ("--system_prompt Be brief", "Put a value with spaces in quotes"),
        ("--generation_kwargs {a:1}", "`generation_kwargs` is not valid JSON"),
        ("--per_device_train_batch_size 32", "takes 16 prompts, but there are only 8"),
        ("--eval_strategy steps", "no split 'test' to evaluate on"),
        ("--test_split_size 2 --per_device_eval_batch_size 3", "groups of 2 do not divide"),
        ("--test_split_size 9", "hold out 9 rows of 8"),
        ("--dataset_train_split dev --dataset_name sums", "no split 'dev'. Set `dataset_train_split` to one of: train"),
        ("--dataset_name rewards.py", "this kind of file is not read"),
        ("--model_name_or_path ./gone", "no such folder"),
        ("--chat_template gone.jinja", "neither a Jinja template nor a file"),
        ("--chat_template {{x}", "line 2: the chat template refused the prompt"),
        ("--resume_from_checkpoint true", "no checkpoint in run"),
        ("--resume_from_checkpoint run", "run is not a checkpoint"),
        ("--output_dir data.csv/run", "`output_dir` cannot be made"),
        ("--vllm_max_model_length 513", "it has 512 positions"),
        ("--report_to tensorbored", "tensorbored is not supported"),
        ("--vllm_max_model_length 9", "8 of 8 prompts leave no room for a completion in a context of 9 tokens: line 2"),
    ],
)
def test_a_mistake_is_found_by_the_check(flags, message):
    assert message in refusal("--check", *flags.split())


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("seed: 1\nbeta: [1\n", "line 3: not valid YAML"),
        ("seed: 1\n\tbeta: 1\n", "line 2: not valid YAML"),
        ("seed:\xa01\nbeta: 0\n", "no-break spaces"),
        ("generation_kwargs:\n\xa0\xa0temperature: 0.5\n", "line 2: the key has no-break spaces"),
        ("seed:1", "must hold lines of `key: value`"),
        ("", "must hold lines of `key: value`"),
        ("seed: 1\nrun_name: a\x1b\n", "line 2: holds the control character 0x1b"),
        ("seed: !!python/object/apply:os.getcwd []", "line 1: not valid YAML"),
        ("env: 3", "`env` must be a mapping"),
        ("a: " + "[" * 5000, "past the limit"),
        ("a: &a [*a]", "past the limit"),
        ("a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(40)), "past the limit"),
        ("#" * (2 << 20), "larger than the limit"),
    ],
    ids=lambda text: text[:20],
)
def test_a_file_that_is_no_recipe_is_refused(text, message):
    Path("bad.yaml").write_text(text)
    assert re.search(f"bad.yaml.*{re.escape(message)}", refusal(config="bad.yaml"))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_values_are_read_by_their_fields_type(encoding):
    text = (
        "save_strategy: no\nrun_name: 007\nlearning_rate: 1e-5\nmax_steps: '10'\nsystem_prompt: Café\nuse_peft: TRUE\n"
        "reward_funcs: one\nscale_rewards: false\nmin_p:\nlr_scheduler_kwargs: {min_lr: 1e-6}\n"
    )
    config = configured(text.replace("\n", "\r\n").encode(encoding))
    args = config.args
    assert (args.save_strategy, args.run_name, args.learning_rate, args.max_steps) == ("no", "007", 1e-5, 10)
    assert (args.scale_rewards, args.min_p, args.lr_scheduler_kwargs) == ("none", None, {"min_lr": 1e-6})
    assert (config.recipe.system_prompt, config.recipe.reward_funcs, config.model.use_peft) == ("Café", ["one"], True)


def test_words_that_yaml_once_took_for_other_things_stay_words():
    schema = "{properties: {on: {enum: [yes, No, true, 007, 12:30, 5]}, b: {const: off}}, additionalProperties: no}"
    args = configured(f"constraint: {schema}\nchat_template_kwargs: {{think: no}}\nmax_steps: 1e3").args
    assert args.constraint["json"] == {
        "properties": {"on": {"enum": ["yes", "No", True, "007", "12:30", 5]}, "b": {"const": "off"}},
        "additionalProperties": False,
    }
    assert (args.chat_template_kwargs, args.max_steps) == ({"think": False}, 1000)


def test_flags_override_the_file_and_take_json():
    flags = ["--seed=7", "--chat-template-kwargs", '{"a": [1]}', "--no_shuffle_dataset", "--log_completions"]
    args = configured("top_k: 4", *flags, "--top_k", "-1").args
    assert (args.seed, args.chat_template_kwargs, args.top_k) == (7, {"a": [1]}, -1)
    assert (args.shuffle_dataset, args.log_completions) == (False, True)


def test_older_keys_are_translated_or_ignored_with_a_notice(caplog):
    older = {"torch_dtype": "bfloat16", "max_prompt_length": 100, "warmup_ratio": 0.1, "overwrite_output_dir": True}
    config = configured(yaml.dump(older | {"max_completion_length": 28}))
    assert (config.model.dtype, config.args.get_warmup_steps(50)) == ("bfloat16", 5)
    assert (config.args.vllm_max_model_length, config.args.overlong_prompts) == (128, "truncate")
    assert all(f"`{key}` is " in caplog.text for key in older)


def test_an_older_prompt_limit_yields_to_the_models_context(caplog):
    launch("--check", "--max_prompt_length", 512)
    assert "lowered to the model's 512 positions" in caplog.text


def test_every_key_of_trls_script_is_read_as_trl_reads_it(monkeypatch):
    monkeypatch.setenv("VOLLEY_TEST", "")
    parser = make_parser()
    chosen = {"use_cpu": True, "bf16": False, "output_dir": "run", "lora_target_modules": ["q_proj"], "beta": 0.04}
    keys = {action.dest: action.default for action in parser._actions[::-1] if action.dest != "help"} | chosen
    Path("trl.yaml").write_text(yaml.dump(json.loads(json.dumps(keys))))
    theirs = parser.parse_args_and_config(["--config", "trl.yaml"])
    ours = configured(Path("trl.yaml").read_bytes())
    for expected, got in zip(theirs, (ours.recipe, ours.args, ours.model, ours.mixture), strict=True):
        names = keys.keys() & vars(expected).keys()
        assert {name: getattr(got, name) for name in names} == {name: getattr(expected, name) for name in names}
    assert isinstance(ours.args, trl.GRPOConfig)


def test_a_trl_file_with_a_mixture_a_reward_model_and_env_runs(monkeypatch, model):  # noqa: F811
    monkeypatch.setenv("VOLLEY_TEST", "")
    for name in ("a", "b"):
        rows = [{"prompt": [{"role": "user", "content": f"{name}{n}"}]} for n in range(4)]
        Dataset.from_list(rows).to_parquet(f"{name}/train.parquet")
    recipe = yaml.safe_load(Path("recipe.yaml").read_text()) | {
        "env": {"VOLLEY_TEST": 3}, "datasets": [{"path": "a"}, {"path": "b"}], "test_split_size": 0.25,
        "eval_strategy": "steps", "reward_funcs": ["think_format_reward"], "reward_model_name_or_path": model,
    }  # fmt: skip
    Path("trl.yaml").write_text(yaml.dump(recipe))
    launch(config="trl.yaml")
    assert os.environ["VOLLEY_TEST"] == "3"
    assert len(metrics(f"rewards/{Path(model).name}/mean")) == 2
    assert len(metrics("eval_rewards/think_format_reward/mean")) == 3


def test_a_stream_trains_without_its_overlong_rows():
    rows = [{"question": "x" * 600 if n == 3 else f"Agent {n}?", "answer": n} for n in range(5)]
    Dataset.from_list(rows).to_parquet("stream/train.parquet")
    flags = ("--dataset_name", "stream", "--dataset_streaming", "--dataset_prompt_column", "question")
    assert "`max_steps` must be set" in refusal(*flags, "--overlong_prompts", "drop", "--max_steps", -1)
    assert "a prompt of 601 tokens leaves no room" in refusal(*flags, "--check")
    launch(*flags, "--overlong_prompts", "drop")
    assert len(metrics("reward")) == 2


def test_each_row_follows_the_schema_in_its_column():
    rows = [{"prompt": f"Say {n}", "schema": {"const": {"ab"[n]: None}}, "answer": {"ab"[n]: None}} for n in range(2)]
    Path("rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    flags = ("--dataset_name", "rows.jsonl", "--constraint_column", "schema", "--reward_funcs", "fields_reward")
    launch(*flags, "--max_completion_length", 32)
    assert metrics("reward") == [1, 1]
    Path("rows.jsonl").write_text("\n".join(map(json.dumps, [*rows, rows[0] | {"schema": {"type": "text"}}])))
    assert re.search(r"rows.jsonl, line 3: .*Bad `json` constraint", refusal(*flags, "--check"))


def test_files_are_found_beside_the_recipe_and_the_template_is_used(monkeypatch):
    Path("mine.jinja").write_text("{% for m in messages %}[{{ m.content }}]{% endfor %}")
    folder = Path.cwd()
    monkeypatch.chdir(folder.parent)
    run = prepare(read_yaml(folder / "recipe.yaml") | read_flags(["--chat_template", "mine.jinja"]), folder)
    assert run.processor.apply_chat_template(run.train[0]["prompt"], tokenize=False) == "[Agent 0?]"


def test_the_shipped_files_can_be_listed_and_found(capsys):
    listing.main([])
    assert re.search(r"Recipes: .*quickstart.*\nAccelerate configs: .*single_gpu", capsys.readouterr().out)
    listing.main(["cpu"])
    assert yaml.safe_load(Path(capsys.readouterr().out.strip()).read_text())["use_cpu"]
    with pytest.raises(
        SystemExit, match=r"'quickstart\.yaml' is no command, and is not shipped\. Did you mean `quickstart`"
    ):
        listing.main(["quickstart.yaml"])
    assert "Did you mean `quickstart`?" in refusal(config="quikstart")


def test_only_the_data_may_have_a_legacy_encoding():
    Path("data.csv").write_bytes("prompt,answer\nCafé,1\n« thé »,2\n".encode("mac_roman"))
    assert re.search(r"data.csv, line 2: not valid utf-8.*`dataset_encoding`", refusal("--check"))
    assert checked("--dataset_encoding", "mac_roman").train["prompt"] == ["Café", "« thé »"]
    Path("other.yaml").write_bytes("seed: 1\nsystem_prompt: Café\n".encode("cp1252"))
    assert refusal(config="other.yaml") == "error: other.yaml, line 2: not valid utf-8. Save the file as UTF-8."


@pytest.mark.parametrize("policy", ["error", "drop", "truncate"])
def test_a_huge_prompt_is_refused_before_it_is_tokenized(policy):
    Path("data.csv").write_text(f"prompt,answer\na,1\n{'word ' * 4_000_000}?,2\nb,3\n")
    message = refusal("--check", "--overlong_prompts", policy)
    assert "line 3: the prompt has 20000001 bytes of text, over the limit of 4194304" in message


def test_a_message_that_the_template_would_drop_is_refused():
    template = "{% for m in messages if m.role in ('user', 'critic') %}{{ m.content }}{% endfor %}"
    flags = ("--dataset_name", "rows.json", "--chat_template", template)

    def save(*roles):
        rows = [{"prompt": [{"role": role, "content": "Hi"}], "answer": 1} for role in roles]
        Path("rows.json").write_text(json.dumps(rows))

    save("User", "critic")
    assert [prompt[0]["role"] for prompt in checked(*flags).train["prompt"]] == ["user", "critic"]
    for role in ("human", "developer"):
        save("user", role)
        assert f"item 2: the chat template leaves out a message with the role {role!r}" in refusal(*flags, "--check")


def test_do_train_is_honoured_unless_a_file_lists_trls_defaults(capsys):
    launch("--max_steps", 1)
    text = Path("run/resolved_config.yaml").read_text()
    Path("copy.yaml").write_text(text.replace("do_train: true", "do_train: false"))
    launch("--output_dir", "again", config="copy.yaml")
    assert "Nothing is trained, because `do_train` is false" in capsys.readouterr().out
    assert not Path("again").exists()
    released = (Path(__file__).parents[1] / "released/resolved_config.yaml").read_bytes()
    assert b"do_train: false" in released
    assert configured(released).why_no_training is None
    assert configured(released, "--do_train", "false").why_no_training == "`do_train` is false"


def files_in(folder):
    return {path.name: path.read_bytes() for path in Path(folder).iterdir()}


@pytest.mark.parametrize("base", [(), ("--model_name_or_path", "run")], ids=["another model", "that model"])
def test_a_model_that_another_script_saved_in_the_folder_is_kept_whole(base):
    save_tiny_model(Path("run"), seed=1)
    for name in ("README.md", "merges.txt", "special_tokens_map.json"):
        Path("run", name).write_text("{}")
    theirs = files_in("run")
    Path("run/notes.txt").write_text("mine")
    launch(*base, "--max_steps", 1, "--log_completions")
    assert files_in("run/previous-1") == theirs
    assert Path("run/model.safetensors").read_bytes() != theirs["model.safetensors"]
    launch("--max_steps", 1, "--log_completions")
    assert all(any(Path(folder, "completions").iterdir()) for folder in ("run", "run/previous-2"))
    assert Path("run/notes.txt").read_text() == "mine"


def test_resuming_keeps_a_model_that_no_checkpoint_holds():
    flags = ("--save_strategy", "steps", "--resume_from_checkpoint", "auto", "--max_steps")
    launch(*flags, 1)
    launch(*flags, 1)
    assert not Path("run/previous-1").exists()
    shutil.copy(Path(save_tiny_model(Path("theirs"), seed=1), "model.safetensors"), "run")
    launch(*flags, 1)
    assert files_in("run/previous-1")["model.safetensors"] == files_in("theirs")["model.safetensors"]


def test_a_mistral_folder_with_tekken_json_trains_on_its_control_tokens():
    flags = ("--model_name_or_path", save_tekken_model(Path("mistral")), "--system_prompt", "")
    run = checked(*flags)
    ids = run.processor.apply_chat_template(run.train[0]["prompt"], tokenize=True)["input_ids"]
    assert (ids[:2], ids[-1]) == ([1, 3], 4)  # <s>[INST], and [/INST]
    launch(*flags)
    assert len(metrics("reward")) == 2
    assert evaluate(*flags, "--model", "run", "--baseline", "mistral", "--samples", 2)[0]["prompts"] == 8


def test_the_files_of_a_mixture_are_found_beside_the_recipe(monkeypatch):
    folder = Path.cwd()
    monkeypatch.chdir(folder.parent)
    entries = json.dumps([{"path": "csv", "data_files": "data.csv"}, {"path": "data.csv"}])
    run = prepare(read_yaml(folder / "recipe.yaml") | read_flags(["--datasets", entries]), folder)
    assert run.train["answer"] == [f"00{n}" for n in range(8)] * 2
