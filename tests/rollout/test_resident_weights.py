"""How the resident decoder gets the policy's weights: in place, with adapters beside them, in 4 bits, or as a copy."""

import copy
import sys
import threading
import weakref
from functools import partial

import pytest
import torch
from peft import LoraConfig
from transformers import AutoModelForCausalLM, AutoTokenizer

from rollout import RolloutConfig, RolloutError, RolloutSampler, Sampling
from rollout.backends import planning
from rollout.backends.resident.linear import Linear
from rollout.backends.resident.ops import plain
from rollout.backends.resident.stepper import Stepper
from rollout.memory import plan
from rollout.memory.offload import HostOffload
from rollout.model.policy import Policy
from tests.helpers.adapters import train_adapters, with_lora
from tests.helpers.families import family_model
from tests.helpers.four_bit import in_four_bits
from tests.helpers.models import DEVICE, gaps, random_prompt, randomise, tiny_model, tiny_tokenizer
from tests.helpers.resident import allow_resident, decoder_of, resident_sampler
from tests.helpers.training import build_trainer, logged

pytestmark = pytest.mark.skipif(DEVICE.type != "cpu", reason="they hold float32 logprobs to the policy's")
PROMPTS, SHORT = [random_prompt(70), [5]], Sampling(max_tokens=5, ignore_eos=True)
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"


def copied(sampler):
    """The matrices that the decoder has a copy of."""
    entries = sampler._core.backend._built.weights.entries
    return {entry.name.split(".")[-2] for entry in entries if entry.merged or (entry.copy and len(entry.copy[0]) == 2)}


def assert_is_the_policy(sampler, model):
    assert gaps(model, sampler.generate(PROMPTS, SHORT, n=2)).max() < 1e-3
    assert sampler.stats.decoder == "resident"


def test_weights_are_read_in_place_and_a_sync_keeps_the_decoder(monkeypatch):
    model = tiny_model("qwen2", tie_word_embeddings=False)
    with resident_sampler(model, tiny_tokenizer(), monkeypatch) as sampler:
        decoder, held = decoder_of(sampler), sampler._core.backend._built.weights.by_name
        assert held["layers.1.self_attn.qkv_proj.weight"].pieces[1] is model.model.layers[1].self_attn.k_proj.weight
        assert sampler._core.backend.plan.demand.weights == 2 * 4 * (128 + 64 + 64), "only the biases are joined"
        for seed in (1, 2):
            randomise(model, seed)
            sampler.sync_weights()
            assert_is_the_policy(sampler, model)
        assert decoder_of(sampler) is decoder


@pytest.mark.parametrize(
    ("family", "options", "copies"),
    [
        ("qwen2", {}, set()),
        ("phi3", {"use_rslora": True}, set()),
        ("qwen3_5_text", {"r": 20}, set()),
        ("gemma4_text", {}, {"per_layer_model_projection"}),
        ("llama", {"target_modules": ["q_proj", "v_proj", "up_proj"], "rank_pattern": {"v_proj": 70}}, set()),
        ("llama", {"target_modules": ["k_proj", "embed_tokens"], "modules_to_save": ["lm_head"]}, {"embed_tokens"}),
        ("llama", {"target_modules": ["v_proj"], "use_dora": True}, {"qkv_proj"}),
        ("llama", {"target_modules": [], "target_parameters": ["mlp.down_proj.weight"]}, {"down_proj"}),
    ],
)
def test_lora_is_applied_unmerged_where_the_kernels_can(family, options, copies, monkeypatch):
    model = with_lora(family_model(family, tie_word_embeddings=False), **options)
    with resident_sampler(model, tiny_tokenizer(), monkeypatch) as sampler:
        decoder = decoder_of(sampler)
        assert_is_the_policy(sampler, train_adapters(model, 1))
        assert copied(sampler) == copies
        assert decoder_of(sampler) is decoder


def test_it_follows_adapters_that_are_switched_scaled_or_merged(monkeypatch):
    model = with_lora(tiny_model())
    with resident_sampler(model, tiny_tokenizer(), monkeypatch) as sampler:
        with model.disable_adapter():
            assert_is_the_policy(sampler, model)
        model.add_adapter("other", LoraConfig(r=16, target_modules=["q_proj", "down_proj"]))
        train_adapters(model.eval(), 1).base_model.set_adapter(["default", "other"])
        assert_is_the_policy(sampler, model)
        model.base_model.model.model.layers[0].self_attn.q_proj.set_scale("other", 3)
        assert_is_the_policy(sampler, model)
        model.merge_adapter()
        assert_is_the_policy(sampler, model)
        with model.disable_adapter(), pytest.raises(RolloutError, match="unmerge_adapter"):
            sampler.generate(PROMPTS, SHORT)


def untie(model):
    model.lm_head.weight = torch.nn.Parameter(1.3 * model.lm_head.weight.detach())
    return model


@pytest.mark.parametrize(
    "change",
    [
        untie,
        partial(with_lora, modules_to_save=["lm_head"]),
        partial(with_lora, target_modules=["embed_tokens"]),
        partial(with_lora, trainable_token_indices=[5]),
    ],
)
def test_a_later_change_that_the_decoder_cannot_follow_is_refused(change, monkeypatch):
    with resident_sampler(model := tiny_model(), tiny_tokenizer(), monkeypatch) as sampler:
        change(model)
        with pytest.raises(RolloutError, match="its embeddings"):
            sampler.generate(PROMPTS, SHORT)


def test_a_call_that_joins_an_open_request_has_the_adapter_that_is_on_then(monkeypatch):
    model = with_lora(tiny_model()).requires_grad_(False)
    with resident_sampler(model, tiny_tokenizer(), monkeypatch) as sampler:
        with model.disable_adapter():
            future = sampler.submit(PROMPTS[1], Sampling(max_tokens=200, ignore_eos=True))
        assert not future.done()
        assert_is_the_policy(sampler, model)


@pytest.mark.parametrize(("quant_type", "is_nested"), [("nf4", True), ("fp4", False)])
def test_a_4_bit_base_stays_in_4_bits(quant_type, is_nested, tmp_path, monkeypatch):
    tiny_model("qwen2").save_pretrained(tmp_path)
    model = with_lora(in_four_bits(tmp_path, quant_type=quant_type, is_nested=is_nested))
    with resident_sampler(model, tiny_tokenizer(), monkeypatch) as sampler:
        assert_is_the_policy(sampler, model)
        assert not copied(sampler)
        linear = sampler._core.backend._built.weights.by_name["layers.0.mlp.down_proj.weight"]
        largest = plain.dequantised(linear.pieces[0]).view(128, 3, 64).abs().amax(2)
        torch.testing.assert_close(linear.scales.float(), torch.nn.functional.pad(largest, (0, 1)), rtol=1e-3, atol=0)
        assert_is_the_policy(sampler, model.merge_and_unload())


def test_a_4_bit_models_type_is_not_its_adapters(tmp_path):
    tiny_model("qwen3").save_pretrained(tmp_path)
    assert Policy(with_lora(in_four_bits(tmp_path, torch.float16))).dtype == torch.float16


@pytest.mark.parametrize("bits", [16, 4])
def test_a_real_models_logprobs_with_lora(bits, monkeypatch):
    base = in_four_bits(SMOLLM2) if bits == 4 else AutoModelForCausalLM.from_pretrained(SMOLLM2, dtype=torch.float32)
    model, tokenizer = with_lora(base, size=0.03, r=16), AutoTokenizer.from_pretrained(SMOLLM2)
    monkeypatch.setattr("rollout.backends.base._TRIAL_TOKENS", 1)  # the plain operations are slow
    monkeypatch.setattr("rollout.backends.base.TRIAL_PROMPTS", (4,))
    with resident_sampler(model, tokenizer, monkeypatch) as sampler:
        completions = sampler.generate(["Natalia sold 48 clips in April, and half as many in May."], SHORT, n=2)
        assert not copied(sampler)
    assert gaps(model, completions).max() < 1e-3
    with model.disable_adapter():
        assert gaps(model, completions).mean() > 0.02


def test_float32_masters_get_one_copy_with_a_proof(monkeypatch):
    model = with_lora(tiny_model())
    with resident_sampler(model, tiny_tokenizer(), monkeypatch, dtype="float16") as sampler:
        assert gaps(model, sampler.generate(PROMPTS, SHORT)).mean() < 0.01
        weights = sampler._core.backend._built.weights
        assert not any(isinstance(one, Linear) and one.adapter for one in weights.by_name.values())
        held = sum(one.nbytes for one in weights.by_name.values())
        assert held == sum(2 * one.numel() for one in model.parameters() if not one.requires_grad)
        weights._copies["norm.weight"] = weights._copies["layers.0.input_layernorm.weight"]
        with pytest.raises(RolloutError, match="checksum"):
            sampler.sync_weights()


def test_moving_the_model_frees_its_old_memory_and_the_decoder_follows(monkeypatch):
    model = tiny_model()
    with resident_sampler(model, tiny_tokenizer(), monkeypatch) as sampler:
        assert_is_the_policy(sampler, model)
        old = [weakref.ref(parameter.untyped_storage()) for parameter in model.parameters()]
        model.double().float()
        assert not any(storage() is not None for storage in old)
        assert_is_the_policy(sampler, model)
        model.load_state_dict(tiny_model(seed=1).state_dict(), assign=True)
        model.tie_weights()
        assert_is_the_policy(sampler, model)


def test_a_sleep_loses_the_cache_and_the_casts_but_not_the_decoder(monkeypatch):
    model = with_lora(family_model("qwen3_5_text"))
    with resident_sampler(model, tiny_tokenizer(), monkeypatch, enable_sleep_mode=True) as sampler:
        built = sampler._core.backend._built
        for _ in range(2):
            assert built.block.bytes.min() == 255
            assert_is_the_policy(sampler, model)
        assert sampler._core.backend._built is built


@pytest.mark.parametrize(
    "change",
    ["step", "fused step", "merge", "move", "assign", "average", "step, then adapter off", "step, then another"],
)
def test_open_requests_start_again_on_new_weights(change, monkeypatch):
    model, run, bursts = with_lora(tiny_model()), Stepper.start, []
    arrived, changed = threading.Event(), threading.Event()
    if change.endswith("another"):
        model.add_adapter("ref", LoraConfig(r=4, target_modules="all-linear"))

    def held_in_its_second_burst(*args):
        bursts.append(None)
        if len(bursts) == 2:
            arrived.set()
            changed.wait(30)
        return run(*args)

    with resident_sampler(model, tiny_tokenizer(), monkeypatch) as sampler:
        monkeypatch.setattr(Stepper, "start", held_in_its_second_burst)
        future = sampler.submit(PROMPTS[0], Sampling(max_tokens=40, ignore_eos=True), n=2)
        assert arrived.wait(30)
        if change == "merge":
            model.merge_adapter()
        elif change == "assign":
            model.load_state_dict({name: 1.1 * one for name, one in model.state_dict().items()}, assign=True)
        elif change == "average":  # as for a frozen copy that follows the trained model
            for parameter in filter(lambda one: not one.requires_grad, model.parameters()):
                parameter.data.mul_(1.1)
        elif change == "move":
            for parameter in model.parameters():
                parameter.data = parameter.data * 1.1
        else:
            for parameter in (trained := [one for one in model.parameters() if one.requires_grad]):
                parameter.grad = torch.randn_like(parameter)
            torch.optim.Adam(trained, lr=0.02, fused=change == "fused step").step()
        expected = copy.deepcopy(model)
        if change.endswith("adapter off"):  # as for a reference's logprobs
            model.base_model.disable_adapter_layers()
        elif change.endswith("another"):
            model.set_adapter("ref")
        changed.set()
        assert gaps(expected, future.result(30)).max() < 1e-3


@pytest.mark.parametrize(("rows", "is_long"), [(4, False), (68, False), (4, True)])
def test_a_trainer_merges_only_for_many_rows_or_long_ones(rows, is_long, tmp_path, monkeypatch):
    allow_resident(monkeypatch)
    monkeypatch.setattr("rollout.backends.resident.backend._FUSED_TOKENS", 3 if is_long else 512)
    settings = {"per_device_train_batch_size": rows, "num_generations": rows, "gradient_accumulation_steps": 1}
    options = {"peft_config": LoraConfig(target_modules="all-linear")}
    trainer = build_trainer(tmp_path, trainer_options=options, max_steps=2, max_completion_length=3, **settings)
    with trainer.sampler as sampler:
        trainer.train()
        assert sampler.stats.decoder == "resident"
        assert bool(copied(sampler)) == sampler.plan.merges == (rows > 64 or is_long)
    assert max(logged(trainer, "rollout/logprob_gap")) < 1e-4


def test_a_dropped_sampler_frees_its_memory_at_once(monkeypatch):
    allow_resident(monkeypatch)
    sampler = RolloutSampler(tiny_model(), tiny_tokenizer(), RolloutConfig(max_model_len=128))
    sampler.generate(PROMPTS, SHORT)
    memory = weakref.ref(sampler._core.backend._built.block.bytes.untyped_storage())
    del sampler
    assert memory() is None


def test_what_the_decoder_reads_is_neither_offloaded_nor_repacked(tmp_path, monkeypatch):
    """The usual script for a small card leaves the base in 4 bits, and the rest in float32."""
    tiny_model().save_pretrained(tmp_path)
    model, moved = with_lora(in_four_bits(tmp_path)), []
    monkeypatch.setattr(plan, "PLACEMENTS", plan.PLACEMENTS[-1:] * 4)
    monkeypatch.setattr(HostOffload, "park", lambda _, tensors: moved.extend(tensors))
    monkeypatch.setattr("rollout.backends.planning.repack_small", lambda tensors, _: moved.extend(tensors))
    with resident_sampler(model, tiny_tokenizer(), monkeypatch, dtype="float16") as sampler:
        backend = sampler._core.backend
        planning.make_room(backend.plan, backend._not_read, torch.device("meta"), backend._offload)
        read = {place[0] for entry in backend._built.weights.entries for place in entry.places}
    assert len(read) == 14
    assert set(map(id, moved)) == set(map(id, model.parameters())) - read


def test_a_script_that_asks_for_vllm_runs_without_it_and_a_failure_names_its_cause(tmp_path, monkeypatch):
    allow_resident(monkeypatch)
    monkeypatch.setitem(sys.modules, "vllm", None)
    trainer = build_trainer(tmp_path, use_vllm=True, max_steps=1, max_completion_length=3)
    with trainer.sampler as sampler:
        trainer.train()
        assert sampler.stats.decoder == "resident"
    monkeypatch.setattr(Stepper, "start", lambda *_: 1 / 0)
    with pytest.raises(RolloutError, match="ZeroDivisionError"):
        build_trainer(tmp_path, use_vllm=True)
    with pytest.raises(RolloutError, match="ZeroDivisionError"):
        RolloutSampler(tiny_model(), tiny_tokenizer(), RolloutConfig(engine_kwargs={"kv_cache_memory_bytes": 1 << 24}))
