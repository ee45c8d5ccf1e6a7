"""After a first run: a second stage from its adapter, and an export that any tool can load."""

import json
import re
import shutil
from pathlib import Path

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText, AutoTokenizer

from recipes import __main__ as commands
from recipes.config.settings import read_flags, read_yaml
from recipes.run import evaluation, exporting
from recipes.run.adapters import explaining_dropout, warn_of_idle_targets
from recipes.run.base_model import checksum, find_base
from recipes.run.checks import prepare
from recipes.run.training import load_model
from tests.helpers.families import family_model
from tests.helpers.four_bit import in_four_bits
from tests.helpers.images import processor
from tests.helpers.models import random_prompt, tiny_model, tiny_tokenizer
from tests.helpers.recipes import checked, evaluate, launch, metrics, model, project, refusal  # noqa: F401

LORA = "--use_peft", "--lora_r", 4, "--lora_target_modules", "all-linear"
SAVING = "--save_strategy", "steps", "--save_steps", 2
IDS = torch.tensor([random_prompt(60, seed) for seed in range(8)])


def export(*words):
    commands.main(["export", *map(str, words)])


def export_refusal(*words):
    with pytest.raises(SystemExit) as stop:
        export(*words)
    return stop.value.code


@torch.no_grad()
def logprobs(scored):
    return scored.eval()(input_ids=IDS).logits.log_softmax(-1)


def save_adapter(base, folder, size, **options):
    torch.manual_seed(0)
    adapted = get_peft_model(base, LoraConfig(**{"target_modules": "all-linear"} | options))
    for name, weight in adapted.named_parameters():
        if "lora_B" in name or "modules_to_save" in name:
            weight.data += size * torch.randn_like(weight)
    adapted.save_pretrained(folder)
    return adapted


def saved_base(dtype, **overrides):
    tiny_model(dtype=dtype, **overrides).save_pretrained("base")
    tiny_tokenizer().save_pretrained("base")
    return AutoModelForCausalLM.from_pretrained("base")


def test_a_second_stage_trains_the_adapter_further_and_its_export_is_that_policy(model, capsys):  # noqa: F811
    launch(*LORA, "--lora_dropout", 0, "--test_split_size", 2)
    first = load_file("run/adapter_model.safetensors")
    again = (
        "--model_name_or_path",
        "run",
        "--use_peft",
        "--beta",
        0.1,
        "--test_split_size",
        2,
        "--save_strategy",
        "steps",
    )
    launch(*again, "--learning_rate", 1e-5, "--save_steps", 1)  # in the same folder
    second = load_file("run/adapter_model.safetensors")
    assert first.keys() == second.keys()
    assert 0 < max((first[name] - second[name]).abs().max() for name in first) < 3e-5
    assert metrics("kl")[0] == pytest.approx(0, abs=1e-7)  # the reference is the first stage
    assert json.loads(Path("run/adapter_config.json").read_text())["base_model_name_or_path"] == str(model)
    assert Path("run/prompt_split.json").read_text() == Path("run/previous-1/prompt_split.json").read_text()
    launch(*again, "--learning_rate", 1e-5, "--save_steps", 1, "--resume_from_checkpoint", "run/checkpoint-1")
    torch.testing.assert_close(load_file("run/adapter_model.safetensors"), second)

    launch("--check", config="run/resolved_config.yaml")

    export("run", "plain")
    assert "keep 100% of the adapter's effect" in capsys.readouterr().out
    adapted = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(model), "run")
    torch.testing.assert_close(
        logprobs(AutoModelForCausalLM.from_pretrained("plain")), logprobs(adapted), atol=1e-4, rtol=0
    )
    assert AutoTokenizer.from_pretrained("plain").chat_template == tiny_tokenizer().chat_template
    report, _ = evaluate("--model", "plain", "--baseline", "run", "--test_split_size", 2, "--samples", 2)
    assert (report["prompts"], report["difference"]["reward"]["value"]) == (2, 0)


def test_an_adapter_keeps_its_shape(model):  # noqa: F811
    save_adapter(AutoModelForCausalLM.from_pretrained(model), "adapter", 0.01, r=4)
    assert "Set `use_peft: true`" in refusal("--model_name_or_path", "adapter")
    assert "it has `lora_r: 4`, and the recipe has 8" in refusal(
        "--model_name_or_path", "adapter", *LORA, "--lora_r", 8
    )


def test_a_second_stage_keeps_the_quantised_base_of_the_first_unless_it_says_otherwise(model):  # noqa: F811
    save_adapter(AutoModelForCausalLM.from_pretrained(model), "first", 0.01, r=4)
    Path("first/resolved_config.yaml").write_text("load_in_4bit: true\nbnb_4bit_quant_type: fp4\nquantization: null\n")
    flags = ["--model_name_or_path=first", "--use_peft", "--dataset_name=sums", "--reward_funcs=sums_reward"]
    kept, changed = (prepare(read_flags([*flags, *more]), Path()).config for more in ([], ["--load_in_4bit=false"]))
    assert (kept.model.load_in_4bit, kept.resolved["bnb_4bit_quant_type"]) == (True, "fp4")
    assert not changed.model.load_in_4bit


def test_a_second_stage_keeps_the_fp8_base_of_a_scripts_adapter_unless_a_flag_says_none(model):  # noqa: F811
    save_adapter(AutoModelForCausalLM.from_pretrained(model), "first", 0.01, r=4)
    Path("first/volley_quantization.json").write_text('{"quantization": "fp8"}')
    flags = ["--model_name_or_path=first", "--use_peft", "--dataset_name=sums", "--reward_funcs=sums_reward"]
    for more, expected in ([], "fp8"), (["--quantization=None"], None), (["--quantization=null"], None):
        assert prepare(read_flags([*flags, *more]), Path()).config.args.quantization == expected


def test_an_adapter_on_experts_says_what_peft_does_not(caplog):
    def adapt(**options):
        with explaining_dropout():
            warn_of_idle_targets(get_peft_model(family_model("qwen3_moe"), LoraConfig(r=2, **options)))
        return [record.args[1] for record in caplog.records if record.name == "recipes.run.adapters"]

    assert adapt(target_modules="all-linear") == adapt(target_modules=["q_proj", "gate_proj", "up_proj"]) == []
    misspelt = adapt(target_modules=["q_proj", "v_prj"], target_parameters=["experts.gate_up_proj", "experts.down_prj"])
    assert misspelt == ["v_prj", "experts.down_prj"]
    with pytest.raises(ValueError, match="Set `lora_dropout: 0`"):
        adapt(target_modules="all-linear", lora_dropout=0.05)


@pytest.mark.parametrize(
    ("size", "flags", "saved"),
    [(0.05, (), torch.bfloat16), (1e-4, (), torch.bfloat16), (1e-4, ("--dtype", "float32"), torch.float32)],
)
def test_the_saved_type_keeps_the_effect_that_is_reported(size, flags, saved, capsys, monkeypatch):
    monkeypatch.setattr(exporting, "_SHARD_BYTES", 100_000)
    adapted = save_adapter(saved_base(torch.bfloat16), "adapter", size)
    export("adapter", "plain", *flags)
    plain = AutoModelForCausalLM.from_pretrained("plain")
    assert plain.dtype == saved
    assert len(list(Path("plain").glob("*.safetensors"))) > 1
    with adapted.float().disable_adapter():
        before = logprobs(adapted)
    effect, found = (logprobs(one) - before for one in (adapted, plain.float()))
    reported = int(re.search(r"keep (\d+)%", capsys.readouterr().out)[1]) / 100
    assert float((effect * found).sum() / effect.square().sum()) == pytest.approx(1, abs=0.1)
    assert reported == pytest.approx(1, abs=0.05)


def test_an_effect_that_16_bits_would_keep_only_by_chance_is_saved_in_float32():
    save_adapter(saved_base(torch.bfloat16), "adapter", 1e-8)
    export("adapter", "plain")
    assert AutoModelForCausalLM.from_pretrained("plain").dtype == torch.float32
    assert len({file.stat().st_mode for file in Path("plain").iterdir()}) == 1


def test_a_qlora_run_is_merged_into_the_4_bits_that_it_was_trained_on():
    saved_base(torch.float32)
    adapted = save_adapter(in_four_bits("base", is_nested=False, device="cpu"), "run", 0.01)
    Path("run/resolved_config.yaml").write_text("load_in_4bit: true\ndtype: float32\ntrust_remote_code: true\n")
    export("run", "plain")
    plain = AutoModelForCausalLM.from_pretrained("plain")
    assert not hasattr(plain.config, "quantization_config")
    torch.testing.assert_close(logprobs(plain), logprobs(adapted), atol=1e-3, rtol=0)


@pytest.mark.parametrize("options", [{"use_dora": True}, {"modules_to_save": ["lm_head", "norm"]}], ids=str)
def test_all_that_peft_trains_is_exported(options):
    adapted = save_adapter(saved_base(torch.float32, tie_word_embeddings=False), "adapter", 0.01, **options)
    export("adapter", "plain")
    plain = AutoModelForCausalLM.from_pretrained("plain")
    torch.testing.assert_close(logprobs(plain), logprobs(adapted), atol=1e-4, rtol=0)


def test_a_model_that_takes_images_is_exported_with_its_processor():
    family_model("qwen3_5").save_pretrained("base")
    processor().save_pretrained("base")
    adapted = save_adapter(AutoModelForImageTextToText.from_pretrained("base"), "adapter", 0.01)
    export("adapter", "plain")
    plain = AutoModelForImageTextToText.from_pretrained("plain")
    torch.testing.assert_close(plain.state_dict(), adapted.merge_and_unload().state_dict(), atol=1e-6, rtol=0)
    assert Path("plain/processor_config.json").exists()


def test_an_export_overwrites_nothing_and_leaves_nothing_when_it_fails(model):  # noqa: F811
    save_adapter(AutoModelForCausalLM.from_pretrained(model), "adapter", float("nan"))
    before = set(Path().iterdir())
    assert "is not empty" in export_refusal("adapter", "adapter")
    assert "is a plain model already" in export_refusal(model, "plain")
    assert "no such folder" in export_refusal("./missing", "plain")
    assert "not finite" in export_refusal("adapter", "plain")
    assert set(Path().iterdir()) == before


def test_an_adapter_follows_its_base_and_is_put_on_no_other(model, monkeypatch, tmp_path):  # noqa: F811
    launch("--output_dir", "full")
    launch(*LORA, *SAVING, "--model_name_or_path", "full")
    expected = logprobs(PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained("full"), "run"))
    launch("--output_dir", "full", "--learning_rate", 0.1)  # which sets the base aside
    export("run/checkpoint-2", "plain")
    Path("elsewhere").mkdir()
    with monkeypatch.context() as patch:
        patch.chdir("elsewhere")
        shutil.copytree(model, "full")
        export("../run", "plain")
    for folder in ("plain", "elsewhere/plain"):
        torch.testing.assert_close(logprobs(AutoModelForCausalLM.from_pretrained(folder)), expected, atol=1e-4, rtol=0)
    resume = *LORA, *SAVING, "--model_name_or_path", "full", "--resume_from_checkpoint"
    for flags in (resume, ("--use_peft", "--model_name_or_path", "run")):
        assert checked(*flags).config.model.model_name_or_path == "full/previous-1"

    shutil.rmtree("full/previous-1")
    message = f"was trained on the model in {tmp_path / 'full'}, which has other weights now"
    assert message in export_refusal("run", "other")
    assert message in refusal(*resume)
    with pytest.raises(SystemExit, match="has other weights now"):
        evaluate("--model", "run")


def test_a_checksum_sees_one_changed_weight_and_not_how_they_are_stored():
    weights = saved_base(torch.bfloat16, tie_word_embeddings=False)
    weights.save_pretrained("sharded", max_shard_size=50_000)
    Path("pickled").mkdir()
    torch.save(weights.state_dict(), "pickled/pytorch_model.bin")
    assert (before := checksum("base")) == checksum("sharded") == checksum("pickled") is not None
    weights.lm_head.weight.data[7, 3] += 1
    weights.save_pretrained("base")
    assert checksum("base") != before


def test_a_renamed_run_finds_the_base_in_its_own_folder():
    launch()
    launch(*LORA, "--model_name_or_path", "run")
    Path("run").rename("renamed")
    assert find_base("renamed").name == "renamed/previous-1"


def test_an_adapter_keeps_the_commit_of_a_base_on_the_hub(model, tmp_path, monkeypatch):  # noqa: F811
    """The hub is its cache, as it is offline."""
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    repository, first, second = Path("hub/models--us--tiny"), "a" * 40, "b" * 40
    for commit in (first, second):
        shutil.copytree(model, repository / "snapshots" / commit)
    other = AutoModelForCausalLM.from_pretrained(model)
    other.model.norm.weight.data *= 2
    other.save_pretrained(repository / "snapshots" / second)
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(first)
    launch(*LORA, *SAVING, "--model_name_or_path", "us/tiny")
    launch(*(full := (*SAVING, "--model_name_or_path", "us/tiny", "--beta", 0.1, "--output_dir", "full")))
    (repository / "refs/main").write_text(second)

    export("run", "plain")
    expected = logprobs(PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(model), "run"))
    torch.testing.assert_close(logprobs(AutoModelForCausalLM.from_pretrained("plain")), expected, atol=1e-4, rtol=0)
    resume = *LORA, *SAVING, "--model_name_or_path", "us/tiny", "--resume_from_checkpoint"
    for flags in (resume, ("--use_peft", "--model_name_or_path", "run"), (*full, "--resume_from_checkpoint")):
        assert checked(*flags).config.model.model_revision == first
    loaded = []
    monkeypatch.setattr(evaluation, "load_model", lambda run: loaded.append(load_model(run)) or loaded[-1])
    evaluate("--model", "run", "--baseline", "us/tiny", "--samples", 1)
    evaluate("--model", "us/tiny", "--model_revision", first, "--samples", 1)
    evaluate("--model", "us/tiny", "--samples", 1)
    norms = [next(weight for name, weight in one.named_parameters() if "model.norm" in name) for one in loaded]
    assert [torch.equal(norm, other.model.norm.weight) for norm in norms] == [False, False, False, True]


def test_an_evaluation_needs_no_flag_of_the_run_again(capsys):
    launch(*LORA, "--test_split_size", 3, "--system_prompt", "Be brief.")
    report, held_out = evaluate("--model", "run", "--samples", 1)
    assert (report["prompts"], held_out[0]["prompt"][0]["content"]) == (3, "Be brief.")
    assert "3 held-out prompts, with 1 sample each" in capsys.readouterr().out
    assert evaluate("--model", "run", "--samples", 1, "--test_split_size", 0)[0]["prompts"] == 8
    prompts = [*(one["prompt"][1]["content"] for one in held_out), "One?", "Two?", "Three?", "Four?"]
    Path("other.csv").write_text("prompt,answer\n" + "".join(f"{prompt},1\n" for prompt in prompts))
    assert evaluate("--model", "run", "--samples", 1, "--dataset_name", "other.csv")[0]["prompts"] == 7
    launch(*LORA, "--model_name_or_path", "run", "--output_dir", "second", "--system_prompt", "Be brief.")
    evaluate("--model", "second", "--baseline", "run", "--samples", 1)
    assert "8 training prompts" in capsys.readouterr().out

    Path("run/resolved_config.yaml").write_text("load_in_4bit: true\n")
    for flags, expected in ([], True), (["--load_in_4bit=false"], False):
        settings = read_yaml(Path("recipe.yaml")) | read_flags(["--model_name_or_path=run", *flags])
        assert evaluation._as_trained(prepare(settings, Path(), trains=False)).config.model.load_in_4bit == expected


@pytest.mark.parametrize(
    "options",
    [
        {"modules_to_save": ["lm_head"]},
        {"modules_to_save": ["embed_tokens"]},
        {"modules_to_save": ["embed_tokens", "lm_head"]},
        {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True},
        {"target_modules": ["embed_tokens"]},
        {"target_modules": ["lm_head", "q_proj"]},
    ],
    ids=str,
)
@pytest.mark.filterwarnings("ignore::UserWarning:peft")
def test_tied_embeddings_are_exported_as_peft_trained_them(options):
    adapted = save_adapter(saved_base(torch.float32, tie_word_embeddings=True), "adapter", 0.01, **options)
    export("adapter", "plain")
    plain = AutoModelForCausalLM.from_pretrained("plain")
    torch.testing.assert_close(logprobs(plain), logprobs(adapted), atol=1e-4, rtol=0)


@pytest.mark.parametrize("is_tied", [False, True])
@pytest.mark.filterwarnings("ignore::UserWarning:peft")
def test_an_adapter_with_added_tokens_is_exported(is_tied):
    base = saved_base(torch.float32, tie_word_embeddings=is_tied)
    base.resize_token_embeddings(base.config.vocab_size + 3)
    adapted = save_adapter(base, "adapter", 0.01)
    export("adapter", "plain")
    plain = AutoModelForCausalLM.from_pretrained("plain")
    torch.testing.assert_close(logprobs(plain), logprobs(adapted), atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"lora_bias": True}, "`lora_bias` cannot be merged. Try PEFT's"),
        ({"init_lora_weights": "pissa_niter_4"}, "PiSSA"),
    ],
)
@pytest.mark.filterwarnings("ignore::UserWarning:peft")
def test_an_adapter_that_cannot_be_exported_says_why(options, cause):
    save_adapter(saved_base(torch.float32), "adapter", 0.01, **options)
    assert cause in export_refusal("adapter", "plain")


def test_lora_settings_that_do_nothing_are_named(caplog):
    checked("--lora_r", 4)
    assert "`lora_r` is ignored, and all weights are trained" in caplog.text
    config = LoraConfig(target_modules=["q_proj"], modules_to_save=["norm", "lm_haed"])
    warn_of_idle_targets(get_peft_model(tiny_model(), config))
    assert [record.args[0] for record in caplog.records if record.name == "recipes.run.adapters"] == ["lm_haed"]
