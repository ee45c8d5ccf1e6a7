"""That the benchmarks compare what they say: real shapes, the same prompts, and TRL with kernels that are right."""

import json
import re
import weakref
from dataclasses import asdict, replace
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from peft import get_peft_model
from torch._dynamo.utils import counters
from transformers import AutoConfig
from transformers.models.qwen3_5 import modeling_qwen3_5

from benchmarks import decoding
from benchmarks.common import checkpoints, linear_attention, random_weights
from benchmarks.common.shapes import SHAPES, random_model, write_random_model, write_without_weights
from benchmarks.common.workloads import WORKLOADS
from benchmarks.experiments import countdown
from benchmarks.job import __main__ as job_command
from benchmarks.job import data, lengths, loop, script, tuning, turns
from benchmarks.job import report as job_report
from benchmarks.job.clock import Clock
from benchmarks.job.jobs import JOBS, Run, parse_job
from benchmarks.job.report import tables
from benchmarks.job.routers import experts_read
from tests.helpers.compiling import compile_with
from tests.helpers.delta_net import interpreted  # noqa: F401
from tests.helpers.families import family_model
from tests.helpers.launching import ROOT, save_tiny_model
from tests.helpers.models import random_prompt, tiny_tokenizer
from tests.helpers.resident import allow_resident


@pytest.mark.parametrize(
    ("shape", "billions"),
    {
        "qwen2.5-1.5b": 1.54, "qwen3-4b": 4.02, "qwen3.5-2b": 2.21, "qwen3.5-4b": 4.54, "gemma3-4b": 3.88,
        "gemma4-e2b": 4.63, "qwen3-8b": 8.19, "qwen3-14b": 14.77, "qwen3-32b": 32.76,
    }.items(),
)  # fmt: skip
def test_each_shape_has_its_size(shape, billions):
    assert round(random_model(shape, "meta").num_parameters() / 1e9, 2) == billions


def test_a_workloads_tokens_are_those_that_the_results_were_measured_on():
    assert sum(map(sum, WORKLOADS["turns"].batch(1, 151936).prompts)) == 5221227888
    assert sum(WORKLOADS["reasoning"].lengths) == sum(lengths.lengths(JOBS["reasoning"])) == 339652


def test_stale_steps_take_no_credit_for_tokens_that_were_drawn_before_the_clock_started():
    step = {"completions/mean_length": 12.5, "step/update_seconds": 4, "step/sync_seconds": 0}
    steps = [
        step | {"seconds": 4 + cost, "step/rollout_seconds": cost, "staleness/drawn_tokens": 10 * cost}
        for cost in (5, 0)
    ]
    entry = {"fields": asdict(JOBS["default"]), "arms": {"volley+stale": {"batch_tokens": 100, "steps": steps}}}
    assert "| 14.00 | 4.00 to 9.00 (2) | 10.00 |  | 4.00 |" in tables({"machine": "", "jobs": {"default": entry}})


def test_a_countdown_earns_nothing_by_stopping_early_or_by_counting_more():
    end = countdown.NUMBERS
    counts = [[3, 2, 1, 0, end], [3, end], [3, 1, 0, end], [3, 3, 2, 1, 0, end], [3, 5, 4, 3, 2, 1, 0, end]]
    assert countdown.share_right(["4"] * 5, counts) == [1, 1 / 4, 2 / 4, 4 / 5, 4 / 7]


def test_the_image_job_has_the_tokens_that_it_says(tmp_path):
    tiny_tokenizer().save_pretrained(tmp_path / "tokenizer")
    write_random_model("qwen3.5-tiny", tmp_path / "tokenizer", tmp_path)
    processor = checkpoints.load_processing_class(tmp_path, True)
    token = AutoConfig.from_pretrained(tmp_path).image_token_id
    images = data.dataset(JOBS["image"], processor, 1)["image"]
    assert len({image.tobytes() for image in images}) == 16
    chat = [{"role": "user", "content": [{"type": "image", "image": images[0]}]}]
    (ids,) = processor.apply_chat_template(chat, tokenize=True)
    assert ids.count(token) == JOBS["image"].image_tokens
    assert checkpoints.with_one_placeholder(ids, token) == [*ids[: ids.index(token)], token, ids[-1]]


@pytest.mark.cpu
@pytest.mark.usefixtures("interpreted")
def test_trls_rows_go_through_the_kernels_with_the_same_gradients_and_one_graph(monkeypatch):
    sizes = {"linear_num_key_heads": 1, "linear_num_value_heads": 1, "linear_key_head_dim": 16}
    model = family_model("qwen3_5_text", linear_value_head_dim=16, **sizes)
    batches = [torch.randint(4, 260, shape, generator=torch.Generator().manual_seed(0)) for shape in ((2, 70), (3, 9))]

    def gradients():
        return torch.autograd.grad(sum(model(ids, labels=ids, use_cache=False).loss for ids in batches), parameters)

    parameters = list(model.parameters())
    expected, before = gradients(), counters["stats"]["unique_graphs"]
    compile_with(monkeypatch, "aot_eager")
    monkeypatch.setattr(modeling_qwen3_5, "torch_chunk_gated_delta_rule", linear_attention.scan_rows)
    monkeypatch.setattr(modeling_qwen3_5, "causal_conv1d_fn", linear_attention.convolve_rows)
    assert all((own - exact).norm() < 1e-4 * exact.norm() for own, exact in zip(gradients(), expected, strict=True))
    assert counters["stats"]["unique_graphs"] == before + 1


def run_of(job, arm="volley", folder="", **volley_settings):
    return Run(job=parse_job(job), arm=arm, folder=str(folder), warm_ups=1, steps=1, volley_settings=volley_settings)


@pytest.mark.cpu
def test_the_job_command_times_one_arm_though_another_has_failed(tmp_path, capsys):
    tiny_tokenizer().save_pretrained(tmp_path / "tokenizer")
    (tmp_path / "unsloth.py").write_text("raise ImportError('This one is broken.')")
    job, output = (
        "fit-4b:model=qwen3-tiny,dtype=float32,group=2,micro_batch=2,prompt_tokens=6,tokens=3",
        tmp_path / "out",
    )
    options = ["--tokenizer", tmp_path / "tokenizer", "--unsloth-path", tmp_path, "--output", output, "--profile"]
    assert not job_command.main([job, "--arms", "unsloth", "volley+no-vllm", *map(str, options)])

    timed, failed = json.loads(output.read_text())["jobs"][job]["arms"].values()
    assert failed["failed"] == "ImportError: This one is broken."
    assert timed["stage"] == "finished"
    assert "vllm" not in timed["versions"]
    assert 0 < timed["first_rollout_seconds"] < timed["first_step_seconds"]
    assert [step["rollout/completion_tokens"] for step in timed["steps"]] == [6, 6, 6]
    for one in timed["steps"]:
        assert one["step/rollout_seconds"] + one["step/update_seconds"] < one["seconds"]
        assert one["step/rows_skipped"] == 0
        assert one["sampling/sampling_logp_difference/mean"] < 0.01
    low, middle, high = sorted(step["seconds"] for step in timed["steps"])
    printed = capsys.readouterr()
    assert f"| volley+no-vllm | {middle:.2f} | {low:.2f} to {high:.2f} (3) |" in printed.out
    assert re.search(r"\d ms +transformers/trainer.py:", printed.err)


def test_a_decoding_step_is_timed_with_and_without_an_adapter(tmp_path, monkeypatch):
    allow_resident(monkeypatch)
    tiny_tokenizer().save_pretrained(tmp_path)
    options = f"qwen3-tiny --bases FP8 bf16 --ranks 4 --rows 8 --tokens 1 --repeats 1 --tokenizer {tmp_path}"
    results = decoding.main(options.split())
    forms = "FP8", "FP8, LoRA 4", "bf16", "bf16, LoRA 4"
    assert [(step["weights"], step["rows"]) for step in results["steps"]] == [(form, 8) for form in forms]
    assert all(start["seconds"] > 0 for start in results["starts"])


def test_the_chart_has_the_fastest_peer_that_finished(tmp_path):
    def run(*seconds, stage="finished"):
        return {"stage": stage, "steps": [{"seconds": one} for one in seconds]}

    arms = {"volley": run(1, 2, 9), "volley+engine": run(3), "trl": run(8), "trl-best": run(6, 7, 5)}
    jobs = {"notebook": arms | {"unsloth": run(4, stage="warm")}, "short": {"volley": run(1)}}
    entries = {name: {"fields": asdict(JOBS[name]), "arms": own} for name, own in jobs.items()}
    (file := tmp_path / "jobs.json").write_text(json.dumps(results := {"machine": "a card", "jobs": entries}))
    assert list(job_report.against_fastest_peer([results]).values()) == [("TRL, tuned", 6, 2)]

    def with_later(machine="a card", **arms):
        later = {"machine": machine, "jobs": {"notebook": entries["notebook"] | {"arms": arms}}}
        return list(job_report.against_fastest_peer([later, results]).values())

    assert with_later(volley=run(4), unsloth=run(8)) == [("Unsloth", 8, 4)]
    assert with_later(unsloth=run(5)) == [("Unsloth, from another run", 5, 2)]
    assert with_later("another card", unsloth=run(5)) == [("TRL, tuned", 6, 2)]
    job_report.main([str(file), "--chart", str(tmp_path / "chart.png")])
    assert (tmp_path / "chart.png").read_bytes().startswith(b"\x89PNG")


def test_the_committed_results_give_the_readmes_headline():
    files = [json.loads(path.read_text()) for path in ROOT.glob("benchmarks/results/jobs/*.json")]
    gains = [pair.gain for pair in job_report.against_fastest_peer(files).values()]
    assert f"{min(gains):.1f} to {max(gains):.1f} times" in " ".join((ROOT / "README.md").read_text().split())


def test_only_runs_that_fit_together_and_need_no_card_of_their_own_warm_up_together():
    jobs = ["short-7b", "short", "fit-4b", "image", "default", "default:cold"]
    runs = [*map(run_of, jobs), run_of("default:gib=20", "trl-best"), run_of("default:gib=20", "loop")]
    waves = turns.waves([SimpleNamespace(run=run, at=at) for at, run in enumerate(runs)], free_gib=139)
    assert [[process.at for process in wave] for wave in waves] == [[0, 1, 4, 7], [2], [3, 6], [5]]


@pytest.mark.parametrize(
    ("job", "named"),
    {
        "tall": "no job",
        "short:rank=8": "no field",
        "short:fill=0": "`fill`",
        "short:micro_batch=7": "256 rows",
    }.items(),
)
def test_a_wrong_job_is_refused_by_name(job, named):
    with pytest.raises(ValueError, match=named):
        parse_job(job)


def test_a_job_can_have_arms_of_its_own_and_a_wrong_arm_is_refused_by_name(capsys):
    args = job_command.parse_args(["short@loop,volley+fp8+stale", "default", "--arms", "trl", "volley"])
    assert [" ".join(run) for run in args.runs] == [
        "short volley", "default volley", "short volley+fp8+stale", "short loop", "short trl", "default trl",
    ]  # fmt: skip
    for arm in ("trl+fp8", "volley+fast"):
        with pytest.raises(SystemExit):
            job_command.parse_args([f"short@{arm}"])
        assert f"no arm '{arm}'" in capsys.readouterr().err


def figures_of(train, run, folder):
    results = job_report.Results("", None)
    results.add_job("job", asdict(run.job))
    train(run, Clock(run, partial(results.record, "job", run.arm), lambda: None), folder)
    return results.data["jobs"]["job"]["arms"][run.arm]


_TAIL = "dtype=float32,prompts=2,group=4,micro_batch=4,prompt_tokens=6,tokens=24,median=8"


@pytest.mark.cpu
@pytest.mark.parametrize("arm", ["volley", "loop", "trl"])
def test_each_arm_draws_the_jobs_lengths_and_stops_when_its_seconds_are_spent(tmp_path, arm):
    folder = save_tiny_model(tmp_path)
    run = replace(run_of(f"default:model={folder},{_TAIL}", arm, folder, use_vllm=False), steps=3, seconds=1e-9)
    (step,) = figures_of(loop.train if arm == "loop" else script.train, run, folder)["steps"]
    assert len(set(lengths.lengths(run.job))) > 3
    assert step["completions/mean_length"] == sum(lengths.lengths(run.job)) / 8


@pytest.mark.cpu
def test_stale_steps_never_run_dry_and_replayed_drafts_are_taken_in_every_step(tmp_path, monkeypatch):
    allow_resident(monkeypatch)
    folder = save_tiny_model(tmp_path)
    run = replace(
        run_of(f"default:model={folder},{_TAIL}", "volley+stale+replay", folder, speculation=True),
        steps=3,
        seconds=1e-9,
    )
    figures = figures_of(script.train, run, folder)
    assert figures["batch_tokens"] == sum(lengths.lengths(run.job))
    assert [step["staleness/unfinished_groups"] > 0 for step in figures["steps"]].count(True) >= 2
    assert all(step["rollout/tokens_per_step"] > 1.1 for step in figures["steps"] if step["staleness/drawn_tokens"])


def test_a_random_model_in_4_bits_is_the_one_that_a_checkpoint_of_its_weights_gives(tmp_path):
    tiny_tokenizer().save_pretrained(tmp_path)
    write_without_weights("qwen3-tiny", tmp_path, folder := str(tmp_path / "shape"))
    job = parse_job("fit-4b:model=qwen3-tiny")
    made, _ = script.load(job, folder)
    script.load(replace(job, quantization="none"), folder)[0].save_pretrained(folder)
    loaded, _ = script.load(replace(job, model=folder), folder)

    assert made.is_loaded_in_4bit
    assert made.model.layers[1].mlp.up_proj.weight.quant_state.nested
    assert made.lm_head.weight is made.model.embed_tokens.weight
    assert made.lm_head.weight.float().std().item() == pytest.approx(0.02, rel=0.01)
    assert vars(made).keys() == vars(loaded).keys()
    assert made.config.to_dict() == loaded.config.to_dict()
    torch.testing.assert_close(made.state_dict(), loaded.state_dict(), rtol=0, atol=0)

    def described(model):
        adapted = get_peft_model(model, script.adapter(job))
        return repr(adapted), [(type(one), one.dtype, one.requires_grad) for one in adapted.parameters()]

    assert described(made) == described(loaded)


@pytest.mark.cpu
def test_the_long_job_samples_after_long_prompts_and_trains_on_long_completions(tmp_path):
    folder, figures = save_tiny_model(tmp_path), {}
    job = f"fit-8b-long:model={folder},dtype=float32,quantization=none,prompt_tokens=8,tokens=100,drawn=3"
    run = run_of(job, folder=folder, use_vllm=False)
    script.train(run, Clock(run, figures.update, lambda: None), folder)
    (step,) = figures["steps"]
    assert step["completions/mean_length"] == 100
    assert (step["rollout/prompt_tokens"], step["rollout/completion_tokens"]) == (2 * (1 + 8 + 97), 2 * 3)
    assert step["step/rows_skipped"] == 0
    assert step["rollout/logprob_gap"] < 1e-4


@pytest.mark.cpu
def test_trls_best_settings_are_the_fastest_that_fit_and_no_trial_keeps_its_model(tmp_path, monkeypatch):
    folder, trials, models, load = save_tiny_model(tmp_path), [], weakref.WeakSet(), script.load

    def run_out(layer, inputs):
        if len(inputs[0]) > (4 if layer.gradient_checkpointing else 2):
            raise torch.OutOfMemoryError("CUDA out of memory.")

    def load_on_a_small_card(*args):
        assert not models
        model, tokenizer = load(*args)
        model.model.layers[0].register_forward_pre_hook(run_out)
        models.add(model)
        return model, tokenizer

    monkeypatch.setattr(script, "load", load_on_a_small_card)
    run = run_of(f"default:model={folder},group=4,micro_batch=1,prompt_tokens=4,tokens=4", "trl-best", folder)
    best = tuning.best_settings(run, folder, lambda **figures: trials.extend(figures["trials"]))
    seconds = {
        (one["gradient_checkpointing"], one["per_device_train_batch_size"]): one["seconds_a_row"] for one in trials
    }
    assert list(seconds) == [(True, 4), (False, 4), (False, 2)]
    assert seconds.pop((False, 4)) is None
    assert (best["gradient_checkpointing"], best["per_device_train_batch_size"]) == min(seconds, key=seconds.get)
    assert best["per_device_train_batch_size"] * best["gradient_accumulation_steps"] == 4


def test_routers_that_all_choose_the_same_experts_are_reported():
    def notes():
        read = experts_read(model, [random_prompt(5)] * 4 + [random_prompt(6)] * 4, completions)
        return read["share"], tables({"machine": "", "jobs": {"experts": {"arms": {"volley": {"experts_read": read}}}}})

    model, completions = family_model("gpt_oss"), [random_prompt(4, seed) for seed in range(8)]
    assert "do not spread" not in notes()[1]
    for layer in model.model.layers:
        layer.mlp.router.bias.data[:2] = 100
    share, text = notes()
    assert share == 0.5
    assert "do not spread" in text


def test_a_deep_mixture_with_random_weights_spreads_its_tokens(tmp_path, monkeypatch):
    def spread():
        model = random_weights.load(folder, "cpu", torch.float32, "cpu")
        read = experts_read(model, [random_prompt(24)] * 8, [random_prompt(16, seed) for seed in range(1, 9)])
        return read["share"] / read["if_even"]

    experts = {"num_experts": 32, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
    monkeypatch.setitem(SHAPES, "deep", ("qwen3_moe", 256, 64, 24, 8, 2, 512, False, experts))
    tiny_tokenizer().save_pretrained(tmp_path)
    write_without_weights("deep", tmp_path, folder := str(tmp_path / "shape"))
    assert spread() > 0.9
    monkeypatch.setattr(random_weights, "_MIXTURE_EMBEDDING_DEVIATION", random_weights._DEVIATION)
    assert spread() < 0.5
