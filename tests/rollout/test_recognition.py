"""A decoder serves only a model that it recognises, and the current one. Anything else is left to the policy."""

import pytest
import torch
from transformers import LlamaForCausalLM

from rollout import RolloutConfig, RolloutError, RolloutSampler, Sampling
from rollout.model.policy import Policy
from rollout.model.structure import FORWARD_HOOKS, fill_constants, find_hook, find_other_module, find_own_code
from rollout.model.weights import WeightStream
from tests.helpers.customising import ONLY_DECODERS_BYPASS, OWN_CODE, steering_hook
from tests.helpers.families import FAMILIES, family_model
from tests.helpers.models import gaps, random_prompt, tiny_model, tiny_tokenizer
from tests.helpers.parity import with_lora
from tests.helpers.training import build_trainer, logged

PROMPTS, FREE = [random_prompt(20), random_prompt(6)], Sampling(max_tokens=6, ignore_eos=True)
CHANGES = OWN_CODE | ONLY_DECODERS_BYPASS


def change_in(model):
    policy = Policy(model)
    fill_constants(stock := WeightStream(policy).meta_model)
    return find_hook(policy, FORWARD_HOOKS) or find_own_code(policy) or find_other_module(policy, stock)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_stock_model_of_each_family_is_recognised(family):
    assert change_in(model := family_model(family)) is None
    assert change_in(model.bfloat16()) is None


@pytest.mark.parametrize(
    ("family", "module", "name", "value"),
    [
        ("qwen3_moe", "model.layers.1.mlp.gate", "top_k", 1),
        ("llama", "model.layers.0.self_attn", "is_causal", False),
        ("gemma3_text", "model.embed_tokens", "embed_scale", torch.tensor(11.0)),
    ],
)
def test_a_changed_number_flag_or_buffer_is_found(family, module, name, value):
    setattr((model := family_model(family)).get_submodule(module), name, value)
    assert f"module `{module}` has" in change_in(model)


def test_what_changes_no_value_is_recognised(tmp_path):
    class WithHelpers(LlamaForCausalLM):
        def describe(self):
            return "mine"

    def make_inputs_require_grad(module, inputs, output):
        output.requires_grad_(True)

    model = tiny_model(attention_dropout=0.1)
    model.__class__ = WithHelpers
    model.get_input_embeddings().register_forward_hook(make_inputs_require_grad)
    model.model.layers[0].forward = torch.compile(model.model.layers[0].forward, backend="eager")
    model.resize_token_embeddings(300, mean_resizing=False)
    model = with_lora(model, modules_to_save=["norm"], lora_dropout=0.1)
    settings = {"bf16": True, "gradient_checkpointing": True, "disable_dropout": True, "max_steps": 1}
    trainer = build_trainer(tmp_path, model, stock=True, **settings)
    trainer.accelerator.prepare_model(model)
    assert change_in(model) is None


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_too_small_for_any_check_in_bf16_still_sends_sampling_to_the_policy(change, monkeypatch, caplog):
    change(model := tiny_model(dtype=torch.bfloat16), monkeypatch)
    with RolloutSampler(model, tiny_tokenizer()) as sampler:
        sampler.generate(PROMPTS, FREE)
        assert sampler.stats.decoder == "transformers"
    assert caplog.text.count(CHANGES[change]) == 1
    with pytest.raises(RolloutError, match="run the stock model, but"):
        RolloutSampler(model, tiny_tokenizer(), RolloutConfig(decoder="engine"))


@pytest.mark.cpu
def test_an_own_loop_samples_the_current_model_without_a_sync(caplog):
    model, syncs = with_lora(tiny_model()), []
    trained = [one for one in model.parameters() if one.requires_grad]
    frozen = model.base_model.model.model.layers[1].mlp.up_proj.base_layer.weight
    optimizer = torch.optim.AdamW(trained, lr=1e-2, fused=True)

    def step():
        model(torch.tensor(PROMPTS[:1])).logits.square().mean().backward()
        optimizer.step()

    def sample():
        assert gaps(model, sampler.generate(PROMPTS, FREE)).max() < 1e-3
        syncs.append(sampler.stats.seconds["sync"] > 0)

    with RolloutSampler(model, tiny_tokenizer(), RolloutConfig(max_model_len=256)) as sampler:
        sample()
        for change in (step, lambda: frozen.data.mul_(2), frozen.data.neg_, lambda: None):
            change()
            sample()
        with model.disable_adapter():
            sample()
        sample()
        assert (syncs, sampler.stats.decoder) == ([True] * 4 + [False] + [True] * 2, "engine")
        sampler.submit(PROMPTS[0], Sampling(max_tokens=200, ignore_eos=True))
        step()
        sample()  # beside an open request
        steering_hook(model.base_model.model, None)
        sample()
        assert sampler.stats.decoder == "transformers"
    assert caplog.text.count("has a forward hook") == 1


@pytest.mark.cpu
@pytest.mark.parametrize("max_staleness", [0, 1])
def test_a_hook_added_during_training_counts_from_the_next_rollout(tmp_path, caplog, max_staleness):
    def reward(completion_ids, trainer_state, **_):
        if trainer_state.global_step == 0:
            steering_hook(trainer.model, None)
        decoders.append(trainer.sampler.stats.decoder)
        return [float(ids[0]) for ids in completion_ids]

    decoders = []
    trainer = build_trainer(tmp_path, reward=reward, max_staleness=max_staleness)
    trainer.train()
    assert decoders == ["engine", "transformers", "transformers"]
    assert max(logged(trainer, "rollout/logprob_gap")) < 1e-4
    assert caplog.text.count("has a forward hook") == 2  # for the sampler, and for the update


@pytest.mark.cpu
def test_a_policy_that_cannot_run_is_never_sampled_unchecked():
    model = tiny_model()
    norm, model.model.norm.weight.data = model.model.norm.weight.data, torch.ones(128, dtype=torch.float64)
    with RolloutSampler(model, tiny_tokenizer(), RolloutConfig(max_model_len=256)) as sampler:
        with pytest.raises(RolloutError, match=r"own forward pass fails.*dtype"):
            sampler.generate(PROMPTS, FREE)
        model.model.norm.weight.data = norm
        assert gaps(model, sampler.generate(PROMPTS, FREE)).max() < 1e-3


def test_a_float32_model_with_flash_attention_is_scored_under_autocast():
    model = tiny_model()
    model.config._attn_implementation_internal = "flash_attention_2"
    with (policy := Policy(model)).evaluating():
        assert torch.is_autocast_enabled("cpu")
    assert policy.autocast_dtype == torch.bfloat16
