"""Every family trains on its own logprobs, by the paths that docs/models.md gives it."""

import re
from pathlib import Path

import pytest
import torch
from datasets import Dataset
from peft import LoraConfig
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, FineGrainedFP8Config

from rollout import Prompt, RolloutConfig, RolloutError, RolloutSampler, Sampling
from rollout.backends.resident.eligibility import why_not_this_model
from rollout.images import media_bans
from rollout.model.check import LogprobCheck
from rollout.model.policy import Policy
from rollout.model.spec import ModelSpec
from tests.helpers.families import FAMILIES, family_model, gemma_3_with_processor
from tests.helpers.images import picture
from tests.helpers.mistral import save_tekken_model
from tests.helpers.models import BOS, gaps, random_prompt, randomise, tiny_model, tiny_tokenizer
from tests.helpers.parity import compare, run, scripted
from tests.helpers.training import GAP, RATIO, build_trainer, logged

pytestmark = pytest.mark.cpu
_PAGE = (Path(__file__).parents[2] / "docs/models.md").read_text()
_ROWS = re.findall(r"^\|[^|]+\| `(?!model_type)(.+)` \|(.+)\|$", _PAGE, re.M)
TABLE = {name: [cell.strip() for cell in cells.split("|")] for names, cells in _ROWS for name in names.split("`, `")}
QUICK = {"max_steps": 2, "max_completion_length": 12, "pad_to_multiple_of": 4}
PROMPTS, FREE = [random_prompt(100), random_prompt(6)], Sampling(max_tokens=6, ignore_eos=True)
LONG_ROPE = {"rope_type": "longrope", "rope_theta": 1e4, "short_factor": [1.0] * 16, "long_factor": [9.0] * 16}


def test_the_table_has_the_tested_families():
    assert TABLE.keys() == FAMILIES.keys()
    assert len(TABLE) >= 20


@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_trains_as_the_table_says(tmp_path, caplog, family):
    on_gpu, on_cpu, packed, _ = TABLE[family]
    # vLLM runs these in bf16, where a tiny random router now and then chooses otherwise than in float32.
    all_active = {"num_experts_per_tok": 4} if family.startswith("qwen3_5_moe") else {}
    model, untouched = family_model(family, **all_active), family_model(family)
    before = untouched(input_ids=torch.tensor(PROMPTS[1:])).logits
    trainer = build_trainer(tmp_path, model, **QUICK)
    trainer.train()
    decoder = trainer.sampler.stats.decoder if trainer.sampler else "TRL's"
    if trainer.sampler:
        trainer.sampler.close()
        is_bf16 = decoder == "engine" and Policy(model).spec.state_bytes  # vLLM's only kernel for a CPU
        assert max(logged(trainer, "rollout/logprob_gap")) < (0.08 if is_bf16 else 1e-4)
    assert min(logged(trainer, "grad_norm")) > 0
    assert decoder == on_cpu
    assert caplog.text.count("Going on with") == ["engine", "transformers", "TRL's"].index(decoder)
    assert (why_not_this_model(model.config, {}) is None) == (on_gpu == "resident")
    assert trainer._update.planner.packs == (packed == "yes")
    # The engine has left Transformers as it was, for models old and new.
    assert untouched(input_ids=torch.tensor(PROMPTS[1:])).logits.equal(before)
    assert type(family_model(family).config) is type(untouched.config)


def test_weights_that_a_loader_reports_but_never_writes_are_found(tmp_path):
    with pytest.raises(RolloutError, match=r"unwritten: .*sinks"):
        build_trainer(tmp_path, family_model("gpt_oss", torch.bfloat16), use_vllm=True)


@pytest.mark.parametrize(
    ("family", "overrides"),
    [
        ("phi3", {"rope_parameters": LONG_ROPE, "original_max_position_embeddings": 128}),
        ("llama", {"rope_parameters": {"rope_type": "dynamic", "rope_theta": 1e4, "factor": 4.0}}),
        ("qwen3", {"rope_parameters": {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0, "attn_factor": 0.87,
                                       "original_max_position_embeddings": 128}}),
        ("qwen2", {"rope_parameters": {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0,
                                       "original_max_position_embeddings": 512}}),
    ],
    ids=["longrope", "dynamic", "attn_factor", "a longer context by yarn"],
)  # fmt: skip
def test_the_engine_has_the_policys_rotary_frequencies(family, overrides):
    model = tiny_model(family, **overrides)
    with RolloutSampler(model, tiny_tokenizer(), RolloutConfig(decoder="engine")) as sampler:
        assert gaps(model, sampler.generate(PROMPTS, FREE)).max() < 1e-3
        assert gaps(model, sampler.generate(PROMPTS, Sampling(max_tokens=4, temperature=3)), 3).max() < 1e-3


def test_a_small_cache_of_states_limits_the_rows_and_no_row_starts_from_anothers_state():
    model = family_model("qwen3_5_text")
    config = RolloutConfig(decoder="engine", max_model_len=256, engine_kwargs={"kv_cache_memory_bytes": 1 << 23})
    with RolloutSampler(model, tiny_tokenizer(), config) as sampler:
        engine = sampler._core.backend._engine.llm.llm_engine.vllm_config
        assert engine.scheduler_config.max_num_seqs == engine.cache_config.num_gpu_blocks < 256
        sampler.generate(PROMPTS, FREE, n=8)  # which leaves a state in every block
        assert gaps(model, sampler.generate([[9]], FREE, n=2)).mean() < 0.08


@pytest.mark.parametrize("decoder", ["engine", "transformers"])
@pytest.mark.parametrize(("template", "factors"), [("", "short"), ("x" * 40, "long")], ids=["padding", "template"])
def test_longrope_keeps_one_set_of_factors_wherever_a_batch_ends(tmp_path, capsys, decoder, template, factors):
    model, tokenizer = (
        tiny_model("phi3", rope_parameters=LONG_ROPE, original_max_position_embeddings=64),
        tiny_tokenizer(),
    )
    tokenizer.chat_template = template + tokenizer.chat_template
    data = Dataset.from_list([{"prompt": [{"role": "user", "content": text}]} for text in ("a", "bc")])
    options = {"train_dataset": data, "eval_dataset": data, "processing_class": tokenizer}
    settings = {"decoder": decoder, "pad_to_multiple_of": 128, "max_steps": 2, **RATIO}
    trainer = build_trainer(tmp_path, model, trainer_options=options, **settings)
    trainer.train()
    trainer.evaluate()
    assert f"LongRoPE keeps to its {factors} factors" in capsys.readouterr().out
    assert trainer.sampler.stats.decoder == decoder
    assert max(logged(trainer, GAP) + logged(trainer, f"eval_{GAP}")) < 1e-3
    assert model.model.rotary_emb.rope_type == "longrope"


def test_a_row_past_longropes_switch_is_never_scored_with_the_short_factors(tmp_path):
    def rollout(prompts, trainer):
        return scripted()(["x" * 100 + prompt for prompt in prompts], trainer)

    def model():
        return tiny_model("phi3", rope_parameters=LONG_ROPE, original_max_position_embeddings=64)

    with pytest.raises(ValueError, match=r"short factors, which end at 64.*`vllm_max_model_length`"):
        run(tmp_path, model, rollout=rollout)
    compare(tmp_path, model=model, rollout=rollout, vllm_max_model_length=128)
    with pytest.raises(ValueError, match="every dataset that you evaluate on"):
        build_trainer(tmp_path, model(), decoder="transformers").evaluate(Dataset.from_dict({"prompt": ["x" * 70] * 2}))


def test_padding_past_the_context_does_not_set_dynamic_scaling_off(tmp_path):
    model = tiny_model(
        rope_parameters={"rope_type": "dynamic", "rope_theta": 1e4, "factor": 4.0}, max_position_embeddings=64
    )
    trainer = build_trainer(tmp_path, model, decoder="transformers", pad_to_multiple_of=128, max_steps=1, **RATIO)
    trainer.train()
    assert max(logged(trainer, GAP)) < 1e-3


@pytest.mark.parametrize("decoder", ["engine", "transformers"])
def test_a_mistral_folder_with_its_own_tokenizer_class_trains_and_samples(tmp_path, decoder):
    folder, chat = save_tekken_model(tmp_path / "model"), [{"role": "user", "content": "hi"}]
    options = {
        "train_dataset": Dataset.from_dict({"prompt": [chat] * 2}),
        "eval_dataset": None,
        "processing_class": None,
    }
    trainer = build_trainer(tmp_path, folder, trainer_options=options, decoder=decoder, max_steps=1)
    trainer.train()
    trainer.sampler.close()
    start = trainer.processing_class.convert_tokens_to_ids(["<s>", "[INST]"])
    assert trainer._buffered_inputs[0]["prompt_ids"][0][-5:-3].tolist() == start
    with RolloutSampler(
        trainer.model, AutoTokenizer.from_pretrained(folder), RolloutConfig(decoder=decoder)
    ) as sampler:
        assert sampler.generate([chat], FREE)[0].prompt_token_ids[:2] == start


def test_a_quantised_checkpoint_is_found_before_an_engine_starts(tmp_path, capsys):
    model = tiny_model()
    model.quantization_method = FineGrainedFP8Config().quant_method  # on a CPU, loading one would dequantise it
    assert build_trainer(tmp_path, model).sampler.plan is None
    assert "quantised with fp8" in capsys.readouterr().out


def test_remote_code_trains(tmp_path, caplog):
    (tmp_path / "own.py").write_text(
        "from transformers import LlamaConfig, LlamaForCausalLM\n"
        "class OwnConfig(LlamaConfig):\n    model_type = 'own'\n"
        "class OwnForCausalLM(LlamaForCausalLM):\n    config_class = OwnConfig\n"
    )
    model = tiny_model()
    model.config.auto_map = {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnForCausalLM"}
    model.save_pretrained(tmp_path)
    (file := tmp_path / "config.json").write_text(file.read_text().replace('"llama"', '"own"'))
    trainer = build_trainer(tmp_path, AutoModelForCausalLM.from_pretrained(tmp_path, trust_remote_code=True), **QUICK)
    trainer.train()
    assert trainer.sampler.stats.decoder == "transformers"
    assert caplog.text.count("Going on without vLLM") == 1


def test_a_trainer_falls_back_at_its_first_rollout_and_resumes_as_it_would_have(tmp_path, monkeypatch):
    """As it does where the policy is placed or sharded only when training starts."""

    def train(**options):
        with monkeypatch.context() as patch:
            patch.setattr("rollout.model.check.LogprobCheck.can_score", lambda _: False)
            trainer = build_trainer(tmp_path, family_model("gpt_oss"), save_strategy="steps", save_steps=1, **QUICK)
        assert trainer.sampler.plan
        trainer.train(**options)
        assert trainer.sampler.stats.decoder == "transformers"
        return trainer._logs["completion"]

    assert train() == train(resume_from_checkpoint=tmp_path / "checkpoint-1")


def test_an_activated_lora_is_left_to_trl(tmp_path):
    adapter = LoraConfig(task_type="CAUSAL_LM", alora_invocation_tokens=[BOS])
    trainer = build_trainer(tmp_path, trainer_options={"peft_config": adapter}, **QUICK)
    trainer.train()
    assert trainer.sampler is None
    assert min(logged(trainer, "grad_norm")) > 0


def test_gemma_3_with_its_processor_gets_the_engine_without_a_cache_folder(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("VLLM_CACHE_ROOT", str(tmp_path / "file/cache"))
    model, processor = gemma_3_with_processor()
    with RolloutSampler(model, processor, RolloutConfig(decoder="engine")) as sampler:
        assert gaps(model, sampler.generate(PROMPTS, FREE)).max() < 1e-3
        with pytest.raises(ValueError, match="both ways within an image"):
            sampler.generate([Prompt("a<start_of_image>b", images=[picture(16, 16, 0)])])


def test_gemma_3_attends_both_ways_within_an_image_in_the_check_and_is_left_to_trl_on_a_cpu(tmp_path, caplog):
    (model, processor), images = gemma_3_with_processor(), [picture(16, 16, 0)]
    inputs = processor(text=["a<start_of_image>b"], images=[images], return_tensors="pt")
    checked = LogprobCheck(Policy(model), processor, [], {})._logits(inputs.input_ids[0].tolist(), 2, images)
    torch.testing.assert_close(checked, model(**inputs).logits[0, -2:])

    processor.chat_template, processor.tokenizer.pad_token = "a<start_of_image>b", "<pad>"
    data = Dataset.from_list([{"prompt": [{"role": "user", "content": "b"}], "images": images}])
    options = {"processing_class": processor, "train_dataset": data, "eval_dataset": None}
    assert build_trainer(tmp_path, model, trainer_options=options).sampler is None
    assert "both ways within an image" in caplog.text


def test_a_trainer_samples_no_token_that_stands_for_media(tmp_path):
    gemma_4 = AutoConfig.for_model("gemma4", text_config={})
    assert set(media_bans(gemma_4)) == {gemma_4.image_token_id, gemma_4.video_token_id, gemma_4.audio_token_id}

    model, processor = gemma_3_with_processor()
    processor.tokenizer.pad_token = "<pad>"
    trainer = build_trainer(tmp_path, model, use_vllm=True, trainer_options={"processing_class": processor})
    with trainer.sampler as sampler:
        drawn = {token for one in sampler.generate(PROMPTS, n=128) for token in one.token_ids}
        assert sampler.default_sampling.logit_bias == {model.config.image_token_id: -100}
    assert model.config.image_token_id not in drawn


def test_the_spec_gives_each_layer_its_own_sizes():
    gemma = ModelSpec.from_config(family_model("gemma4_text").config)
    assert [(one.mixer, one.head_size, one.kv_source, one.mlp_width) for one in gemma.layers] == [
        ("window", 32, None, 192), ("full", 64, None, 192), ("window", 32, 0, 384), ("full", 64, 1, 384),
    ]  # fmt: skip
    assert gemma.kv_bytes(torch.bfloat16) == 2 * 2 * (32 + 64) * 2
    qwen = ModelSpec.from_config(AutoConfig.for_model("qwen3_5_text", num_hidden_layers=24, linear_num_value_heads=16))
    assert qwen.state_bytes == 18 << 20


def test_too_many_rows_are_refused_before_any_is_read():
    sampler = RolloutSampler(randomise(tiny_model(), 0), tiny_tokenizer(), RolloutConfig(decoder="transformers"))
    for rows in ([None] * 2_000_000, iter(lambda: None, 0)):
        with pytest.raises(ValueError, match="The limit is 1048576"):
            sampler.generate(rows)
