"""The engine's life and its weights: a sync is complete or it raises."""

import copy
import gc
import os
import random
import runpy
import sys
import types
import weakref

import numpy as np
import pytest
import torch
import torch.distributed as dist
from peft import IA3Config, LoraConfig, PromptTuningConfig, get_peft_model
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

from rollout import RolloutConfig, RolloutError, RolloutSampler, Sampling
from rollout.model.policy import Policy
from rollout.model.weights import WeightStream
from tests.helpers.families import EXPERTS
from tests.helpers.launching import run_python
from tests.helpers.models import gaps, random_prompt, randomise, tiny_model, tiny_tokenizer

pytestmark = pytest.mark.cpu
PROMPTS, FREE = [random_prompt(140), random_prompt(6)], Sampling(max_tokens=6, ignore_eos=True)


def open_sampler(model, **config):
    return RolloutSampler(model, tiny_tokenizer(), RolloutConfig(max_model_len=256, **config))


def assert_current(sampler, model):
    sampler.sync_weights()
    assert gaps(model, sampler.generate(PROMPTS, FREE, n=2)).max() < 1e-3


@pytest.mark.parametrize(("family", "overrides"), [("qwen3", {"tie_word_embeddings": False}), ("mixtral", EXPERTS)])
def test_the_engine_follows_the_policy(family, overrides):
    model = tiny_model(family, **overrides)
    with open_sampler(model) as sampler:
        randomise(model, 2)
        assert gaps(model, sampler.generate(PROMPTS, FREE)).max() < 1e-3  # the first call syncs by itself
        assert sampler.stats.decoder == "engine"
        assert_current(sampler, randomise(model, 1))


def test_persistent_buffers_are_sent():
    model = tiny_model("apertus", tie_word_embeddings=False)
    for layer in model.model.layers:
        layer.mlp.act_fn.bfloat16()  # as vLLM holds it, whatever the model's type
    with open_sampler(model) as sampler:
        before = sampler.generate(PROMPTS, FREE)
        for layer in model.model.layers:
            layer.mlp.act_fn.beta.fill_(3.0)
        assert gaps(model, before).mean() > 0.05
        assert_current(sampler, model)


def test_a_failed_sync_raises_and_nothing_is_sampled_until_one_succeeds(monkeypatch):
    model = tiny_model()
    attention = model.model.layers[1].self_attn
    with open_sampler(model) as sampler:
        with monkeypatch.context() as patch:  # one third of a fused weight
            patch.delitem(attention._modules, "k_proj")
            for call in (sampler.sync_weights, lambda: sampler.generate(PROMPTS)):
                with pytest.raises(RolloutError, match=r"lacks .*layers\.1\.self_attn\.k_proj\.weight"):
                    call()
        with monkeypatch.context() as patch:  # what ZeRO-3 leaves in place of a weight
            patch.setitem(attention.o_proj._parameters, "weight", torch.nn.Parameter(torch.empty(0)))
            with pytest.raises(RolloutError, match=r"o_proj\.weight has shape \[0\]"):
                sampler.sync_weights()
        assert_current(sampler, model)

        from rollout.backends.vllm.loading import reload_over_nans

        llm = sampler._core.backend._engine.llm
        with pytest.raises(RolloutError, match=r"unwritten: model\.norm\.weight"):
            reload_over_nans(llm, [item for item in WeightStream(Policy(model)) if item[0] != "model.norm.weight"])

        from vllm import SamplingParams

        llm.llm_engine.add_request("stray", {"prompt_token_ids": PROMPTS[0]}, SamplingParams(ignore_eos=True))
        llm.llm_engine.step()
        with pytest.raises(RolloutError, match="could not reset its prefix cache"):
            sampler.sync_weights()
        llm.llm_engine.abort_request(["stray"])
        assert_current(sampler, model)


@pytest.fixture
def tf32():
    """As `tf32=True` and `torch_compile=True` set it on a GPU."""
    torch.backends.cuda.matmul.fp32_precision, torch.backends.fp32_precision = "none", "tf32"
    yield
    for backend in (torch.backends, torch.backends.cuda.matmul, torch.backends.mkldnn.matmul):
        backend.fp32_precision = "none"


@pytest.mark.usefixtures("tf32")
def test_start_and_close_leave_the_process_as_it_was():
    model = tiny_model()

    def snapshot():
        environment = {
            name: value for name, value in os.environ.items() if name in ("RANK", "LOCAL_RANK", "LD_PRELOAD")
        }
        states = random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()
        return environment, states, torch.get_num_threads(), torch.set_num_threads, dist.is_initialized()

    before = snapshot()
    sampler = open_sampler(model)
    with pytest.raises(RolloutError, match=r"close\(\)"):
        open_sampler(model)
    sampler.close()
    sampler.close()
    assert snapshot() == before
    assert torch.backends.cuda.matmul.fp32_precision == "tf32"
    with pytest.raises(RolloutError, match="closed"):
        sampler.generate(PROMPTS)


@pytest.mark.parametrize("is_ready", [True, False])
def test_an_engine_that_runs_another_function_than_the_policy_is_left_or_refused(monkeypatch, caplog, is_ready):
    """A policy that cannot run when the sampler is built judges at the first sync."""

    def sample(**config):
        model = tiny_model()
        model.model.rotary_emb.inv_freq *= 2  # which the config does not say
        monkeypatch.setattr("rollout.backends.base.find_other_module", lambda *_: None)  # or that would find it
        model.model.norm.to(torch.float32 if is_ready else torch.float64)
        with open_sampler(model, **config) as sampler:
            model.model.norm.float()
            assert gaps(model, sampler.generate(PROMPTS, FREE)).max() < 1e-3
            return sampler.stats.decoder

    assert sample() == "transformers"
    assert caplog.text.count("Going on without vLLM") == 1
    with pytest.raises(RolloutError, match="does not run this model as Transformers does"):
        sample(decoder="engine")


def test_an_interrupted_sync_leaves_the_sampler_usable(monkeypatch):
    from vllm.model_executor.model_loader.reload import layerwise

    def interrupt(*_):
        raise KeyboardInterrupt

    with open_sampler(model := tiny_model()) as sampler:
        with monkeypatch.context() as patch:
            patch.setattr(layerwise, "_copy_and_restore_kernel_tensors", interrupt)
            with pytest.raises(KeyboardInterrupt):
                sampler.sync_weights()
        assert gaps(randomise(model, 1), sampler.generate(PROMPTS, FREE)).max() < 1e-3
        assert sampler.stats.decoder == "engine"


def test_a_second_start_has_the_same_key_in_vllms_compile_cache():
    def key(**overrides):
        with open_sampler(tiny_model(**overrides)) as sampler:
            return sampler._core.backend._engine.llm.llm_engine.vllm_config.model_config.compute_hash()

    assert key() == key(seed=1) != key(rms_norm_eps=1e-3)


@pytest.mark.usefixtures("real_freezing")
def test_a_small_cache_says_that_it_cut_a_row_and_close_frees_the_synced_weights(caplog):
    config = RolloutConfig(engine_kwargs={"kv_cache_memory_bytes": 1 << 18})
    with RolloutSampler(tiny_model(), tiny_tokenizer(), config) as sampler:
        sampler.generate([random_prompt(100)], Sampling(max_tokens=4, ignore_eos=True))
        assert "cut at" not in caplog.text
        sampler.generate([random_prompt(120)], Sampling(max_tokens=20, ignore_eos=True))
        assert "cut at 128 tokens" in caplog.text
        (weights,) = sampler._core.backend._engine.llm.apply_model(
            lambda model: list(map(weakref.ref, model.parameters()))
        )
    gc.collect()
    assert [weight() for weight in weights] == [None] * len(weights)


@pytest.mark.usefixtures("real_freezing")
def test_the_callers_process_group_outlives_a_dropped_sampler():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        model = tiny_model()
        open_sampler(torch.nn.parallel.DistributedDataParallel(model))
        with open_sampler(torch.compile(model)) as sampler:
            assert_current(sampler, model)
        dist.barrier()
    finally:
        from vllm.distributed.parallel_state import destroy_distributed_environment

        destroy_distributed_environment()


@pytest.mark.parametrize("options", [{}, {"use_dora": True}, {"modules_to_save": ["lm_head", "norm"]}], ids=str)
def test_adapters_are_merged_into_a_copy(options):
    config = LoraConfig(target_modules="all-linear", **options)
    model = randomise(get_peft_model(tiny_model(tie_word_embeddings=False, dtype=torch.float32), config), 1)
    before = copy.deepcopy(model.state_dict())
    streamed = dict(WeightStream(Policy(model)))
    torch.testing.assert_close(model.state_dict(), before, atol=0, rtol=0)
    torch.testing.assert_close(streamed, dict(model.merge_and_unload().state_dict()))


@pytest.mark.filterwarnings("ignore:.*tie_word_embeddings")
@pytest.mark.parametrize(
    ("config", "message"),
    [
        (LoraConfig(modules_to_save=["lm_head"]), "ensure_weight_tying"),
        (LoraConfig(target_modules=["embed_tokens"]), "trains them apart"),
        (PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2), "prompt or prefix tuning"),
        (IA3Config(task_type="CAUSAL_LM"), "only LoRA"),
    ],
)
def test_adapters_that_the_engine_cannot_hold_are_refused_at_start_up(config, message):
    with pytest.raises(ValueError, match=message):
        open_sampler(get_peft_model(tiny_model(), config))


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"decoder": "resident"}, "needs an NVIDIA GPU"),
        ({"engine_kwargs": {"logprobs_mode": "raw_logprobs"}}, "cannot change 'logprobs_mode'"),
        ({"engine_kwargs": {"enforce_eager": False}}, "would keep old weights"),
        ({"engine_kwargs": {"max_model_len": 99}}, "comes from the sampler's `max_model_len`"),
        ({"engine_kwargs": {"kv_cache_memory_bytes": 1 << 18}}, "KV cache holds 128 tokens"),
    ],
)
def test_settings_that_cannot_be_honoured_are_refused(config, message):
    with pytest.raises(ValueError, match=message):
        open_sampler(tiny_model(), **config)


def test_many_syncs_leave_a_bfloat16_base_bit_identical():
    model = randomise(get_peft_model(tiny_model(dtype=torch.bfloat16), LoraConfig(target_modules="all-linear")), 1)
    before, stream = copy.deepcopy(model.state_dict()), WeightStream(Policy(model))
    for _ in range(100):
        merged = dict(stream)
    next(iter(stream))  # a sync that fails midway
    torch.testing.assert_close(model.state_dict(), before, atol=0, rtol=0)
    assert merged["model.layers.0.mlp.up_proj.weight"].dtype == torch.float32  # rounded once, by the engine


def test_four_bit_weights_are_dequantised_and_then_merged(tmp_path):
    tiny_model().save_pretrained(tmp_path)
    quantization = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    base = AutoModelForCausalLM.from_pretrained(tmp_path, quantization_config=quantization, device_map="cpu")
    model = get_peft_model(base, LoraConfig(target_modules="all-linear", init_lora_weights=False)).eval()
    with open_sampler(model) as sampler:
        assert_current(sampler, model)


def test_float32_master_weights_go_into_a_bfloat16_engine():
    model = tiny_model()
    with open_sampler(model, engine_kwargs={"dtype": "bfloat16"}) as sampler:
        assert 1e-3 < gaps(model, sampler.generate(PROMPTS, FREE, n=4)).mean() < 0.05


@pytest.mark.parametrize(
    ("version", "problem"), [("0.25.1", "is installed"), ("0.36.0", "is installed"), ("0.30.0", "lacks")]
)
def test_a_vllm_that_will_not_do_is_named_with_the_range(monkeypatch, version, problem):
    import rollout.backends.vllm.internals as internals

    monkeypatch.setitem(sys.modules, "vllm", types.SimpleNamespace(__version__=version))
    with pytest.raises(RolloutError, match=rf"vLLM {version} {problem}.* 0\.26 to 0\.35"):
        runpy.run_path(internals.__file__)


def test_without_vllm_the_transformers_decoder_serves_and_nothing_imports_it_or_trl():
    script = """
import sys
import rollout
assert not {"vllm", "trl"} & set(sys.modules)
sys.modules["vllm"] = None
from tests.helpers.launching import run_python
from tests.helpers.models import gaps, tiny_model, tiny_tokenizer
sampler = rollout.RolloutSampler(model := tiny_model(), tiny_tokenizer())
assert gaps(model, sampler.generate(["hi"], rollout.Sampling(max_tokens=4), n=2)).max() < 1e-3
print(sampler.stats.decoder)
"""
    assert run_python("-c", script).endswith("transformers\n")
