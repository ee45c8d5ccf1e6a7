"""The packed update serves only a job that it recognises. Any other gets its own gradient, by TRL's path."""

import sys
import types
from functools import partial

import pytest
import torch
import trl
from accelerate import dispatch_model
from peft import LoraConfig, get_peft_model, prepare_model_for_kbit_training
from transformers import AutoModelForCausalLM, BitsAndBytesConfig, TrainerCallback

from rollout.model.families import PACKED
from tests.helpers.compiling import compile_with
from tests.helpers.customising import ONLY_DECODERS_BYPASS, OWN_CODE
from tests.helpers.families import family_model
from tests.helpers.images import processor
from tests.helpers.models import random_prompt, tiny_model, tiny_tokenizer
from tests.helpers.parity import assert_same_training, compare, is_packed, run, scripted, with_lora, worst_error
from tests.helpers.training import GAP, RATIO, arguments, build_trainer, logged, low_ids, prompts
from trainers import GRPOTrainer, RLOOConfig, RLOOTrainer
from trainers.compat.loss import describe_loss
from trainers.packed import backbones as families


def changed(change, monkeypatch):
    def build():
        monkeypatch.undo()
        change(model := tiny_model(), monkeypatch)
        return model

    return build


@pytest.mark.parametrize("change", OWN_CODE)
def test_a_model_with_code_of_its_own_is_not_packed(tmp_path, monkeypatch, capsys, change):
    ours, _ = compare(tmp_path, model=changed(change, monkeypatch), max_steps=1)
    assert not is_packed(ours)
    (line,) = [line for line in capsys.readouterr().out.splitlines() if line.startswith("The update is")]
    assert OWN_CODE[change] in line


@pytest.mark.parametrize("change", ONLY_DECODERS_BYPASS)
def test_what_a_packed_pass_runs_itself_stays_packed(tmp_path, monkeypatch, change):
    assert is_packed(compare(tmp_path, model=changed(change, monkeypatch), max_steps=1)[0])


def steer_last_token(model):
    def steer(module, inputs, output):
        return torch.cat([output[:, :-12], output[:, -12:] + 0.5], 1)

    model.model.layers[0].register_forward_hook(steer)


def clip_gradients(model):
    model.model.layers[1].mlp.register_full_backward_hook(lambda _, grads, __: (grads[0].clamp(-1e-4, 1e-4),))


@pytest.mark.parametrize(("hook", "reason"), [(steer_last_token, "forward hook"), (clip_gradients, "backward hook")])
def test_a_hook_ends_packing_whenever_it_is_added(tmp_path, caplog, hook, reason):
    class Later(TrainerCallback):
        def on_step_begin(self, args, state, control, model, **_):
            if state.global_step == 1:
                hook(model)

    ours, _ = compare(tmp_path, prepare=lambda trainer: trainer.add_callback(Later()))
    assert (ours.unpadded[0], ours.unpadded[-1]) == (True, False)
    assert caplog.text.count(reason) == 1


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("fault", ["differs", "raises"])
def test_a_packed_pass_that_no_longer_matches_the_library_is_found_at_the_start(
    tmp_path, monkeypatch, capsys, dtype, fault
):
    monkeypatch.setattr(
        families.Llama, "after_layer", lambda _, __, hidden: hidden + 0.1 if fault == "differs" else None
    )
    build_trainer(tmp_path, tiny_model(dtype=dtype), decoder="transformers")
    reason = "its logprobs are" if fault == "differs" else "a packed pass fails on this model"
    assert f"The update is not packed, which is slower: {reason}" in capsys.readouterr().out
    with pytest.raises(ValueError, match=f"`share_prompts=True` cannot be honoured: {reason}"):
        build_trainer(tmp_path, tiny_model(dtype=dtype), decoder="transformers", share_prompts=True)


@pytest.mark.parametrize("family", PACKED)
def test_each_family_passes_the_comparison_in_bf16(tmp_path, family):
    trainer = build_trainer(tmp_path, family_model(family, torch.bfloat16), cache_implementation="dynamic")
    assert trainer._update.planner.packs, trainer._update.scorer.why_not_packed


def test_a_subclass_in_a_module_named_as_ours_are_keeps_its_loss(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "trainers.mine", mine := types.ModuleType("trainers.mine"))
    exec("class Mine:\n def _compute_loss(self, *args): return super()._compute_loss(*args) ** 2", vars(mine))
    kind = type("Mine", (mine.Mine, GRPOTrainer), {})
    trainer = kind(tiny_model(), low_ids, arguments(tmp_path, use_vllm=False), prompts(), None, tiny_tokenizer())
    assert not describe_loss(trainer).is_stock


def step_in_backward(trainer):
    """As Transformers' layerwise optimizers do."""

    def step(parameter):
        trainer.steps += parameter is trainer.model.model.norm.weight
        parameter.data -= 0.01 * parameter.grad.sign()

    trainer.steps = 0
    for parameter in trainer.model.parameters():
        parameter.register_post_accumulate_grad_hook(step)


def clip_each_backward_pass(trainer):
    trainer.steps = None
    trainer.model.model.norm.weight.register_hook(lambda grad: grad.clamp(-1e-3, 1e-3))


@pytest.mark.parametrize("prepare", [step_in_backward, clip_each_backward_pass])
def test_what_acts_in_each_backward_pass_gets_trls_micro_batches(tmp_path, prepare):
    train = partial(run, tmp_path, prepare=prepare, max_steps=1, gradient_accumulation_steps=1)
    ours, stock = train(room=(20, 0)), train(stock=True)
    assert_same_training(ours, stock)
    assert (ours.steps, len(ours.tokens)) == (stock.steps, 1)


@pytest.mark.parametrize("optim", ["galore_adamw_layerwise", "apollo_adamw_layerwise", "adalomo"])
def test_an_optimizer_that_steps_in_the_backward_pass_is_named_at_the_start(tmp_path, capsys, optim):
    build_trainer(tmp_path, decoder="transformers", optim=optim)
    assert "because the optimizer or a hook acts in each backward pass" in capsys.readouterr().out


@pytest.mark.parametrize("init", ["pissa", "olora"])
def test_an_adapter_that_is_split_from_the_base_starts_with_no_kl(tmp_path, init):
    adapter = LoraConfig(r=4, target_modules="all-linear", init_lora_weights=init)
    trainer = build_trainer(tmp_path, trainer_options={"peft_config": adapter}, beta=0.1, use_vllm=False, max_steps=1)
    trainer.train()
    assert logged(trainer, "kl")[0] < 1e-8


@pytest.mark.parametrize(
    "settings",
    [{}, {"num_iterations": 2}, {"top_p": 0.8, "gradient_accumulation_steps": 2}, {"neftune_noise_alpha": 20.0}],
    ids=str,
)
def test_the_ratio_measures_the_sampler_and_not_dropout(tmp_path, settings):
    model = with_lora(tiny_model(), lora_dropout=0.3)
    trainer = build_trainer(tmp_path, model, decoder="transformers", max_steps=2, **RATIO | settings)
    trainer.train()
    assert max(logged(trainer, GAP)) < 1e-4
    assert logged(trainer, "sampling/importance_sampling_ratio/min") == pytest.approx([1, 1], abs=1e-3)


@pytest.mark.parametrize(
    ("family", "noise"),
    [("starcoder2", {"residual_dropout": 0.1}), ("phimoe", {"input_jitter_noise": 0.1, "router_jitter_noise": 0.0})],
)
def test_noise_is_kept_out_of_the_ratio_under_any_name(tmp_path, family, noise):
    trainer = build_trainer(tmp_path, tiny_model(family, **noise), decoder="transformers", max_steps=1, **RATIO)
    trainer.train()
    assert logged(trainer, "sampling/importance_sampling_ratio/min") == pytest.approx([1], abs=1e-3)


def test_a_compiled_reference_is_scored(tmp_path, monkeypatch):
    compile_with(monkeypatch, "eager")
    trainer = run(
        tmp_path, beta=0.1, max_steps=1, prepare=lambda own: setattr(own, "ref_model", torch.compile(own.ref_model))
    )
    assert logged(trainer, "kl")[0] > 0


def test_a_float32_output_layer_trains_under_accelerates_device_hooks(tmp_path):
    def model():
        return dispatch_model(tiny_model(tie_word_embeddings=False), {"": "cpu"}, force_hooks=True)

    assert is_packed(compare(tmp_path, model=model, cast_lm_head_to_fp32=True, max_steps=1)[0])


def test_four_bits_that_compute_in_bf16_stay_packed_without_autocast(tmp_path):
    tiny_model().save_pretrained(tmp_path)
    quantization = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_compute_dtype=torch.bfloat16)
    model = AutoModelForCausalLM.from_pretrained(tmp_path, quantization_config=quantization, device_map="cpu")
    trainer = build_trainer(tmp_path, with_lora(prepare_model_for_kbit_training(model)), decoder="transformers")
    assert trainer._update.scorer.why_not_packed is None


@pytest.mark.parametrize("lacks", ["template", "encoder"])
def test_a_vision_model_trains_packed_on_text_though_it_could_take_no_image(tmp_path, lacks):
    model, options = family_model("qwen3_vl"), {"processing_class": processor()}
    if lacks == "template":
        options["processing_class"].chat_template = None
    else:
        model.model.visual = None
    trainer = build_trainer(tmp_path, model, trainer_options=options, use_vllm=False, max_steps=1)
    trainer.train()
    assert logged(trainer, "step/prompt_tokens_saved")[0] > 0.5


def test_under_dropout_the_ratio_still_weighs_a_sampler_that_differs(tmp_path):
    def ratios(dropout):
        model = partial(with_lora, tiny_model(), lora_dropout=dropout)
        trainer = run(tmp_path, model, max_steps=1, vllm_importance_sampling_mode="token_truncate")
        return [logged(trainer, f"sampling/raw_importance_sampling_ratio/{name}")[0] for name in ("min", "max")]

    assert ratios(0.3) == pytest.approx(expected := ratios(0.0), rel=1e-3)
    assert expected[1] > 2 * expected[0]


@pytest.mark.parametrize("cast_lm_head_to_fp32", [False, True])
def test_a_wrapped_output_layer_trains(tmp_path, cast_lm_head_to_fp32):
    def model():
        return with_lora(tiny_model(tie_word_embeddings=False), modules_to_save=["lm_head"])

    assert is_packed(compare(tmp_path, model=model, cast_lm_head_to_fp32=cast_lm_head_to_fp32, max_steps=1)[0])


def test_an_adapter_on_a_parameter_trains_under_autocast(tmp_path):
    def model():
        torch.manual_seed(0)
        adapter = LoraConfig(
            r=4, target_modules=[], target_parameters=["mlp.down_proj.weight"], init_lora_weights=False
        )
        return get_peft_model(tiny_model(), adapter)

    train = partial(run, tmp_path, model, max_steps=3)
    exact = train(stock=True).gradients
    errors = [worst_error(train(stock=stock, bf16=True).gradients, exact) for stock in (False, True)]
    assert errors[0] < 1.5 * errors[1]


def test_rloo_logs_trls_loss_when_truncated_rows_are_masked(tmp_path):
    def loss(kind, config, **settings):
        args = arguments(tmp_path, config, beta=0.0, mask_truncated_completions=True, max_steps=1, **settings)
        trainer = kind(tiny_model(), low_ids, args, prompts(), None, tiny_tokenizer())
        trainer._generate_single_turn = lambda ids, *_: [
            [*random_prompt(4, row), 2 if row % 3 else 9] for row in range(len(ids))
        ]
        trainer.train()
        return logged(trainer, "loss")[0], logged(trainer, "grad_norm")[0]

    expected = loss(trl.RLOOTrainer, trl.RLOOConfig)
    assert loss(RLOOTrainer, RLOOConfig, use_vllm=False) == pytest.approx(expected, rel=1e-4, abs=1e-6)


@pytest.mark.parametrize("kind", ["own", "hinted", "invented"])
def test_rows_that_the_sampler_did_not_draw_are_counted_and_reported_once(tmp_path, caplog, kind):
    def rollout(prompts, trainer):
        if kind == "invented":
            return scripted()(prompts, trainer)
        drawn = trainer.sampler.generate([f"{kind} {prompt}" if kind == "hinted" else prompt for prompt in prompts])
        return {
            "prompt_ids": trainer.processing_class(prompts)["input_ids"],
            "completion_ids": [one.token_ids for one in drawn],
            "logprobs": [one.logprobs for one in drawn],
        }

    trainer = build_trainer(tmp_path, trainer_options={"rollout_func": rollout}, use_vllm=False, max_steps=2)
    trainer.train()
    is_own = kind == "own"
    assert logged(trainer, "rollout/unchecked_rows") == [0 if is_own else 8] * 2
    assert caplog.text.count("cannot be checked against the policy") == (not is_own)
    measured = {name for name in trainer.state.log_history[0] if name.startswith(("sampling/", "rollout/logprob_gap"))}
    assert bool(measured) == is_own
