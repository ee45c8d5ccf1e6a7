"""No prompt is both trained on and held out, whatever happens to the data between the commands."""

import json
import random
from pathlib import Path

import numpy as np
import pytest
import yaml
from datasets import Dataset
from PIL import Image

from recipes.data.split import FILE, prompt_key
from tests.helpers.recipes import checked, evaluate, launch, metrics, model, project, refusal  # noqa: F401

PROMPTS = [f"Agent {n}?" for n in range(20)]
SPLIT = ("--test_split_size", 5)
SAVING = (*SPLIT, "--max_steps", 1, "--save_strategy", "steps")
RESUME = "--resume_from_checkpoint"


def write(prompts, name="data.csv"):
    Path(name).write_text("prompt,answer\n" + "".join(f"{prompt},{at}\n" for at, prompt in enumerate(prompts)))


def evaluated(*flags):
    return {sample["prompt"] for sample in evaluate(*flags, "--samples", 1)[1]}


def by_place(prompts, count):
    """Holds rows out by position, as did the runs that stored no split."""
    return [prompts[at] for at in sorted(np.random.default_rng(0).permutation(len(prompts))[:count])]


HELD_OUT = set(by_place(PROMPTS, 5))


def forget_the_split():
    for file in Path("run").rglob(FILE):
        file.unlink()
    for file in Path("run").rglob("contents.json"):
        file.write_text(json.dumps([name for name in json.loads(file.read_text()) if name != FILE]))


@pytest.mark.parametrize(("size", "count"), [(1, 1), (7, 7), (0.12, 3)])
def test_without_repeats_rows_are_held_out_by_their_place(size, count):
    write(PROMPTS)
    assert checked("--test_split_size", size).test["prompt"] == by_place(PROMPTS, count)


def test_a_prompt_that_repeats_is_on_one_side_only():
    rng = random.Random(0)
    for _ in range(10):
        prompts = rng.choices(PROMPTS, k=40) + ["Most rows"] * rng.choice([0, 100])
        write(prompts)
        run = checked("--test_split_size", 8)
        assert set(run.test["prompt"]).isdisjoint(run.train["prompt"])
        assert sorted([*run.test["prompt"], *run.train["prompt"]]) == sorted(prompts)
        assert 8 <= len(run.test) < 16
    write(["Same"] * 20)
    assert "20 rows have only 1 different prompts" in refusal(*SPLIT, "--check")


def test_a_prompt_is_the_same_in_any_form_and_with_any_answer():
    def chat(content, answer):
        return [{"role": "User", "content": content}, {"role": "assistant", "content": answer}]

    forms = [[one, f"{one} ", chat(one, "a"), chat([{"type": "text", "text": one}], "b")] for one in PROMPTS]
    rows = [{"messages": form, "answer": at} for at, own in enumerate(forms) for form in own]
    Path("rows.json").write_text(json.dumps(rows))
    run = checked("--dataset_name", "rows.json", "--dataset_prompt_column", "messages", "--system_prompt", "", *SPLIT)
    assert (len(run.test), len(set(run.test["answer"]))) == (8, 2)


def test_an_image_is_part_of_its_prompt_and_is_known_by_its_pixels():
    Image.new("RGB", (2, 2), "red").save("red.png")
    red, blue = Image.new("RGB", (2, 2), "red"), Image.new("RGB", (2, 2), "blue")
    with Image.open("red.png") as saved:
        keys = [prompt_key("Hi", images, {}) for images in ([red], [saved], [blue], [red, blue], [])]
    assert (keys[0] == keys[1], len(set(keys))) == (True, 4)


def test_the_keys_that_runs_have_stored_stay_the_same():
    assert prompt_key("Café?", [Image.new("L", (2, 1), 7)], {"seed": 1}) == 15877545801383284325


def test_a_run_keeps_its_split_whatever_happens_to_the_rows(model, caplog):  # noqa: F811
    write(PROMPTS)
    launch(*SAVING)
    write([*PROMPTS, "New"])
    for flags in (("--model", "run"), ("--model", "run/checkpoint-1"), ("--baseline", "run"), ()):
        assert evaluated(*SPLIT, *flags) == HELD_OUT
    assert set(checked(*SAVING, RESUME).test["prompt"]) == HELD_OUT
    assert evaluated("--test_split_size", 9, "--model", "run") == HELD_OUT | {"New"}
    assert "Only 6 rows are held out, because the run of run trained on the rest" in caplog.text
    assert evaluated("--test_split_size", 2, "--model", "run") < HELD_OUT

    gone = min(HELD_OUT)
    write([prompt for prompt in reversed(PROMPTS) if prompt != gone])
    assert evaluated(*SPLIT, "--model", "run", "--baseline", model) == HELD_OUT - {gone}
    assert "1 of the prompts that the run of run held out are no longer in the data" in caplog.text
    assert set(checked(*SAVING, RESUME).train["prompt"]) == set(PROMPTS) - HELD_OUT

    others = [f"Other {n}" for n in range(6)]
    write([*(set(PROMPTS) - HELD_OUT), *others])
    assert evaluated(*SPLIT, "--model", "run") < set(others)
    assert "none of the prompts that the run of run/checkpoint-1 held out" in refusal(*SAVING, RESUME)
    assert "`test_split_size` was 5.0 and is now 6.0" in refusal(*SAVING, "--test_split_size", 6, RESUME)


def test_a_second_stage_holds_out_nothing_that_the_first_trained_on():
    write(PROMPTS)
    launch(*SAVING)
    write(later := [*HELD_OUT, *(f"Other {n}" for n in range(9))])
    launch(*SAVING, "--model_name_or_path", "run")
    write(PROMPTS + later)
    assert evaluated("--test_split_size", 20, "--model", "run") == HELD_OUT


@pytest.mark.parametrize("is_recorded", [True, False])
def test_nothing_is_held_out_from_a_run_that_trained_on_all(is_recorded):
    launch("--max_steps", 1)
    if not is_recorded:
        forget_the_split()
    with pytest.raises(SystemExit, match="the run of run was given every one of its prompts to train on"):
        evaluate(*SPLIT, "--model", "run")


def test_a_run_without_a_record_is_evaluated_and_resumed_on_its_old_split_with_a_warning(caplog, capsys):
    write(PROMPTS)
    launch(*SAVING)
    forget_the_split()
    assert evaluated(*SPLIT, "--model", "run") == HELD_OUT
    assert "run has no record of its held-out prompts" in caplog.text
    assert "held out only if the data has not changed" in capsys.readouterr().out
    launch(*SAVING, "--max_steps", 2, RESUME)
    assert (len(metrics("reward")), list(Path("run").rglob(FILE))) == (2, [])

    trained = [prompt for prompt in PROMPTS if prompt not in HELD_OUT]
    write([trained[0] if prompt == min(HELD_OUT) else prompt for prompt in PROMPTS])  # as if it had had a repeat
    assert evaluated(*SPLIT, "--model", "run") == HELD_OUT - {min(HELD_OUT)}
    run = checked(*SAVING, RESUME)
    assert (run.train["prompt"], set(run.test["prompt"])) == (trained, HELD_OUT - {min(HELD_OUT)})


def test_a_run_that_dropped_rows_before_it_split_them_keeps_that_split():
    write(["x" * 600, *PROMPTS])
    settings = yaml.safe_load((Path(__file__).parents[1] / "released/resolved_config.yaml").read_bytes())
    launch(*SAVING, "--overlong_prompts", "drop")
    forget_the_split()
    Path("run/resolved_config.yaml").write_text(yaml.safe_dump(settings | {"test_split_size": 5}))
    assert evaluated(*SPLIT, "--overlong_prompts", "drop", "--model", "run") == HELD_OUT


def test_a_damaged_record_is_named():
    Path("run").mkdir()
    Path("run", FILE).write_text('{"trained": "AAAA"')
    with pytest.raises(SystemExit, match=f"run/{FILE} is damaged"):
        evaluate(*SPLIT)


def test_a_test_split_of_the_datas_own_loses_the_prompts_that_are_trained_on(caplog):
    Dataset.from_dict({"prompt": PROMPTS[:12], "answer": range(12)}).to_parquet("parts/train.parquet")
    Dataset.from_dict({"prompt": PROMPTS[10:], "answer": range(10)}).to_parquet("parts/test.parquet")
    run = checked("--dataset_name", "parts", "--do_eval")
    assert (run.train["prompt"], run.test["prompt"]) == (PROMPTS[:12], PROMPTS[12:])
    assert len(checked("--dataset_name", "parts", "--do_eval", "--dataset_test_split", "train").test) == 12
    assert "Every prompt of the split 'train' is a training prompt too" in caplog.text
