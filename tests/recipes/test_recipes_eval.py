"""`volley eval`, and what a run shows and warns of."""

import itertools
import logging
import re
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM

from recipes import __main__ as commands
from recipes.run import scores
from recipes.run.diagnosis import Diagnosis
from rollout.model.fp8_base import quantize_base
from rollout.model.policy import Policy
from tests.helpers.recipes import evaluate, launch, metrics, model, project, refusal, save_model_that_says  # noqa: F401
from tests.helpers.resident import allow_resident

KNOWN = """\
def known(answer):
    '''The prompt whose answer is n passes in n of each four samples, and the last has no score.'''
    return [None if text == "007" else at % 4 < int(text) for at, text in enumerate(answer)]

def first(completion_ids):
    return [ids[0] / 260 for ids in completion_ids]
"""


@pytest.fixture(autouse=True)
def known(project):  # noqa: F811
    Path("known.py").write_text(KNOWN)


def test_the_report_has_the_figures_of_the_saved_samples(capsys):
    flags = ("--reward_funcs", "known.py:known", "rewards.py:one", "--reward_weights", 2, 1, "--samples", 4)
    report, samples = evaluate(*flags, "--per_device_eval_batch_size", 12)
    figures = {name: one["value"] for name, one in report["model"].items() if "value" in one and name != "name"}
    assert [(one["index"], one["prompt"], one["columns"]) for one in samples] == [
        (n, f"Agent {n}?", {"answer": f"00{n}"}) for n in range(8) for _ in range(4)
    ]
    assert figures == pytest.approx({
        "reward": 1 + 2 * 4.5 / 8, "rewards/known": 4.5 / 7, "rewards/one": 1,
        "pass@1": 4.5 / 7, "pass@2": (3 / 6 + 5 / 6 + 4) / 7, "pass@4": 6 / 7,
        "always solved": 3 / 7, "never solved": 1 / 7, "rewards differ": 3 / 8,
        "cut off": np.mean([one["cut_off"] for one in samples]),
        "mean length": np.mean([one["length"] for one in samples]),
    })  # fmt: skip
    assert all(one["cut_off"] <= (one["length"] == 4) for one in samples)
    printed = capsys.readouterr().out
    assert re.search(r"pass@1 +64.3% \[\d+\.\d%, \d+\.\d%\]", printed)
    assert "can learn from 38% of these prompts" in printed
    assert "Most samples were cut off" in printed
    assert "The update" not in printed
    assert [path.name for path in Path("run").iterdir()] == ["eval-1"]


def test_an_adapters_checkpoint_is_compared_with_its_base_on_the_held_out_prompts(model):  # noqa: F811
    shared = ("--reward_funcs", "known.py:first", "--test_split_size", 3)
    launch(
        *shared, "--use_peft", "--lora_target_modules", "all-linear", "--learning_rate", 0.1, "--save_strategy", "epoch"
    )
    report, samples = evaluate(*shared, "--model", "run/checkpoint-2", "--baseline", model, "--pass_threshold", 0.5)
    base, base_samples = evaluate(*shared, "--pass_threshold", 0.5)
    assert (report["prompts"], report["baseline"]) == (3, base["model"])
    assert [one["prompt"] for one in samples] == [one["prompt"] for one in base_samples]
    assert [one["completion"] for one in samples] != [one["completion"] for one in base_samples]
    gain = report["model"]["reward"]["value"] - base["model"]["reward"]["value"]
    assert report["difference"]["reward"]["value"] == pytest.approx(gain)
    assert all(one["passed"] == (one["rewards"]["first"] >= 0.5) for one in samples)


@pytest.mark.cpu
def test_an_adapter_is_evaluated_and_exported_on_the_fp8_base_that_it_was_trained_on(model, monkeypatch, capsys):  # noqa: F811
    allow_resident(monkeypatch)
    resident = ("--decoder", "resident", "--engine_kwargs", '{"kv_cache_memory_bytes": 4194304}')
    launch(*resident, "--quantization", "fp8", "--use_peft", "--lora_target_modules", "all-linear", "--max_steps", 1)
    assert "importance ratio" in capsys.readouterr().out
    evaluate(*resident, "--model", "run", "--samples", 2, "--limit", 1)
    assert "with its weights in FP8" in capsys.readouterr().out
    commands.main(["export", "run", "plain"])
    trained = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(model), "run")
    quantize_base(Policy(trained), trained.device)
    exported = AutoModelForCausalLM.from_pretrained("plain")
    torch.testing.assert_close(exported.state_dict(), trained.merge_and_unload().state_dict(), atol=1e-6, rtol=0)


def test_an_adapter_is_evaluated_with_the_chat_template_that_it_was_trained_with(model):  # noqa: F811
    template = "{% for one in messages %}<{{ one.content }}>{% endfor %}"
    lora = ("--use_peft", "--lora_target_modules", "all-linear", "--max_steps", 1, "--learning_rate", 0.1)
    launch(*lora, "--chat_template", template)
    shared = ("--system_prompt", "", "--samples", 2, "--temperature", 0.01)
    told, saved = (evaluate(*shared, "--model", "run", *more)[1] for more in (("--chat_template", template), ()))
    assert saved == told
    for file in [*Path("run").glob("tokenizer*"), Path("run/chat_template.jinja")]:
        file.rename(file.name)
    assert evaluate(*shared, "--model", "run")[1] != told  # with its base's template


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--samples 0", "`--samples`: must be at least 1"),
        ("--samples 1000000000 --check", "`--samples`: 1000000000 is over the limit of 16384"),
        (
            "--dataset_name products --do_eval --test_split_size 1999 --samples 9999 --check",
            "limit of 16777216 samples",
        ),
        ("--limit many", "`--limit`: must be a whole number"),
        ("--model .", "holds no model or adapter"),
        ("--baseline ./gone", "The baseline './gone': there is no such folder"),
        ("--baseline runs/mnie", "there is no such folder. Did you mean `mine`. As a model on the hub: "),
        ("--model run/checkpoint-9", "there is no such folder"),
        ("--dataset_test_split tset", "it has no split 'tset'"),
        ("--pass_reward shrot --check", "must be one of short, not 'shrot'"),
        ("--pass_reward one --reward_funcs rewards.py:one rewards.py:one", "must be one of one#1, one#2, not"),
        ("--reward_funcs rewards.py:scalar", "`scalar` returned 1.0"),
    ],
)
def test_a_mistake_in_an_evaluation_is_named(flags, message, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    Path("runs/mine").mkdir(parents=True)
    with pytest.raises(SystemExit, match=message):
        evaluate(*flags.split())


def test_pass_at_k_is_the_share_of_subsets_that_hold_a_pass():
    for passed, k in itertools.product(range(7), range(1, 7)):
        subsets = list(itertools.combinations([True] * passed + [False] * (6 - passed), k))
        assert scores.pass_at_k(6, passed, k) == pytest.approx(np.mean([any(one) for one in subsets]))


@pytest.mark.parametrize(("easy", "hard"), [(1, 1), (0.1, 2), (5, 1)])
def test_an_interval_holds_the_truth_about_95_times_in_100(easy, hard):
    rng, truth = np.random.default_rng(0), easy / (easy + hard)
    found = [scores.estimate_share(rng.binomial(8, rng.beta(easy, hard, 60)) / 8) for _ in range(500)]
    assert 0.9 <= np.mean([one.low <= truth <= one.high for one in found]) <= 0.98
    assert scores.estimate_share(np.zeros(60)) == pytest.approx((0, 0, 0.063), abs=1e-3)


@pytest.mark.parametrize("prompts", [10, 20])
def test_an_interval_allows_for_rare_easy_prompts_that_a_small_set_has_missed(prompts):
    rng = np.random.default_rng(0)
    found = [scores.estimate_share(rng.binomial(8, rng.choice([0.02] * 9 + [0.9], prompts)) / 8) for _ in range(500)]
    assert np.mean([one.low <= 0.108 <= one.high for one in found]) >= 0.93


@pytest.mark.parametrize(("prompts", "gain"), [(10, 0.05), (30, 0.05), (30, 0.5), (30, 0.95)])
def test_the_interval_of_a_gain_in_a_share_is_possible_and_holds_the_truth(prompts, gain):
    rng, before = np.random.default_rng(0), {"pass@1": np.zeros(prompts)}
    found = [scores.compare({"pass@1": rng.binomial(1, gain, prompts)}, before)["pass@1"] for _ in range(300)]
    assert all(-1 <= one.low < one.high <= 1 and one.low <= one.value <= one.high + 1e-9 for one in found)
    assert np.mean([one.low <= gain <= one.high for one in found]) >= 0.93
    assert gain < 0.5 or all(one.low > 0 for one in found)


def test_the_held_out_prompts_do_not_depend_on_which_others_are_dropped():
    rows = [f"Agent {n}?{'x' * 50 * (n in (0, 4))},{n}\n" for n in range(20)]
    Path("data.csv").write_text("prompt,answer\n" + "".join(rows))
    flags = ("--overlong_prompts", "drop", "--test_split_size", 5, "--samples", 2, "--vllm_max_model_length")
    short, long = ({one["columns"]["answer"] for one in evaluate(*flags, context)[1]} for context in (40, 200))
    assert (len(long), "4" in long, short) == (5, True, long - {"0", "4"})


def test_a_run_can_be_watched_and_says_once_what_is_wrong(capsys, caplog, monkeypatch):
    monkeypatch.setattr("recipes.run.report._CHART_SECONDS", 0)
    Path("watch.py").write_text(
        "from pathlib import Path\n"
        "def lines(prompts): return [len(Path('run/metrics.jsonl').read_text().splitlines())] * len(prompts)\n"
        "charts, read = set(), lambda: tuple(map(Path.read_bytes, Path('run').glob('reward.png')))\n"
        "def drawn(prompts): return [charts.add(read()) or len(charts)] * len(prompts)\n"
        "def never(prompts): return [None] * len(prompts)\n"
    )
    launch("--reward_funcs", "watch.py:lines", "watch.py:drawn", "watch.py:never", "--max_steps", 6)
    assert (metrics("rewards/lines/mean"), metrics("rewards/drawn/mean")) == ([0, 1, 2, 3, 4, 5], [1, 2, 3, 4, 5, 6])
    line = r"step 3/6  reward 5.000 \(lines 2.000, drawn 3.000\)  length .*cut off +\d+%  entropy .*  "
    line += r"[\d.]+ s \(.*rollout .*reward .*update .*\)  \d\d:\d\d left"
    assert re.search(line, capsys.readouterr().out)
    assert caplog.text.count("cut off at 4 tokens") == caplog.text.count("the rewards were all equal") == 1


HEALTHY = {
    "completions/clipped_ratio": 0.2, "frac_reward_zero_std": 0.5, "entropy": 0.8, "rollout/tool_wait_seconds": 1.5,
    "step/sync_seconds": 0, "step/rollout_seconds": 3, "step/reward_seconds": 1.5, "step/update_seconds": 2,
}  # fmt: skip


@pytest.mark.parametrize(
    ("later", "cure"),
    [
        ({}, None),
        ({"entropy": None}, None),
        ({"completions/clipped_ratio": 0.6}, "Raise `max_completion_length`"),
        ({"frac_reward_zero_std": 0.9}, "`dynamic_sampling`"),
        ({"reward": 0.0}, "has not risen in 100 steps"),
        ({"entropy": 0.05}, "Entropy has fallen from 0.80"),
        ({"step/reward_seconds": 9}, "`stream_rewards: true`"),
        ({"step/rollout_seconds": 20, "rollout/tool_wait_seconds": 18}, "`tool_workers`"),
    ],
)
def test_each_diagnosis_comes_once_and_alone(later, cure, caplog):
    diagnosis, history = Diagnosis(False), []
    args = SimpleNamespace(max_completion_length=4, learning_rate=1e-6, stream_rewards=False)
    for step in range(1, 121):
        history.append(HEALTHY | {"step": step, "reward": step / 100} | (later if step > 10 else {}))
        diagnosis.on_log(args, SimpleNamespace(global_step=step, log_history=history), None, history[-1])
    warnings = [record.message for record in caplog.records if record.levelno == logging.WARNING]
    assert [cure in text for text in warnings] == ([True] if cure else [])


def test_escape_codes_from_the_model_reach_no_terminal(tmp_path, capsys):
    flags = save_model_that_says(tmp_path, ["\x1b[2J", "\x9b1m"])
    launch(*flags, "--log_completions", "--max_steps", 1)
    Path("echo.py").write_text("def raw(completions): raise ValueError(completions[0])")
    shown = capsys.readouterr().out + refusal(*flags, "--reward_funcs", "echo.py:raw")
    assert "\\x1b[2J" in shown
    assert not re.search("[\x1b\x9b]", shown)
