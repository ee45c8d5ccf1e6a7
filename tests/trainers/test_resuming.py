"""In a script, a resumed run is the unbroken run or is refused, and an error loses no finished step."""

import json
import os
import shutil
from pathlib import Path

import pytest
import torch
import trl
from datasets import Dataset, IterableDataset
from peft import LoraConfig
from PIL import Image
from transformers import TrainerCallback
from trl.chat_template_utils import qwen3_chat_template

from tests.helpers.models import tiny_model, tiny_tokenizer
from tests.helpers.runs import (
    KINDS,
    NOT_DUE,
    SAVING,
    SMALL,
    UNEVEN,
    Crash,
    RaisesIn,
    Run,
    assert_goes_on_as,
    noisy,
    table,
    task,
)
from tests.helpers.training import RATIO, arguments, logged, low_ids
from trainers import GRPOTrainer
from trainers.checkpoints import files as checkpoints
from trainers.checkpoints.batch import batch_writer, can_save_batch, load_batch
from trainers.checkpoints.files import last_whole
from trainers.compat.state import start_at

EVALUATING = {"eval_strategy": "steps", "eval_steps": 2}
REFERENCE = {"beta": 0.1, "sync_ref_model": True, "ref_model_sync_steps": 2}
BOTH = {"dynamic_sampling": 2, "max_staleness": 2} | UNEVEN
CASES = {
    "plain": {},
    "reference": REFERENCE,
    "inside a batch": {"steps_per_generation": 2, "num_iterations": 2, "top_k": 20, "max_steps": 8} | RATIO,
    "short last step": {"gradient_accumulation_steps": 2, "steps_per_generation": 1},
    "dynamic sampling and staleness": BOTH,
    "staleness inside a batch": BOTH | {"num_iterations": 2, "max_staleness": 4},
    "evaluation after each epoch": {"eval_strategy": "epoch"},
}


def data_of(form, count=7):
    """Three batches an epoch."""
    return table(count).to_iterable_dataset() if form == "stream" else table(count)


def saved_steps(folder):
    return [checkpoints.step_of(checkpoint) for checkpoint in checkpoints.list_checkpoints(Path(folder))]


@pytest.mark.parametrize("form", ["table", "stream"])
@pytest.mark.parametrize("case", [*CASES, "rloo", "distillation"])
def test_a_run_resumed_after_any_step_is_the_unbroken_run(tmp_path, case, form):
    kind = case if case in KINDS else "grpo"
    settings = CASES.get(case, {}) | (REFERENCE | {"num_iterations": 2} if case == "rloo" else {})
    whole = Run(tmp_path / "whole", data_of(form), kind, **SAVING | settings).train()
    for step in (1, 3, 4, whole.trainer.state.max_steps):
        resumed = Run(tmp_path, data_of(form), kind, **settings).train(tmp_path / f"whole/checkpoint-{step}")
        assert_goes_on_as(resumed, whole, step)
        if step < whole.trainer.state.max_steps:
            assert logged(resumed.trainer, "eval_reward") == logged(whole.trainer, "eval_reward")


def test_a_run_that_started_its_data_again_resumes_at_its_true_place(tmp_path):
    Run(tmp_path / "first", table(12), max_steps=2, **SAVING).train()
    again = Run(tmp_path / "again", table(12), ignore_data_skip=True, **SAVING).train(tmp_path / "first/checkpoint-2")
    assert_goes_on_as(Run(tmp_path, table(12)).train(tmp_path / "again/checkpoint-3"), again, 3)


def test_a_saved_batch_keeps_its_images(tmp_path):
    trainer = Run(tmp_path, table(4), num_iterations=2).trainer
    images = [Image.effect_noise((5, 3), 50).convert(mode) for mode in ("RGB", "P", "1")]
    start_at(trainer, 1, [{"images": [images, []], "advantages": torch.ones(2)}])
    assert can_save_batch(trainer)
    batch_writer(trainer)(tmp_path)
    assert load_batch(trainer, tmp_path)[0]["images"] == [images, []]


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("saved")
    return folder, {form: Run(folder / form, data_of(form, 12), **SAVING).train() for form in ("table", "stream")}


def without_row_3(data):
    return data.select([row for row in range(len(data)) if row != 3])


@pytest.mark.parametrize(
    ("data", "settings", "reason"),
    [
        (without_row_3(table(12)), {}, "had 12 rows, and now it has 11"),
        (table(13), {}, "had 12 rows, and now it has 13"),
        (without_row_3(table(13)), {}, "have moved, from row 3 on"),
        (table(12).shuffle(seed=1), {}, "have moved"),
        (table(24).select(range(12, 24)), {}, "12 of the 12 rows .* have other prompts"),
        (table(12), {"per_device_train_batch_size": 6}, "prompts in a batch was 2, and now it is 3"),
        (table(12), {"num_generations": 4}, "prompts in a batch was 2, and now it is 1"),
        (table(12), {"num_iterations": 2}, "steps that a batch lasts was 1.0, and now it is 2.0"),
        (table(12), {"seed": 1}, "`seed` was 42, and now it is 1"),
        (table(12), {"shuffle_dataset": False}, "`shuffle_dataset` was True"),
        (data_of("stream", 12), {}, "was a table, and now it is a stream"),
    ],
)
def test_a_change_that_would_repeat_or_skip_prompts_is_refused_before_a_weight_is_loaded(
    tmp_path, saved, data, settings, reason
):
    run = Run(tmp_path, data, **settings)
    with pytest.raises(ValueError, match=f"{reason}.*`ignore_data_skip=True`"):
        run.train(saved[0] / "table/checkpoint-3")
    torch.testing.assert_close(run.trainer.model.state_dict(), tiny_model(**SMALL).state_dict())
    run.trainer.args.ignore_data_skip, run.trainer.args.max_steps = True, 4
    assert run.train(saved[0] / "table/checkpoint-3").tasks


def test_a_stream_that_has_lost_a_row_is_refused(tmp_path, saved):
    with pytest.raises(ValueError, match="batch 1 of the stream has other rows"):
        Run(tmp_path, without_row_3(table(12)).to_iterable_dataset()).train(saved[0] / "stream/checkpoint-3")


@pytest.mark.parametrize(("streamed", "reason"), [(False, "have moved"), (True, "starts with another row")])
def test_tasks_that_share_a_prompt_are_told_apart_by_their_other_columns(tmp_path, streamed, reason):
    def tasks(first):
        data = Dataset.from_list([task(1) | {"level": level} for level in range(first, first + 8)])
        return data.to_iterable_dataset() if streamed else data

    Run(tmp_path, tasks(0), max_steps=1, **SAVING).train()
    with pytest.raises(ValueError, match=reason):
        Run(tmp_path, tasks(1)).train(True)


@pytest.mark.parametrize("form", ["table", "stream"])
def test_a_change_that_leaves_each_step_its_prompts_is_followed(tmp_path, saved, form):
    data = table(12)
    if form == "table":
        data = data.add_column("answer", range(12)).map(
            lambda row: {"prompt": row["prompt"].replace("Task 5", "Job 5")}
        )
    settings = {"per_device_train_batch_size": 4, "gradient_accumulation_steps": 2, "num_generations": 4}
    run = Run(tmp_path, data.to_iterable_dataset() if form == "stream" else data, **settings)
    assert run.train(saved[0] / form / "checkpoint-3").tasks == saved[1][form].tasks[6:]


def test_a_checkpoint_without_a_record_of_its_data_is_refused_if_its_epochs_differ(tmp_path, saved):
    checkpoint = Path(shutil.copytree(saved[0] / "table/checkpoint-3", tmp_path / "checkpoint-3"))
    (checkpoint / "data_order.pt").unlink()
    with pytest.raises(ValueError, match=r"has lost its data_order\.pt"):
        Run(tmp_path, table(12)).train(checkpoint)
    (checkpoint / "contents.json").unlink()
    with pytest.raises(ValueError, match="another number of steps"):
        Run(tmp_path, table(12), per_device_train_batch_size=6).train(checkpoint)
    assert_goes_on_as(Run(tmp_path, table(12)).train(checkpoint), saved[1]["table"], 3)


def test_a_half_written_checkpoint_is_skipped_or_refused(tmp_path, saved, caplog):
    folder = Path(shutil.copytree(saved[0] / "table", tmp_path / "run"))
    (folder / "checkpoint-6/trainer_state.json").unlink()
    os.truncate(folder / "checkpoint-5/optimizer.pt", 100)
    (folder / "checkpoint-4/callback.bin").write_text("in a format of its own")
    with pytest.raises(ValueError, match=r"checkpoint-5 cannot be resumed: its optimizer\.pt is cut off"):
        Run(folder, table(12)).train(folder / "checkpoint-5")
    assert_goes_on_as(Run(folder, table(12)).train(True), saved[1]["table"], 4)
    assert "checkpoint-6 is skipped: it has no trainer_state.json" in caplog.text


def test_a_new_run_keeps_its_own_checkpoints_over_those_of_later_steps(tmp_path, saved):
    folder = shutil.copytree(saved[0] / "table", tmp_path / "run")
    Run(folder, table(12), max_steps=2, save_total_limit=2, **SAVING).train()
    assert saved_steps(folder) == [1, 2]


@pytest.mark.parametrize("error", [Crash, SystemExit])
def test_a_second_run_in_a_folder_resumes_from_its_own_last_step(tmp_path, saved, error):
    def reward(prompts, trainer_state, **columns):
        if trainer_state.global_step == 2:
            raise error("reward")
        return noisy(prompts, **columns)

    folder = shutil.copytree(saved[0] / "table", tmp_path / "run")
    with pytest.raises(error):
        Run(folder, table(12), reward=reward, **SAVING | {"save_steps": 100}).train()
    assert max(saved_steps(folder)) > 2
    assert last_whole(folder, needs_optimizer=True).name == "checkpoint-2"


def test_a_subclass_of_trls_trainer_can_add_files_to_a_checkpoint(tmp_path):
    class Noting(trl.GRPOTrainer):
        def _save_checkpoint(self, model, trial):
            super()._save_checkpoint(model, trial)
            Path(self.args.output_dir, f"checkpoint-{self.state.global_step}", "notes.json").write_text("[]")

    class Fast(GRPOTrainer, Noting): ...

    args = arguments(tmp_path, decoder="transformers", max_steps=1, **SAVING)
    Fast(tiny_model(**SMALL), low_ids, args, table(4), None, tiny_tokenizer()).train()
    assert {"notes.json", "data_order.pt"} < set(json.loads((tmp_path / "checkpoint-1/contents.json").read_text()))


def test_a_save_that_fails_for_another_reason_than_the_disk_says_so(tmp_path):
    def time_out():
        raise torch.distributed.DistBackendError("Timed out waiting 1800000ms for recv operation to complete")

    trainer = Run(tmp_path, table(4), **SAVING).trainer
    trainer.accelerator.wait_for_everyone = time_out
    with pytest.raises(torch.distributed.DistBackendError, match="Timed out") as failure:
        trainer.train()
    assert failure.value.__notes__ == [f"checkpoint-1 could not be saved in {tmp_path}."]


def raising_at(step, in_training=True):
    """A reward that raises, after it has drawn its random numbers."""

    def reward(prompts, trainer_state, **columns):
        rewards = noisy(prompts, **columns)
        if trainer_state.global_step == step and (len(prompts[0].split()) == 2) == in_training:
            raise Crash("reward")
        return rewards

    return reward


HELD_OUT = Dataset.from_list([{"prompt": f"Task {number} again"} for number in (1, 2)])


@pytest.mark.parametrize("form", ["table", "stream"])
@pytest.mark.parametrize("case", ["plain", "dynamic sampling and staleness", "staleness inside a batch"])
def test_a_reward_that_raises_at_step_7_leaves_step_6_from_which_the_run_goes_on_unbroken(tmp_path, case, form):
    settings = CASES[case] | NOT_DUE | {"max_steps": 9}
    whole = Run(tmp_path / "whole", data_of(form), **settings).train()
    broken = Run(tmp_path, data_of(form), reward=raising_at(6), **settings)
    with pytest.raises(Crash, match="reward"):
        broken.train()
    assert saved_steps(tmp_path) == [6]
    resumed = Run(tmp_path, data_of(form), **settings).train(True)
    assert_goes_on_as(resumed, whole, 6)
    for name in ("reward", "num_tokens", "staleness/drawn_tokens"):
        assert logged(resumed.trainer, name) == logged(whole.trainer, name)


EVERYTHING = REFERENCE | EVALUATING | NOT_DUE | BOTH | {"num_iterations": 2, "gradient_accumulation_steps": 2}
EVERYTHING |= {"use_adaptive_entropy": True, "entropy_coef": 0.01, "entropy_target": 10, "eval_steps": 4}


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    return Run(tmp_path_factory.mktemp("whole"), table(9), options={"eval_dataset": HELD_OUT}, **EVERYTHING).train()


@pytest.mark.parametrize(
    ("where", "step", "saved_step"),
    [
        ("on_step_begin", 3, 3), ("on_substep_end", 3, 3), ("on_pre_optimizer_step", 4, 4), ("on_optimizer_step", 3, 4),
        ("on_step_end", 4, 4), ("on_log", 4, 4), ("on_evaluate", 4, 4), ("on_epoch_end", 4, 4),
        ("evaluation", 4, 4), ("evaluation", 6, 6),
    ],
)  # fmt: skip
def test_an_error_anywhere_in_a_step_loses_no_finished_one(tmp_path, unbroken, where, step, saved_step):
    options = {"eval_dataset": HELD_OUT}
    if where == "evaluation":
        broken = Run(tmp_path, table(9), reward=raising_at(step, False), options=options, **EVERYTHING)
    else:
        broken = Run(tmp_path, table(9), options=options | {"callbacks": [RaisesIn(where, step)]}, **EVERYTHING)
    with pytest.raises(Crash):
        broken.train()
    assert saved_steps(tmp_path) == [saved_step]
    resumed = Run(tmp_path, table(9), options=options, **EVERYTHING).train(True)
    assert_goes_on_as(resumed, unbroken, saved_step)
    assert logged(resumed.trainer, "eval_reward") == logged(unbroken.trainer, "eval_reward")


@pytest.mark.parametrize("form", ["table", "stream"])
def test_an_evaluation_that_raises_after_an_epoch_is_made_up_for(tmp_path, form):
    settings = NOT_DUE | {"eval_strategy": "epoch", "options": {"eval_dataset": HELD_OUT}}
    whole = Run(tmp_path / "whole", data_of(form), **settings).train()
    with pytest.raises(Crash):
        Run(tmp_path, data_of(form), reward=raising_at(3, False), **settings).train()
    resumed = Run(tmp_path, data_of(form), **settings).train(True)
    assert_goes_on_as(resumed, whole, 3)
    assert logged(resumed.trainer, "eval_reward") == logged(whole.trainer, "eval_reward")


@pytest.mark.parametrize("kind", KINDS)
def test_an_error_in_the_data_loses_no_step_and_the_same_trainer_goes_on(tmp_path, kind):
    faults = [7]

    def rows():
        for number in range(20):
            if number in faults:
                raise Crash("data")
            yield task(number)

    settings = NOT_DUE | {"shuffle_dataset": False}
    run = Run(tmp_path, IterableDataset.from_generator(rows), kind, **settings)
    with pytest.raises(Crash, match="data"):
        run.train()
    assert saved_steps(tmp_path) == [3]
    faults.clear()
    assert_goes_on_as(run.train(True), Run(tmp_path / "whole", table(20), kind, **settings).train(), 0)


def test_an_environment_that_raises_loses_no_step_of_an_adapter_that_has_no_data(tmp_path):
    def train(folder, faulty_step=None, checkpoint=None):
        class Counting:
            def reset(self, **_):
                if trainer.state.global_step == faulty_step:
                    raise Crash("reset")
                return f"Count to {trainer.state.global_step}."

            def ping(self) -> str:
                """Answer a call."""
                return "pong"

        tokenizer, model = tiny_tokenizer(), tiny_model(**SMALL, max_position_embeddings=2048)
        tokenizer.chat_template = qwen3_chat_template
        settings = {"decoder": "transformers", "per_device_train_batch_size": 4, "max_completion_length": 2}
        args = arguments(folder, beta=0.1, stream_rewards=True, **settings | NOT_DUE)
        options = {"environment_factory": Counting, "peft_config": LoraConfig(target_modules="all-linear")}
        trainer = GRPOTrainer(model, low_ids, args, None, None, tokenizer, **options)
        trainer.train(checkpoint)
        return trainer.model.state_dict()

    with pytest.raises(Crash):
        train(tmp_path, faulty_step=2)
    assert saved_steps(tmp_path) == [2]
    torch.testing.assert_close(train(tmp_path, checkpoint=True), train(tmp_path / "whole"))


class Spoils(TrainerCallback):
    def on_step_end(self, args, state, control, model, **_):
        next(model.parameters()).data.fill_(torch.nan)
        raise Crash("diverged")


def raise_in_the_optimizers_third_step(trainer):
    def hook(*_):
        if trainer.state.global_step == 2:
            raise Crash("optimizer")

    trainer.create_optimizer().register_step_post_hook(hook)


def step_and_raise_in_the_third_backward_pass(trainer):
    def hook(parameter):
        parameter.data -= parameter.grad
        if trainer.state.global_step == 2:
            raise Crash("backward")

    next(trainer.model.parameters()).register_post_accumulate_grad_hook(hook)


@pytest.mark.parametrize(
    "prepare",
    [
        raise_in_the_optimizers_third_step,
        step_and_raise_in_the_third_backward_pass,
        lambda trainer: trainer.add_callback(Spoils()),
        lambda trainer: trainer.add_callback(RaisesIn("on_step_begin", 0)),
    ],
)
def test_weights_that_are_half_updated_diverged_or_untrained_are_not_saved(tmp_path, prepare):
    run = Run(tmp_path, table(8), **NOT_DUE)
    prepare(run.trainer)
    with pytest.raises(Crash):
        run.train()
    assert saved_steps(tmp_path) == []


def test_a_job_that_does_not_save_or_cannot_still_raises_its_own_error(tmp_path, caplog):
    with pytest.raises(Crash):
        Run(tmp_path, table(8), reward=raising_at(2)).train()
    (tmp_path / checkpoints.STAGING).touch()  # where a folder is needed
    with pytest.raises(Crash):
        Run(tmp_path, table(8), reward=raising_at(2), **NOT_DUE).train()
    assert saved_steps(tmp_path) == []
    assert caplog.text.count("The last finished step could not be saved") == 1
