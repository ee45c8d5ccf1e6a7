"""Saving, stopping and resuming through the launcher."""

import itertools
import json
import os
import pickle
import re
import resource
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import yaml
from datasets import Dataset

from recipes import __main__ as commands
from recipes.run.trainer import RecipeTrainer
from tests.helpers.recipes import checked, launch, metrics, model, project, refusal  # noqa: F401
from trainers import DistillationConfig
from trainers.checkpoints.files import find_damage, list_checkpoints
from trainers.checkpoints.hub_token import hide_hub_token

# An epoch has four steps.
SAVING = ("--max_steps", 7, "--save_strategy", "steps", "--save_steps", 1)
RESUME = "--resume_from_checkpoint"


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    return tmp_path_factory.mktemp("finished") / "run"


@pytest.fixture
def unbroken(finished):
    """Puts a finished run in `run`, and returns its rewards."""
    if not finished.exists():
        launch(*SAVING)
        shutil.move("run", finished)
    shutil.copytree(finished, "run")
    return metrics("reward")


def stop_at(step, *flags):
    """Trains until SIGTERM arrives in the given step."""
    log = RecipeTrainer.log

    def log_and_signal(trainer, *args):
        log(trainer, *args)
        if trainer.state.global_step == step - 1:
            os.kill(os.getpid(), signal.SIGTERM)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(RecipeTrainer, "log", log_and_signal)
        with pytest.raises(SystemExit, match="143"):
            launch(*flags)


def names(folder="run"):
    return [path.name.removeprefix("checkpoint-") for path in list_checkpoints(Path(folder))]


def weights(folder):
    return Path(folder, "model.safetensors").read_bytes()


@pytest.mark.parametrize("step", [4, 5, 7], ids=["after an epoch", "in the second epoch", "after the last step"])
def test_a_resumed_run_ends_as_the_unbroken_one_did(unbroken, step):
    launch(*SAVING, "--output_dir", "resumed", RESUME, f"run/checkpoint-{step}")
    assert metrics("reward", "resumed") == unbroken
    assert weights("resumed") == weights("run")


@pytest.mark.parametrize(
    ("options", "step"),
    [
        ("--max_staleness 1", 5),
        ("--num_iterations 2", 10),
        ("--beta 0.1 --sync_ref_model --ref_model_sync_steps 2", 5),
        ("--dataset_name data.parquet --dataset_streaming", 5),
        ("--dataset_name data.parquet --dataset_streaming", 8),
        ("--dataset_name data.parquet --dataset_streaming --gradient_accumulation_steps 2", 5),
        ("--dataset_name data.parquet --dataset_streaming --max_staleness 1", 5),
    ],
)
def test_a_run_with_more_state_than_its_weights_resumes_in_a_later_epoch(options, step, monkeypatch):
    monkeypatch.setattr("datasets.config.SLEEP_TIME_ON_THREADS_SHUTDOWN", 0)  # 5 s for each stream that is left open
    Dataset.from_dict({"prompt": [f"Agent {n}?" for n in range(8)], "answer": range(8)}).to_parquet("data.parquet")
    flags = (*SAVING, *options.split(), "--max_steps", step + 2, "--save_steps", step)
    launch(*flags)
    launch(*flags, "--output_dir", "resumed", RESUME, f"run/checkpoint-{step}")
    assert (metrics("reward", "resumed"), weights("resumed")) == (metrics("reward"), weights("run"))


@pytest.mark.cpu
def test_a_kill_at_any_point_of_a_save_leaves_only_whole_checkpoints(unbroken, finished, monkeypatch, caplog):
    save, seen = RecipeTrainer._save_checkpoint, []

    def save_and_die(trainer, *args, point):
        calls = itertools.count()

        def on_file_operation(event, _):
            if event in ("open", "os.mkdir", "os.rename", "os.remove", "os.rmdir") and next(calls) == point:
                os.kill(os.getpid(), signal.SIGKILL)

        try:
            sys.addaudithook(on_file_operation)
            save(trainer, *args)
        finally:
            os._exit(0)

    def save_many_times(trainer, *args):
        if trainer.state.global_step != 6:
            return save(trainer, *args)
        shutil.copytree("run", "before")
        for point in itertools.count(0, 3):
            if not (child := os.fork()):
                save_and_die(trainer, *args, point=point)
            if not os.waitpid(child, 0)[1]:
                return None
            seen.append(names())
            for checkpoint in list_checkpoints(Path("run")):
                assert sorted(os.listdir(checkpoint)) == sorted(os.listdir(finished / checkpoint.name))
                assert find_damage(checkpoint, True) is None
            shutil.move("run", f"killed-{len(seen)}")
            shutil.copytree("before", "run")

    shutil.rmtree("run")
    with monkeypatch.context() as patch:
        patch.setattr(RecipeTrainer, "_save_checkpoint", save_many_times)
        launch(*SAVING, "--save_total_limit", 1, RESUME, finished / "checkpoint-4")
    assert len(seen) > 12
    assert (seen[0], seen[-1], names()) == (["5"], ["6"], ["7"])
    assert all(seen)
    half_removed = min(Path().glob("killed-*/.saving/checkpoint-5"))
    for folder in (half_removed.parents[1], f"killed-{len(seen)}"):
        launch(*SAVING, "--output_dir", folder, RESUME, "--check")
    assert "is skipped" not in caplog.text
    last_before_rename = f"killed-{seen.count(['5'])}"
    launch(*SAVING, "--output_dir", last_before_rename, RESUME)
    assert ".saving/checkpoint-6 is skipped: the run ended while saving it." in caplog.text
    assert (metrics("reward", last_before_rename), weights(last_before_rename)) == (unbroken, weights(finished))


def test_damaged_checkpoints_are_named_skipped_and_kept(unbroken, caplog, capsys):
    damage = {7: "trainer_state.json", 6: "model.safetensors", 5: "optimizer.pt", 4: "sampler_state_0.json"}
    damage[2] = "training_args.bin"  # FSDP saves its weights and optimizer in this form
    for step, name in damage.items():
        os.truncate(file := Path(f"run/checkpoint-{step}/{name}"), file.stat().st_size - 9)
    Path("run/checkpoint-3/optimizer.pt").unlink()
    Path("run/checkpoint-8").mkdir()
    assert "checkpoint-3 cannot be resumed: it has no optimizer.pt" in refusal(RESUME, "run/checkpoint-3", "--check")
    launch(*SAVING, RESUME, "--check")
    assert "would resume from run/checkpoint-1" in capsys.readouterr().out
    for step, name in damage.items():
        assert f"checkpoint-{step} is skipped: its {name} is cut off" in caplog.text
    assert "checkpoint-8 is skipped: it has no trainer_state.json" in caplog.text
    launch(*SAVING, RESUME)
    assert (metrics("reward"), names("run/previous-1")) == (unbroken, list("2345678"))


@pytest.mark.parametrize("name", ["sampler_state_0.json", "rng_state.pth"])
def test_a_checkpoint_lacks_no_file_that_it_was_saved_with(unbroken, name):
    Path("run/checkpoint-7", name).unlink()
    assert f"cannot be resumed: it has no {name}" in refusal(RESUME, "run/checkpoint-7", "--check")


def test_a_resumed_run_saves_as_often_as_it_is_now_told_and_its_recipe_repeats_it(unbroken):
    launch(*SAVING, "--max_steps", 11, "--save_steps", 3, "--logging_steps", 2, RESUME)
    logged = [json.loads(line) for line in Path("run/metrics.jsonl").read_text().splitlines()]
    assert (names()[7:], [one["step"] for one in logged if "reward" in one][7:]) == (["9", "11"], [8, 10, 11])
    launch("--output_dir", "again", "--max_steps", 1, config="run/resolved_config.yaml")
    assert metrics("reward", "again") == unbroken[:1]


def test_a_reward_that_raises_costs_no_finished_step(unbroken, finished, caplog):
    Path("faulty.py").write_text(
        "def short(completion_ids, trainer_state):\n"
        "    return [ids[0] / 260 / (trainer_state.global_step != 6) for ids in completion_ids]\n"
    )
    flags = (*SAVING, "--save_steps", 500, "--output_dir", "broken")
    assert re.search("At step 7.*ZeroDivisionError", refusal(*flags, "--reward_funcs", "faulty.py:short"), re.DOTALL)
    assert names("broken") == ["6"]
    assert "saved in broken/checkpoint-6" in caplog.text
    launch(*flags, RESUME)
    assert (metrics("reward", "broken"), weights("broken")) == (unbroken, weights(finished))


def test_a_resume_that_would_repeat_prompts_is_refused_and_moves_nothing(unbroken):
    flags, before = (*SAVING, RESUME, "run/checkpoint-2"), sorted(Path("run").rglob("*"))
    assert "prompts in a batch was 2, and now it is 4" in refusal(*flags, "--per_device_train_batch_size", 8)
    Path("data.csv").write_text(Path("data.csv").read_text().replace("Agent 3?,003\n", ""))
    assert "had 8 rows, and now it has 7" in refusal(*flags)
    assert sorted(Path("run").rglob("*")) == before


def test_a_failed_write_is_named_and_costs_no_checkpoint(unbroken):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (len(weights("run")) * 3 // 2, limits[1]))  # too little for Adam's state
    try:
        message = refusal(*SAVING, "--max_steps", 8, "--save_total_limit", 1, RESUME)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert "checkpoint-8 could not be saved in run. Is the disk full? run/checkpoint-7 is whole." in message
    assert (names(), Path("run/.saving").exists()) == (list("1234567"), False)


def test_a_folder_that_is_used_again_never_mixes_its_runs(unbroken, finished):
    other = (*SAVING, "--learning_rate", 0.5)
    assert "`learning_rate` was 0.001 and is now 0.5" in refusal(*other, RESUME)
    Path("run/notes.txt").write_text("mine")
    assert "At step 2" in refusal(*other, "--reward_funcs", "rewards.py:fails")
    assert (names(), metrics("reward"), Path("run/model.safetensors").exists()) == (["1"], [1], False)
    assert (names("run/previous-1"), metrics("reward", "run/previous-1")) == (list("1234567"), unbroken)
    assert (weights("run/previous-1"), Path("run/notes.txt").read_text()) == (weights(finished), "mine")
    launch(*other, "--max_steps", 2, RESUME)
    assert (names(), metrics("learning_rate")[0]) == (["1", "2"], 0.5)


@pytest.mark.parametrize("base", ["run", "run/checkpoint-2"])
def test_a_run_keeps_the_model_that_it_starts_from_in_its_own_folder(unbroken, finished, base):
    flags = (*SAVING, "--max_steps", 3, "--beta", 0.1, "--model_name_or_path")
    launch(*flags, original := base.replace("run", str(finished)), "--output_dir", "elsewhere")
    stop_at(2, *flags, base)
    launch(*flags, base, RESUME, "auto")
    assert (metrics("kl"), weights("run")) == (metrics("kl", "elsewhere"), weights("elsewhere"))
    recorded = yaml.safe_load(Path("run/resolved_config.yaml").read_text())["model_name_or_path"]
    assert (recorded, weights(recorded)) == (base.replace("run", "run/previous-1"), weights(original))


def test_an_adapter_names_where_its_base_has_gone_and_keeps_its_settings(unbroken):
    flags = (*SAVING, "--max_steps", 1, "--model_name_or_path", "run/checkpoint-1")
    lora = ("--use_peft", "--lora_target_modules", "all-linear")
    launch(*flags, *lora)
    base = json.loads(Path("run/adapter_config.json").read_text())["base_model_name_or_path"]
    assert base == "run/previous-1/checkpoint-1"
    assert "`lora_alpha` was 32 and is now 128" in refusal(*flags, *lora, "--lora_alpha", 128, RESUME)
    assert "`use_peft` was True and is now False" in refusal(*flags, RESUME)
    assert "it is an adapter" in refusal(*flags, "--output_dir", "next")


def test_auto_does_not_take_up_the_run_of_another_model(unbroken, finished, capsys):
    flags = (*SAVING, "--model_name_or_path", finished, "--check", RESUME)
    assert "is from a run of another model" in refusal(*flags, "auto")
    launch(*flags, "true")
    assert "would resume from run/checkpoint-7" in capsys.readouterr().out


def test_resuming_names_only_the_settings_that_have_changed(unbroken, caplog):
    flags = ("--check", RESUME)
    launch(*flags, config="run/resolved_config.yaml")
    assert "have changed" not in caplog.text
    launch(*flags, "--include_num_input_tokens_seen", "all")
    assert "`include_num_input_tokens_seen` was 'no' and is now 'all'" in caplog.text


def test_a_model_that_is_newer_than_the_last_checkpoint_is_kept():
    stop_at(2, "--max_steps", 3)
    launch("--max_steps", 3, RESUME)
    first, rewards = weights("run"), metrics("reward")
    launch("--max_steps", 4, RESUME)
    assert (weights("run/previous-1"), metrics("reward", "run/previous-1"), names()) == (first, rewards, ["2"])


def test_a_finished_run_that_is_trained_on_has_no_model_until_it_finishes_again(unbroken, finished):
    launch(*SAVING, RESUME, "auto")
    assert (weights("run"), Path("run/previous-1").exists()) == (weights(finished), False)
    stop_at(9, *SAVING, "--max_steps", 10, RESUME)
    assert "If its run has not finished" in refusal("--model_name_or_path", "run", "--output_dir", "next")
    assert (weights("run/previous-1"), names()[-1], metrics("reward")[:7]) == (weights(finished), "8", unbroken)
    assert Path("run/previous-1/prompt_split.json").exists()


def test_a_resumed_run_has_the_reference_that_it_began_with(unbroken, finished):
    flags = (*SAVING, "--max_steps", 3, "--beta", 0.1, "--model_name_or_path", "run", "--output_dir")
    launch(*flags, "unbroken")
    stop_at(2, *flags, "resumed")
    launch("--learning_rate", 0.1)  # another model in `run`
    launch(*flags, "resumed", RESUME)
    assert metrics("kl", "resumed") == metrics("kl", "unbroken")


def test_the_hubs_token_is_in_no_file_of_a_run():
    launch(*SAVING, "--max_steps", 1, "--hub_token", "hf_mine", "--model_init_kwargs", '{"token": "hf_mine"}')
    assert [file for file in Path("run").rglob("*") if file.is_file() and b"hf_mine" in file.read_bytes()] == []
    assert torch.load("run/training_args.bin", weights_only=False).hub_token is None


def test_no_tracker_or_pickle_gets_a_token_among_a_loaders_options_and_the_next_trainer_still_does():
    options = {"model_init_kwargs": {"token": "hf_mine", "revision": "one"}, "engine_kwargs": {"hf_token": "hf_mine"}}
    args = DistillationConfig("run", bf16=False, teacher_model_init_kwargs={"token": "hf_mine"}, **options)
    hide_hub_token(args)
    assert args.to_dict()["model_init_kwargs"] == {"revision": "one"}
    assert "hf_mine" not in f"{args.to_json_string()}{args.to_sanitized_dict()}{pickle.dumps(args)}"
    assert args.model_init_kwargs["token"] == args.teacher_model_init_kwargs["token"] == "hf_mine"


@pytest.mark.parametrize(("metric", "mode"), [(None, "max"), ("eval_reward", "max"), ("loss", None)])
def test_a_scheduler_that_follows_the_evaluation_wants_more_reward(metric, mode):
    flags = "--lr_scheduler_type", "reduce_lr_on_plateau", "--eval_strategy", "steps", "--test_split_size", 2
    args = checked(*flags, *("--metric_for_best_model", metric) * bool(metric)).config.args
    assert args.metric_for_best_model == (metric or "reward")
    assert (args.lr_scheduler_kwargs or {}).get("mode") == mode
    commands.main(["eval", "--config", "recipe.yaml", *map(str, flags), "--check"])


@pytest.mark.parametrize("lora", [(), ("--use_peft", "--lora_target_modules", "all-linear")], ids=["full", "lora"])
@pytest.mark.parametrize("beta", [0, 0.1])
def test_a_second_stage_resumes_while_the_first_is_trained_on(lora, beta):
    launch(*SAVING, *lora, "--max_steps", 1)
    flags = (*SAVING, *lora, "--max_steps", 3, "--beta", beta, "--model_name_or_path", "run", "--output_dir")
    launch(*flags, "unbroken")
    stop_at(2, *flags, "resumed")
    stop_at(3, *SAVING, *lora, RESUME)
    launch(*flags, "resumed", RESUME)
    for key in ("kl", "grad_norm"):
        assert metrics(key, "resumed") == metrics(key, "unbroken")


def test_a_resumed_run_keeps_its_chat_template(model):  # noqa: F811
    shutil.copytree(model, "base")
    flags = (*SAVING, "--max_steps", 1, "--model_name_or_path", "base", "--system_prompt", "")
    launch(*flags)
    template = Path("base/chat_template.jinja").read_text()
    Path("base/chat_template.jinja").write_text("Another. " + template)
    assert checked(*flags, RESUME).processor.chat_template == template


def test_a_second_run_cannot_enter_a_folder_in_use():
    Path("run").mkdir()
    hold = "import fcntl; fcntl.lockf(file := open('run/.lock', 'w'), fcntl.LOCK_EX); print(flush=True); input()"
    with subprocess.Popen([sys.executable, "-c", hold], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        holder.stdout.readline()
        assert "Another run is training in run" in refusal()
        holder.communicate(b"\n")


def test_sigterm_saves_at_the_end_of_the_step_and_the_same_command_goes_on(unbroken, finished, capsys):
    shutil.rmtree("run")
    Path("preempted.py").write_text(
        "import os, signal\n"
        "def short(completion_ids, trainer_state):\n"
        "    if trainer_state.global_step == 2:\n"
        "        os.kill(os.getpid(), signal.SIGTERM)\n"
        "    return [ids[0] / 260 for ids in completion_ids]\n"
    )
    flags, handler = ("--max_steps", 7, "--reward_funcs", "preempted.py:short", RESUME, "auto"), signal.getsignal(15)
    with pytest.raises(SystemExit) as stop:
        launch(*flags)
    assert (stop.value.code, names(), signal.getsignal(15)) == (143, ["3"], handler)
    assert "saved run/checkpoint-3" in capsys.readouterr().out
    assert not Path("run/model.safetensors").exists()
    launch(*flags)
    assert (metrics("reward"), weights("run")) == (unbroken, weights(finished))


def test_the_best_checkpoint_outlives_the_limit(capsys):
    Path("falling.py").write_text("def down(prompts, trainer_state): return [-trainer_state.global_step] * 4")
    best = "--eval_strategy steps --eval_steps 1 --load_best_model_at_end"
    flags = "--max_steps 3 --save_total_limit 2 --test_split_size 2 --reward_funcs falling.py:down"
    launch(*SAVING, *best.split(), *flags.split())
    assert names() == ["1", "3"]
    assert "0.000 [0.000, 0.000] before, -1.000 [-1.000, -1.000] after step 1, the best" in capsys.readouterr().out
    for step in "13":
        state = json.loads(Path(f"run/checkpoint-{step}/trainer_state.json").read_text())
        assert state["best_model_checkpoint"] == "run/checkpoint-1"


@pytest.mark.parametrize("flags", ["--do_train false", "--max_steps 0", "--max_steps -1 --num_train_epochs 0"])
def test_a_run_that_is_told_not_to_train_does_not(flags, capsys):
    launch(*flags.split())
    assert "Nothing is trained" in capsys.readouterr().out
    assert not Path("run").exists()
